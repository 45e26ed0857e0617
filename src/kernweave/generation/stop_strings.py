"""Ends an answer at a stop string, which may be spread over several tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernweave.support.errors import InputError


def checked_stops(given: Any) -> tuple[str, ...]:
    """Takes one stop string, several, or None."""
    stops = () if given is None else (given,) if isinstance(given, str) else given
    is_list = isinstance(stops, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(x, str) and x for x in stops):
        raise InputError("stop must be a string or a list of strings, none of them empty")
    return tuple(stops)


class StopStrings:
    """Passes text on, but holds back any end of it that could become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def __call__(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        # The stop string that is complete first wins, however the text was divided into pieces.
        if hits := [(at + len(x), at, x) for x in self._stops if (at := text.find(x)) >= 0]:
            _, start, self.found = min(hits)
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def release(self) -> str:
        """Returns the text that was held back, when no more can join it."""
        held, self._held = self._held, ""
        return held
