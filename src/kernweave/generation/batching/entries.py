"""What the caches in memory and on disk know of a sequence, and how they find the best one."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from kernweave.generation.engine import Engine
from kernweave.generation.held import Held
from kernweave.generation.prefixes import shared_length

T = TypeVar("T")
_WIDTH = array("i").itemsize


class Key(NamedTuple):
    """A sequence's tokens as bytes, which compare quickly."""

    data: bytes
    switches: int  # see `Held.switches`

    @staticmethod
    def of(tokens: Sequence[int], switches: int) -> Key:
        return Key(array("i", tokens).tobytes(), switches)

    @property
    def length(self) -> int:
        return len(self.data) // _WIDTH

    def shares(self, other: Key, count: int) -> bool:
        """Whether the two have at least `count` tokens in common, and compute them alike."""
        start = memoryview(other.data)[: count * _WIDTH]
        is_alike = self.switches == other.switches
        return is_alike and count <= other.length and self.data.startswith(start)

    def shared(self, other: Key) -> int:
        is_alike = self.switches == other.switches
        return shared_length(self.data, other.data) // _WIDTH if is_alike else 0


class Entry(NamedTuple):
    """A sequence that has ended. It can go on from any place up to `free`, and from `places`."""

    key: Key
    free: int
    places: tuple[int, ...]
    asked: int  # the tokens up to the end of its prompt's last turn

    @staticmethod
    def of(engine: Engine, held: Held, asked: int) -> Entry:
        goes_anywhere = not engine.states and not any(table.first for table in held.tables)
        key, places = Key.of(held.tokens, held.switches), (*held.marks, held.length)
        return Entry(key, held.length if goes_anywhere else 0, places, asked)

    def reach(self, shared: int) -> int:
        """Returns how many tokens can be reused by a prompt that shares so many."""
        return max([min(shared, self.free), *(x for x in self.places if x <= shared)])

    def is_continued_by(self, later: Entry) -> bool:
        """Whether the other is a later turn of the same conversation."""
        return later.asked > self.asked and later.key.shares(self.key, self.asked)


def best_of(
    items: Iterable[tuple[Entry, T]], key: Key, most: int, least: int
) -> tuple[T | None, int, int]:
    """Finds the item from which a prompt can reuse most tokens, between `least` and `most`.

    Returns it and that number, and the most tokens that the prompt has in common with any item.
    """
    best, reach, longest = None, least - 1, 0
    for entry, item in items:
        if reach < most and key.shares(entry.key, reach + 1):
            shared = min(key.shared(entry.key), most)
            longest = max(longest, shared)
            if entry.reach(shared) > reach:
                best, reach = item, entry.reach(shared)
    return best, reach, longest
