"""Finds the rows of a cache that lies in blocks, and reads them as float32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, minimum, ravel
from kernweave.ir.dtypes import INT8
from kernweave.ir.graph import DType, Node
from kernweave.ir.ops.caches import BLOCK, GROUP, offset_limit, row_bytes, row_width, scales_start
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I64, U8, U64, Operand, Value
from kernweave.loopir.indices import Indices
from kernweave.machine.target import Target

_STREAMS = 4  # Memory delivers several short streams much faster than one.
_LISTED = 4  # offsets that are written at once, so a list needs room for a few more


class Listed(NamedTuple):
    """Rows of a cache, by their offsets from `start`. It is safe to look a little past the end."""

    start: Value
    offsets: Value

    def row(self, number: Value) -> Value:
        return self.start.at(self.offsets.word(number), U8)

    def skipping(self, count: Operand) -> Listed:
        return Listed(self.start, self.offsets.at(count, I64))


class Ahead(NamedTuple):
    """Some listed rows to prefetch. They are cut into `_STREAMS` runs, which take turns."""

    start: Value
    offsets: Value
    run: Value  # rows

    @staticmethod
    def of(rows: Listed, count: Value) -> Ahead:
        return Ahead(*rows, rows.start.function.opaque((count + (_STREAMS - 1)) / _STREAMS))

    def row(self, turn: Value) -> Value:
        stream, place = (x.to(I64) for x in (turn.to(U64) % _STREAMS, turn.to(U64) / _STREAMS))
        return Listed(self.start, self.offsets).row(stream * self.run + place)


def checked_entry(e: Emitter, table: Node, index: Shape, limit: Dim) -> Value:
    """Reads an index from a table. One that is not below the limit fails the call, and gives 0."""
    assert e.group.anchor is not None
    return e.indices.value(e.checked_places(e.group.anchor, [table], index, (limit,))[1][0])


def start_of(e: Emitter, cache: Node, *index: Dim) -> Value:
    """Returns the address that offsets count from, for the row of a block that has this index.

    The index leaves out the cache's first axis and its last.
    """
    rows = e.indices.value(ravel(index, cache.shape[1:-1]))
    return e.argument(cache).at(rows * row_bytes(cache), U8)


class RowFormat(NamedTuple):
    dtype: DType
    features: int


@dataclass(frozen=True)
class CachedRows:
    """Reads the rows of a cache, whatever its dtype."""

    indices: Indices
    target: Target
    format: RowFormat

    @staticmethod
    def of(e: Emitter, cache: Node, features: int) -> CachedRows:
        return CachedRows(e.indices, e.target, RowFormat(cache.dtype, features))

    def place(self, row: Value, vector: Value) -> Value:
        return row.at(vector * self.indices.lanes, elementwise.memory_type(self.format.dtype))

    def scale_at(self, row: Value, vector: Value) -> Value:
        """Returns the address of the scale that one vector of an int8 row has."""
        group = vector >> (GROUP // self.indices.lanes).bit_length() - 1
        return row.at(scales_start(self.format.features), U8).at(group)

    def vector(self, row: Value, number: Value) -> Value:
        """Loads one vector of a row as float32. Lanes that are masked off are 0."""
        f, dtype = self.indices.f, self.format.dtype
        type = elementwise.memory_type(dtype).of(self.indices.lanes)
        raw = f.load(self.place(row, number), type, self.indices.mask)
        if dtype == INT8:
            return raw.to(F32) * f.load(self.scale_at(row, number), F32)
        return elementwise.from_memory(raw, dtype, self.target)

    def prefetch(
        self, ahead: Ahead | Listed, turn: Value, rows: int, turns: int, level: int = 2
    ) -> None:
        """Emits one turn's prefetches, for a loop that fetches so many rows in so many turns.

        A long burst of prefetches would stall the processor, which can wait for only a few lines.
        """
        dtype, features = self.format
        lines = -(-row_width(features, dtype) * dtype.itemsize // CACHE_LINE)
        rate = Fraction(rows * lines, turns)
        first = turn.to(U64) * rate.numerator / rate.denominator
        # Lines are taken in runs that cannot cross the end of a row.
        run = math.gcd(rate.numerator, lines) if rate.denominator == 1 else 1
        for line in (first + n for n in range(0, math.ceil(rate), run)):
            place = ahead.row((line / lines).to(I64)).at((line % lines).to(I64) * CACHE_LINE, U8)
            for n in range(run):
                self.indices.f.prefetch(place.at(n * CACHE_LINE, U8), level)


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

    def place_of(self, token: Value) -> tuple[Value, Value]:
        """Returns a token's sequence and its position."""
        e, index = self._e, (self._e.indices.bind(token, self._positions.shape[0]),)
        sequence = checked_entry(e, self._sequences, index, self._table.shape[0])
        return sequence, checked_entry(e, self._positions, index, self._limit)

    def _continues(self, token: Value) -> Value:
        """Tells whether a token follows the one before it, in the step and in its sequence."""
        e, tokens = self._e, self._positions.shape[0]
        before, own = ((e.indices.bind(x, tokens),) for x in (e.f.max(token - 1, 0), token))
        position = e.read(self._positions, own)
        is_next = position.eq(e.read(self._positions, before) + 1) & (position > 0)
        return is_next & e.read(self._sequences, own).eq(e.read(self._sequences, before))

    @contextmanager
    def runs(self, first: Value, count: Operand, most: int) -> Iterator[Run]:
        """Opens a loop over the runs that begin among up to `count` tokens.

        A run also begins at each multiple of `most` tokens, so none is longer than that.
        """
        e, f, tokens = self._e, self._e.f, self._positions.shape[0]
        end, following = f.min(first + count, e.indices.value(tokens)), f.variable(first)
        with f.forever():
            f.leave_if((token := following.get()) >= end)
            sequence, position = self.place_of(token)
            following.set(token + 1)
            with f.when(~self._continues(token) | (token % most).eq(0)):
                room = f.min(most - token % most, e.indices.value(tokens) - token)
                with f.loop(1, f.min(room, e.indices.value(self._limit) - position)) as n:
                    f.leave_if(~self._continues(token + n))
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
        f, lanes, size = self._e.f, _LISTED, row_bytes(self._cache)
        blocks = ((first + 1) * ratio - 1) / BLOCK, (end * ratio - 1) / BLOCK + 1
        with f.loop(*blocks) as number:
            block, top = self._block(sequence, number), number * BLOCK / ratio
            start, stop = f.max(first, top), f.min(end, (number + 1) * BLOCK / ratio)
            start = f.opaque(start)
            rows = f.variable(f.lane_numbers(lanes) * size + (block + (start - top) * size))
            with f.loop(f.opaque(start - first), stop - first, lanes) as place:
                f.store(offsets.at(place, I64), rows.get())
                rows.set(rows.get() + lanes * size)


def repeat_last(offsets: Value, count: Value, length: Value) -> None:
    """Pads a list of offsets to a length, so that it is safe to read ahead in it."""
    f = offsets.function
    last = f.value(offsets.word(count - 1), I64.of(_LISTED))
    with f.loop(count, length, _LISTED) as number:
        f.store(offsets.at(number, I64), last)
