"""The inner loops that multiply one row by a float32 matrix, which they read where it lies.

Packing a matrix pays only if many rows share it. One token's query meets each key and each value of
a past just once, so these loops only have to keep up with memory. Each walks in the matrix's own
order, and prefetches a fixed way ahead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from kernweave.contract.symbolic import Dim, is_nonnegative
from kernweave.kernels.cpu.transposing import transposed
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I32, I64, Operand, Value
from kernweave.loopir.indices import Indices
from kernweave.loopir.math import fma

_ROWS_AHEAD, _COLUMNS_AHEAD = 16, 32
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
    e: Emitter, row: Value, depth: Value, matrix: Value, pitch: Value, masks: Sequence[Value | None]
) -> list[Value]:
    """Returns some vectors of `row @ matrix`, for a matrix whose rows are dense.

    There is a mask for each vector, which is None if all of its columns exist.
    """
    f, lanes = e.f, e.indices.lanes
    vector = F32.of(lanes)
    totals = [f.variable(0.0, vector) for _ in masks]
    with f.loop(0, depth) as k:
        factor, start = f.value(f.load(row.at(k), F32), vector), matrix.at(k * pitch)
        for number, (total, mask) in enumerate(zip(totals, masks, strict=True)):
            place = start.at(number * lanes)
            f.prefetch(place.at(pitch * _ROWS_AHEAD), level=1)
            total.set(fma(factor, f.load(place, vector, mask), total.get()))
    return [total.get() for total in totals]


def dot_products(
    e: Emitter, row: Value, depth: Operand, matrix: Value, pitch: Value, columns: Value
) -> Value:
    """Returns the first vector of `row @ matrix`, for a matrix whose columns are dense.

    Lanes past the last of the `columns` repeat it.
    """
    f, lanes = e.f, e.indices.lanes
    vector, products, depth = F32.of(lanes), e.scratch(lanes * lanes * 4), f.value(depth, I64)
    with f.loop(0, lanes, _TOGETHER) as lane:
        starts = [matrix.at(f.min(lane + n, columns - 1) * pitch) for n in range(_TOGETHER)]
        totals = [f.variable(0.0, vector) for _ in starts]

        def step(k: Value, mask: Value | None) -> None:
            factors = f.load(row.at(k), vector, mask)
            for start, total in zip(starts, totals, strict=True):
                f.prefetch(start.at(k + pitch * _COLUMNS_AHEAD), level=1)
                total.set(fma(factors, f.load(start.at(k), vector, mask), total.get()))

        whole = depth & -lanes
        with f.loop(0, whole, lanes) as k:
            step(k, None)
        with f.when(whole < depth):
            step(whole, first_lanes(depth - whole, lanes))
        for n, total in enumerate(totals):
            f.store(products.at((lane + n) * lanes), total.get())
    square = [f.load(products.at(n * lanes), vector) for n in range(lanes)]
    return reduce(Value.__add__, transposed(f, square))
