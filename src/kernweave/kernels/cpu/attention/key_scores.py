"""Multiplies a few tokens' queries by a block of cached keys, whose rows may lie anywhere.

Keys are read in the cache's own dtype. With few queries, as in decoding, each dot product runs
along the features and is then summed across the lanes. With many, as in prefill, it pays to
transpose the keys into scratch once and use the register tile.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, estimate
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.even_splits import each_case, even_sizes
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.schedule import tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Function, Operand, Value
from kernweave.loopir.math import fma
from kernweave.loopir.shuffles import transposed

_KEYS = 4  # that one pass over the features multiplies
_MANY_ROWS = 16  # from this many on, the keys are transposed

# Gives the address of a row of the cache from its number in a block. Later numbers are safe too.
RowAddress = Callable[[Value], Value]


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


@dataclass(frozen=True)
class CachedRows:
    """Reads the rows of a cached tensor, whatever its dtype, as float32."""

    e: Emitter
    node: Node

    def place(self, row: Value, vector: Value) -> Value:
        return row.at(vector * self.e.indices.lanes, elementwise.memory_type(self.node.dtype))

    def vector(self, row: Value, number: Value) -> Value:
        """Loads one vector of a row, inside a sweep. Lanes past the last feature are 0."""
        e, dtype = self.e, self.node.dtype
        type = elementwise.memory_type(dtype).of(e.indices.lanes)
        raw = e.f.load(self.place(row, number), type, e.indices.mask)
        return elementwise.from_memory(raw, dtype, e.target)


class KeyScores:
    """Holds some queries in scratch, and scores blocks of keys against them.

    A row is one head of one token. The results lie in `scores`, which is [rows, `block`].
    """

    def __init__(self, e: Emitter, q: Node, k: Node, heads: int, tokens: int, block: int) -> None:
        self._e, self._q, self._heads, self._block = e, q, heads, block
        self._most_rows, self._lanes = heads * tokens, e.indices.lanes
        self.keys, self.features = CachedRows(e, k), estimate(q.shape[-1])
        self.padded = -(-self.features // self._lanes) * self._lanes
        self._queries = e.scratch(self._most_rows * self.padded * 4)
        self.scores = e.scratch(self._most_rows * block * 4)

    def take_queries(self, token: Value, tokens: Value, head: Dim, scale: float) -> None:
        """Copies the queries into scratch, scaled and padded with zeros to whole vectors."""
        e, f, indices = self._e, self._e.f, self._e.indices
        with f.loop(0, tokens) as number, indices.loop(self._heads) as member:
            row = number * self._heads + indices.value(member)
            where = (indices.bind(token + number, self._q.shape[0]), head + member)

            def take(feature: Dim, part: Value, _: int) -> None:
                value = f.value(e.read(self._q, (*where, feature)) * scale, F32.of(self._lanes))
                place = self._queries.at(row * self.padded + part * self._lanes)
                mask = indices.mask
                f.store(place, value if mask is None else f.select(mask, value, 0.0))

            indices.sweep(self.features, take)

    def compute(
        self, keys: RowAddress, count: Value, rows: Value, prefetched: list[RowAddress]
    ) -> None:
        """Scores `count` keys, and a few more if those fill a vector.

        With few rows, the same stretch of each of `prefetched` is fetched meanwhile.
        """
        f = self._e.f
        if self._most_rows < _MANY_ROWS:
            self._along_features(keys, count, rows, prefetched)
            return
        with f.when(rows < _MANY_ROWS):
            self._along_features(keys, count, rows, prefetched)
        with f.otherwise():
            self._along_keys(keys, count, rows)

    def _along_features(
        self, keys: RowAddress, count: Value, rows: Value, prefetched: list[RowAddress]
    ) -> None:
        """Scores with the features along the lanes, a few rows by `_KEYS` keys at a time."""
        f, registers = self._e.f, self._e.target.registers
        highest = max(even_sizes(self._heads, (registers - 1) // (_KEYS + 1)))
        row_counts = range(self._heads, min(self._most_rows + 1, _MANY_ROWS), self._heads)
        heights = [highest, *(total % highest for total in row_counts)]
        with f.loop(0, count, _KEYS) as key, f.loop(0, rows, highest) as top:
            for height in each_case(f.min(rows - top, highest), heights):
                self._dot_products(keys, key, top, height, prefetched)

    def _dot_products(
        self, keys: RowAddress, key: Value, top: Value, height: int, prefetched: list[RowAddress]
    ) -> None:
        """Scores `_KEYS` keys from `key` on against `height` rows from `top` on."""
        f, vector = self._e.f, F32.of(self._lanes)
        addresses = [keys(key + n) for n in range(_KEYS)]
        sums = [[f.variable(0.0, vector) for _ in addresses] for _ in range(height)]
        later = [address_of(key + n) for address_of in prefetched for n in range(_KEYS)]

        def step(_: Dim, part: Value, __: int) -> None:
            first = self._queries.at(top * self.padded + part * self._lanes)
            queries = [f.load(first.at(n * self.padded), vector) for n in range(height)]
            for address in later:
                f.prefetch(self.keys.place(address, part), level=2)
            for column, address in enumerate(addresses):
                features = self.keys.vector(address, part)
                for query, row_sums in zip(queries, sums, strict=True):
                    row_sums[column].set(fma(query, features, row_sums[column].get()))

        self._e.indices.sweep(self.features, step)
        for row, row_sums in enumerate(sums):
            place = self.scores.at((top + row) * self._block + key)
            f.store(place, _four_sums(f, [total.get() for total in row_sums]))

    def _along_keys(self, keys: RowAddress, count: Value, rows: Value) -> None:
        """Scores with the keys along the lanes, by transposing them for the register tile."""
        e, f, lanes, block = self._e, self._e.f, self._lanes, self._block
        staged, shape = e.scratch(self.padded * block * 4), tile_shapes(e.target)[0]
        with f.loop(0, count, lanes) as key:
            addresses = [keys(key + n) for n in range(lanes)]

            def transpose(_: Dim, part: Value, __: int) -> None:
                square = transposed(f, [self.keys.vector(row, part) for row in addresses])
                for n, line in enumerate(square):
                    f.store(staged.at((part * lanes + n) * block + key), line)

            e.indices.sweep(self.features, transpose)
        with f.loop(0, count, shape.vectors * lanes) as key:

            def call_at(top: Value) -> TileCall:
                a, c = self._queries.at(top * self.padded), self.scores.at(top * block + key)
                return TileCall(a, staged.at(key), c, self.features, 0)

            vectors = f.min((count - key + (lanes - 1)) / lanes, shape.vectors)
            heights = range(shape.rows // 2, shape.rows + 1)
            widths = range(1, shape.vectors + 1)
            run_tiles(
                e.context, (rows, heights), (vectors, widths), block, (self.padded, 1), call_at
            )

    def at(self, row: Operand, key: Value) -> Value:
        """Returns the address of one score."""
        return self.scores.at(key + row * self._block)
