"""Running the script that joins a program's segments. It moves tensors, and computes none."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.looping import run_loop
from kernweave.contract.signature import LARGEST_SIZE, dtype_named
from kernweave.contract.symbolic import evaluate, from_json
from kernweave.support.errors import InputError

SIZES = "$sizes"  # the input through which a segment gets its symbols
Segment: TypeAlias = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]
# For outputs that are sequences or optional: the tensors in each, or None for one that is absent.
Layout: TypeAlias = Mapping[str, str | list[str] | None]


def element_name(sequence: str, number: int) -> str:
    return f"{sequence}[{number}]"


def fresh_entropy() -> np.ndarray:
    return np.array(secrets.randbits(63), np.int64)


def size_in(array: np.ndarray, position: int, of_shape: bool, is_signed: bool, source: str) -> int:
    size = array.shape[position] if of_shape else int(array.flat[position])
    if size < 0 and not is_signed:
        raise InputError(f"{source}: a size cannot be negative, but is {size}")
    return max(-LARGEST_SIZE, min(size, LARGEST_SIZE))


def arranged(tensors: dict[str, np.ndarray], layout: Layout | None) -> dict[str, Any]:
    if not layout:
        return tensors
    return {
        name: [tensors[x] for x in part] if isinstance(part, list) else part and tensors[part]
        for name, part in layout.items()
    }


def run_script(
    script: Mapping[str, Any],
    segments: Sequence[Segment],
    outer: Mapping[str, int],
    inputs: Sequence[np.ndarray],
) -> list[np.ndarray]:
    slots, sizes = dict(enumerate(inputs)), dict(outer)
    for step in script["steps"]:
        operands = [slots[slot] for slot in step["reads"]]
        results: Sequence[np.ndarray] = ()
        if "run" in step:
            feeds = dict(zip(map(str, step["reads"]), operands, strict=True))
            feeds[SIZES] = np.array([sizes[name] for name in step["sizes"]], np.int64)
            results = list(segments[step["run"]](feeds).values())
        elif "measure" in step:
            for name, position, of_shape, is_signed in step["measure"]:
                sizes[name] = size_in(operands[0], position, of_shape, is_signed, step["source"])
        elif "entropy" in step:
            results = [fresh_entropy()]
        elif "if" in step:
            results = run_script(step["if"][not operands[0].item()], segments, sizes, operands[1:])
        else:
            empties = [
                np.zeros(
                    [evaluate(from_json(n), sizes.__getitem__) for n in shape], dtype_named(dtype)
                )
                for dtype, shape in step["empties"]
            ]
            body = partial(run_script, step["loop"][0], segments, sizes)
            results = run_loop(body, operands, step["carried"], empties, step["source"])
        if "picks" in step:
            results = [results[number] for number in step["picks"]]
        slots.update(zip(step.get("writes", ()), results, strict=True))
        for slot in step["frees"]:
            del slots[slot]
    return [slots[slot] for slot in script["outputs"]]
