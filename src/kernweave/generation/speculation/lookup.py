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
        self._place = 0  # after the last earlier occurrence of the longest run that ends the text

    def extend(self, tokens: Iterable[int]) -> None:
        text, after = self._tokens, self._after
        for token in tokens:
            text.append(token)
            self._place, end = 0, len(text)
            for length in range(_SHORTEST, min(_LONGEST, end) + 1):
                run = tuple(text[-length:])
                self._place, after[run] = after.get(run, self._place), end

    def guesses(self) -> list[Guess]:
        """Returns the guesses, if there is a match. A longer match is likelier to go on."""
        tokens, place, matched = self._tokens, self._place, 0
        if not place:
            return []
        while (
            matched < min(place, MOST_GUESSES + 1)
            and tokens[place - 1 - matched] == tokens[-1 - matched]
        ):
            matched += 1
        # Guesses that run past the end of the text wrap around, which continues a repetition.
        return [
            Guess(tokens[place + n % (len(tokens) - place)], 1 - 1 / (matched + n))
            for n in range(MOST_GUESSES)
        ]
