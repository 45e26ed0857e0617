"""Multiplies some rows of attention weights by a stretch of cached values.

With few rows, as in decoding, the values are read where the cache holds them. With many, as in
prefill, it pays to widen them into scratch once and use the register tile. Both add the keys in
their order, so they give the same bits.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.ir.ops.caches import row_bytes
from kernweave.kernels.cpu.attention.cached_rows import Ahead, CachedRows, Listed
from kernweave.kernels.cpu.attention.key_scores import KeyScores, Stretch
from kernweave.kernels.cpu.attention.low_tile import MOST_ROWS, LowTile
from kernweave.kernels.cpu.even_splits import each_case
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.schedule import tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import Operand, Value

_HELD_BYTES = 8192  # of values that several passes read, so that they stay in the L1 cache


class ValueSums:
    """Holds a sum of values for each row of a `KeyScores`, whose scores have become weights.

    The rows of sums lie `pitch` apart.
    """

    def __init__(self, e: Emitter, v: Node, weights: KeyScores, pitch: int) -> None:
        self._e, self._weights, self._lanes, self._pitch = e, weights, e.indices.lanes, pitch
        self._values = CachedRows.of(e, v, weights.features)
        self._held = max(_HELD_BYTES // row_bytes(v), 16)
        self._sums = e.scratch(weights.most_rows * pitch * 4)

    def at(self, row: Operand, feature: Operand) -> Value:
        return self._sums.at(row * self._pitch + feature)

    def compute(self, values: Listed, stretch: Stretch, prefetched: Ahead) -> None:
        """Computes sums = weights @ values. With few rows, it fetches as many other rows."""
        count, rows, _ = stretch
        for is_few in self._weights.few_or_many(rows):
            if is_few:
                self._in_place(values, count, rows, prefetched)
            else:
                self._by_tiles(self._widened(values, count), stretch)

    def _in_place(self, values: Listed, count: Value, rows: Value, prefetched: Ahead) -> None:
        e, f, weights = self._e, self._e.f, self._weights
        heights = weights.heights(MOST_ROWS, is_few=True)
        waits = weights.heads <= MOST_ROWS  # for memory, since one tile takes all of a token's rows
        with f.loop(0, count, self._held) as key, f.loop(0, rows, max(heights)) as top:
            depth = (key, f.min(key + self._held, count))
            for height in each_case(f.min(rows - top, max(heights)), heights):
                tile = LowTile(height, self._values.format, weights.pitch, self._pitch, True, waits)
                tile.run(e, weights.at(top, 0), values, self.at(top, 0), depth, prefetched)

    def _widened(self, values: Listed, count: Value) -> Value:
        """Copies the values from the cache into scratch as float32, and returns that."""
        e, f = self._e, self._e.f
        staged = e.scratch(self._weights.block * self._pitch * 4)
        with f.loop(0, count) as key:
            address = values.row(key)

            def widen(_: Dim, number: Value, __: int) -> None:
                place = staged.at(key * self._pitch + number * self._lanes)
                f.store(place, self._values.vector(address, number))

            e.indices.sweep(self._weights.features, widen)
        return staged

    def _by_tiles(self, staged: Value, stretch: Stretch) -> None:
        e, f, lanes, weights = self._e, self._e.f, self._lanes, self._weights
        shape, vectors = tile_shapes(e.target)[0], weights.padded // lanes
        widths = (min(vectors, shape.vectors), vectors % shape.vectors)
        heights = range(shape.rows // 2, shape.rows + 1)
        with f.loop(0, vectors, shape.vectors) as first:

            def call_at(top: Value) -> TileCall:
                sums, depth = self.at(top, first * lanes), weights.needed(stretch, top + shape.rows)
                return TileCall(weights.at(top, 0), staged.at(first * lanes), sums, depth, 0)

            width, strides = f.min(vectors - first, shape.vectors), (weights.pitch, 1)
            run_tiles(
                e.context, (stretch.rows, heights), (width, widths), self._pitch, strides, call_at
            )
