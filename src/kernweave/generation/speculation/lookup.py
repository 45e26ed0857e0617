"""Prompt lookup, the source of guesses that needs no model and costs nothing."""

from __future__ import annotations

from collections.abc import Iterable

from kernweave.generation.speculation.source import MOST_GUESSES, Guess

_SHORTEST, _LONGEST = 2, 4  # the lengths of the runs of tokens (n-grams) that are looked up


class PromptLookup:
    """Guesses the next tokens from what followed the same ones earlier in the text."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # the place after each run's last occurrence

    def _runs(self) -> list[tuple[int, ...]]:
        """Returns the runs that end the text, longest first."""
        lengths = range(min(_LONGEST, len(self._tokens)), _SHORTEST - 1, -1)
        return [tuple(self._tokens[-length:]) for length in lengths]

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._after.update(dict.fromkeys(self._runs(), len(self._tokens)))
            self._tokens.append(token)

    def guesses(self) -> list[Guess]:
        """Returns the guesses, if there is a match. A longer match is likelier to go on."""
        tokens = self._tokens
        place = next((self._after[run] for run in self._runs() if run in self._after), 0)
        matched = 0
        while (
            matched < min(place, MOST_GUESSES + 1)
            and tokens[place - 1 - matched] == tokens[-1 - matched]
        ):
            matched += 1
        # Guesses that run past the end of the text wrap around, which continues a repetition.
        return [
            Guess(tokens[place + n % (len(tokens) - place)], 1 - 1 / (matched + n))
            for n in range(MOST_GUESSES if matched else 0)
        ]
