"""Sorting: the ranks by which numbers are compared, a stable merge sort, and the sort of rows.

A number's *rank* is a signed integer that sorts as the number does, so one sort serves every dtype.
A *place* is a position in the input.
"""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim
from kernweave.fusion.groups import Group
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import I32, I64, Type, Value
from kernweave.loopir.indices import Indices

# Tells whether the first item belongs strictly before the second.
Precedes = Callable[[Value, Value], Value]


def rank_type(held: Type) -> Type:
    return I64 if held.bits == 64 else I32


def highest_rank(rank: Type) -> int:
    return (1 << rank.bits - 1) - 1


def ranks_of(x: Value) -> Value:
    """Returns the ranks of some numbers. Both zeros are equal, and every NaN is the highest."""
    f, rank = x.function, rank_type(x.type)
    highest = highest_rank(rank)
    if x.type.kind == "f":
        bits = x.bits_as(rank)
        return f.select(x.ne(x), highest, f.select(bits < 0, 0 - (bits & highest), bits))
    return x.to(rank) ^ ~highest if x.type[:2] == ("u", rank.bits) else x.to(rank)


def _merge(
    old: Value, new: Value, start: Value, middle: Value, end: Value, precedes: Precedes
) -> None:
    """Merges the sorted runs old[start:middle] and old[middle:end] into new[start:end]."""
    f = old.function
    left, right = f.variable(start), f.variable(middle)
    with f.forever():
        i, j = left.get(), right.get()
        f.leave_if(i.eq(middle) | j.eq(end))
        a, b = f.load(old.at(i, I64), I64), f.load(old.at(j, I64), I64)
        # A branch here would be mispredicted half the time.
        overtakes = precedes(b, a)
        f.store(new.at(i + j - middle, I64), f.select(overtakes, b, a))
        left.set(i + 1 - overtakes.to(I64))
        right.set(j + overtakes.to(I64))
    rest = end - (left.get() + right.get() - middle)
    first = f.select(left.get() < middle, left.get(), right.get())
    with f.loop(0, rest) as k:
        f.store(new.at(end - rest + k, I64), f.load(old.at(first + k, I64), I64))


def merge_sort(
    indices: Indices, items: Value, spare: Value, count: Value, precedes: Precedes
) -> Value:
    """Sorts int64 items, keeping ties in order. Returns whichever buffer they end in."""
    f = items.function
    source, target, run = f.variable(items), f.variable(spare), f.variable(1)
    with f.forever():
        f.leave_if(run.get() >= count)
        indices.leave_if_stopped()
        old, new, width = source.get(), target.get(), run.get()
        with f.loop(0, (count + 2 * width - 1) / (2 * width)) as pair:
            start = 2 * width * pair
            middle, end = f.min(start + width, count), f.min(start + 2 * width, count)
            _merge(old, new, start, middle, end, precedes)
        source.set(new)
        target.set(old)
        run.set(2 * width)
    return source.get()


def sort_by_rank(
    e: Emitter, places: Value, ranks: Value, rank: Type, count: Value, most: Dim
) -> None:
    """Sorts `count` int32 places, at most `most`, into falling order of their ranks.

    The places must be given in rising order, and ties keep that order.
    """
    f, items, spare = e.f, e.scratch(8 * most), e.scratch(8 * most)

    def rank_at(place: Value) -> Value:
        return f.load(ranks.at(place, rank), rank).to(I64)

    with f.loop(0, count) as k:
        place = f.load(places.at(k, I32), I32).to(I64)
        # A 32-bit rank goes in the item's upper half, which saves a load in each comparison.
        f.store(items.at(k, I64), place | ~rank_at(place) << 32 if rank == I32 else place)
    precedes = Value.__lt__ if rank == I32 else lambda a, b: rank_at(a) > rank_at(b)
    ordered = merge_sort(e.indices, items, spare, count, precedes)
    with f.loop(0, count) as k:
        f.store(places.at(k, I32), f.load(ordered.at(k, I64), I64).to(I32))


def generate_row_order(group: Group, context: Context) -> Kernel:
    """Returns a kernel of one task that sorts a matrix's row numbers lexicographically."""
    assert group.anchor is not None
    e, (x,) = Emitter(group, context), group.anchor.inputs
    f, indices, (rows, width) = e.f, e.indices, x.shape
    items, spare = e.scratch(8 * rows), e.scratch(8 * rows)

    def precedes(*pair: Value) -> Value:
        result = f.variable(0)
        with f.loop(0, indices.value(width)) as column:
            a, b = (
                ranks_of(e.read(x, (indices.bind(i, rows), indices.bind(column, width))))
                for i in pair
            )
            result.set((a < b).to(I64))
            f.leave_if(a.ne(b))
        return result.get().ne(0)

    with f.loop(0, indices.value(rows)) as row:
        f.store(items.at(row, I64), row)
    ordered = merge_sort(indices, items, spare, indices.value(rows), precedes)
    with indices.loop(rows) as place:
        e.epilogue((place,), f.load(ordered.at(indices.value(place), I64), I64))
    return e.finish("row_order", 1, 32 * rows)
