"""Runs the script that joins a program's segments. It moves tensors, and computes none."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.formula_json import from_json
from kernweave.contract.looping import run_loop
from kernweave.contract.signature import LARGEST_SIZE, dtype_named
from kernweave.contract.symbolic import evaluate
from kernweave.contract.text_steps import run_text_step
from kernweave.support.errors import InputError

SIZES = "$sizes"  # the input through which a segment gets its symbols
Segment: TypeAlias = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


def fresh_entropy() -> np.ndarray:
    """Returns a seed for a random op that the model leaves unseeded."""
    return np.array(secrets.randbits(63), np.int64)


def size_in(array: np.ndarray, position: int, of_shape: bool, is_signed: bool, source: str) -> int:
    """Returns the size that a tensor gives at run time: an axis's length, or an element."""
    size = array.shape[position] if of_shape else int(array.flat[position])
    if size < 0 and not is_signed:
        raise InputError(f"{source}: a size cannot be negative, but is {size}")
    return max(-LARGEST_SIZE, min(size, LARGEST_SIZE))


def run_script(
    script: Mapping[str, Any],
    segments: Sequence[Segment],
    outer_sizes: Mapping[str, int],
    inputs: Sequence[np.ndarray],
) -> list[np.ndarray]:
    """Runs a script, or the script of a branch or a loop within one, and returns its outputs.

    Tensors live in numbered slots, of which the inputs are the first. Each step reads some slots,
    may write others, and frees those that no later step needs.
    """
    slots, sizes = dict(enumerate(inputs)), dict(outer_sizes)
    for step in script["steps"]:
        operands = [slots[slot] for slot in step["reads"]]
        results = _run_step(step, segments, sizes, operands)
        if "picks" in step:
            results = [results[number] for number in step["picks"]]
        slots.update(zip(step.get("writes", ()), results, strict=True))
        for slot in step["frees"]:
            del slots[slot]
        del results  # A result that was freed must not stay alive through the next step.
    return [slots[slot] for slot in script["outputs"]]


def _run_step(
    step: Mapping[str, Any],
    segments: Sequence[Segment],
    sizes: dict[str, int],
    operands: list[np.ndarray],
) -> Sequence[np.ndarray]:
    """Returns the step's results. A step that measures a tensor adds to `sizes` instead."""
    if "run" in step:
        feeds = dict(zip(map(str, step["reads"]), operands, strict=True))
        feeds[SIZES] = np.array([sizes[name] for name in step["sizes"]], np.int64)
        return list(segments[step["run"]](feeds).values())
    if "measure" in step:
        for name, position, of_shape, is_signed in step["measure"]:
            sizes[name] = size_in(operands[0], position, of_shape, is_signed, step["source"])
        return ()
    if "entropy" in step:
        return [fresh_entropy()]
    if "text" in step:
        return run_text_step(step["text"], step["settings"], operands, step["source"])
    if "if" in step:
        return run_script(step["if"][not operands[0].item()], segments, sizes, operands[1:])
    empties = [
        np.zeros([evaluate(from_json(n), sizes.__getitem__) for n in shape], dtype_named(dtype))
        for dtype, shape in step["empties"]
    ]
    body = partial(run_script, step["loop"][0], segments, sizes)
    return run_loop(
        body, operands, step["carried"], empties, step["source"], step.get("joined", ())
    )
