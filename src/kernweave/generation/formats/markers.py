"""Gives each special token of a format a character of its own.

The characters are lone surrogates, which neither a message nor a decoded reply can hold. So such a
character always stands for the token, and never for text that only spells it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from kernweave.generation.formats.records import Calls, Reasoning

_Format = TypeVar("_Format", Calls, Reasoning)

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_FIRST = 0xD801  # U+D800 marks where a continued message ends; see messages.py.


class Markers:
    """`spellings` and `numbers` give the text and the token of each character that is in use."""

    def __init__(self, special: Mapping[str, int], stops: Collection[int]) -> None:
        self._special, self._stops = special, stops
        self._characters: dict[str, str] = {}
        self.spellings: dict[str, str] = {}
        self.numbers: dict[str, int] = {}

    def _character(self, found: re.Match[str]) -> str:
        if (tag := found[0]) in self._special and tag not in self._characters:
            self._characters[tag] = character = chr(_FIRST + len(self._characters))
            self.spellings[character], self.numbers[character] = tag, self._special[tag]
        return self._characters.get(tag, tag)

    def bind(self, record: _Format) -> _Format:
        """Puts the characters into a format, and drops patterns that a stop token would cut off."""
        changes = {}
        for name, value in vars(record).items():
            if isinstance(value, tuple):
                texts = [_TAG.sub(self._character, text) for text in value]
                whole = [x for x in texts if not any(self.numbers.get(y) in self._stops for y in x)]
                changes[name] = tuple(texts if name == "written" else whole)
        return dataclasses.replace(record, **changes)  # type: ignore[arg-type]

    def spelled(self, text: str) -> str:
        for character, spelling in self.spellings.items():
            text = text.replace(character, spelling)
        return text

    def marked(self, text: str) -> str:
        """Returns text that the template wrote, with the characters in place of their tokens."""
        return _TAG.sub(lambda found: self._characters.get(found[0], found[0]), text)
