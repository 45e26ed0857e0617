"""Reads the example values with which PyTorch has traced a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def _typical(numbers: Sequence[Any]) -> list[int]:
    """Returns the values that sizes were traced with. If some come from data, it makes all up."""
    hints = [n if isinstance(n, int) else n.node.hint for n in numbers]
    if None not in hints:
        return hints
    expressions = [sympy.sympify(expression_of(n)) for n in numbers]
    symbols = sorted({x for e in expressions for x in e.free_symbols}, key=str)
    values = {x: sympy.Integer(sympy.prime(1000 + n)) for n, x in enumerate(symbols)}
    return [int(e.xreplace(values)) for e in expressions]


def memory_order(example: Any) -> list[int] | None:
    """Returns a tensor's axes, outermost in memory first, or None if it has gaps or overlaps."""
    numbers = _typical([*example.shape, *example.stride()])
    sizes, strides = numbers[: example.ndim], numbers[example.ndim :]
    moved = iter(sorted((a for a, n in enumerate(sizes) if n != 1), key=lambda a: -strides[a]))
    order, expected = [a if n == 1 else next(moved) for a, n in enumerate(sizes)], 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != expected:
            return None
        expected *= sizes[axis]
    return order
