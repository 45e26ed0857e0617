"""Reads a panel of weights one unit at a time, either as it is packed or after it is unpacked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from functools import reduce
from operator import or_

from kernweave.ir.dtypes import INT8, UINT8
from kernweave.ir.graph import DType
from kernweave.ir.panels import UNIT_WORDS, PanelLayout
from kernweave.kernels import elementwise
from kernweave.loopir.function import F32, I32, I64, U8, Operand, Value
from kernweave.machine.target import Target
from kernweave.passes.precision.block_arithmetic import WeightBytes, byte_kernel, rounding_for

_EACH_BYTE = 0x01010101


class PanelReader(ABC):
    """Gives vectors of the current unit. A weight is `(byte - centre) * scale + addend`."""

    def __init__(self, layout: PanelLayout, target: Target, panel: Value) -> None:
        self.layout, self.target, self.panel, self.f = layout, target, panel, panel.function
        self.lanes, self.vectors = target.lanes, range(layout.width // target.lanes)
        self.has_addends = bool(rounding_for(layout, byte_kernel(target)).sums)

    @abstractmethod
    def word(self, number: int, vector: int) -> Value: ...

    @abstractmethod
    def scale(self, piece: int, vector: int) -> Value: ...

    @abstractmethod
    def addend(self, piece: int, vector: int) -> Value: ...


class PackedReader(PanelReader):
    """Reads a panel as it is stored. With a `column`, its vectors are that column's scalars."""

    def __init__(
        self, layout: PanelLayout, target: Target, panel: Value, column: Value | None = None
    ) -> None:
        super().__init__(layout, target, panel)
        self._column: Operand = 0
        if column is not None:
            self._column, self.lanes = column, 1
        self.bytes = WeightBytes.of(layout, byte_kernel(target))
        self._span = self._unit = panel

    def each_unit(self, count: Value) -> Iterator[Value]:
        """Loops over `count` units, and yields each one's number."""
        f, layout = self.f, self.layout
        # LLVM simplifies no address across a loop of one turn.
        within = f.loop(0, layout.units) if layout.units > 1 else nullcontext(f.value(0, I64))
        with f.loop(0, count / layout.units) as span, within as unit:
            self._span = self.panel.at(span * layout.span_bytes, U8)
            self._unit = self._span.at(unit * layout.unit_bytes + layout.header_bytes, U8)
            yield span * layout.units + unit

    def each_panel(self, count: Value, pitch: Value) -> Iterator[Value]:
        """Loops over the current unit of `count` panels, which lie `pitch` bytes apart."""
        starts = self._span, self._unit
        with self.f.loop(0, count) as number:
            self._span, self._unit = (start.at(number * pitch, U8) for start in starts)
            yield number

    def word(self, number: int, vector: int) -> Value:
        f, layout, parts = self.f, self.layout, []
        for word, shift, bits, place in layout.fields(number):
            start = layout.codes_start + 4 * (
                word * layout.width + vector * self.lanes + self._column
            )
            x = f.load(self._unit.at(start, U8), I32.of(self.lanes))
            x = x >> shift - place if shift > place else x << place - shift if shift < place else x
            parts.append(x if bits == 8 else x & _EACH_BYTE * ((1 << bits) - 1) << place)
        codes = reduce(or_, parts)
        if self.bytes.table:
            codes = f.value(codes, I32.of(self.target.lanes))
            found = f.emit("look_up", codes.type, codes, detail=self.bytes.table)
            return found if self.lanes > 1 else f.shuffle(found, found, [0])
        return codes ^ -0x7F7F7F80 if self.bytes.flips else codes

    def _floats(self, start: Value, dtype: DType, row: int, vector: int) -> Value:
        stored = elementwise.memory_type(dtype)
        place = start.at(row * self.layout.width + vector * self.lanes + self._column, stored)
        raw = self.f.load(place, stored.of(self.lanes))
        return elementwise.from_memory(raw, dtype, self.target).to(F32)

    def _span_scale(self, piece: int, vector: int) -> Value:
        return self._floats(self._span, self.layout.scales, piece % self.layout.span_scales, vector)

    def scale(self, piece: int, vector: int) -> Value:
        scale = self._span_scale(piece, vector)
        if not self.layout.has_steps:
            return scale
        return scale * self._floats(self._unit, INT8, piece, vector)

    def addend(self, piece: int, vector: int) -> Value:
        layout, excess = self.layout, self.bytes.excess
        if layout.minima is None:
            return self.scale(piece, vector) * excess
        start = self._span.at(layout.minima_start, U8)
        minimum = self._floats(start, layout.minima, piece % layout.span_scales, vector)
        if layout.minima == UINT8:
            minimum = minimum * self._span_scale(piece, vector)
        if layout.has_steps:
            minimum = minimum * self._floats(self._unit, UINT8, layout.pieces + piece, vector)
        return self.scale(piece, vector) * excess - minimum if excess else -0.0 - minimum


class UnpackedReader(PanelReader):
    """Reads a panel that has a byte for each weight, and float32 scales and addends."""

    def __init__(self, layout: PanelLayout, target: Target, panel: Value) -> None:
        super().__init__(layout, target, panel)
        self.unit_bytes = 4 * layout.width * (UNIT_WORDS + layout.pieces * (1 + self.has_addends))
        self._unit = panel

    def move_to(self, unit: Value) -> None:
        self._unit = self.panel.at(unit * self.unit_bytes, U8)

    def each_unit(self, count: Value) -> Iterator[Value]:
        with self.f.loop(0, count) as unit:
            self.move_to(unit)
            yield unit

    def place(self, row: int, vector: int) -> Value:
        """Returns a vector's address. The words come first, then the scales, then the addends."""
        return self._unit.at(row * self.layout.width + vector * self.lanes)

    def word(self, number: int, vector: int) -> Value:
        return self.f.load(self.place(number, vector), I32.of(self.lanes))

    def scale(self, piece: int, vector: int) -> Value:
        return self.f.load(self.place(UNIT_WORDS + piece, vector), F32.of(self.lanes))

    def addend(self, piece: int, vector: int) -> Value:
        return self.scale(self.layout.pieces + piece, vector)

    def fill(self, packed: PackedReader, count: Value) -> None:
        """Unpacks a panel of `count` units into this one."""
        pieces = range(self.layout.pieces)
        for unit in packed.each_unit(count):
            self.move_to(unit)
            for vector in self.vectors:
                rows = [packed.word(number, vector) for number in range(UNIT_WORDS)]
                rows += [packed.scale(piece, vector) for piece in pieces]
                rows += [packed.addend(piece, vector) for piece in pieces if self.has_addends]
                for number, row in enumerate(rows):
                    self.f.store(self.place(number, vector), row)
