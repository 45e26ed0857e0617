"""The inner loops that multiply a few rows by a float32 matrix, which they read where it lies.

Packing a matrix pays only if many rows share it. One token's query meets each key and each value of
a past just once, so these loops only have to keep up with memory. Each walks in the matrix's own
order, and prefetches a fixed way ahead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from kernweave.contract.symbolic import Dim, is_nonnegative
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I32, I64, Operand, Value, Variable
from kernweave.loopir.indices import Indices
from kernweave.loopir.math import fma

_ROWS_AHEAD, _COLUMNS_AHEAD = 16, 32
_CACHED, _PAGE = 2 << 20, 1024  # in elements
_TOGETHER = 2  # columns that share the loads of the row


def is_few(indices: Indices, count: Dim, most: int) -> Value | bool:
    """Tests whether `count` is at most `most`. The result is a value if only a call can tell."""
    if is_nonnegative(count - most - 1):
        return False
    return True if (test := indices.holds(most - count)) is None else test


def either_way(condition: Value | bool) -> Iterator[bool]:
    """Yields each truth value that the condition can have, inside a branch if it has both."""
    if isinstance(condition, bool):
        yield condition
        return
    with condition.function.when(condition):
        yield True
    with condition.function.otherwise():
        yield False


def first_lanes(count: Value, lanes: int) -> Value:
    """Returns a mask of the first `count` lanes. The count may be any number."""
    f = count.function
    return f.lane_numbers(lanes, I32) < f.max(f.min(count, lanes), 0).to(I32)


def sum_of_rows(
    e: Emitter,
    rows: Sequence[Value],
    depth: Value,
    matrix: Value,
    pitch: Value,
    masks: Sequence[Value | None],
) -> list[Value]:
    """Returns some vectors of each `row @ matrix`, row by row, for a matrix whose rows are dense.

    There is a mask for each vector, which is None if all of its columns exist.
    """
    f, lanes = e.f, e.indices.lanes
    vector = F32.of(lanes)
    totals = [[f.variable(0.0, vector) for _ in masks] for _ in rows]
    with f.loop(0, depth) as k:
        factors = [f.value(f.load(row.at(k), F32), vector) for row in rows]
        for number, mask in enumerate(masks):
            place = matrix.at(k * pitch + number * lanes)
            if 4 * number * lanes % CACHE_LINE == 0:
                f.prefetch(place.at(pitch * _ROWS_AHEAD), level=1)
            numbers = f.load(place, vector, mask)
            for factor, sums in zip(factors, totals, strict=True):
                sums[number].set(fma(factor, numbers, sums[number].get()))
    return [total.get() for sums in totals for total in sums]


def lookahead(pitch: Value, elements: Value) -> Value | None:
    """Returns how far ahead to prefetch lines that lie `pitch` apart, in a tensor of this size.

    The processor does better by itself if the tensor is in cache, or if each line fills a page.
    """
    is_cached = elements.constant is not None and elements.constant <= _CACHED
    if is_cached or (pitch.constant or 0) >= _PAGE:
        return None
    return pitch.function.select((elements > _CACHED) & (pitch < _PAGE), pitch * _COLUMNS_AHEAD, 0)


def add_dots(
    totals: Sequence[Sequence[Variable]],
    lines: Sequence[Value],
    others: Sequence[Value],
    length: Value,
    ahead: Value | None,
) -> None:
    """Adds to `totals[i][j]` the products of two dense lines, `lines[i]` and `others[j]`.

    Each lane keeps a sum of its own. The `lines` are prefetched so many elements `ahead`,
    unless that is None or 0.
    """
    f, vector = length.function, totals[0][0].type

    def step(k: Value, mask: Value | None, fetches: bool = False) -> None:
        factors = [f.load(other.at(k), vector, mask) for other in others]
        for line, sums in zip(lines, totals, strict=True):
            if fetches and ahead is not None:
                f.prefetch(line.at(k + ahead), level=1)
            numbers = f.load(line.at(k), vector, mask)
            for total, factor in zip(sums, factors, strict=True):
                total.set(fma(factor, numbers, total.get()))

    whole = length & -vector.lanes
    for fetches in either_way(ahead is not None and ahead.ne(0)):
        with f.loop(0, whole, vector.lanes) as k:
            step(k, None, fetches)
    with f.when(whole < length):
        step(whole, first_lanes(length - whole, vector.lanes))


def dots(
    lines: Sequence[Value], others: Sequence[Value], length: Value, lanes: int, ahead: Value | None
) -> list[list[Value]]:
    """Returns what `add_dots` adds."""
    totals = [[length.function.variable(0.0, F32.of(lanes)) for _ in others] for _ in lines]
    add_dots(totals, lines, others, length, ahead)
    return [[total.get() for total in sums] for sums in totals]


def lane_totals(vectors: Sequence[Value]) -> Value:
    """Returns a vector whose first lanes hold the sum of each vector's lanes."""
    f, lanes = vectors[0].function, vectors[0].type.lanes
    evens, odds = (range(first, 2 * lanes, 2) for first in (0, 1))
    for _ in range(lanes.bit_length() - 1):
        pairs = zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [f.shuffle(a, b, evens) + f.shuffle(a, b, odds) for a, b in pairs]
    return vectors[0]


def dot_products(
    e: Emitter, row: Value, depth: Operand, matrix: Value, pitch: Value, columns: Value
) -> Value:
    """Returns the first vector of `row @ matrix`, for a matrix whose columns are dense.

    Lanes past the last of the `columns` repeat it.
    """
    f, lanes = e.f, e.indices.lanes
    products, depth = e.scratch(lanes * lanes * 4), f.value(depth, I64)
    with f.loop(0, lanes, _TOGETHER) as lane:
        starts = [matrix.at(f.min(lane + n, columns - 1) * pitch) for n in range(_TOGETHER)]
        for n, (total,) in enumerate(dots(starts, [row], depth, lanes, pitch * _COLUMNS_AHEAD)):
            f.store(products.at((lane + n) * lanes), total)
    return lane_totals([f.load(products.at(n * lanes), F32.of(lanes)) for n in range(lanes)])
