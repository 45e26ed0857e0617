"""Matches the patterns of records.py against text that is still arriving.

Each method is a generator, which yields for as long as it needs characters that have not come yet.
A parser that is written with them therefore gives the same result however the text is split.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import TypeVar

from kernweave.generation.formats.records import ID_LENGTH, SPACES, Patterns

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]


class Cursor:
    """The text so far, and the place `at` up to which it has been read.

    `name` is the tool's name in the last head that matched, apart from its final colon and spaces.
    `has_run_out` is set by a look past the end.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names, key=len, reverse=True)
        self.characters: list[str] = []
        self.at, self.name = 0, ""
        self.is_whole = self.has_run_out = False

    def text(self, start: int, end: int | None = None) -> str:
        return "".join(self.characters[start:end])

    def character(self, at: int) -> Waiting[str]:
        """Returns the character at a place, or nothing if the text ends before it."""
        while at >= len(self.characters):
            if self.is_whole:
                self.has_run_out = True
                return ""
            yield
        return self.characters[at]

    def after_all(self, skipped: str, at: int) -> Waiting[int]:
        while skipped and (character := (yield from self.character(at))) and character in skipped:
            at += 1
        return at

    def after_text(self, text: str, at: int) -> Waiting[int | None]:
        for place, wanted in enumerate(text, at):
            if (yield from self.character(place)) != wanted:
                return None
        return at + len(text)

    def _after_name(self, rest: str, at: int) -> Waiting[int | None]:
        telling = rest.rstrip("~:")
        for name in self._names:
            end = yield from self.after_text(name, at)
            if end and (end := (yield from self._after_pattern(telling, end))):
                self.name = name
                return (yield from self._after_pattern(rest[len(telling) :], end))
        return None

    def _after_pattern(self, pattern: str, at: int) -> Waiting[int | None]:
        for place, wanted in enumerate(pattern):
            if wanted == "@":
                return (yield from self._after_name(pattern[place + 1 :], at))
            if wanted == "~":
                at = yield from self.after_all(SPACES, at)
                continue
            for _ in range(ID_LENGTH if wanted == "#" else 1):
                found = yield from self.character(at)
                if not (found.isalnum() if wanted == "#" else found == wanted.strip("$")):
                    return None
                at += len(found)
        return at

    def after(self, patterns: Patterns, at: int) -> Waiting[int | None]:
        """Returns where the first pattern that matches at this place ends."""
        for pattern in patterns:
            if (end := (yield from self._after_pattern(pattern, at))) is not None:
                return end
        return None

    def take(self, patterns: Patterns) -> Waiting[bool]:
        """Moves past the first of the patterns that matches, and returns whether one did."""
        end = yield from self.after(patterns, self.at)
        self.at = self.at if end is None else end
        return end is not None
