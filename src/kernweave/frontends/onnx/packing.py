"""Makes sequences of run-time length out of tensors, and takes them apart again."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import Dim, Shape, product
from kernweave.frontends.onnx.values import (
    MOST_RANKS,
    Items,
    Outline,
    Packed,
    Reshaped,
    Value,
    choice_of,
    complete,
    filled,
    outlines_by_rank,
)
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.scans import scan
from kernweave.lowerings.scatters import scatter
from kernweave.lowerings.shapes import flat
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError
from kernweave.support.limits import check_limit

_MISFIT = "the sequence's shapes do not fit its elements"


def common_shape(outlines: Sequence[Outline]) -> Shape | None:
    """Returns the shape of the items, if it is known and the same for all."""
    return complete(outlines[0]) if len(outlines) == 1 else None


def _rows_of(b: Builder, shape: Sequence[Dim], count: Dim) -> Node:
    return b.broadcast(b.reshape(b.sizes(shape), (1, len(shape))), (count, len(shape)))


def packed(b: Builder, data: Node, table: Node, outlines: tuple[Outline, ...]) -> Packed:
    """Returns the sequence with these elements and this table of shapes."""
    if (shape := common_shape(outlines)) is not None:
        b.require(data.size, "==", table.shape[0] * product(shape), _MISFIT)
        table = _rows_of(b, shape, table.shape[0])
    sizes = flat(b, b.reduce("prod", b.apply("abs", table), [1]))
    starts = b.concat([b.constant([0], INT64), scan(b, "sum", sizes, 0)], 0)
    return Packed(data, table, starts, outlines)


def unstacked(b: Builder, x: Node) -> Packed:
    """Returns the sequence of a tensor's slices along its first axis."""
    return packed(b, flat(b, x), _rows_of(b, x.shape[1:], x.shape[0]), (x.shape[1:],))


def as_packed(b: Builder, items: Items) -> Packed:
    """Packs a list, which must not be empty."""
    if isinstance(items, Packed):
        return items
    width = max(x.rank for x in items)
    table = b.sizes([(*x.shape, *[-1] * (width - x.rank)) for x in items])
    data = b.concat([flat(b, x) for x in items], 0)
    return packed(b, data, table, outlines_by_rank(x.shape for x in items))


def widened_table(b: Builder, items: Packed, width: int) -> Node:
    """Returns the table of shapes, with room for items of this rank."""
    spare = b.broadcast(b.constant(-1, INT64), (items.count, width - items.table.shape[1]))
    return b.concat([items.table, spare], 1)


def chained(b: Builder, *sequences: Items) -> Items:
    """Returns one sequence with the items of all."""
    kept = [x for x in sequences if x]
    if len(lists := [x for x in kept if isinstance(x, list)]) == len(kept):
        return [x for items in lists for x in items]
    parts = [as_packed(b, x) for x in kept]
    outlines = outlines_by_rank(outline for x in parts for outline in x.outlines)
    table = b.concat([widened_table(b, x, len(outlines[-1])) for x in parts], 0)
    return packed(b, b.concat([x.data for x in parts], 0), table, outlines)


def _start(b: Builder, items: Packed, place: Dim) -> Dim:
    if (shape := common_shape(items.outlines)) is not None:
        return place * product(shape)
    (start,) = b.measured(b.narrow(items.starts, 0, place, 1))
    b.require(items.data.size, ">=", start, _MISFIT)
    return start


def before(b: Builder, items: Items, place: Dim) -> Items:
    """Returns the items in front of a place, which lies between 0 and their count."""
    if isinstance(items, list) and isinstance(place, int):
        return items[:place]
    if not items or place == 0:
        return []
    if place == (items := as_packed(b, items)).count:
        return items
    data = b.narrow(items.data, 0, 0, _start(b, items, place))
    return packed(b, data, b.narrow(items.table, 0, 0, place), items.outlines)


def onwards(b: Builder, items: Items, place: Dim) -> Items:
    """Returns the items from a place on, which lies between 0 and their count."""
    if isinstance(items, list) and isinstance(place, int):
        return items[place:]
    if not items or place == 0:
        return items
    if place == (items := as_packed(b, items)).count:
        return []
    start, table = _start(b, items, place), b.narrow(items.table, 0, place, items.count - place)
    return packed(b, b.narrow(items.data, 0, start, items.data.size - start), table, items.outlines)


def ranks_in(b: Builder, table: Node) -> Node:
    """Returns the rank of each row of a table of shapes."""
    return flat(b, (Term(b, table) >= 0).to(INT64).reduce("sum", [1]).node)


def check_ranks(items: Packed) -> None:
    check_limit(len(items.outlines), MOST_RANKS, "items of {} possible ranks", UnsupportedError)


def item_at(b: Builder, items: Packed, place: Dim) -> Value:
    """Returns the item at a place, which has to exist."""
    if (shape := common_shape(items.outlines)) is not None:
        stacked = b.reshape(items.data, (items.count, *shape))
        return b.reshape(b.narrow(stacked, 0, place, 1), shape)
    check_ranks(items)
    row = b.narrow(items.table, 0, place, 1)
    facts = [b.narrow(items.starts, 0, place, 1), ranks_in(b, row), flat(b, b.apply("abs", row))]
    start, rank, *sizes = b.measured(b.concat(facts, 0))
    shapes = [filled(outline, sizes) for outline in items.outlines]
    size = product(sizes if shapes[1:] else shapes[0])
    b.require(items.data.size, ">=", start + size, _MISFIT)
    elements = b.narrow(items.data, 0, start, size)
    return choice_of(b, rank, {len(shape): Reshaped(elements, shape) for shape in shapes})


def extremes(b: Builder, table: Node) -> list[Node]:
    """Returns the least and the greatest entry of each column. Both are 0 if there are no rows."""
    greatest = b.apply("max", b.reduce("max", table, [0]), 0)
    return [flat(b, b.apply("min", b.reduce("min", table, [0]), greatest)), flat(b, greatest)]


def _owners(b: Builder, lengths: Node, total: Dim) -> tuple[Term, Term]:
    """For each position on an axis that is cut into parts, returns its part's start and length."""
    ends = scan(b, "sum", lengths, 0)
    zeros, ones = (
        b.broadcast(b.constant(n, INT64), x) for n, x in enumerate([(total + 1,), ends.shape])
    )
    part = b.narrow(scan(b, "sum", scatter(b, zeros, [ends], ones, kind="sum"), 0), 0, 0, total)
    end, length = (Term(b, b.emit("gather", x, part, axis=0)) for x in (ends, lengths))
    return end - length, length


def concatenated(b: Builder, items: Packed, axis: int, is_new: bool) -> Node:
    """Joins items of one rank along an axis, or stacks them along a new one."""
    (outline,), count = items.outlines, items.count
    is_ragged, rank = not is_new and outline[axis] is None, len(outline)
    if (shape := complete(outline)) is None:
        facts = [*extremes(b, items.table), flat(b, b.reduce("sum", items.table, [0]))]
        sizes = b.measured(b.concat(facts, 0))
        least, greatest, sums = (sizes[n * rank : (n + 1) * rank] for n in range(3))
        for a in (a for a in range(rank) if outline[a] is None and (is_new or a != axis)):
            b.require(least[a], "==", greatest[a], f"the items differ in size on axis {a}")
        shape = filled(outline, greatest)
    outer, inner = shape[:axis], shape[axis + 1 :]
    if not is_ragged:
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
        stacked = b.transpose(b.reshape(items.data, (count, *shape)), order)
        return stacked if is_new else b.reshape(stacked, (*outer, count * shape[axis], *inner))
    lines, total = product(outer), sums[axis]
    rows = b.reshape(items.data, (lines * total, *inner))
    if lines != 1:
        start, length = _owners(b, flat(b, b.narrow(items.table, 1, axis, 1)), total)
        line, place = (b.iota((lines, total), a) for a in (0, 1))
        rows = b.emit(
            "gather", rows, (start * b.sizes(lines - 1) + length * line + place).node, axis=0
        )
    return b.reshape(rows, (*outer, total, *inner))


def split(b: Builder, x: Node, axis: int, lengths: Node, total: Dim) -> Packed:
    """Cuts an axis into parts of these lengths. Their sum, `total`, has to be the axis's size."""
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    lines, count = product(outer), lengths.size
    rows = b.reshape(x, (lines * x.shape[axis], *inner))
    if lines != 1:
        row = Term(b, b.iota((lines * total,), 0))
        place = (row / b.sizes(lines)).node
        start, length = (
            Term(b, b.emit("gather", y.node, place, axis=0)) for y in _owners(b, lengths, total)
        )
        within = row - start * b.sizes(lines)
        source = within / length * b.sizes(total) + start + within % length
        rows = b.emit("gather", rows, source.node, axis=0)
    columns = [_rows_of(b, outer, count), b.reshape(lengths, (count, 1)), _rows_of(b, inner, count)]
    return packed(b, flat(b, rows), b.concat(columns, 1), ((*outer, None, *inner),))
