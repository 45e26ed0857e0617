"""Rounds a recurrent layer's state to 8-bit codes, for a product with int8 weights.

Each row gets its own scale and zero point, so its result does not depend on the rest of the batch.
Every task that works on a step makes its own copy of the codes, which is cheaper than sharing them.
"""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.contract.symbolic import Shape
from kernweave.ir.dtypes import INT8, UINT8
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.product.recurrence_layout import Layout
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I32, Value

# A row's record holds its scale, what was added to its centred codes, and their sum.
_SCALE, _OFFSET, _TOTAL, _RECORD_WORDS = range(4)


class StateCodes:
    """The codes of a chain's rows, in scratch. `start` has the same pitch as the state."""

    def __init__(self, e: Emitter, layout: Layout) -> None:
        self._e, self._layout = e, layout
        self.start = e.scratch(4 * layout.most_rows * layout.pitch)
        self._records = e.scratch(4 * layout.most_rows * _RECORD_WORDS)

    def _each_vector(self, row: Value) -> Iterator[tuple[Value, Value]]:
        """Yields the first column and the values of each vector of a row. Padding reads as 0."""
        f, indices, layout = self._e.f, self._e.indices, self._layout
        with f.loop(0, layout.hidden_vectors) as number, indices.vector(number, layout.hidden):
            first = number * layout.lanes
            yield first, f.load(row.at(first), F32.of(layout.lanes), indices.mask)

    def _rounded(self, x: Value) -> Value:
        return elementwise.apply("round", self._e.target, x)

    def _scale_and_zero(self, row: Value) -> tuple[Value, Value]:
        f = self._e.f
        low, high, nan = (f.variable(0.0, F32.of(self._layout.lanes)) for _ in range(3))
        for _, values in self._each_vector(row):
            low.set(f.min(low.get(), values))
            high.set(f.max(high.get(), values))
            nan.set(f.select(values.ne(values), values, nan.get()))
        least = f.across(low.get(), f.min)
        span = f.across(high.get(), f.max) - least + f.across(nan.get(), Value.__add__)
        scale = f.select(span.eq(0.0), 1.0, span / 255.0)
        return scale, f.min(f.max(0.0, self._rounded((0.0 - least) / scale)), 255.0)

    def make(self, state: Value, rows: Value) -> None:
        """Rounds some rows of the state, and stores them as the micro-kernel takes them."""
        f, layout, left = self._e.f, self._layout, self._layout.kernel.left
        stored = elementwise.memory_type(left)
        with f.loop(0, rows) as number:
            row, codes = (x.at(number * layout.pitch) for x in (state, self.start))
            scale, zero = self._scale_and_zero(row)
            offsets = {UINT8: zero.to(I32), INT8: zero.to(I32) - 128}
            offset, total = offsets.get(left, f.value(0, I32)), f.variable(0, I32.of(layout.lanes))
            for first, values in self._each_vector(row):
                steps = f.min(f.max(0.0 - zero, self._rounded(values / scale)), 255.0 - zero)
                total.set(total.get() + steps.to(I32))
                f.store(codes.at(first, stored), (steps.to(I32) + offset).to(stored))
            record = self._records.at(number * _RECORD_WORDS)
            f.store(record.at(_SCALE), scale)
            f.store(record.at(_OFFSET), offset)
            f.store(record.at(_TOTAL), f.across(total.get(), Value.__add__))

    def product(self, sums: Value, row: Value, column: Shape) -> Value:
        """Turns a vector of integer sums into floats. `column` is its index in the op's factors."""
        f, record = self._e.f, self._records.at(row * _RECORD_WORDS)
        scale, zero, column_total = (self._e.read(x, column) for x in self._layout.factors)
        offset, row_total = (f.load(record.at(word), I32) for word in (_OFFSET, _TOTAL))
        exact = f.load(sums, I32.of(self._layout.lanes)) - offset * column_total - row_total * zero
        return exact.to(F32) * (f.load(record.at(_SCALE), F32) * scale)
