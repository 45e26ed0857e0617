"""The memory of a decoder's caches: pools of blocks, and each sequence's table of them.

A block holds one part of every cache of its pool, for all the layers. It is an allocation of its
own, so a sequence grows without moving anything. Kernels find blocks by their offsets from the
start of a cache. The engine passes each cache as if it began at its place in a block at the address
0, so a block's offset is simply its address.

Python counts the references to a block, and gives it back to the pool when the last table that
holds it is gone. That needs no lock, and Ctrl-C cannot leave it half done.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kernweave.frontends.decoder.caches import ALIGNMENT, Cache, window_of
from kernweave.ir.ops.caches import BLOCK
from kernweave.runtime.recycling import Recycler

_SPARE_BYTES = 64 << 20  # of free blocks, which a pool keeps for a few seconds
_BYTE = np.dtype(np.uint8)


class Block:
    """One block's memory. Once it has been shared, it is copied before anything is added to it."""

    __slots__ = ("address", "bytes", "is_shared")

    def __init__(self, memory: np.ndarray, address: int) -> None:
        self.bytes, self.address, self.is_shared = memory, address, False


class Table(NamedTuple):
    """A sequence's blocks in one pool, by position. Those before `first` may have been freed."""

    blocks: tuple[Block | None, ...] = ()
    addresses: tuple[int, ...] = ()
    first: int = 0

    @staticmethod
    def of(blocks: Sequence[Block | None], first: int) -> Table:
        return Table(tuple(blocks), tuple([x.address if x else 0 for x in blocks]), first)

    def up_to(self, length: int) -> Table:
        count = -(-length // BLOCK)
        return Table(self.blocks[:count], self.addresses[:count], self.first)

    def block_to_copy(self, length: int) -> Block | None:
        """Returns the last block, if the next position lies in it and it has been shared."""
        last = self.blocks[-1] if length % BLOCK else None
        return last if last and last.is_shared else None


class Pool:
    """Hands out the blocks for some caches, whose old contents are left in them."""

    def __init__(self, caches: Sequence[Cache], fewest_spares: int) -> None:
        self.caches, self.window = caches, window_of(caches[0].pool)
        *starts, self.size = accumulate((x.size + -x.size % ALIGNMENT for x in caches), initial=0)
        self.starts = {cache.name: start for cache, start in zip(caches, starts, strict=True)}
        self._recycler = Recycler(max(_SPARE_BYTES // self.size, fewest_spares), grows=False)

    def take(self) -> Block:
        try:
            return Block(*self._recycler.take((self.size,), _BYTE, self.size))
        except (OSError, OverflowError):
            raise MemoryError from None

    def part(self, block: Block, cache: Cache) -> np.ndarray:
        """Returns a view of one cache's part of a block."""
        return np.ndarray(cache.shape, cache.dtype, block.bytes, self.starts[cache.name])

    def first_seen(self, position: int) -> int:
        """Returns the first position that the token at this one sees."""
        return max(position + 1 - self.window, 0) if self.window else 0

    def at(self, table: Table, length: int) -> Table:
        """Returns the table of a sequence's start, without blocks that a window has passed."""
        blocks, freed = table.up_to(length).blocks, self.first_seen(length) // BLOCK
        return Table.of([*[None] * freed, *blocks[freed:]], max(table.first, freed * BLOCK))

    @staticmethod
    def new_blocks(table: Table, length: int, end: int) -> int:
        """Returns how many blocks `extended` takes."""
        return -(-end // BLOCK) - len(table.blocks) + bool(table.block_to_copy(length))

    def extended(self, table: Table, length: int, end: int) -> Table:
        """Returns a table to which the positions from `length` up to `end` can be written.

        It leaves out the blocks that a window has passed, except for one, so that the sequence can
        still go back by a few tokens.
        """
        freed = self.first_seen(length) // BLOCK - 1
        shared = table.block_to_copy(length)
        if end <= len(table.blocks) * BLOCK and freed * BLOCK <= table.first and not shared:
            return table
        blocks = [None if number < freed else x for number, x in enumerate(table.blocks)]
        if shared:
            blocks[-1] = copy = self.take()
            copy.bytes[...] = shared.bytes
        blocks += [self.take() for _ in range(len(blocks) * BLOCK, end, BLOCK)]
        return Table.of(blocks, max(table.first, freed * BLOCK))
