"""Reads traces of the MTPLX engine's QSA cache, which hold one JSON object for each run."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from kernweave.frontends.sources import Source
from kernweave.support.errors import InputError, KernweaveError
from kernweave.support.json_fields import Field, looks_like_json, parse_json_lines
from kernweave.support.limits import (
    MOST_REPLAYED_ROWS,
    MOST_TRACE_ROWS,
    WIDEST_TRACE_KEY,
    check_limit,
)

_ACTIONS = ("append", "reserve", "ensure", "trim", "snapshot", "restore", "view")
_DTYPES = ("float32", "float16", "bfloat16")
_FEWEST_ROWS = 256  # A buffer is allocated with at least this many.


@dataclass(frozen=True)
class Action:
    """One call of the cache. `recorded` has the counters after it, by their fields' names."""

    name: str
    arguments: tuple[int, ...]
    recorded: dict[str, int | list[int]]


@dataclass(frozen=True)
class Trace:
    """One run of a cache. `shapes` and `digests` describe the arrays that it hashed, in order."""

    line: int
    prefix: str  # of its fields' paths, if it lies in a list
    ratio: int
    dim: int
    dtype: str
    actions: list[Action]
    shapes: list[list[int]]
    digests: list[str]


def is_trace(source: Source) -> bool:
    """Looks for a trace's keys without parsing, so that a damaged trace gets a trace's errors."""
    if not looks_like_json(source.peek(4096)):
        return False
    data = source.read()
    text = data.decode(json.detect_encoding(data), "replace")
    keys = (r'"actions"\s*:\s*\[', r'"(?:pooled_len|ratio|sha256)"\s*:')
    return all(re.search(key, text) for key in keys)


def _limited(field: Field, count: int, limit: int, what: str) -> int:
    try:
        check_limit(count, limit, what)
    except KernweaveError as error:
        field.fail(str(error))
    return count


def _one_of(field: Field, names: tuple[str, ...]) -> str:
    if field.value not in names:
        field.expect(f"one of {', '.join(names)}")
    return field.text()


def _digest(field: Field) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", field.text()):
        field.expect("64 hexadecimal digits")
    return field.text().lower()


def _action(field: Field) -> Action:
    name = _one_of(field["action"], _ACTIONS)
    keys = {"reserve": "ab", "append": "a", "ensure": "a", "trim": "a"}.get(name, "")
    recorded: dict[str, Any] = {x: field[x].integer() for x in ("offset", "pooled_len")}
    for key in ("capacities", "reserved"):
        recorded[key] = [x.integer() for x in field[key].elements()]
    for key in ("nbytes", "trimmed") if name == "trim" else ("nbytes",):
        recorded[key] = field[key].integer()
    return Action(name, tuple(field[key].integer(0) for key in keys), recorded)


def _trace(line: int, field: Field) -> Trace:
    actions = [*map(_action, field["actions"].elements())]
    if not actions:
        field["actions"].fail("there is no action to replay")
    shapes = [[*x.shape()] for x in field["shapes"].elements()]
    digests = [*map(_digest, field["sha256"].elements())]
    if len(digests) != len(shapes):
        field["sha256"].fail(f"it has {len(digests)} digests for {len(shapes)} shapes")
    ratio, dim = field["ratio"], field["dim"]
    return Trace(
        line,
        f"{field.place}." if field.path else "",
        _limited(ratio, ratio.integer(1), MOST_TRACE_ROWS, "a block has {} tokens"),
        _limited(dim, dim.integer(0), WIDEST_TRACE_KEY, "an index key has {} numbers"),
        _one_of(field["dtype"], _DTYPES),
        actions,
        shapes,
        digests,
    )


def _checked_work(trace: Trace, fields: list[Field], work: int) -> int:
    """Checks that the actions can be replayed within the limits. Adds their rows to `work`."""
    offset, saved, rows = 0, None, _FEWEST_ROWS
    for action, field in zip(trace.actions, fields, strict=True):
        match action.name, action.arguments:
            case "append", [tokens]:
                offset += tokens
            case "trim", [tokens]:
                offset = max(offset - tokens, 0)
            case "ensure", [tokens]:
                rows = max(rows, offset + tokens, trace.ratio)
            case "reserve", wanted:
                rows = max(rows, *wanted)
            case "snapshot", _:
                saved = offset
            case "restore", _:
                offset = field.fail("no snapshot comes before it") if saved is None else saved
        rows = _limited(field, max(rows, offset), MOST_TRACE_ROWS, "the cache would have {} rows")
        work = _limited(field, work + rows, MOST_REPLAYED_ROWS, "the actions so far span {} rows")
    return work


def read_traces(source: Source) -> list[Trace]:
    """Reads and checks the whole file, so that a bad line is found before any is replayed."""
    traces, work = [], 0
    for line, value in parse_json_lines(source.read(), source.label, InputError):
        for field in value.elements() if isinstance(value.value, list) else [value]:
            traces.append(_trace(line, field))
            work = _checked_work(traces[-1], field["actions"].elements(), work)
    return traces
