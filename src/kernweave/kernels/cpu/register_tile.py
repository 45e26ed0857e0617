"""The register tile: the one inner loop behind matmul, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim
from kernweave.kernels.cpu.widening import Header, PanelReader
from kernweave.kernels.emitter import Context
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, I32, I64, POINTER, U8, Function, Operand, Type, Value
from kernweave.loopir.math import fma
from kernweave.machine.target import Target
from kernweave.support.splitting import even_blocks

UNROLL = 4
_LINE = 64
# Later weights are fetched from several pages at once, each with a hardware prefetcher behind it.
_STREAMS = 4
_LOOKAHEAD = 1536  # bytes between the weights in use and those on their way to the nearest cache
# A tile of no more rows waits for memory, and that second fetch only takes up its requests.
_STARVED = 2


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
    packing: Packing | None = None  # of B; plain float32 rows by default
    left: Type = F32  # A's numbers. Depths and steps count 32-bit words of them
    headroom: int = 0  # steps whose byte products are known to add up within 16 bits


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
        context.helpers[tile] = _generate(tile, context.target)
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
    return [size for size, _ in even_blocks(count, max(-(-count // most), 1))]


def even_start(part: Value, count: Value, parts: Value) -> Value:
    """Where `part` begins in such a split."""
    return part * (count / parts) + part.function.min(part, count % parts)


def run_tiles(
    context: Context,
    rows: tuple[Value, Collection[int]],
    vectors: tuple[Value, Collection[int]],
    pitch: int,
    steps: tuple[int, int],
    call: Callable[[Value], TileCall],
) -> None:
    """Cover some rows with evenly high tiles. `call` describes the one at a given first row.

    The number of rows comes with the heights that tiles can have, and of vectors with the widths.
    """
    (total, heights), f = rows, rows[0].function
    count = (total + (max(heights) - 1)) / max(heights)
    with f.loop(0, count) as number:
        top = even_start(number, total, count)
        height, described = even_start(number + 1, total, count) - top, call(top)

        def with_width(width: int) -> None:
            def with_height(high: int) -> None:
                run_tile(f, context, Tile(high, width, pitch, steps), described)

            for_each_case(height, heights, with_height)

        for_each_case(*vectors, with_width)


def _generate(tile: Tile, target: Target) -> Function:
    f = Function("tile", [POINTER, POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64])
    a, b, c, depth, accumulate, segments, table_pitch, skip, ahead, ahead_step = f.parameters
    lanes = target.lanes
    packing = tile.packing or Packing(tile.pitch, 1, lanes)
    word = F32 if packing.dot == 1 else I32
    vector = word.of(lanes)
    places = [(row, column) for row in range(tile.rows) for column in range(tile.vectors)]
    sums = {place: f.variable(0, vector) for place in places}
    with f.when(accumulate.ne(0)):
        for (row, column), total in sums.items():
            total.set(f.load(c.at(row * tile.pitch + column * lanes), vector))
    reader, next_ahead = PanelReader(packing, target, b, tile.vectors), f.variable(ahead)

    streams = max(n for n in range(1, _STREAMS + 1) if tile.prefetches % n == 0)
    each = tile.prefetches // streams
    gap = ahead_step * each * (depth / UNROLL * segments)
    steps_ahead = ([gap] * (streams - 1) + [ahead_step - gap * (streams - 1)]) * each

    def advance(rows: list[Value], k: Value, count: int, header: Header) -> None:
        hops = iter(steps_ahead)
        stride = tile.steps[1] if tile.steps else 1
        together = min(max(tile.headroom, 1), count)
        for top in range(0, count, together):
            steps, weights = range(top, top + together), []
            for step in steps:
                for _ in range(step, tile.prefetches if count == UNROLL else 0, count):
                    f.prefetch(next_ahead.get(), level=2)
                    next_ahead.set(next_ahead.get().at(next(hops), U8))
                weights.append(reader.read(step, header))
                first = step * packing.step_bytes
                lines = range(first + -first % _LINE, first + packing.step_bytes, _LINE)
                for line in lines if tile.prefetches and tile.rows > _STARVED else ():
                    f.prefetch(reader.position.get().at(line + _LOOKAHEAD, U8), level=1)
            for row, start in enumerate(rows):
                xs = [f.value(f.load(start.at((k + n) * stride), word), vector) for n in steps]
                for column in range(tile.vectors):
                    total = sums[row, column]
                    words = [
                        w for x, line in zip(xs, weights, strict=True) for w in (x, line[column])
                    ]
                    if packing.dot == 1:
                        total.set(fma(words[0], words[1], total.get()))
                    else:
                        total.set(f.dot(total.get(), words, tile.left, tile.headroom > 0))
        reader.advance(count)

    def segment(rows: list[Value]) -> None:
        def group(first: Value, end: Value, header: Header) -> None:
            unrolled = end & -UNROLL
            with f.loop(first, unrolled, UNROLL) as k:
                advance(rows, k, UNROLL, header)
            with f.loop(unrolled, end) as k:
                advance(rows, k, 1, header)

        reader.each_group(depth, group)

    if tile.steps:
        segment([a.at(row * tile.steps[0]) for row in range(tile.rows)])
    else:
        with f.loop(0, segments) as number:
            table = a.at(number * table_pitch, POINTER)
            segment([f.load(table.at(row, POINTER), POINTER).at(skip) for row in range(tile.rows)])
    for (row, column), total in sums.items():
        f.store(c.at(row * tile.pitch + column * lanes), total.get())
    return f
