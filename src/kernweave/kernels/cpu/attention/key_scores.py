"""Products of a few tokens' queries with a block of cached keys, which may lie anywhere.

Keys are read in the cache's own type. With few rows, each product runs along the features and is
summed across the lanes. With many, the keys are transposed once and the register tile does it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kernweave.contract.symbolic import Dim, estimate
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.register_tile import TileCall, even_sizes, for_each_case, run_tiles
from kernweave.kernels.cpu.schedule import register_tiles
from kernweave.kernels.cpu.transposing import transposed
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, Function, Operand, Value
from kernweave.loopir.math import fma

_KEYS = 4  # that one pass over the features multiplies
_MANY_ROWS = 16

Rows = Callable[[Value], Value]  # the address of each of a block's rows, and of any later one


def _four_sums(f: Function, vectors: list[Value]) -> Value:
    """Each of four vectors summed. The first steps stay within groups of four lanes, where
    shuffles are cheapest."""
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
    """Reads the rows of a tensor that has the cache's type."""

    e: Emitter
    node: Node

    def place(self, row: Value, vector: Value) -> Value:
        return row.at(vector * self.e.indices.lanes, elementwise.memory_type(self.node.dtype))

    def vector(self, row: Value, number: Value) -> Value:
        """Within a sweep over the features. Lanes past their end are 0."""
        e, dtype = self.e, self.node.dtype
        type = elementwise.memory_type(dtype).of(e.indices.lanes)
        raw = e.f.load(self.place(row, number), type, e.indices.mask)
        return elementwise.from_memory(raw, dtype, e.target)


class KeyScores:
    """A row is one head of one token. `scores` is [rows, `block`], and so are the tile's steps."""

    def __init__(self, e: Emitter, q: Node, k: Node, heads: int, tokens: int, block: int) -> None:
        self._e, self._q, self._heads, self._block = e, q, heads, block
        self._most_rows, self._lanes = heads * tokens, e.indices.lanes
        self.keys, self.features = CachedRows(e, k), estimate(q.shape[-1])
        self.padded = -(-self.features // self._lanes) * self._lanes
        self._queries = e.scratch(self._most_rows * self.padded * 4)
        self.scores = e.scratch(self._most_rows * block * 4)

    def take_queries(self, token: Value, tokens: Value, head: Dim, scale: float) -> None:
        e, f, indices = self._e, self._e.f, self._e.indices
        with f.loop(0, tokens) as number, indices.loop(self._heads) as member:
            row = number * self._heads + indices.value(member)
            where = (indices.bind(token + number, self._q.shape[0]), head + member)

            def take(feature: Dim, part: Value, _: int) -> None:
                value = f.value(e.read(self._q, (*where, feature)) * scale, F32.of(self._lanes))
                place = self._queries.at(row * self.padded + part * self._lanes)
                f.store(
                    place, value if indices.mask is None else f.select(indices.mask, value, 0.0)
                )

            indices.sweep(self.features, take)

    def compute(self, keys: Rows, count: Value, rows: Value, soon: list[Rows]) -> None:
        """Score `count` keys, and a few more if they fill a vector, while fetching `soon`."""
        f = self._e.f
        if self._most_rows < _MANY_ROWS:
            self._along_features(keys, count, rows, soon)
            return
        with f.when(rows < _MANY_ROWS):
            self._along_features(keys, count, rows, soon)
        with f.otherwise():
            self._along_keys(keys, count, rows, soon)

    def _along_features(self, keys: Rows, count: Value, rows: Value, soon: list[Rows]) -> None:
        e, f, lanes = self._e, self._e.f, self._lanes
        highest = max(even_sizes(self._heads, (e.target.registers - 1) // (_KEYS + 1)))
        totals = range(self._heads, min(self._most_rows + 1, _MANY_ROWS), self._heads)
        heights = [highest, *(total % highest for total in totals)]

        def tile(key: Value, top: Value, height: int) -> None:
            addresses = [keys(key + n) for n in range(_KEYS)]
            sums = [[f.variable(0.0, F32.of(lanes)) for _ in addresses] for _ in range(height)]
            later = [rows_of(key + n) for rows_of in soon for n in range(_KEYS)]

            def step(_: Dim, part: Value, __: int) -> None:
                first = self._queries.at(top * self.padded + part * lanes)
                queries = [f.load(first.at(n * self.padded), F32.of(lanes)) for n in range(height)]
                for address in later:
                    f.prefetch(self.keys.place(address, part), level=2)
                for column, address in enumerate(addresses):
                    features = self.keys.vector(address, part)
                    for query, own in zip(queries, sums, strict=True):
                        own[column].set(fma(query, features, own[column].get()))

            e.indices.sweep(self.features, step)
            for row, own in enumerate(sums):
                place = self.scores.at((top + row) * self._block + key)
                f.store(place, _four_sums(f, [total.get() for total in own]))

        with f.loop(0, count, _KEYS) as key, f.loop(0, rows, highest) as top:
            for_each_case(f.min(rows - top, highest), heights, partial(tile, key, top))

    def _along_keys(self, keys: Rows, count: Value, rows: Value, soon: list[Rows]) -> None:
        e, f, lanes, block = self._e, self._e.f, self._lanes, self._block
        staged, shape = e.scratch(self.padded * block * 4), register_tiles(e.target)[0]
        with f.loop(0, count, lanes) as key:
            addresses = [keys(key + n) for n in range(lanes)]

            def turn(_: Dim, part: Value, __: int) -> None:
                square = transposed(f, [self.keys.vector(row, part) for row in addresses])
                for n, line in enumerate(square):
                    f.store(staged.at((part * lanes + n) * block + key), line)

            e.indices.sweep(self.features, turn)
        with f.loop(0, count, shape.vectors * lanes) as key:

            def call(top: Value) -> TileCall:
                a, c = self._queries.at(top * self.padded), self.scores.at(top * block + key)
                return TileCall(a, staged.at(key), c, self.features, 0)

            vectors = f.min((count - key + (lanes - 1)) / lanes, shape.vectors)
            heights = range(shape.rows // 2, shape.rows + 1)
            widths = range(1, shape.vectors + 1)
            run_tiles(e.context, (rows, heights), (vectors, widths), block, (self.padded, 1), call)

    def at(self, row: Operand, key: Value) -> Value:
        return self.scores.at(key + row * self._block)
