"""Operators whose result's size depends on the data.

Each of them measures that size once, with `Builder.measured`, which ends a segment.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, minimum, product
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.lowerings.arithmetic import is_nan
from kernweave.lowerings.scans import scan
from kernweave.lowerings.scatters import scatter
from kernweave.lowerings.shapes import axis_in, flat
from kernweave.lowerings.sorting import LONGEST_SORT, comparable, top_k
from kernweave.support.errors import check


def _numbers(b: Builder, count: Dim) -> Node:
    return b.iota((count,), 0)


def _placed(b: Builder, values: Node, places: Node, length: Dim) -> Node:
    """Returns a vector of zeros with the values written at their places."""
    return scatter(b, b.broadcast(b.constant(0, values.dtype), (length,)), [places], values)


def true_places(b: Builder, mask: Node) -> Node:
    """Returns the flat indices of the elements that are not zero, in ascending order."""
    mask = flat(b, b.cast(mask, BOOL))
    (count,) = b.measured(b.reduce("sum", b.cast(mask, INT64), [0]))
    return b.emit("true_places", mask, count=count)


def scattered_places(b: Builder, mask: Node, count: Dim) -> Node:
    """Spells a `true_places` op out as a scan and a scatter, for a target that lacks its kernel."""
    # The false elements all go to a spare slot in front.
    slots = b.apply("select", mask, scan(b, "sum", b.cast(mask, INT64), 0), 0)
    return b.narrow(_placed(b, _numbers(b, mask.size), slots, count + 1), 0, 1, count)


def _unravelled(b: Builder, places: Node, shape: Shape) -> list[Node]:
    """Turns flat indices into an index for each axis."""
    index: list[Node] = []
    for size in reversed(shape[1:]):
        index.insert(0, b.apply("rem", places, b.sizes(size)))
        places = b.apply("div", places, b.sizes(size))
    return [places, *index]


def _stacked(b: Builder, lines: list[Node]) -> Node:
    return b.concat([b.reshape(line, (1, line.size)) for line in lines], 0)


def true_indices(b: Builder, x: Node) -> list[Node]:
    """Returns the indices of the non-zero elements, as a vector for each axis."""
    return _unravelled(b, true_places(b, x), x.shape)


def non_zero(b: Builder, x: Node) -> Node:
    """Returns the indices of the non-zero elements, as [rank, count] in row-major order."""
    if x.rank == 0:
        return b.broadcast(b.constant(0, INT64), (0, true_places(b, x).size))
    return _stacked(b, true_indices(b, x))


def compress(b: Builder, x: Node, condition: Node, axis: int | None) -> Node:
    """Returns the slices along `axis` whose condition holds or, with no axis, the elements."""
    x, axis = (flat(b, x), 0) if axis is None else (x, axis_in(axis, x.rank))
    return b.emit("gather", x, true_places(b, condition), axis=axis)


class Unique(NamedTuple):
    values: Node
    firsts: Node  # where each value first occurs
    inverse: Node  # for each slice of the input, its index among the values
    counts: Node


def _differs_from_previous(b: Builder, rows: Node, order: Node, equal_nans: bool) -> Node:
    """Returns whether each row, in this order, differs from the one before."""
    numbers = _numbers(b, order.size)
    earlier = b.emit("gather", order, b.apply("sub", numbers, 1), axis=0)
    current, previous = (b.emit("gather", rows, places, axis=0) for places in (order, earlier))
    same = b.apply("eq", current, previous)
    if equal_nans and rows.dtype.kind == "f":
        same = b.apply("or", same, b.apply("and", is_nan(b, current), is_nan(b, previous)))
    differs = b.apply("not", flat(b, b.reduce("min", same, [1])))
    return b.apply("or", differs, b.apply("eq", numbers, 0))


def unique(
    b: Builder, x: Node, axis: int | None, is_sorted: bool = True, equal_nans: bool = True
) -> Unique:
    """Returns the distinct slices along `axis` or, with no axis, the distinct elements.

    They are in ascending order if `is_sorted`, and otherwise in order of first occurrence.
    """
    x, axis = (flat(b, x), 0) if axis is None else (x, axis_in(axis, x.rank))
    length, others = x.shape[axis], [a for a in range(x.rank) if a != axis]
    width = product(x.shape[a] for a in others)
    rows = b.reshape(b.transpose(comparable(b, x), [axis, *others]), (length, width))
    order = (
        top_k(b, flat(b, rows), 0, largest=False)[1] if width == 1 else b.emit("row_order", rows)
    )
    is_new = _differs_from_previous(b, rows, order, equal_nans)
    starts = true_places(b, is_new)
    firsts, count = b.emit("gather", order, starts, axis=0), starts.size
    ends = b.narrow(b.concat([starts, b.sizes([length])], 0), 0, 1, count)
    counts = b.apply("sub", ends, starts)
    groups = b.apply("sub", scan(b, "sum", b.cast(is_new, INT64), 0), 1)
    if not is_sorted:
        firsts, moves = top_k(b, firsts, 0, largest=False)
        counts = b.emit("gather", counts, moves, axis=0)
        groups = b.emit("gather", _placed(b, _numbers(b, count), moves, count), groups, axis=0)
    values = b.emit("gather", x, firsts, axis=axis)
    return Unique(values, firsts, _placed(b, groups, order, length), counts)


def non_max_suppression(
    b: Builder,
    boxes: Node,
    scores: Node,
    most: Node,
    overlap: Node,
    least_score: Node | None = None,
    centred: bool = False,
) -> Node:
    """Returns the image, class and number of each box that is kept, as [count, 3].

    `boxes` are [images, boxes, 4]: two opposite corners or, if `centred`, a centre and two sides.
    `scores` are [images, classes, boxes], and have to exceed `least_score`.
    """
    reason = f"boxes {boxes} and scores {scores} do not fit"
    check(boxes.rank == scores.rank == 3, reason)
    images = b.agree([boxes.shape[0], scores.shape[0]], reason)
    length = b.agree([boxes.shape[1], scores.shape[2]], reason)
    b.require(boxes.shape[2], "==", 4, reason)
    b.require(LONGEST_SORT, ">=", length, "there are too many boxes to sort")
    boxes, scores = (
        b.conform(boxes, (images, length, 4)),
        b.conform(scores, (images, scores.shape[1], length)),
    )
    first, second = (b.narrow(boxes, 2, start, 2) for start in (0, 2))
    if centred:
        ends = [b.apply(op, first, b.apply("mul", second, 0.5)) for op in ("sub", "add")]
    else:
        ends = [b.apply(op, first, second) for op in ("min", "max")]
    if least_score:
        passes = b.apply("lt", b.reshape(least_score, ()), scores)
        scores = b.apply("select", passes, scores, math.nan)
    known = scalar_of(most)
    capacity = length if known is None else minimum(length, min(max(int(known), 0), LONGEST_SORT))
    limits = b.reshape(most, ()), b.reshape(overlap, ())
    kept = b.emit("suppress", b.concat(ends, 2), scores, *limits, room=capacity)
    places = true_places(b, b.apply("le", 0, kept))
    numbers = b.cast(b.emit("gather", flat(b, kept), places, axis=0), INT64)
    return b.swap_last(_stacked(b, [*_unravelled(b, places, kept.shape)[:2], numbers]))
