"""Reductions that take more than one primitive: the mean, argmax and argmin."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.arithmetic import is_nan


def mean(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """Returns the mean along the axes, which stay with size 1."""
    count = b.cast(b.sizes(product(x.shape[axis] for axis in axes)), x.dtype)
    return b.apply("div", b.reduce("sum", x, axes), count)


def arg_extreme(b: Builder, kind: str, x: Node, axis: int, last: bool = False) -> Node:
    """Returns the index of the first, or the last, "max" or "min" along an axis.

    NaN counts as both the maximum and the minimum. The axis stays, with size 1.
    """
    b.require(x.shape[axis], ">=", 1, "an empty axis has no extreme")
    is_extreme = b.apply("or", b.apply("eq", x, b.reduce(kind, x, [axis])), is_nan(b, x))
    no_index = b.constant(-1 if last else 2**63 - 1, INT64)
    indices = b.apply("select", is_extreme, b.iota(x.shape, axis), no_index)
    return b.reduce("max" if last else "min", indices, [axis])
