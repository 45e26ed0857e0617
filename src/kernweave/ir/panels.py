"""The two layouts of a product of block-quantised weights: packed weights, and rounded rows.

Both cut the depth into *units* of 32 numbers, which are eight words of four bytes. A *piece* is a
unit, or half of one if the weights' blocks are that short.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernweave.ir.dtypes import INT8, UINT8
from kernweave.ir.graph import FLOAT32, DType

UNIT, UNIT_WORDS = 32, 8
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
LEAST_PEAK = 1e-30  # keeps the reciprocal of a scale finite


class Field(NamedTuple):
    """Where some bits of four neighbouring codes lie: in each byte of one packed word."""

    word: int
    shift: int
    bits: int
    place: int  # of the lowest of those bits within a code


class PanelLayout(NamedTuple):
    """The bytes of `width` columns of weights, in the order in which a kernel reads them.

    A panel is a run of spans. A span has its scales, its minima, and then its units. A unit has its
    steps, its minimum steps, and then `bits` words of codes. Each of those numbers and words stands
    for a row of `width`, with one for each column. The terms are those of `BlockFormat`.
    """

    width: int
    bits: int
    zero: int
    table: tuple[int, ...] | None
    pieces: int  # in a unit
    units: int  # in a span
    span_scales: int  # 1, or one for each piece
    has_steps: bool
    scales: DType
    minima: DType | None

    @property
    def minima_start(self) -> int:
        return self.span_scales * self.width * self.scales.itemsize

    @property
    def header_bytes(self) -> int:
        each = 0 if self.minima is None else self.minima.itemsize
        return self.minima_start + self.span_scales * self.width * each

    @property
    def codes_start(self) -> int:
        return self.has_steps * (1 + (self.minima is not None)) * self.pieces * self.width

    @property
    def unit_bytes(self) -> int:
        return self.codes_start + 4 * self.bits * self.width

    @property
    def span_bytes(self) -> int:
        return self.header_bytes + self.units * self.unit_bytes

    def depth(self, panel_bytes: int) -> int:
        return panel_bytes // self.span_bytes * self.units * UNIT

    def fields(self, word: int) -> list[Field]:
        """Returns the parts of the codes that meet one of a unit's eight words."""
        fields, place = [], 0
        for bits in _PLANES[self.bits]:
            number, within = divmod(word, 8 // bits)
            fields.append(Field(place + number, within * bits, bits, place))
            place += bits
        return fields

    def weights(self, panels: np.ndarray) -> np.ndarray:
        """Decodes bytes [panels, bytes] to float64 [columns, depth]."""
        spans = panels.reshape(len(panels), -1, self.span_bytes)
        head = spans[:, :, None, : self.header_bytes]
        units = spans[..., self.header_bytes :].reshape(*spans.shape[:2], self.units, -1)

        def by_piece(data: np.ndarray, dtype: DType) -> np.ndarray:
            numbers = np.ascontiguousarray(data).view(dtype).astype(np.float64)
            return numbers.reshape(*data.shape[:3], -1, 1, self.width, 1)

        scales = by_piece(head[..., : self.minima_start], self.scales)
        minima = np.zeros(())
        if self.minima is not None:
            minima = by_piece(head[..., self.minima_start :], self.minima)
            minima = minima * scales if self.minima == UINT8 else minima
        if self.has_steps:
            count = self.pieces * self.width
            scales = scales * by_piece(units[..., :count], INT8)
            if self.minima is not None:
                minima = minima * by_piece(units[..., count : 2 * count], UINT8)
        words = units[..., self.codes_start :].reshape(*units.shape[:3], self.bits, self.width, 4)
        codes = np.zeros((*units.shape[:3], UNIT_WORDS, self.width, 4), UINT8)
        for number in range(UNIT_WORDS):
            for word, shift, bits, place in self.fields(number):
                codes[:, :, :, number] |= (words[:, :, :, word] >> shift & (1 << bits) - 1) << place
        levels = np.array(self.table or range(1 << self.bits)) - self.zero
        values = levels[codes].reshape(*units.shape[:3], self.pieces, -1, self.width, 4)
        by_column = np.moveaxis(values * scales - minima, -2, 1)
        return np.asarray(by_column.reshape(len(panels) * self.width, -1))


class Rounding(NamedTuple):
    """How a row of activations is rounded to bytes for one kind of weights and one instruction.

    Each unit becomes a record of 32-bit words: its codes, its scale, an *offset* for each run of
    `run` words, and the float sum of each of `sums` parts. An offset starts a run's integer sum. It
    is the sum of the run's codes times `-centre`, and so takes `centre` off the weights' bytes.

    An instruction that adds in 16 bits keeps two sums in a word, one for each pair of bytes. Then
    an offset has such `halves` too, and the scale is made large enough that neither can overflow.
    """

    run: int
    centre: int
    sums: int
    halves: bool = False
    most_in_pair: int = 0  # the largest sum of a pair of codes, or 0 if any will do
    most_in_half: int = 0  # the largest sum of magnitudes in one half of a run, or 0

    @property
    def sums_start(self) -> int:
        return UNIT_WORDS + 1 + (UNIT_WORDS // self.run if self.centre else 0)

    @property
    def words(self) -> int:
        return self.sums_start + self.sums

    def _by_half(self, x: np.ndarray) -> np.ndarray:
        """Adds up [units, words, 2] over each run, in the kernel's order."""
        runs = x.reshape(len(x), UNIT_WORDS // self.run, self.run, 2)
        while (half := runs.shape[2] // 2) >= 1:
            runs = runs[:, :, :half] + runs[:, :, half:]
        return runs[:, :, 0]

    def records(self, x: np.ndarray) -> np.ndarray:
        """Rounds float32 [units, 32], and returns int32 [units, words]."""
        pairs = x.reshape(len(x), UNIT_WORDS, 2, 2)
        peak = np.abs(x).max(1, initial=LEAST_PEAK)
        if self.most_in_pair:
            shrunk = np.abs(pairs.sum(3)) * np.float32(127 / self.most_in_pair)
            peak = np.maximum(peak, shrunk.max((1, 2)))
        if self.most_in_half:
            shrunk = self._by_half(np.abs(pairs).sum(3)) * np.float32(127 / self.most_in_half)
            peak = np.maximum(peak, shrunk.max((1, 2)))
        codes = np.rint(x * (np.float32(127) / peak)[:, None]).astype(INT8)
        scale = (peak * np.float32(1 / 127))[:, None]
        parts = [codes.view("i4"), scale.view("i4")]
        if self.centre:
            offsets = self._by_half(codes.reshape(pairs.shape).sum(3)) * -self.centre
            parts += [offsets.astype("i2").view("i4")[..., 0] if self.halves else offsets.sum(2)]
        if self.sums:
            sums = codes.reshape(len(x), self.sums, UNIT // self.sums).sum(2)
            parts += [(sums.astype(FLOAT32) * scale).view("i4")]
        return np.concatenate(parts, 1)

    def values(self, records: np.ndarray) -> np.ndarray:
        """Returns the float64 [..., depth] that records [..., units * words] stand for."""
        units = np.ascontiguousarray(records).reshape(-1, self.words)
        scale = units[:, UNIT_WORDS, None].view(FLOAT32).astype(np.float64)
        depth = records.shape[-1] // self.words * UNIT
        values = units[:, :UNIT_WORDS].view(INT8) * scale
        return np.asarray(values.reshape(*records.shape[:-1], depth))
