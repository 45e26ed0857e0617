"""The register tile: the one inner loop behind matmul, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernweave.kernels.emitter import Context
from kernweave.kernels.loop import F32, I64, POINTER, U8, Function, Operand, Value
from kernweave.kernels.math import fma
from kernweave.symbolic import Dim

UNROLL = 4
_LINE_FLOATS = 16
# Later weights are fetched from several pages at once, each with a hardware prefetcher behind it.
_STREAMS = 4
_LOOKAHEAD = 384  # floats between the weights in use and those on their way to the nearest cache


@dataclass(frozen=True)
class Tile:
    """C[rows, vectors] (+)= A[rows, depth] @ B[depth, vectors], with the sums held in registers."""

    rows: int
    vectors: int
    pitch: int  # floats between rows of B, and of C
    # A's steps along its rows and its depth. With None, A is a table of row addresses for each
    # of several segments of the depth, which is how a convolution reads its input in place.
    steps: tuple[int, int] | None = None
    prefetches: int = 0  # lines of a later B to fetch in each unrolled step


@dataclass(frozen=True, eq=False)
class TileCall:
    a: Value
    b: Value
    c: Value
    depth: Operand  # of one segment
    accumulate: Operand  # 0 starts from zero
    segments: Operand = 1
    table_pitch: Operand = 0
    skip: Operand = 0  # floats to add to each address from the table
    ahead: Value | None = None
    ahead_step: Operand = 0  # bytes between prefetches


def run_tile(f: Function, context: Context, tile: Tile, call: TileCall) -> None:
    if tile not in context.helpers:
        context.helpers[tile] = _generate(tile, context.target.lanes)
    ahead = call.b if call.ahead is None else call.ahead
    extras = (call.segments, call.table_pitch, call.skip, ahead, call.ahead_step)
    f.call(context.helpers[tile], call.a, call.b, call.c, call.depth, call.accumulate, *extras)


def for_each_case(value: Value, cases: Iterable[int], body: Callable[[int], None]) -> None:
    """Generate `body` for each number that `value` can be, and run the one that it is."""
    options = sorted(set(cases) - {0}, reverse=True)
    for case in options:
        with value.function.when(value.eq(case)):
            body(case)


def even_sizes(count: Dim, most: int) -> list[int]:
    """The sizes that occur when `count` is split evenly into the fewest parts of at most `most`."""
    if not isinstance(count, int):
        return list(range(1, most + 1))
    parts = max(-(-count // most), 1)
    return [count // parts, -(-count // parts)]


def even_start(part: Value, count: Value, parts: Value) -> Value:
    """Where `part` begins in such a split."""
    return part * (count / parts) + part.function.min(part, count % parts)


def _generate(tile: Tile, lanes: int) -> Function:
    f = Function("tile", [POINTER, POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64])
    a, b, c, depth, accumulate, segments, table_pitch, skip, ahead, ahead_step = f.parameters
    vector = F32.of(lanes)
    places = [(row, column) for row in range(tile.rows) for column in range(tile.vectors)]
    sums = {place: f.variable(0.0, vector) for place in places}
    with f.when(accumulate.ne(0)):
        for (row, column), total in sums.items():
            total.set(f.load(c.at(row * tile.pitch + column * lanes), vector))
    next_b, next_ahead = f.variable(b), f.variable(ahead)

    streams = max(n for n in range(1, _STREAMS + 1) if tile.prefetches % n == 0)
    each = tile.prefetches // streams
    gap = ahead_step * each * (depth / UNROLL * segments)
    steps_ahead = ([gap] * (streams - 1) + [ahead_step - gap * (streams - 1)]) * each

    def advance(rows: list[Value], k: Value, count: int) -> None:
        hops = iter(steps_ahead)
        stride, panel = tile.steps[1] if tile.steps else 1, next_b.get()
        for step in range(count):
            for _ in range(step, tile.prefetches if count == UNROLL else 0, count):
                f.prefetch(next_ahead.get(), level=2)
                next_ahead.set(next_ahead.get().at(next(hops), U8))
            starts = [panel.at(step * tile.pitch + j * lanes) for j in range(tile.vectors)]
            weights = [f.load(start, vector) for start in starts]
            for start in starts[:: _LINE_FLOATS // lanes] if tile.prefetches else ():
                f.prefetch(start.at(_LOOKAHEAD), level=1)
            for row, start in enumerate(rows):
                x = f.value(f.load(start.at((k + step) * stride), F32), vector)
                for column, weight in enumerate(weights):
                    sums[row, column].set(fma(x, weight, sums[row, column].get()))
        next_b.set(panel.at(count * tile.pitch))

    def segment(rows: list[Value]) -> None:
        unrolled = depth & -UNROLL
        with f.loop(0, unrolled, UNROLL) as k:
            advance(rows, k, UNROLL)
        with f.loop(unrolled, depth) as k:
            advance(rows, k, 1)

    if tile.steps:
        segment([a.at(row * tile.steps[0]) for row in range(tile.rows)])
    else:
        with f.loop(0, segments) as number:
            table = a.at(number * table_pitch, POINTER)
            segment([f.load(table.at(row, POINTER), POINTER).at(skip) for row in range(tile.rows)])
    for (row, column), total in sums.items():
        f.store(c.at(row * tile.pitch + column * lanes), total.get())
    return f
