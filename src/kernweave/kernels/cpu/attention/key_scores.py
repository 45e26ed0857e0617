"""Multiplies a few tokens' queries by a stretch of cached keys, whose rows may lie anywhere.

Keys are read in the cache's own dtype. They are transposed into scratch, so that a register tile
can take them along the lanes. The rows of a single token take them straight from the registers.
With few queries, it is quicker to run each dot product along the features and then to sum it across
the lanes, but that adds in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, estimate
from kernweave.ir.graph import FLOAT32, Node
from kernweave.kernels.cpu.attention.cached_rows import Ahead, CachedRows, Listed, RowFormat
from kernweave.kernels.cpu.attention.low_tile import MOST_ROWS, LowTile, most_vectors
from kernweave.kernels.cpu.attention.schedule import CachedSchedule
from kernweave.kernels.cpu.even_splits import each_case, even_sizes
from kernweave.kernels.cpu.register_tile import Tile, TileCall, run_tile
from kernweave.kernels.cpu.row_products import either_way
from kernweave.kernels.cpu.schedule import tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Function, Operand, Value
from kernweave.loopir.math import fma
from kernweave.loopir.shuffles import transposed

_KEYS = 4  # that one pass over the features multiplies
_NEAR_KEYS = 16  # between the keys in use and those on their way to the L1 cache
_MANY_ROWS = 16  # from this many on, the register tile multiplies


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


class Stretch(NamedTuple):
    """The sizes of one product of queries and keys."""

    keys: Value
    rows: Value
    seen: Value  # the keys that matter to the first token; one more does to each later token


class KeyScores:
    """Holds some queries in scratch, and scores stretches of keys against them.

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
        self._keys = CachedRows.of(e, k, self.features)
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

    def heights(self, most: int, is_few: bool) -> list[int]:
        """Returns the heights of the tiles that cover the rows. Only a last tile is ever lower."""
        highest = max(even_sizes(self.heads, most)) if is_few else most
        end = min(self.most_rows + 1, _MANY_ROWS) if is_few else self.most_rows + 1
        return [highest, *(total % highest for total in range(self.heads, end, self.heads))]

    def needed(self, stretch: Stretch, end: Value) -> Value:
        """Returns how many of the keys matter to any of the rows before `end`."""
        f = self._e.f
        return f.max(f.min(stretch.seen + (end - 1) / self.heads, stretch.keys), 0)

    def compute(self, keys: Listed, stretch: Stretch, prefetched: Ahead) -> None:
        """Computes at least the scores that matter.

        As many other rows as there are keys, of a cache like theirs, are fetched meanwhile.
        """
        for is_few in self.few_or_many(stretch.rows):
            if is_few and not self._always_transposes:
                self._along_features(keys, stretch.keys, stretch.rows, prefetched)
            elif is_few and self.heads + self._lanes + 2 <= self._e.target.registers:
                with self._e.f.when(stretch.rows.eq(self.heads)):
                    self._in_registers(keys, stretch.keys, prefetched)
                with self._e.f.otherwise():
                    self._along_keys(keys, stretch, prefetched, is_few)
            else:
                self._along_keys(keys, stretch, prefetched, is_few)

    def _along_features(self, keys: Listed, count: Value, rows: Value, prefetched: Ahead) -> None:
        """Scores with the features along the lanes, a few rows by `_KEYS` keys at a time."""
        f, most = self._e.f, (self._e.target.registers - 1) // (_KEYS + 1)
        heights = self.heights(most, is_few=True)
        with f.loop(0, count, _KEYS) as key:
            self._keys.prefetch(prefetched, key / _KEYS, _KEYS, 1)
            with f.loop(0, rows, max(heights)) as top:
                for height in each_case(f.min(rows - top, max(heights)), heights):
                    self._dot_products(keys, key, top, height)

    def _dot_products(self, keys: Listed, key: Value, top: Value, height: int) -> None:
        """Scores `_KEYS` keys from `key` on against `height` rows from `top` on."""
        f, vector = self._e.f, F32.of(self._lanes)
        addresses = [keys.row(key + n) for n in range(_KEYS)]
        sums = [[f.variable(0.0, vector) for _ in addresses] for _ in range(height)]

        def step(_: Dim, part: Value, __: int) -> None:
            first = self._queries.at(top * self.padded + part * self._lanes)
            queries = [f.load(first.at(n * self.padded), vector) for n in range(height)]
            for column, address in enumerate(addresses):
                features = self._keys.vector(address, part)
                for query, row_sums in zip(queries, sums, strict=True):
                    row_sums[column].set(fma(query, features, row_sums[column].get()))

        self._e.indices.sweep(self.features, step)
        for row, row_sums in enumerate(sums):
            f.store(self.at(top + row, key), _four_sums(f, [total.get() for total in row_sums]))

    def _transpose(
        self,
        keys: Listed,
        key: Value,
        prefetched: Ahead,
        take: Callable[[Value, Value], None],
        fetches_own: bool = False,
    ) -> None:
        """Calls `take` with each feature's number and its vector of the keys from `key` on.

        With `fetches_own`, the next keys are brought into the L1 cache.
        """
        f, lanes, parts = self._e.f, self._lanes, self.padded // self._lanes
        turn = f.opaque(key / lanes * parts)
        addresses = [keys.row(key + n) for n in range(lanes)]

        def transpose(_: Dim, part: Value, __: int) -> None:
            if fetches_own:
                self._keys.prefetch(keys.skipping(_NEAR_KEYS), turn + part, lanes, parts, level=1)
            self._keys.prefetch(prefetched, turn + part, lanes, parts)
            square = transposed(f, [self._keys.vector(row, part) for row in addresses])
            for n, line in enumerate(square):
                take(part * lanes + n, line)

        self._e.indices.sweep(self.features, transpose)

    def _in_registers(self, keys: Listed, count: Value, prefetched: Ahead) -> None:
        """Scores one token's rows as the keys are transposed, so the prefetches never pause."""
        f = self._e.f
        with f.loop(0, count, self._lanes) as key:
            sums = [f.variable(0.0, F32.of(self._lanes)) for _ in range(self.heads)]

            def multiply(feature: Value, line: Value) -> None:
                for row, total in enumerate(sums):
                    query = f.load(self._queries.at(feature + row * self.padded), F32)
                    total.set(fma(line, query, total.get()))

            self._transpose(keys, key, prefetched, multiply, fetches_own=True)
            for row, total in enumerate(sums):
                f.store(self.at(row, key), total.get())

    def _along_keys(self, keys: Listed, stretch: Stretch, prefetched: Ahead, is_few: bool) -> None:
        """Scores with the keys along the lanes, by transposing one tile's keys at a time."""
        e, f, lanes, (count, rows, _) = self._e, self._e.f, self._lanes, stretch
        most_rows, vectors = astuple(tile_shapes(e.target)[0])
        highest = max(heights := self.heights(MOST_ROWS if is_few else most_rows, is_few))
        if is_few:
            vectors = 1 << most_vectors(e.target, highest).bit_length() - 1
        width = min(vectors * lanes, self.block)
        pitch = width if is_few else self.pitch  # The register tile has one pitch for B and C.
        staged, depth = e.scratch(self.padded * pitch * 4), self.features

        def multiply(a: Value, c: Value, height: int) -> None:
            if is_few:
                lines = Listed(staged, f.table(range(0, 4 * pitch * depth, 4 * pitch)))
                low = LowTile(height, RowFormat(FLOAT32, width), self.padded, self.pitch, False)
                low.run(e, a, lines, c, (0, depth), prefetched)
            else:
                tile = Tile(height, width // lanes, pitch, (self.padded, 1))
                run_tile(f, e.context, tile, TileCall(a, staged, c, depth, accumulate=0))

        with f.loop(0, count, width) as key:
            with f.loop(key, f.min(key + width, count), lanes) as first:
                column = staged.at(first - key)
                self._transpose(
                    keys, first, prefetched, lambda n, x: f.store(column.at(n * pitch), x)
                )
            with f.loop(0, rows, highest) as top, f.when(key < self.needed(stretch, top + highest)):
                for height in each_case(f.min(rows - top, highest), heights):
                    multiply(self._queries.at(top * self.padded), self.at(top, key), height)

    def at(self, row: Operand, key: Operand) -> Value:
        """Returns the address of one score."""
        return self._scores.at(key + row * self.pitch)
