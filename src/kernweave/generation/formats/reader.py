"""Splits a reply into reasoning, answer and tool calls, as its tokens arrive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kernweave.generation.formats.arguments import read_object, read_parameters
from kernweave.generation.formats.cursor import Cursor, Waiting
from kernweave.generation.formats.dialect import Dialect
from kernweave.generation.formats.records import SPACES, Patterns, Stage
from kernweave.generation.formats.tools import Tool
from kernweave.generation.parts import Part
from kernweave.generation.text_stream import TextStream


@dataclass(frozen=True)
class Expected:
    """What a reply may hold. `written` is the start of the turn, if the prompt already has that."""

    dialect: Dialect
    tools: Sequence[Tool] = ()
    stage: Stage = "start"
    written: str = ""
    is_json: bool = False


class ReplyReader:
    """A `Reader`. Markup that is out of place, or that calls no known tool, stays text."""

    def __init__(self, expected: Expected, stream: TextStream) -> None:
        dialect = expected.dialect
        self._expected, self._stream, self._markers = expected, stream, dialect.markers
        self._calls, self._reasoning = dialect.calls, dialect.reasoning
        self._characters = {number: x for x, number in self._markers.numbers.items()}
        self._schemas = {tool.name: tool.schema for tool in expected.tools}
        self._cursor = Cursor(self._schemas)
        self._pieces: list[tuple[Any, str]] = []
        self._call_start: int | None = None
        self._is_sure = False
        self._parser = self._read(expected.stage)
        self._cursor.characters += expected.written
        next(self._parser, None)

    @property
    def begun_call(self) -> str | None:
        """The text since the start of a call, once it is clear that the model means one."""
        if self._call_start is None or not (self._is_sure or self._cursor.name):
            return None
        return self._cursor.text(self._call_start)

    def __call__(self, tokens: Sequence[int], is_last: bool) -> list[Part]:
        cursor = self._cursor
        for token in tokens:
            if marker := self._characters.get(token):
                cursor.characters += self._stream([], True) + marker
            else:
                cursor.characters += self._stream([token], False)
        if is_last:
            cursor.characters += self._stream([], True)
            cursor.is_whole = True
        next(self._parser, None)
        pieces, self._pieces = self._pieces, []
        return [
            Part(kind, self._markers.spelled("".join(text for _, text in run)))
            for kind, run in groupby(pieces, lambda piece: piece[0])
        ]

    def _write(self, kind: str, text: str) -> None:
        if text:
            self._pieces.append((kind, text))

    def _new_text(self, start: int, end: int) -> str:
        return self._cursor.text(max(start, len(self._expected.written)), end)

    def _read(self, stage: Stage) -> Waiting[None]:
        cursor, reasoning = self._cursor, self._reasoning
        opening = tuple("~" + pattern for pattern in reasoning.opening)
        while (yield from cursor.character(cursor.at)):
            if stage == "reasoning" or (stage == "start" and (yield from cursor.take(opening))):
                if (yield from self._read_reasoning()):
                    yield from self._read_calls()
                    cursor.at = yield from cursor.after_all(SPACES, cursor.at)
            elif stage == "start" and self._calls.is_channel and (yield from self._call_head(True)):
                yield from self._read_calls()
            else:
                if stage == "start":
                    yield from cursor.take(reasoning.answer_opening)
                yield from self._read_answer()
            stage = "start"

    def _read_reasoning(self) -> Waiting[bool]:
        """Returns whether a call ended it. Within a line, only a special token can begin one."""
        cursor, padding, starts_line = self._cursor, self._reasoning.padding, True
        held = cursor.at = yield from cursor.after_all(padding, cursor.at)
        while not (yield from cursor.take(self._reasoning.closing)):
            if not (character := (yield from cursor.character(cursor.at))):
                return False
            if (
                self._calls.ends_reasoning
                and (starts_line or character in self._markers.numbers)
                and (yield from self._call_head(starts_line, takes_hint=False))
            ):
                return True
            cursor.at, starts_line = cursor.at + 1, character == "\n"
            if character not in padding:
                self._write("reasoning", self._new_text(held, cursor.at))
                held = cursor.at
        cursor.at = yield from cursor.after_all(padding, cursor.at)
        return False

    def _read_answer(self) -> Waiting[None]:
        """Where a call may follow, white space is held back, since it may only lead up to that."""
        cursor, is_json = self._cursor, self._expected.is_json
        may_call = bool(self._schemas) and not self._calls.is_channel
        if is_json and not self._expected.written:
            cursor.at = yield from cursor.after_all(SPACES, cursor.at)
        held, starts_line, has_text, follows_call = cursor.at, True, False, False
        while character := (yield from cursor.character(start := cursor.at)):
            if (yield from cursor.take(self._reasoning.answer_closing)):
                break
            if may_call and character in SPACES:
                starts_line |= character == "\n"
                cursor.at += 1
            elif may_call and (yield from self._call_head(starts_line)):
                if has_text:
                    self._write("answer", self._new_text(held, start).removesuffix(self._calls.gap))
                yield from self._read_calls()
                held, starts_line, has_text, follows_call = cursor.at, True, False, True
            else:
                cursor.at += 1
                self._write("answer", self._new_text(held, cursor.at))
                held, starts_line, has_text = cursor.at, False, True
                may_call &= not is_json or character in SPACES
        if has_text or not follows_call:
            self._write("answer", self._new_text(held, start))

    def _take_head(self, at: int | None) -> Waiting[bool]:
        cursor = self._cursor
        if at is None or (end := (yield from cursor.after(self._calls.head, at))) is None:
            return False
        if not self._calls.is_xml and (yield from cursor.character(end)) != "{":
            return False
        cursor.at = end
        return True

    def _call_head(self, starts_line: bool, takes_hint: bool = True) -> Waiting[bool]:
        """Moves to the arguments of the first call, if one starts here.

        An opening within a line may be a mere quotation, unless it is a special token.
        """
        cursor, calls = self._cursor, self._calls
        if not self._schemas:
            return False
        start, cursor.name = cursor.at, ""
        end = yield from cursor.after(calls.opening, start)
        is_special = cursor.characters[start] in self._markers.numbers
        self._is_sure = end is not None and (starts_line or is_special)
        if end is None and starts_line and takes_hint:
            end = yield from cursor.after(calls.hint, start)
        self._call_start = start
        if not (is_call := (yield from self._take_head(end))):
            self._call_start = None
        return is_call

    def _take_markup(self, patterns: Patterns) -> Waiting[None]:
        """Moves past what ends a call, or past the part of it that the reply had room for."""
        cursor = self._cursor
        cursor.has_run_out = False
        if not (yield from cursor.take(patterns)) and cursor.has_run_out:
            cursor.at = len(cursor.characters)

    def _read_calls(self) -> Waiting[None]:
        cursor, calls = self._cursor, self._calls

        def write(text: str) -> None:
            self._write("arguments", text)

        while True:
            self._write("call", cursor.name)
            cursor.has_run_out = False
            if calls.is_xml:
                yield from read_parameters(cursor, self._schemas[cursor.name], write)
            else:
                yield from read_object(cursor, write)
            yield from self._take_markup(calls.tail)
            if not (
                yield from self._take_head((yield from cursor.after(calls.between, cursor.at)))
            ):
                return (yield from self._take_markup(calls.closing))
