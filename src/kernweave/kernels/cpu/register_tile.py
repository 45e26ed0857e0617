"""The register tile: the one inner loop behind matmul, convolution, recurrence and attention.

A tile computes a small block of C = A @ B, and keeps that block in registers for the whole depth:

    sums = C if accumulate else 0
    for each run of the depth:
        for each step of the run:
            weights = the step's vectors of B
            for each row:
                sums[row] += broadcast(A[row, step]) * weights
    C = sums

Each vector of B serves every row and each number of A serves every vector, so the loop is bound by
arithmetic rather than by loads. A *step* is one word of each row of A: a number of 32 or 64 bits,
two 16-bit numbers or four bytes, as the tile's micro-kernel takes them. A *run* is a stretch of the
depth that lies contiguously in a row of A. A matmul has one run, and a convolution has one for each
tap of its window.

Each distinct `Tile` becomes one function, which all the kernels of a program share.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from kernweave.kernels.cpu.even_splits import each_case, even_parts
from kernweave.kernels.cpu.schedule import CACHE_LINE, held_vectors
from kernweave.kernels.cpu.widening import Header, PanelReader
from kernweave.kernels.emitter import Context
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import (
    I64,
    POINTER,
    U8,
    Function,
    Operand,
    Value,
    sum_type,
    word_type,
)
from kernweave.machine.micro_kernels import FMA, MicroKernel
from kernweave.machine.target import Target

UNROLL = 4  # steps in one iteration of the main loop
# Later weights are fetched from several pages at once, each with a hardware prefetcher behind it.
_MOST_STREAMS = 4
_LOOKAHEAD = 1536  # bytes between the weights in use and those on their way to the L1 cache
# A tile of this many rows or fewer waits for memory. Prefetching into L1 would only take up the
# requests that the processor can have outstanding.
_MEMORY_BOUND_ROWS = 2


@dataclass(frozen=True)
class Tile:
    """What is fixed in the code of C[rows, vectors] (+)= A[rows, depth] @ B[depth, vectors]."""

    rows: int
    vectors: int
    pitch: int  # words between rows of B, and of C
    # A's strides along its rows and its depth, in 32-bit words. With None, A is a table of row
    # addresses for each run of the depth, which is how a convolution reads its input in place.
    strides: tuple[int, int] | None = None
    prefetches: int = 0  # cache lines to prefetch in every `UNROLL` steps
    packing: Packing | None = None  # B's layout; plain rows of words by default
    kernel: MicroKernel = FMA
    headroom: int = 0  # steps whose byte products are known to add up within 16 bits


@dataclass(frozen=True, eq=False)
class TileCall:
    """The run-time arguments of a tile."""

    a: Value
    b: Value
    c: Value
    depth: Operand  # steps in one run
    accumulate: Operand  # 0 starts the sums from zero; any other value adds to C
    runs: Operand = 1
    table_pitch: Operand = 0  # entries between two runs in A's table
    skip: Operand = 0  # words to add to each address from the table
    prefetch_from: Value | None = None  # memory that a later call will read
    prefetch_step: Operand = 0  # bytes between prefetches


def run_tile(f: Function, context: Context, tile: Tile, call: TileCall) -> None:
    """Emits a call of the tile's function, which is generated on first use."""
    if tile not in context.helpers:
        context.helpers[tile] = _TileGenerator(tile, context.target).generate()
    operands = (call.a, call.b, call.c, call.depth, call.accumulate)
    table = (call.runs, call.table_pitch, call.skip)
    prefetch_from = call.b if call.prefetch_from is None else call.prefetch_from
    f.call(context.helpers[tile], *operands, *table, prefetch_from, call.prefetch_step)


def run_tiles(
    context: Context,
    rows: tuple[Value, Collection[int]],
    vectors: tuple[Value, Collection[int]],
    pitch: int,
    strides: tuple[int, int],
    call_at: Callable[[Value], TileCall],
    kernel: MicroKernel = FMA,
) -> None:
    """Covers some rows with tiles of even height. `call_at` describes a tile by its first row.

    `rows` pairs the number of rows with the heights that the tiles can have. `vectors` pairs the
    tiles' width with the values that it can take.
    """
    total, heights = rows
    with even_parts(total, max(heights)) as part:
        call = call_at(part.start)
        for width in each_case(*vectors):
            for height in each_case(part.size, heights):
                tile = Tile(height, width, pitch, strides, kernel=kernel)
                run_tile(total.function, context, tile, call)


class _TileGenerator:
    """Generates one tile's function. Its parameters are the fields of `TileCall`, in order."""

    def __init__(self, tile: Tile, target: Target) -> None:
        self.tile, self.lanes = tile, target.lanes
        self.f = f = Function(
            "tile", [POINTER, POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64]
        )
        self.call = TileCall(*f.parameters)
        _, b, _, depth, accumulate, runs, _, _, prefetch_from, prefetch_step = f.parameters
        held = tile.kernel.right
        self.packing = tile.packing or Packing(tile.pitch, 1, self.lanes, held, held)
        self.word, self.vector = word_type(tile.kernel), sum_type(tile.kernel).of(self.lanes)

        self.sums = {
            (row, column): f.variable(0, self.vector)
            for row in range(tile.rows)
            for column in range(tile.vectors)
        }
        with f.when(accumulate.ne(0)):
            for place, total in self.sums.items():
                total.set(f.load(self._address_in_c(*place), self.vector))
        self.weights = PanelReader(self.packing, target, b, tile.vectors)
        self.held = tile.vectors
        if not tile.kernel.is_fused:
            self.held = held_vectors(target, tile.rows, tile.vectors, tile.headroom)
        self.next_prefetch = f.variable(prefetch_from)
        self.hops = self._prefetch_hops(prefetch_step, depth, runs)

    def generate(self) -> Function:
        f, tile, call = self.f, self.tile, self.call
        if tile.strides:
            self._multiply_run([call.a.at(row * tile.strides[0]) for row in range(tile.rows)])
        else:
            with f.loop(0, call.runs) as run:
                table = call.a.at(run * call.table_pitch, POINTER)
                starts = (f.load(table.at(row, POINTER), POINTER) for row in range(tile.rows))
                self._multiply_run([start.at(call.skip, self.word) for start in starts])
        for place, total in self.sums.items():
            f.store(self._address_in_c(*place), total.get())
        return f

    def _address_in_c(self, row: int, column: int) -> Value:
        return self.call.c.at(row * self.tile.pitch + column * self.lanes, self.word)

    def _multiply_run(self, rows: list[Value]) -> None:
        """Adds one run of the depth to the sums. `rows` holds the run's address in each row."""
        for first, end, header in self.weights.groups(self.call.depth):
            unrolled_end = end & -UNROLL
            with self.f.loop(first, unrolled_end, UNROLL) as k:
                self._multiply_steps(rows, k, UNROLL, header)
            with self.f.loop(unrolled_end, end) as k:
                self._multiply_steps(rows, k, 1, header)

    def _multiply_steps(self, rows: list[Value], k: Value, count: int, header: Header) -> None:
        """Emits `count` steps from step `k` on, with the prefetches spread between them."""
        hops = iter(self.hops)
        together = min(max(self.tile.headroom, 1), count)  # steps that share one 16-bit sum
        for first in range(0, count, together):
            held = {}
            for step in range(first, first + together):
                if count == UNROLL:
                    self._prefetch_for_later_call(step, hops)
                held[step] = self.weights.read(step, header, self.held)
                self._prefetch_own_weights(step)
            for row, address in enumerate(rows):
                self._update_row(row, address, k, held, header)
        self.weights.advance(count)

    def _update_row(
        self, row: int, address: Value, k: Value, held: dict[int, list[Value]], header: Header
    ) -> None:
        """Adds to one row's sums. `held` has B's first vectors for some steps, counted from `k`."""
        f, tile = self.f, self.tile
        stride = tile.strides[1] if tile.strides else 1
        broadcasts = {
            step: f.value(
                f.load(address.at((k + step) * stride, self.word), self.word), self.vector
            )
            for step in held
        }
        for column in range(tile.vectors):
            total = self.sums[row, column]
            factors = []
            for step, vectors in held.items():
                is_held = column < len(vectors)
                right = vectors[column] if is_held else self.weights.operand(step, header, column)
                factors += [broadcasts[step], right]
            total.set(f.dot(total.get(), factors, tile.kernel))

    def _prefetch_hops(self, step: Value, depth: Value, runs: Value) -> list[Value]:
        """Returns the bytes from each prefetch of an unrolled iteration to the next.

        The memory to fetch is cut into equal streams. The prefetches visit the streams in turn,
        and then hop back to one `step` further along the first.
        """
        prefetches = self.tile.prefetches
        streams = max(n for n in range(1, _MOST_STREAMS + 1) if prefetches % n == 0)
        per_stream = prefetches // streams
        stream_bytes = step * per_stream * (depth / UNROLL * runs)
        return ([stream_bytes] * (streams - 1) + [step - stream_bytes * (streams - 1)]) * per_stream

    def _prefetch_for_later_call(self, step: int, hops: Iterator[Value]) -> None:
        """Emits one step's share of the prefetches into the L2 cache."""
        for _ in range(step, self.tile.prefetches, UNROLL):
            self.f.prefetch(self.next_prefetch.get(), level=2)
            self.next_prefetch.set(self.next_prefetch.get().at(next(hops), U8))

    def _prefetch_own_weights(self, step: int) -> None:
        """Brings the weights that this call is about to reach into the L1 cache."""
        has_spare_loads = self.held == self.tile.vectors
        if self.tile.prefetches and self.tile.rows > _MEMORY_BOUND_ROWS and has_spare_loads:
            start = step * self.packing.step_bytes
            first_line = start + -start % CACHE_LINE
            for line in range(first_line, start + self.packing.step_bytes, CACHE_LINE):
                self.f.prefetch(self.weights.position.get().at(line + _LOOKAHEAD, U8), level=1)
