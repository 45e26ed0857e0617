"""What a source of guesses is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple, Protocol

from kernweave.generation.sampling import Sampler

MOST_GUESSES = 7  # in one step


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1; the policy learns how often each level is right


class Drafter(Protocol):
    """A source whose guesses take time. It serves one sequence, and reads it only when asked."""

    def unread(self, text: list[int]) -> int:
        """Returns how many tokens it has to read before its first guess."""

    def guesses(self, text: list[int], sample: Sampler) -> Iterator[Guess]:
        """Yields the tokens that may follow the text, computing each when it is asked for."""


def shared_length(one: list[int], other: list[int]) -> int:
    """Returns the length of the common prefix. That is quick if only the last tokens differ."""
    start = max(min(len(one), len(other)) - MOST_GUESSES, 0)
    if one[:start] != other[:start]:
        start = 0
    pairs = zip(one[start:], other[start:], strict=False)
    return start + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
