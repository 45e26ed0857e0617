"""Keeps sequences that have ended, so that later prompts need not compute what they share."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

from kernweave.generation.batching.disk_cache import DiskCache
from kernweave.generation.batching.entries import Entry, Key, best_of
from kernweave.generation.blocks import Block
from kernweave.generation.engine import Engine
from kernweave.generation.held import Held

MOST_SEQUENCES = 1024  # A search looks at each of them.


def bytes_of(blocks: Iterable[Block]) -> int:
    return sum([block.bytes.size for block in blocks])


class PrefixCache:
    """Sequences in memory, which share their blocks with each other and with running ones.

    The earlier turns of conversations are evicted first. After them comes the sequence that was
    used least recently, which goes to `disk` if there is one.
    """

    def __init__(self, engine: Engine, disk: DiskCache | None, most_sequences: int) -> None:
        self._engine, self._disk, self._most_sequences = engine, disk, most_sequences
        self._kept: OrderedDict[Entry, Held] = OrderedDict()  # in the order of eviction
        self._holders: Counter[Block] = Counter()
        self.size = 0  # in bytes

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, key: Key, most: int) -> tuple[Held, int]:
        """Returns the longest start of a prompt that is cached, which has to be forked for use.

        It has at most `most` tokens. Also returns the place where the prompt parts from the last
        of the cached sequences, which can lie further on.
        """
        best, reach, longest = best_of([(x, x) for x in reversed(self._kept)], key, most, 1)
        if best is None:
            return self._engine.empty(key.length), longest
        # A chat template's first few tokens are in every sequence, and are no reason to keep one.
        if 2 * reach >= best.asked:
            self._kept.move_to_end(best)
        return self._engine.rewound(self._kept[best], reach), longest

    def keep(self, held: Held, asked: int) -> None:
        """Takes over a sequence, in place of any that are merely its start. See `Entry.asked`."""
        if not held.length:
            return
        entry = Entry.of(self._engine, held, min(asked, held.length))
        if any(x.free >= held.length and x.key.shares(entry.key, held.length) for x in self._kept):
            return
        for old in [x for x in self._kept if entry.key.shares(x.key, x.key.length)]:
            self._remove(old)
        for old in [x for x in self._kept if x.is_continued_by(entry)]:
            self._kept.move_to_end(old, last=False)
        latest = {n: x for n, x in held.checkpoints.items() if n == held.length}
        self._kept[entry] = held = held._replace(checkpoints=latest)
        blocks = held.blocks()
        self.size += bytes_of(blocks - self._holders.keys())
        self._holders.update(blocks)
        if len(self) > self._most_sequences:
            self._evict()

    def _remove(self, entry: Entry) -> set[Block]:
        """Forgets a sequence, and returns the blocks that no other cached one holds."""
        blocks = self._kept.pop(entry).blocks()
        self._holders.subtract(blocks)
        freed = {block for block in blocks if not self._holders[block]}
        for block in freed:
            del self._holders[block]
        self.size -= bytes_of(freed)
        return freed

    def _evict(self) -> set[Block]:
        entry, held = next(iter(self._kept.items()))
        if self._disk and not any(map(entry.is_continued_by, self._kept)):
            self._disk.store(entry, held)
        return self._remove(entry)

    def shrink(self, running: set[Block], most: int) -> int:
        """Evicts until the cached and running blocks take at most so many bytes, or none is cached.

        Returns how many bytes they take.
        """
        used = self.size + bytes_of([x for x in running if x not in self._holders])
        while used > most and self._kept:
            used -= bytes_of(self._evict() - running)
        return used

    def clear(self) -> None:
        while self._kept:
            self._evict()
