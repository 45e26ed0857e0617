"""The inner loops, which all layers of one format share: a register tile, and a panel's unpacking.

A tile adds up each piece of the depth in integers, and adds the scaled sums to float32 totals. Its
arithmetic is the same for every height and for both readers, so a row's result does not depend on
the other rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import mul

from kernweave.ir.panels import UNIT_WORDS, PanelLayout
from kernweave.kernels.cpu.blocks.reading import PackedReader, UnpackedReader
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.kernels.emitter import Context
from kernweave.loopir.function import F32, I16, I32, I64, POINTER, U8, Function, Value
from kernweave.loopir.math import fma
from kernweave.machine.target import Target
from kernweave.passes.precision.block_arithmetic import byte_kernel, rounding_for


@dataclass(frozen=True)
class BlockTile:
    layout: PanelLayout
    height: int
    is_unpacked: bool
    prefetches: int  # cache lines for each unit


class _TileGenerator:
    """Builds `tile(rows, panel, units, totals, count, pitch)`. `rows` is a table of rounded rows.

    A tile without prefetches is the only one to read its weights, and waits for memory. It reads
    `count` packed panels side by side, `pitch` bytes apart, since the processor's prefetcher
    delivers several streams faster than one. Prefetch instructions only slow that down.

    Any other tile reads one panel. Its prefetches begin `pitch` bytes after that panel's start, and
    move on by `count` bytes with each unit.
    """

    def __init__(self, tile: BlockTile, target: Target) -> None:
        self.tile, self.lanes, self.kernel = tile, target.lanes, byte_kernel(target)
        self.rounding = rounding_for(tile.layout, self.kernel)
        self.f = Function("tile", [POINTER, POINTER, I64, POINTER, I64, I64])
        self._ahead = self.f.parameters[1]  # where the current unit's prefetches begin
        arguments = tile.layout, target, self.f.parameters[1]
        self.reader: PackedReader | UnpackedReader = (
            UnpackedReader(*arguments) if tile.is_unpacked else PackedReader(*arguments)
        )

    def _spread(self, record: Value, word: int) -> Value:
        return self.f.value(self.f.load(record.at(word), I32), I32.of(self.lanes))

    def _step(self, sums: list[Value], words: list[Value], codes: Value) -> list[Value]:
        """Adds the products of one word of a row to that row's sums, which may be none yet."""
        f, vector = self.f, codes.type
        if not self.rounding.halves:
            pairs = zip(sums or [f.value(0, vector)] * len(words), words, strict=True)
            return [f.dot(total, [word, codes], self.kernel) for total, word in pairs]
        # Zen 3 fills its pipes better when the multiplications come together, and then the sums.
        products = [f.emit("pinned", vector, f.emit("dot_halves", vector, x, codes)) for x in words]
        added = (x.regrouped(I16) + y.regrouped(I16) for x, y in zip(sums, products, strict=True))
        return [f.emit("pinned", vector, x.regrouped(I32)) for x in added] if sums else products

    def _run(self, records: list[Value], first: int) -> list[list[Value]]:
        """Returns the integer sums over one run of words, for each row and vector."""
        rounding, sums = self.rounding, [list[Value]() for _ in records]
        for number in range(first, first + rounding.run):
            for line in range(number, self.tile.prefetches, UNIT_WORDS):
                self.f.prefetch(self._ahead.at(line * CACHE_LINE, U8), level=1)
            words = [self.reader.word(number, vector) for vector in self.reader.vectors]
            for row, record in enumerate(records):
                if number == first and rounding.centre:
                    offset = self._spread(record, UNIT_WORDS + 1 + first // rounding.run)
                    sums[row] = [offset] * len(words)
                sums[row] = self._step(sums[row], words, self._spread(record, number))
        return sums

    def _settled(self, rows: list[list[Value]]) -> list[list[Value]]:
        """Keeps LLVM from starting on the next stage of any sum before all have had this one.

        A sum's own stages wait for each other, and would fill the processor's queues.
        """
        if not self.rounding.halves:
            return rows
        f, words = self.f, I32.of(self.lanes)
        return [[f.emit("pinned", words, x.bits_as(I32)).bits_as(x.type) for x in r] for r in rows]

    def _piece(self, records: list[Value], piece: int, totals: Value) -> None:
        """Adds a piece's scaled sums to the totals. Those stay in memory, to spare registers."""
        f, rounding, reader, vector_type = self.f, self.rounding, self.reader, F32.of(self.lanes)
        length = UNIT_WORDS // self.tile.layout.pieces
        sums: list[list[Value]] = []
        for first in range(piece * length, (piece + 1) * length, rounding.run):
            run = self._run(records, first)
            if rounding.halves:
                run = [[f.emit("add_halves", x.type, x) for x in row] for row in run]
            pairs = (zip(*rows, strict=True) for rows in zip(sums, run, strict=True))
            sums = [[x + y for x, y in row] for row in pairs] if sums else run
        scales = [reader.scale(piece, vector) for vector in reader.vectors]
        addends = [reader.addend(piece, vector) for vector in reader.vectors if rounding.sums]
        floats = [[x.to(F32) for x in row] for row in self._settled(sums)]
        scaled = [list(map(mul, row, scales)) for row in self._settled(floats)]
        for number, (record, row) in enumerate(zip(records, self._settled(scaled), strict=True)):
            scale = f.load(record.at(UNIT_WORDS), F32)
            for vector in reader.vectors:
                place = totals.at(number * self.tile.layout.width + vector * self.lanes)
                total = fma(row[vector], scale, f.load(place, vector_type))
                if addends:
                    row_sum = f.load(record.at(rounding.sums_start + piece), F32)
                    total = fma(addends[vector], row_sum, total)
                f.store(place, total)

    def generate(self) -> Function:
        f, tile, reader = self.f, self.tile, self.reader
        table, panel, units, totals, count, pitch = f.parameters
        rows = [f.load(table.at(n, POINTER), POINTER) for n in range(tile.height)]
        size = tile.height * tile.layout.width
        with f.loop(0, 1 if tile.prefetches else count) as number:
            for place in range(0, size, self.lanes):
                f.store(totals.at(number * size + place), f.value(0.0, F32.of(self.lanes)))
        for unit in reader.each_unit(units):
            start = unit * self.rounding.words
            records = [row.at(start) for row in rows]
            if isinstance(reader, PackedReader) and not tile.prefetches:
                each_totals = (totals.at(n * size) for n in reader.each_panel(count, pitch))
            else:
                self._ahead = panel.at(pitch + unit * count, U8)
                each_totals = (totals for _ in range(1))
            for own_totals in each_totals:
                for piece in range(tile.layout.pieces):
                    self._piece(records, piece, own_totals)
        return f


def tile_function(context: Context, tile: BlockTile) -> Function:
    if tile not in context.helpers:
        context.helpers[tile] = _TileGenerator(tile, context.target).generate()
    return context.helpers[tile]


def unpacking_function(context: Context, layout: PanelLayout) -> Function:
    """Returns `unpack(panel, units, unpacked)`."""
    if (key := ("unpack", layout)) not in context.helpers:
        f = context.helpers[key] = Function("unpack", [POINTER, I64, POINTER])
        panel, units, unpacked = f.parameters
        packed = PackedReader(layout, context.target, panel)
        UnpackedReader(layout, context.target, unpacked).fill(packed, units)
    return context.helpers[key]
