"""Multiplies a few tokens' queries by a block of cached keys, whose rows may lie anywhere.

Keys are read in the cache's own dtype. They are transposed into scratch, so that a register tile
can take them along the lanes. With few queries, it is quicker to run each dot product along the
features and then to sum it across the lanes, but that adds in another order.
"""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.contract.symbolic import Dim, estimate
from kernweave.ir.graph import Node
from kernweave.kernels.cpu.attention.cached_rows import CachedRows, RowAddress
from kernweave.kernels.cpu.attention.schedule import CachedSchedule
from kernweave.kernels.cpu.even_splits import each_case, even_sizes
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.row_products import either_way
from kernweave.kernels.cpu.schedule import tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Function, Operand, Value
from kernweave.loopir.math import fma
from kernweave.loopir.shuffles import transposed

_KEYS = 4  # that one pass over the features multiplies
_MANY_ROWS = 16  # from this many on, the keys are transposed


def _four_sums(f: Function, vectors: list[Value]) -> Value:
    """Returns a vector of four lanes that holds the sum of each of four vectors.

    The first steps stay within groups of four lanes, where shuffles are cheapest.
    """
    lanes = vectors[0].type.lanes

    def pair(a: Value, b: Value) -> Value:
        evens = [top + n for top in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]
        return f.shuffle(a, b, evens) + f.shuffle(a, b, [n + 1 for n in evens])

    sums = pair(pair(*vectors[:2]), pair(*vectors[2:]))
    while (half := sums.type.lanes // 2) >= 4:
        sums = f.shuffle(sums, sums, range(half)) + f.shuffle(sums, sums, range(half, 2 * half))
    return sums


class KeyScores:
    """Holds some queries in scratch, and scores blocks of keys against them.

    A row is one head of one token. Each has up to `block` scores, and the rows lie `pitch` apart.
    With `keeps_order`, a score has the same bits however many rows there are.
    """

    def __init__(
        self, e: Emitter, q: Node, k: Node, heads: int, plan: CachedSchedule, keeps_order: bool
    ) -> None:
        tokens, block = plan.tokens, plan.keys
        self._always_transposes = keeps_order and tokens > 1
        self._e, self._q, self.heads, self.block = e, q, heads, block
        self.most_rows, self._lanes = heads * tokens, e.indices.lanes
        self.features, self.pitch = estimate(q.shape[-1]), block + self._lanes
        self.keys = CachedRows(e, k, self.features)
        self.padded = -(-self.features // self._lanes) * self._lanes
        self._queries = e.scratch(self.most_rows * self.padded * 4)
        self._scores = e.scratch(self.most_rows * self.pitch * 4)

    def take_queries(self, token: Value, tokens: Value, head: Dim, scale: float) -> None:
        """Copies the queries into scratch, scaled and padded with zeros to whole vectors."""
        e, f, indices = self._e, self._e.f, self._e.indices
        with f.loop(0, tokens) as number, indices.loop(self.heads) as member:
            row = number * self.heads + indices.value(member)
            where = (indices.bind(token + number, self._q.shape[0]), head + member)

            def take(feature: Dim, part: Value, _: int) -> None:
                value = f.value(e.read(self._q, (*where, feature)) * scale, F32.of(self._lanes))
                place = self._queries.at(row * self.padded + part * self._lanes)
                mask = indices.mask
                f.store(place, value if mask is None else f.select(mask, value, 0.0))

            indices.sweep(self.features, take)

    def few_or_many(self, rows: Value) -> Iterator[bool]:
        """Yields whether the rows are few, inside a branch if both cases can occur."""
        if self.most_rows < _MANY_ROWS or self.heads >= _MANY_ROWS:
            return either_way(self.heads < _MANY_ROWS)
        return either_way(rows < _MANY_ROWS)

    def few_heights(self, highest: int) -> list[int]:
        """Returns the heights that occur when few rows are taken `highest` at a time."""
        totals = range(self.heads, min(self.most_rows + 1, _MANY_ROWS), self.heads)
        return [highest, *(total % highest for total in totals)]

    def compute(self, keys: RowAddress, count: Value, rows: Value, prefetched: RowAddress) -> None:
        """Scores `count` keys, and a few more if those fill a vector.

        With few rows, as many other rows of a cache like the keys' are fetched meanwhile.
        """
        for is_few in self.few_or_many(rows):
            if is_few and self._always_transposes:
                self._transposing_each(keys, count, rows, prefetched)
            elif is_few:
                self._along_features(keys, count, rows, prefetched)
            else:
                self._along_keys(keys, count, rows)

    def _along_features(
        self, keys: RowAddress, count: Value, rows: Value, prefetched: RowAddress
    ) -> None:
        """Scores with the features along the lanes, a few rows by `_KEYS` keys at a time."""
        f, registers = self._e.f, self._e.target.registers
        highest = max(even_sizes(self.heads, (registers - 1) // (_KEYS + 1)))
        with f.loop(0, count, _KEYS) as key:
            for n in range(_KEYS):
                self.keys.prefetch(prefetched(key + n))
            with f.loop(0, rows, highest) as top:
                for height in each_case(f.min(rows - top, highest), self.few_heights(highest)):
                    self._dot_products(keys, key, top, height)

    def _dot_products(self, keys: RowAddress, key: Value, top: Value, height: int) -> None:
        """Scores `_KEYS` keys from `key` on against `height` rows from `top` on."""
        f, vector = self._e.f, F32.of(self._lanes)
        addresses = [keys(key + n) for n in range(_KEYS)]
        sums = [[f.variable(0.0, vector) for _ in addresses] for _ in range(height)]

        def step(_: Dim, part: Value, __: int) -> None:
            first = self._queries.at(top * self.padded + part * self._lanes)
            queries = [f.load(first.at(n * self.padded), vector) for n in range(height)]
            for column, address in enumerate(addresses):
                features = self.keys.vector(address, part)
                for query, row_sums in zip(queries, sums, strict=True):
                    row_sums[column].set(fma(query, features, row_sums[column].get()))

        self._e.indices.sweep(self.features, step)
        for row, row_sums in enumerate(sums):
            place = self.at(top + row, key)
            f.store(place, _four_sums(f, [total.get() for total in row_sums]))

    def _transposing_each(
        self, keys: RowAddress, count: Value, rows: Value, prefetched: RowAddress
    ) -> None:
        """Scores few rows with the keys along the lanes, transposing only one tile's at a time."""
        e, f, lanes, vector = self._e, self._e.f, self._lanes, F32.of(self._lanes)
        highest = max(even_sizes(self.heads, 6))
        width = min(4 if highest <= 3 else 2, self.block // lanes)  # vectors of keys
        staged = e.scratch(self.padded * width * lanes * 4)
        with f.loop(0, count, width * lanes) as key:
            with f.loop(key, f.min(key + width * lanes, count), lanes) as first:
                self._transpose(keys, first, staged.at(first - key), width * lanes, prefetched)
            with f.loop(0, rows, highest) as top:
                for height in each_case(f.min(rows - top, highest), self.few_heights(highest)):
                    sums = [[f.variable(0.0, vector) for _ in range(width)] for _ in range(height)]
                    with f.loop(0, self.features) as feature:
                        first = self._queries.at(top * self.padded + feature)
                        queries = [f.load(first.at(n * self.padded), F32) for n in range(height)]
                        for n in range(width):
                            line = f.load(staged.at((feature * width + n) * lanes), vector)
                            for query, totals in zip(queries, sums, strict=True):
                                totals[n].set(fma(line, query, totals[n].get()))
                    for row, totals in enumerate(sums):
                        for n, total in enumerate(totals):
                            f.store(self.at(top + row, key + n * lanes), total.get())

    def _transpose(
        self, keys: RowAddress, key: Value, to: Value, pitch: int, prefetched: RowAddress | None
    ) -> None:
        """Writes a vector of keys from `key` on for each feature, with `pitch` words between."""
        f, lanes = self._e.f, self._lanes
        addresses = [keys(key + n) for n in range(lanes)]
        if prefetched:
            for n in range(lanes):
                self.keys.prefetch(prefetched(key + n))

        def transpose(_: Dim, part: Value, __: int) -> None:
            square = transposed(f, [self.keys.vector(row, part) for row in addresses])
            for n, line in enumerate(square):
                f.store(to.at((part * lanes + n) * pitch), line)

        self._e.indices.sweep(self.features, transpose)

    def _along_keys(self, keys: RowAddress, count: Value, rows: Value) -> None:
        """Scores with the keys along the lanes, by transposing them for the register tile."""
        e, f, lanes, pitch = self._e, self._e.f, self._lanes, self.pitch
        staged, shape = e.scratch(self.padded * pitch * 4), tile_shapes(e.target)[0]
        with f.loop(0, count, lanes) as key:
            self._transpose(keys, key, staged.at(key), pitch, None)
        with f.loop(0, count, shape.vectors * lanes) as key:

            def call_at(top: Value) -> TileCall:
                a, c = self._queries.at(top * self.padded), self.at(top, key)
                return TileCall(a, staged.at(key), c, self.features, 0)

            vectors = f.min((count - key + (lanes - 1)) / lanes, shape.vectors)
            heights = range(shape.rows // 2, shape.rows + 1)
            widths = range(1, shape.vectors + 1)
            run_tiles(
                e.context, (rows, heights), (vectors, widths), pitch, (self.padded, 1), call_at
            )

    def at(self, row: Operand, key: Operand) -> Value:
        """Returns the address of one score."""
        return self._scores.at(key + row * self.pitch)
