"""What a source of guesses is."""

from __future__ import annotations

from collections.abc import Iterator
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
