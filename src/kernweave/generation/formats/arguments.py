"""Reads the arguments of one call, and passes them on as pieces of a JSON object."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NoReturn

from kernweave.generation.formats.cursor import Cursor, Waiting
from kernweave.generation.formats.records import PARAMETER, PARAMETER_END
from kernweave.generation.formats.tools import (
    Schema,
    branches,
    listed_values,
    parameters_of,
    type_of,
    types_of,
)

Write = Callable[[str], None]

# Templates print these values as Python does, so models write them so too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_object(cursor: Cursor, write: Write) -> Waiting[None]:
    """Copies JSON up to its closing bracket. The constraint has seen to it that it is valid."""
    depth, is_quoted, is_escaped = 0, False, False
    while character := (yield from cursor.character(cursor.at)):
        cursor.at += 1
        write(character)
        if is_quoted:
            is_quoted = is_escaped or character != '"'
            is_escaped = not is_escaped and character == "\\"
        else:
            is_quoted = character == '"'
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _typed(text: str, found: list[Schema], types: set[str]) -> str:
    """Returns the JSON for a parameter's text: a value of one of its types, or else a string."""
    if any(text in (listed_values(branch) or ()) for branch in found):
        return _quoted(text)
    spelled = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = type_of(json.loads(spelled, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return _quoted(text)
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return spelled if "string" not in types or (is_allowed and kind != "string") else _quoted(text)


def _read_until(cursor: Cursor, end: str, write: Write) -> Waiting[bool]:
    """Returns whether `end` came before the reply ended."""
    while (after := (yield from cursor.after_text(end, cursor.at))) is None:
        if not (character := (yield from cursor.character(cursor.at))):
            return False
        cursor.at += 1
        write(character)
    cursor.at = after
    return True


def _read_value(cursor: Cursor, schema: Any, root: Schema, write: Write) -> Waiting[bool]:
    """A string is passed on as it comes. Any other value has to be whole to tell its type."""
    found = branches(schema, root)
    types = {name for branch in found for name in types_of(branch, root)}
    if (yield from cursor.after_text(PARAMETER_END, cursor.at)) is None:
        yield from cursor.take(("\n",))
    if types == {"string"}:
        write('"')
        is_whole = yield from _read_until(cursor, PARAMETER_END, lambda x: write(_quoted(x)[1:-1]))
        write('"' * is_whole)
        return is_whole
    held: list[str] = []
    is_whole = yield from _read_until(cursor, PARAMETER_END, held.append)
    write(_typed("".join(held), found, types))
    return is_whole


def read_parameters(cursor: Cursor, root: Schema, write: Write) -> Waiting[None]:
    """Reads parameters in Qwen's tags, whose values get their types from the tool's schema."""
    parameters, comma = parameters_of(root), ""
    write("{")
    while (yield from cursor.take(("~" + PARAMETER,))):
        letters: list[str] = []
        is_whole = yield from _read_until(cursor, ">", letters.append)
        name = "".join(letters)
        write(f"{comma}{_quoted(name)}: ")
        schema = parameters.named.get(name, parameters.others) or True
        if not is_whole or not (yield from _read_value(cursor, schema, root, write)):
            return
        comma = ", "
    # A call that was cut short between two parameters must not look complete.
    write("" if cursor.has_run_out else "}")
