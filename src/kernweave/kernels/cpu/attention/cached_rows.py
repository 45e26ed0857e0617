"""Finds the rows of a cache that lies in blocks, and reads them as float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, Shape, minimum, ravel
from kernweave.ir.dtypes import INT8
from kernweave.ir.graph import Node
from kernweave.ir.ops.caches import BLOCK, GROUP, offset_limit, row_bytes, scales_start
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, U8, Operand, Value

# Gives the address of a row of the cache from its number in a stretch of keys.
RowAddress = Callable[[Value], Value]


def checked_entry(e: Emitter, table: Node, index: Shape, limit: Dim) -> Value:
    """Reads an index from a table. One that is not below the limit fails the call, and gives 0."""
    assert e.group.anchor is not None
    return e.indices.value(e.checked_places(e.group.anchor, [table], index, (limit,))[1][0])


@dataclass(frozen=True)
class CachedRows:
    """A cache whose rows hold `features` numbers, in any of a cache's dtypes."""

    e: Emitter
    node: Node
    features: int

    def start(self, *index: Dim) -> Value:
        """Returns the address that offsets count from, for the row of a block that has this index.

        The index leaves out the first axis and the last.
        """
        rows = self.e.indices.value(ravel(index, self.node.shape[1:-1]))
        return self.e.argument(self.node).at(rows * row_bytes(self.node), U8)

    def place(self, row: Value, vector: Value) -> Value:
        return row.at(vector * self.e.indices.lanes, elementwise.memory_type(self.node.dtype))

    def scale_at(self, row: Value, vector: Value) -> Value:
        """Returns the address of the scale that one vector of an int8 row has."""
        group = vector >> (GROUP // self.e.indices.lanes).bit_length() - 1
        return row.at(scales_start(self.features), U8).at(group)

    def vector(self, row: Value, number: Value) -> Value:
        """Loads one vector of a row. Lanes that are masked off are 0."""
        e, dtype = self.e, self.node.dtype
        type = elementwise.memory_type(dtype).of(e.indices.lanes)
        raw = e.f.load(self.place(row, number), type, e.indices.mask)
        if dtype == INT8:
            return raw.to(F32) * e.f.load(self.scale_at(row, number), F32)
        return elementwise.from_memory(raw, dtype, e.target)

    def prefetch(self, row: Value, piece: Operand = 0, pieces: int = 1) -> None:
        """Starts to fetch a row, or one of some equal pieces of it."""
        size = -(-row_bytes(self.node) // pieces)
        for line in range(0, size, CACHE_LINE):
            self.e.f.prefetch(row.at(piece * size + line, U8), level=2)


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbouring tokens of a step that also follow each other in one sequence."""

    token: Value  # the first
    count: Value
    sequence: Value
    position: Value  # of the first


class Pages:
    """Reads the table, the sequences and the positions that locate each token's past."""

    def __init__(self, e: Emitter, cache: Node, where: Sequence[Node], longest: Dim) -> None:
        self._e, self._cache = e, cache
        self._table, self._sequences, self._positions = where
        self._limit = minimum(longest, self._table.shape[1] * BLOCK)

    @contextmanager
    def runs(self, first: Value, most: int) -> Iterator[Run]:
        """Opens a loop over the runs among up to `most` tokens."""
        e, f, tokens = self._e, self._e.f, self._positions.shape[0]
        end, following = f.min(first + most, e.indices.value(tokens)), f.variable(first)
        with f.forever():
            f.leave_if((token := following.get()) >= end)
            index = (e.indices.bind(token, tokens),)
            sequence = checked_entry(e, self._sequences, index, self._table.shape[0])
            position = checked_entry(e, self._positions, index, self._limit)
            following.set(token + 1)
            with f.loop(1, f.min(end - token, e.indices.value(self._limit) - position)) as n:
                index = (e.indices.bind(token + n, tokens),)
                is_other = e.read(self._sequences, index).ne(sequence)
                f.leave_if(is_other | e.read(self._positions, index).ne(position + n))
                following.set(token + n + 1)
            yield Run(token, following.get() - token, sequence, position)

    def _block(self, sequence: Value, number: Value) -> Value:
        bind, (sequences, blocks) = self._e.indices.bind, self._table.shape
        index = (bind(sequence, sequences), bind(number, blocks))
        limit = offset_limit(self._cache, self._cache.shape[-2])
        return checked_entry(self._e, self._table, index, limit)

    def offset(self, sequence: Value, position: Value) -> Value:
        """Returns the offset of one position's row."""
        return self._block(sequence, position / BLOCK) + position % BLOCK * row_bytes(self._cache)

    def list_offsets(
        self, sequence: Value, first: Value, end: Value, offsets: Value, ratio: int = 1
    ) -> None:
        """Lists the offsets of one or more rows, each of which stands for `ratio` positions."""
        f = self._e.f
        blocks = ((first + 1) * ratio - 1) / BLOCK, (end * ratio - 1) / BLOCK + 1
        with f.loop(*blocks) as number:
            block, top = self._block(sequence, number), number * BLOCK / ratio
            with f.loop(f.max(first, top), f.min(end, (number + 1) * BLOCK / ratio)) as row:
                offsets.set_word(row - first, block + (row - top) * row_bytes(self._cache))


def repeat_last(offsets: Value, count: Value, length: Value) -> None:
    """Pads a list of offsets to a length, so that it is safe to read ahead in it."""
    last = offsets.word(count - 1)
    with offsets.function.loop(count, length) as number:
        offsets.set_word(number, last)


def listed_rows(start: Value, offsets: Value) -> RowAddress:
    return lambda number: start.at(offsets.word(number), U8)
