"""Reads JSON files so that every error names its place in the file."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from kernweave.support.errors import KernweaveError
from kernweave.support.input_files import check_not_stand_in
from kernweave.support.limits import DEEPEST_VALUES, check_shape

_SHOWN = 60  # characters of a wrong value
_TOO_DEEP = f"lists and objects lie within one another past the limit of {DEEPEST_VALUES}"
_VALUE_START = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte order marks.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Field:
    """One value in a file, with its path. Each method checks that the value has the right type."""

    value: Any
    label: str  # the file
    error: type[KernweaveError]
    path: tuple[str | int, ...] = ()

    @property
    def place(self) -> str:
        steps = (
            f".{step}"
            if isinstance(step, str) and step.isidentifier()
            else f"[{json.dumps(step, ensure_ascii=False)}]"
            for step in self.path
        )
        return "".join(steps).removeprefix(".") or "the top level"

    def fail(self, problem: str, error: type[KernweaveError] | None = None) -> NoReturn:
        raise (error or self.error)(f"{self.label}: {self.place}: {problem}") from None

    def expect(self, wanted: str) -> NoReturn:
        found = json.dumps(self.value, default=str)  # TOML has dates too
        self.fail(f"expected {wanted}, found {found[:_SHOWN]}{'...' * (len(found) > _SHOWN)}")

    def _child(self, step: str | int, value: Any) -> Field:
        return Field(value, self.label, self.error, (*self.path, step))

    def members(self) -> dict[str, Field]:
        if not isinstance(self.value, dict):
            self.expect("an object")
        return {name: self._child(name, value) for name, value in self.value.items()}

    def get(self, name: str, default: Any = None) -> Field:
        """Returns an object's member, with the default in place of one that is absent or null."""
        if not isinstance(self.value, dict):
            self.expect("an object")
        value = self.value.get(name)
        return self._child(name, default if value is None else value)

    def __getitem__(self, name: str) -> Field:
        member = self.get(name)
        if name not in self.value:
            self.fail(f"{name!r} is missing")
        return member

    def elements(self) -> list[Field]:
        if not isinstance(self.value, list):
            self.expect("a list")
        return [self._child(number, value) for number, value in enumerate(self.value)]

    def text(self) -> str:
        if not isinstance(self.value, str):
            self.expect("text")
        return self.value

    def flag(self) -> bool:
        if type(self.value) not in (bool, int) or self.value not in (0, 1):
            self.expect("true or false")
        return bool(self.value)

    def integer(self, least: int | None = None) -> int:
        whole = type(self.value) is int or (type(self.value) is float and self.value.is_integer())
        if not whole or (least is not None and self.value < least):
            self.expect("a whole number" + ("" if least is None else f" of {least} or more"))
        if abs(self.value) >= 2**64:
            self.expect("a whole number that fits in 64 bits")
        return int(self.value)

    def number(self) -> float:
        if isinstance(self.value, bool) or not isinstance(self.value, int | float):
            self.expect("a number")
        if isinstance(self.value, int) and abs(self.value) > sys.float_info.max:
            self.expect("a number that a float can hold")
        return self.value

    def shape(self) -> tuple[int, ...]:
        sizes = tuple(size.integer(0) for size in self.elements())
        try:
            check_shape(sizes)
        except KernweaveError as error:
            self.fail(str(error))
        return sizes

    def check_depth(self) -> None:
        """Refuses deep nesting, so that no later walk, copy or message runs out of stack."""
        level = [self.value]
        for _ in range(DEEPEST_VALUES + 1):
            inner = (x.values() if isinstance(x, dict) else x for x in level if _is_nested(x))
            if not any(map(_is_nested, level)):
                return
            level = [value for values in inner for value in values]
        self.fail(_TOO_DEEP)


def _is_nested(value: Any) -> bool:
    return isinstance(value, (dict, list))


class _Repeating(dict[str, Any]):
    """An object that names a member twice."""

    repeated: str


def _object(repeating: list[_Repeating], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object for the parser, and adds it to `repeating` if it names a member twice."""
    if len(members := dict(pairs)) == len(pairs):
        return members
    marked, seen = _Repeating(members), set()
    for name, _ in pairs:
        if name in seen:
            marked.repeated = name
        seen.add(name)
    repeating.append(marked)
    return marked


def _refuse_oddities(field: Field) -> None:
    """Refuses repeated names and lone surrogates, which Python's parser lets through."""
    if any(isinstance(x, str) and _SURROGATE.search(x) for x in (field.value, *field.path[-1:])):
        field.fail("half of a surrogate pair is not text")
    if isinstance(field.value, _Repeating):
        field.fail(f"{field.value.repeated!r} appears twice, so one of its values would be lost")
    if isinstance(field.value, dict | list):
        inner = field.elements() if isinstance(field.value, list) else field.members().values()
        for child in inner:
            _refuse_oddities(child)


def looks_like_json(first_bytes: bytes) -> bool:
    """Whether a file starts like JSON.

    A comment or a code fence counts too, so that the user gets the JSON parser's error about it.
    """
    text = first_bytes.decode(json.detect_encoding(first_bytes), "replace")
    return text.lstrip(" \t\r\n").startswith(("{", "[", "//", "/*", "```")) and "\0" not in text


@contextmanager
def _named_faults(data: bytes, label: str, error: type[KernweaveError]) -> Iterator[None]:
    """Reports the parser's faults as an `error` that names the file, and the line if it can."""
    check_not_stand_in(data, label, error)
    try:
        yield
    except json.JSONDecodeError as fault:
        place = f"line {fault.lineno}, column {fault.colno}"
        reason = re.sub(" at$", " here", fault.msg)  # The parser would append the place.
        raise error(f"{label}: {place}: not valid JSON: {reason}") from None
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise error(f"{label}: line {line}: not {fault.encoding} text") from None
    except RecursionError:
        raise error(f"{label}: cannot be read as JSON: {_TOO_DEEP}") from None
    except ValueError as fault:
        raise error(f"{label}: cannot be read as JSON: {fault}") from None


def _checked(root: Field, repeating: list[_Repeating]) -> Field:
    root.check_depth()
    # Finding the place is slow in a large file, so it is done only if there is one to find.
    if repeating or _SURROGATE.search(json.dumps(root.value, ensure_ascii=False)):
        _refuse_oddities(root)
    return root


def parse_json(data: bytes, label: str, error: type[KernweaveError]) -> Field:
    """Parses JSON in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    repeating: list[_Repeating] = []
    with _named_faults(data, label, error):
        value = json.loads(data, object_pairs_hook=partial(_object, repeating))
        return _checked(Field(value, label, error), repeating)


def parse_json_lines(
    data: bytes, label: str, error: type[KernweaveError]
) -> Iterator[tuple[int, Field]]:
    """Yields each value of a JSON Lines file, with the line where it starts.

    A value may span several lines, as it does once a tool has indented it.
    """
    repeating: list[_Repeating] = []
    decoder = json.JSONDecoder(object_pairs_hook=partial(_object, repeating))
    with _named_faults(data, label, error):
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        line, start, end = 1, 0, 0
        while found := _VALUE_START.search(text, end):
            line += text.count("\n", start, found.start())
            value, end = decoder.raw_decode(text, start := found.start())
            yield line, _checked(Field(value, f"{label}: line {line}", error), repeating)
