"""Guessing the next tokens from what followed the same ones earlier in the text."""

from __future__ import annotations

from collections.abc import Iterable

_SHORTEST, _LONGEST = 2, 4  # runs of tokens that are looked up
MOST_GUESSES = 7


class PromptLookup:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # the place after each run's last occurrence

    def _runs(self) -> list[tuple[int, ...]]:
        """Those that end the text, longest first."""
        lengths = range(min(_LONGEST, len(self._tokens)), _SHORTEST - 1, -1)
        return [tuple(self._tokens[-length:]) for length in lengths]

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._after.update(dict.fromkeys(self._runs(), len(self._tokens)))
            self._tokens.append(token)

    def guesses(self) -> list[int]:
        """The longer the match, the likelier they are to be right, and so the more are made."""
        tokens = self._tokens
        place = next((self._after[run] for run in self._runs() if run in self._after), 0)
        matched = 0
        while (
            matched < min(place, MOST_GUESSES + 1)
            and tokens[place - 1 - matched] == tokens[~matched]
        ):
            matched += 1
        return [tokens[place + n % (len(tokens) - place)] for n in range(matched - 1)]
