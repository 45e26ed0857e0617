"""Multiplies some rows of attention weights by a stretch of cached values, and adds up the results.

With few rows, as in decoding, the values are read where the cache holds them. With many, as in
prefill, it pays to widen them into scratch once and use the register tile.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.kernels.cpu.attention.cached_rows import CachedRows, RowAddress
from kernweave.kernels.cpu.attention.key_scores import KeyScores
from kernweave.kernels.cpu.even_splits import each_case, even_sizes
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.schedule import tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Operand, Value
from kernweave.loopir.math import fma


class ValueSums:
    """Holds a sum of values for each row of a `KeyScores`, whose scores have become weights.

    The rows of sums lie `pitch` apart.
    """

    def __init__(self, e: Emitter, v: Node, weights: KeyScores, pitch: int) -> None:
        self._e, self._weights, self._lanes = e, weights, e.indices.lanes
        self.values, self.pitch = CachedRows(e, v, weights.features), pitch
        self._sums = e.scratch(weights.most_rows * self.pitch * 4)

    def at(self, row: Operand, feature: Operand) -> Value:
        return self._sums.at(row * self.pitch + feature)

    def compute(
        self, values: RowAddress, count: Value, rows: Value, prefetched: RowAddress
    ) -> None:
        """Computes sums = weights @ values. With few rows, it fetches `count` other rows too."""
        for is_few in self._weights.few_or_many(rows):
            if is_few:
                self._add_in_place(values, count, rows, prefetched)
            else:
                self._add_tiles(self._widened(values, count), count, rows)

    def _add_in_place(
        self, values: RowAddress, count: Value, rows: Value, prefetched: RowAddress
    ) -> None:
        f, weights, registers = self._e.f, self._weights, self._e.target.registers
        highest = max(even_sizes(weights.heads, 6))
        vectors = weights.padded // self._lanes
        width = max(n for n in range(1, 9) if vectors % n == 0 and highest * n <= registers - 4)
        with f.loop(0, rows, highest) as top, f.loop(0, vectors // width) as strip:
            for height in each_case(f.min(rows - top, highest), weights.few_heights(highest)):
                self._add_strip(values, count, (top, height), (strip, width), prefetched)

    def _add_strip(
        self,
        values: RowAddress,
        count: Value,
        rows: tuple[Value, int],
        columns: tuple[Value, int],
        prefetched: RowAddress,
    ) -> None:
        """Computes a few rows' sums in one strip of vectors. Both pairs are a start and a size."""
        e, f, lanes, vector = self._e, self._e.f, self._lanes, F32.of(self._lanes)
        (top, height), (strip, width) = rows, columns
        strips = self._weights.padded // lanes // width
        places = {
            (row, n): self.at(top + row, (strip * width + n) * lanes)
            for row in range(height)
            for n in range(width)
        }
        sums = {index: f.variable(0.0, vector) for index in places}
        with f.loop(0, count) as key:
            turn = strip * count + key  # The strips share the prefetches, in the order of memory.
            self.values.prefetch(prefetched(turn / strips), turn % strips, strips)
            address = values(key)
            factors = [f.load(self._weights.at(top + row, key), F32) for row in range(height)]
            for n in range(width):
                with e.indices.vector(strip * width + n, self.values.features, n == width - 1):
                    numbers = self.values.vector(address, strip * width + n)
                for row, factor in enumerate(factors):
                    sums[row, n].set(fma(numbers, factor, sums[row, n].get()))
        for index, place in places.items():
            f.store(place, sums[index].get())

    def _widened(self, values: RowAddress, count: Value) -> Value:
        """Copies the values from the cache into scratch as float32, and returns that."""
        e, f = self._e, self._e.f
        staged = e.scratch(self._weights.block * self.pitch * 4)
        with f.loop(0, count) as key:
            address = values(key)

            def widen(_: Dim, number: Value, __: int) -> None:
                place = staged.at(key * self.pitch + number * self._lanes)
                f.store(place, self.values.vector(address, number))

            e.indices.sweep(self.values.features, widen)
        return staged

    def _add_tiles(self, staged: Value, count: Value, rows: Value) -> None:
        e, f, lanes, weights = self._e, self._e.f, self._lanes, self._weights
        shape, vectors = tile_shapes(e.target)[0], weights.padded // lanes
        widths = (min(vectors, shape.vectors), vectors % shape.vectors)
        heights = range(shape.rows // 2, shape.rows + 1)
        with f.loop(0, vectors, shape.vectors) as first:

            def call_at(top: Value) -> TileCall:
                sums = self.at(top, first * lanes)
                return TileCall(weights.at(top, 0), staged.at(first * lanes), sums, count, 0)

            width, strides = f.min(vectors - first, shape.vectors), (weights.pitch, 1)
            run_tiles(e.context, (rows, heights), (width, widths), self.pitch, strides, call_at)
