"""Keeping computed indices within an axis: by clamping them, or by failing the call."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node


def clamped(b: Builder, index: Node, size: Dim) -> Node:
    return b.apply("min", b.apply("max", index, 0), b.sizes(size - 1))


def checked_indices(b: Builder, numbers: Node, limit: Dim) -> Node:
    """Returns the numbers as int64. A call fails if one is negative or reaches the limit.

    Compiled code fails only at an index that is out of range, so the numbers index a gather.
    """
    numbers = b.cast(numbers, INT64)
    # A gather counts a negative index from the end, so such a number is moved out of range.
    out_of_range = b.apply("sub", numbers, b.sizes(limit))
    picks = b.apply("select", b.apply("lt", numbers, 0), out_of_range, numbers)
    return b.emit("gather", b.iota((limit,), 0), picks, axis=0)
