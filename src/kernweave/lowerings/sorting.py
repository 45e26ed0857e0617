"""Sorting along an axis. The sort is stable, and NaN counts as the highest number."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, product
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.shapes import axis_in

LONGEST_SORT = (1 << 31) - 1


def comparable(b: Builder, x: Node) -> Node:
    """Returns `x` in a type that the sorting kernels take."""
    return b.cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x


def top_k(
    b: Builder, x: Node, axis: int, count: Dim | None = None, largest: bool = True
) -> tuple[Node, Node]:
    """Returns the first `count` elements in sorted order, or all, and their int64 indices."""
    axis = axis_in(axis, x.rank)
    length, others = x.shape[axis], [a for a in range(x.rank) if a != axis]
    count, outer = length if count is None else count, [x.shape[a] for a in others]
    b.require(count, ">=", 0, "cannot take a negative number of elements")
    b.require(length, ">=", count, "cannot take more elements than the axis has")
    b.require(LONGEST_SORT, ">=", length, "the axis is too long to sort")
    rows = b.reshape(b.transpose(comparable(b, x), [*others, axis]), (product(outer), length))
    order = b.emit("top_k", rows, count=count, order="falling" if largest else "rising")
    order = b.reshape(b.cast(order, INT64), (*outer, count))
    places = b.transpose(order, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    index = [places if a == axis else b.iota(places.shape, a) for a in range(x.rank)]
    return b.emit("gather", x, *index, axis=0), places
