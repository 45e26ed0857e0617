"""Merges the softmaxes over several stretches of keys into the softmax over them all.

A *record* holds one query's result over some keys: its weighted sum of values, padded to whole
vectors, and then a vector that begins with its peak score and its total weight. Scores are in
powers of 2, and weights are relative to the peak.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim, Shape
from kernweave.ir.graph import Node
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Value
from kernweave.loopir.math import exp2_of_negative, fma, softmax_shift

LOG2_E = 1 / math.log(2)


class Records:
    """Works on the records of queries that have `features` values. A record has `pitch` words."""

    def __init__(self, e: Emitter, features: int) -> None:
        self._e, self._f, self._features, self._lanes = e, e.f, features, e.indices.lanes
        self._vector, self._padded = F32.of(self._lanes), features + -features % self._lanes
        self.pitch = self._padded + self._lanes

    def peak_at(self, record: Value) -> Value:
        return record.at(self._padded)

    def total_at(self, record: Value) -> Value:
        return record.at(self._padded + 1)

    def start(self, record: Value, sinks: Node | None, head: Dim) -> None:
        """Makes the record of no keys, which holds only the head's sink if there is one."""
        f = self._f
        with f.loop(0, self._padded, self._lanes) as n:
            f.store(record.at(n), f.value(0.0, self._vector))
        peak = -math.inf if sinks is None else self._e.read(sinks, (head,)) * LOG2_E
        f.store(self.peak_at(record), f.value(peak, F32))
        f.store(self.total_at(record), f.value(float(sinks is not None), F32))

    def copy(self, record: Value, source: Value) -> None:
        with self._f.loop(0, self.pitch, self._lanes) as n:
            self._f.store(record.at(n), self._f.load(source.at(n), self._vector))

    def merge(self, record: Value, later: Value) -> None:
        """Adds a later stretch to a record. If the later total is 0, nothing else of it is read."""
        f, vector = self._f, self._vector
        with f.when((later_total := f.load(self.total_at(later), F32)).ne(0.0)):
            peaks = [f.load(self.peak_at(x), F32) for x in (record, later)]
            f.store(self.peak_at(record), peak := f.max(*peaks))
            gaps = (f.value(x - softmax_shift(peak), vector) for x in peaks)
            fade, weight = (exp2_of_negative(gap, self._e.target) for gap in gaps)
            total = fma(weight, later_total, fade * f.load(self.total_at(record), F32))
            f.store(self.total_at(record), f.shuffle(total, total, [0]))
            with f.loop(0, self._padded, self._lanes) as n:
                earlier = fade * f.load(record.at(n), vector)
                f.store(record.at(n), fma(weight, f.load(later.at(n), vector), earlier))

    def finish(self, record: Value, index: Shape) -> None:
        """Divides the sums by the total, and runs the epilogue on the result."""
        f = self._f
        inverse = 1.0 / f.load(self.total_at(record), F32)

        def store(feature: Dim, number: Value, _: int) -> None:
            sums = f.load(record.at(number * self._lanes), self._vector)
            self._e.epilogue((*index, feature), sums * inverse)

        self._e.indices.sweep(self._features, store)
