"""Packs blocks of both operands into the order in which a matrix engine's registers load them.

A block is a header and then *chunks*, each of which has the depth of one instruction. The last is
filled up with zeros. With `side` words in a row of a register, a chunk is laid out as

    [part, row of the tile, side words]        on the left
    [part, side steps, column of the panel]    on the right, for AMX
    [column of the panel, side words]          on the right, for Arm

Narrow numbers have one part, and keep their words. A chunk of float32 numbers has 2 * side steps,
and word n of a part pairs steps n and n + side. Both operands pair alike, and this way neither has
to move a number across lanes.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, ceil_div
from kernweave.kernels.cpu.engine.splitting import Splitter, parts_in
from kernweave.kernels.cpu.row_products import first_lanes
from kernweave.kernels.cpu.widening import PanelReader
from kernweave.kernels.emitter import aligned
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, I32, I64, POINTER, U8, Function, Value
from kernweave.machine.micro_kernels import MatrixKernel
from kernweave.machine.target import Target

HEADER = 16  # words before the first chunk; a split block keeps its range there


@dataclass(frozen=True)
class LeftBlock:
    """The packed rows of one tile, for one block of the depth."""

    kernel: MatrixKernel

    @property
    def part_words(self) -> int:
        return self.kernel.rows * self.kernel.side

    @property
    def chunk_words(self) -> int:
        return self.kernel.parts * self.part_words

    def bytes_for(self, steps: Dim) -> Dim:
        return aligned(4 * (HEADER + ceil_div(steps, self.kernel.chunk) * self.chunk_words))

    def packer(self, target: Target) -> Function:
        """Builds `pack(into, line, rows, table, table pitch, skip, runs, steps in a run)`.

        The table is a register tile's. Runs that do not end with a chunk are joined in `line`.
        Rows past the last are left as they are, since they reach only their own sums.
        """
        f, kernel = Function("pack_rows", [POINTER, POINTER, I64, POINTER, *[I64] * 4]), self.kernel
        into, line, rows, table, pitch, skip, runs, length = f.parameters
        lanes = min(kernel.side, target.lanes)
        splitter = Splitter(f, lanes, kernel.parts) if kernel.parts > 1 else None
        is_whole = (length % kernel.chunk).eq(0)

        def start_of(row: Value, run: Value) -> Value:
            return f.load(table.at(run * pitch + row, POINTER), POINTER).at(skip)

        with f.loop(0, rows) as row:
            with f.when(~is_whole):
                with f.loop(0, runs) as run:
                    _copy_words(line.at(run * length), start_of(row, run), length, target.lanes)
                f.store(line.at(runs * length), f.value(0, I32.of(kernel.chunk)))
            place = f.variable(into.at(HEADER + row * kernel.side))
            with f.loop(0, f.select(is_whole, runs, 1)) as run:
                source = f.select(is_whole, start_of(row, run), line)
                with f.loop(0, f.select(is_whole, length, runs * length), kernel.chunk) as step:
                    for first in range(0, kernel.side, lanes):
                        places = range(first, kernel.chunk, kernel.side)
                        read = [f.load(source.at(step + n), F32.of(lanes)) for n in places]
                        for part, words in enumerate(splitter.words(*read) if splitter else read):
                            f.store(place.get().at(part * self.part_words + first), words)
                    place.set(place.get().at(self.chunk_words))
        if splitter:
            splitter.store_range(into)
        return f


def _copy_words(to: Value, source: Value, count: Value, lanes: int) -> None:
    """Copies some words. It reads none beyond them, but may write up to a vector more."""
    f, whole = to.function, count & -lanes
    with f.loop(0, whole, lanes) as n:
        f.store(to.at(n), f.load(source.at(n), I32.of(lanes)))
    with f.when(whole < count):
        rest = f.load(source.at(whole), I32.of(lanes), first_lanes(count - whole, lanes))
        f.store(to.at(whole), rest)


@dataclass(frozen=True)
class RightBlock:
    """One block of a panel, packed from the layout that the register tile reads."""

    kernel: MatrixKernel
    source: Packing  # has no headers, and may be wider than the panel

    @property
    def parts(self) -> int:
        return min(self.kernel.parts, parts_in(self.source))

    @property
    def part_words(self) -> int:
        return self.kernel.columns * self.kernel.side

    @property
    def chunk_words(self) -> int:
        return self.parts * self.part_words

    @property
    def is_like_source(self) -> bool:
        """Whether whole chunks of the source need no packing."""
        kernel, source = self.kernel, self.source
        is_plain = source == source.widened and source.width == kernel.columns
        return is_plain and kernel.parts == 1 and not kernel.right_by_columns

    def bytes_for(self, steps: Dim) -> Dim:
        return aligned(4 * (HEADER + ceil_div(steps, self.kernel.chunk) * self.chunk_words))

    def packer(self, target: Target) -> Function:
        """Builds `pack(into, source, steps)`."""
        f, kernel, lanes = (
            Function("pack_panel", [POINTER, POINTER, I64]),
            self.kernel,
            target.lanes,
        )
        into, source, steps = f.parameters
        splitter = Splitter(f, lanes, self.parts) if kernel.parts > 1 else None
        vectors = kernel.columns // lanes

        def read(step: Value, may_be_past: bool) -> list[Value]:
            within = f.min(step, steps - 1) if may_be_past else step
            start = source.at(within * self.source.step_bytes, U8)
            found = PanelReader(self.source, target, start, vectors).read(0, [{}] * vectors)
            return [f.select(step < steps, x, 0) for x in found] if may_be_past else found

        def pack_chunk(first: Value, is_last: bool) -> None:
            chunk = into.at(HEADER + first / kernel.chunk * self.chunk_words)
            if kernel.right_by_columns:
                picks = [lane + step * lanes for lane in range(lanes) for step in (0, 1)]
                pairs = zip(read(first, is_last), read(first + 1, is_last), strict=True)
                for n, (early, late) in enumerate(pairs):
                    f.store(chunk.at(2 * n * lanes), f.shuffle(early, late, picks))
                return
            with f.loop(0, kernel.side) as row:
                rows = [read(first + row + n, is_last) for n in range(0, kernel.chunk, kernel.side)]
                for n, column in enumerate(zip(*rows, strict=True)):
                    for part, words in enumerate(splitter.words(*column) if splitter else column):
                        offset = part * self.part_words + n * lanes
                        f.store(chunk.at(row * kernel.columns + offset), words)

        whole = steps & -kernel.chunk
        with f.loop(0, whole, kernel.chunk) as first:
            pack_chunk(first, is_last=False)
        with f.when(whole < steps):
            pack_chunk(whole, is_last=True)
        if splitter:
            splitter.store_range(into)
        return f
