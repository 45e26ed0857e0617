"""The census and its text form, which has a line for each phase, as in the ipu-stack compiler."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from kernweave.support.errors import ModelError
from kernweave.support.json_fields import parse_json

_KEY = re.compile(r"\s*(?:None|Some\(\s*\(\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\)\s*\))\s*(?=\{)")
_SIGN = re.compile(r"^\s*(None\s*\{|Some\(\s*\()", re.MULTILINE)
_EXAMPLE = 'Some((1, 8)) {"operation.3 copy_u64": 1}'


@dataclass(frozen=True)
class Line:
    key: tuple[int, int] | None  # the epoch and the phase; None for kernels outside any phase
    counts: dict[str, int]  # by "<operation> <kernel>", summed over the workers
    busy: int | None = None  # how many workers compute; None if read from a file
    runs: int = 1  # how many times the phase ran; the counts are summed over them

    @property
    def label(self) -> str:
        return f"Some({self.key})" if self.key else "None"


@dataclass(frozen=True)
class Census:
    lines: list[Line]
    workers: int
    worker: str = "tile"  # what the reports call a worker
    ending: str = "\n"  # after the last line

    def to_bytes(self) -> bytes:
        lines = (f"{x.label} {json.dumps(x.counts, ensure_ascii=False)}" for x in self.lines)
        return ("\n".join(lines) + self.ending).encode()


def _encoding(data: bytes) -> str:
    return json.detect_encoding(data)


def looks_like_census(first_bytes: bytes) -> bool:
    text = first_bytes.decode(_encoding(first_bytes), "replace")
    return "\0" not in text and bool(_SIGN.search(text))


def _line(text: str, place: str) -> Line:
    if not (key := _KEY.match(text)):
        raise ModelError(f"{place}: expected a line like {_EXAMPLE}, found {text[:40]!r}")
    # Blanks stand in for the key, so that an error counts columns from the line's start.
    entries = parse_json((" " * key.end() + text[key.end() :]).encode(), place, ModelError)
    for name, count in entries.members().items():
        if not name.partition(" ")[2].strip():
            count.fail("the name should be an operation, a space and a kernel")
    counts = {name: count.integer(0) for name, count in entries.members().items()}
    return Line((int(key[1]), int(key[2])) if key[1] else None, counts)


def parse_census(data: bytes, label: str, cores: int) -> Census:
    """Parses a census file. The file does not say how many `cores` its mesh has."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as fault:
        number = data.count(b"\n", 0, fault.start) + 1
        raise ModelError(f"{label}: line {number}: not {fault.encoding} text") from None
    lines: dict[tuple[int, int] | None, Line] = {}
    for number, row in enumerate(re.split("\r\n|\r|\n", text), 1):
        if not row.strip():
            continue
        try:
            line = _line(row, f"{label}: line {number}")
        except ModelError as error:  # JSON's own line number is always 1
            raise ModelError(str(error).replace(": line 1, column", ", column", 1)) from None
        if lines.setdefault(line.key, line) is not line:
            raise ModelError(f"{label}: line {number}: {line.label} has had a line already")
    return Census(list(lines.values()), cores, ending="\n" * text.endswith(("\n", "\r")))
