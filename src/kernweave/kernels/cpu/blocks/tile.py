"""The inner loops, which all layers of one format share: a register tile, and a panel's unpacking.

A tile adds up each piece of the depth in integers, and adds the scaled sums to float32 totals. Its
arithmetic is the same for every height and for both readers, so a row's result does not depend on
the other rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.ir.panels import UNIT_WORDS, PanelLayout
from kernweave.kernels.cpu.blocks.reading import PackedReader, PanelReader, UnpackedReader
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


class _TileGenerator:
    """Builds `tile(rows, panel, units, totals, ahead)`. `rows` is a table of rounded rows.

    A tile on an unpacked panel also prefetches a line from `ahead` for each unit.
    """

    def __init__(self, tile: BlockTile, target: Target) -> None:
        self.tile, self.lanes, self.kernel = tile, target.lanes, byte_kernel(target)
        self.rounding = rounding_for(tile.layout, self.kernel)
        self.f = Function("tile", [POINTER, POINTER, I64, POINTER, POINTER])
        reader = UnpackedReader if tile.is_unpacked else PackedReader
        self.reader: PanelReader = reader(tile.layout, target, self.f.parameters[1])
        # The totals are used only once for each piece, so they are the ones to leave in memory.
        self.holds_totals = 2 * tile.height * len(self.reader.vectors) + 8 <= target.registers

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
            words = [self.reader.word(number, vector) for vector in self.reader.vectors]
            for row, record in enumerate(records):
                if number == first and rounding.centre:
                    offset = self._spread(record, UNIT_WORDS + 1 + first // rounding.run)
                    sums[row] = [offset] * len(words)
                sums[row] = self._step(sums[row], words, self._spread(record, number))
        return sums

    def _piece(self, records: list[Value], piece: int, totals: list[list[Value]]) -> None:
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
        for record, row, places in zip(records, sums, totals, strict=True):
            scale = f.load(record.at(UNIT_WORDS), F32)
            for vector, place in enumerate(places):
                total = fma(row[vector].to(F32) * scales[vector], scale, f.load(place, vector_type))
                if addends:
                    row_sum = f.load(record.at(rounding.sums_start + piece), F32)
                    total = fma(addends[vector], row_sum, total)
                f.store(place, total)

    def generate(self) -> Function:
        f, tile, vector_type = self.f, self.tile, F32.of(self.lanes)
        table, _, units, results, ahead = f.parameters
        rows = [f.load(table.at(n, POINTER), POINTER) for n in range(tile.height)]
        places = [
            [results.at(n * tile.layout.width + x * self.lanes) for x in self.reader.vectors]
            for n in range(tile.height)
        ]
        totals = [[f.local(vector_type) if self.holds_totals else x for x in row] for row in places]
        for total in (x for row in totals for x in row):
            f.store(total, f.value(0.0, vector_type))
        for unit in self.reader.each_unit(units):
            if tile.is_unpacked:
                f.prefetch(ahead.at(unit * CACHE_LINE, U8), level=2)
            start = unit * self.rounding.words
            records = [row.at(start) for row in rows]
            for piece in range(tile.layout.pieces):
                self._piece(records, piece, totals)
        for row, row_totals in zip(places, totals, strict=True) if self.holds_totals else ():
            for place, total in zip(row, row_totals, strict=True):
                f.store(place, f.load(total, vector_type))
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
