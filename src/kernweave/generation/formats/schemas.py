"""Tells whether llguidance can enforce a JSON schema, and cuts parts out of one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kernweave.generation.formats.tools import Schema, target_of
from kernweave.support.errors import InputError
from kernweave.support.limits import (
    DEEPEST_REFERENCES,
    LARGEST_SCHEMA,
    MOST_KEY_PATTERNS,
    MOST_PATTERNS,
    MOST_PROPERTIES,
    MOST_PROPERTIES_IN_ALL,
    check_limit,
)

# Each tool adds items to the row where a call starts. Verbose errors would quote the reply.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=1 << 13, step_max_items=1 << 18, verbose_errors=False
)

_LONGEST_PROBLEM = 300
_DEFINITION = re.compile(r"#(/\$defs/root)?/(\$defs|definitions)/(?!root$)[^/%]+")


def brief(error: str) -> str:
    """Returns llguidance's error without its place in our grammar, or the lines around that."""
    line = re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", error.strip())
    line = re.split(r"\n *\d+ \||<backtrace>|<non-verbose/>", line)[0]
    return " ".join(line.split())[:_LONGEST_PROBLEM]


def _objects(part: Any, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    if isinstance(part, dict):
        yield part, depth
    if isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _objects(inner, depth + 1)


def _references(part: Any) -> list[tuple[str, int]]:
    return [(x["$ref"], depth) for x, depth in _objects(part) if isinstance(x.get("$ref"), str)]


def _deepest_chain(schema: Schema) -> int:
    """Returns a bound on the levels that references lead down, if each target is entered once."""
    uses = _references(schema)
    inner = (part for part, depth in _objects(schema) if depth > 1)
    if any(isinstance(part.get(x), str) for part in inner for x in ("$id", "id")):
        return sum(depth for _, depth in uses)  # Equal references may then have other targets.
    deepest = dict(sorted(uses))
    bound = sum(deepest.values())
    # Each definition is read once here. Other targets could contain each other.
    if bound <= DEEPEST_REFERENCES or not all(map(_DEFINITION.fullmatch, deepest)):
        return bound
    onward = {name: _references(target_of(schema, name)) for name in deepest}
    levels: dict[str, int] = {}
    try:
        for name in TopologicalSorter({x: dict(y) for x, y in onward.items()}).static_order():
            levels[name] = max((depth + levels[x] for x, depth in onward[name]), default=0)
    except CycleError:
        return bound
    return max(depth + levels[name] for name, depth in uses)


def _check_size(schema: Schema) -> None:
    """llguidance takes quadratic time over properties and patterns, and recurses on references."""
    counts, patterns, keys = [0], set[str](), 0
    for part, _ in _objects(schema):
        lists = map(part.get, ("properties", "required"))
        counts.append(max(len(x) if isinstance(x, dict | list) else 0 for x in lists))
        if isinstance(pattern := part.get("pattern"), str):
            patterns.add(pattern)
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            keys += len(by_pattern)
    check_limit(len(patterns), MOST_PATTERNS, "it has {} different patterns", InputError)
    check_limit(keys, MOST_KEY_PATTERNS, "it has {} patternProperties", InputError)
    check_limit(max(counts), MOST_PROPERTIES, "an object has {} properties", InputError)
    check_limit(sum(counts), MOST_PROPERTIES_IN_ALL, "it has {} properties", InputError)
    what = "its references could lead {} levels deep"
    check_limit(_deepest_chain(schema), DEEPEST_REFERENCES, what, InputError)


def problem_with(schema: Schema, compiles: bool) -> str:
    """Returns why a schema cannot be enforced, if so. Without `compiles`, only its size counts."""
    text = json.dumps(schema)
    try:
        check_limit(len(text), LARGEST_SCHEMA, "it has {} characters", InputError)
        _check_size(schema)
    except InputError as error:
        return str(error)
    grammar = f"start: %json {text}"
    return brief(LLMatcher.validate_grammar(grammar, limits=PARSER_LIMITS)) if compiles else ""


def _relocated(part: Any) -> Any:
    """Returns a schema whose references point into `$defs.root`, where the whole now lies."""
    if isinstance(part, list):
        return [*map(_relocated, part)]
    if not isinstance(part, dict):
        return part
    moved = {key: _relocated(value) for key, value in part.items()}
    if isinstance(part.get("enum"), list):
        moved["enum"] = part["enum"]
    if isinstance(target := part.get("$ref"), str) and re.match("#(/|$)", target):
        moved["$ref"] = "#/$defs/root" + target[1:]
    return moved


def standalone(bare: Schema, root: Schema) -> Schema:
    """Returns a part of a schema, together with what its references need."""
    if '"$ref"' not in json.dumps(bare):
        return bare
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {"allOf": [_relocated(bare)], "$defs": {"root": _relocated(whole)}}
