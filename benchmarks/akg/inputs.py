"""Seeded inputs on which a kernel does real work: `make_inputs(kernel, seed)`, by tensor name.

What each op needs of its operands is traced back to the kernel's inputs: indices stay in range,
roots and divisors get positive numbers, and comparisons come out both ways.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from benchmarks.akg.kernel import Kernel, Op, Tensor

# Larger arrays repeat, which is far quicker to draw. The period is prime, so no stride shares it.
_PERIOD = 1_000_003
_SAME_VALUES = ("BroadcastTo", "Cast", "EquivFormat", "Reshape", "Tile", "Transpose")
_NEVER_NEGATIVE = ("Abs", "Exp")


@dataclass
class _Needs:
    positive: bool = False
    below: int | None = None  # for indices
    around: float | None = None  # a threshold that it is compared with
    sometimes: float | None = None  # a constant that it is tested for
    ties: bool = False  # it is tested for equality with another tensor


def _positive_operands(op: Op, result_too: bool) -> list[Tensor]:
    """The operands to keep positive so that the result is finite, or else positive too."""
    first, last = op.operands[0], op.operands[-1]
    if op.name in ("Log", "Reciprocal", "Rsqrt", "Sqrt"):
        return [first]
    if op.name == "Pow" and (last.value is None or last.value < 0 or last.value % 1):
        return [first]
    if not result_too:
        return [last] if op.name == "RealDiv" else []
    if op.name in _NEVER_NEGATIVE or (op.name == "Mul" and first.name == last.name):
        return []
    return {"Select": op.operands[1:], "Sub": [first], "Gather": [first]}.get(op.name, op.operands)


def _trace_needs(kernel: Kernel) -> dict[str, _Needs]:
    needs: dict[str, _Needs] = defaultdict(_Needs)
    for op in reversed(kernel.ops):
        wanted, first = needs[op.result.name], needs[op.operands[0].name]
        for tensor in _positive_operands(op, wanted.positive):
            needs[tensor.name].positive = True
        constant = next((x.value for x in op.operands if x.value is not None), None)
        variables = [needs[x.name] for x in op.operands if x.value is None]
        if op.name in _SAME_VALUES:
            for field in ("below", "around", "sometimes"):
                if getattr(first, field) is None:
                    setattr(first, field, getattr(wanted, field))
            first.ties |= wanted.ties
        elif op.name == "Gather":
            limit, indices = op.operands[0].shape[op.integers("axis")[0]], variables[-1]
            indices.below = min(limit, indices.below or limit)
        elif op.name == "OneHot":
            first.below = first.below or op.integers("depth")[0]
        elif op.name in ("Equal", "NotEqual"):
            for variable in variables:
                variable.sometimes, variable.ties = constant, constant is None
        elif op.name in ("Greater", "GreaterEqual", "Less", "LessEqual"):
            for variable in variables:
                variable.around = constant
    return needs


def _draw(tensor: Tensor, needs: _Needs, rng: np.random.Generator) -> np.ndarray:
    count, kind = min(tensor.size, _PERIOD), tensor.dtype.kind
    if needs.below is not None:
        return rng.integers(needs.below, size=count)
    if kind == "b":
        return rng.random(count) < 0.5
    if kind == "u":
        return rng.integers(1, 1 << 20, count)
    values: np.ndarray
    if kind == "i" or needs.ties:
        values = rng.integers(1, 4 if needs.ties else 10, count)
    else:
        values = rng.uniform(0.25 if needs.positive else 0.01, 3, count)
    # A lone number is a norm, a rate or a step count, and a negative one can switch a kernel off.
    if not needs.positive and count > 1:
        values = values * rng.choice([-1, 1], count) + (needs.around or 0)
    if needs.sometimes is not None:
        values[rng.random(count) < 0.25] = needs.sometimes
    return values + 1j * rng.uniform(-3, 3, count) if kind == "c" else values


def make_inputs(kernel: Kernel, seed: int = 0) -> dict[str, np.ndarray]:
    """New, writable arrays. Destinations are filled too, so a missing store shows."""
    needs, rng = _trace_needs(kernel), np.random.default_rng(seed)
    return {
        x.name: np.resize(_draw(x, needs[x.name], rng).astype(x.dtype), x.shape)
        for x in kernel.inputs
    }
