"""Tells whether llguidance can enforce a JSON schema, and cuts parts out of one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kernweave.generation.formats.tools import NOTES, Schema
from kernweave.support.errors import InputError
from kernweave.support.limits import (
    DEEPEST_REFERENCES,
    LARGEST_SCHEMA,
    MOST_PROPERTIES,
    MOST_PROPERTIES_IN_ALL,
    check_limit,
)

# Each tool adds items to the row where a call starts. Verbose errors would quote the reply.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=1 << 13, step_max_items=1 << 18, verbose_errors=False
)

_LONGEST_PROBLEM = 300


def brief(error: str) -> str:
    """Returns llguidance's error without its place in our grammar, or the lines around that."""
    line = re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", error.strip())
    return " ".join(re.split(r"\n *\d+ \||<backtrace>|<non-verbose/>", line)[0].split())[
        :_LONGEST_PROBLEM
    ]


def _objects(part: Any, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    if isinstance(part, dict):
        yield part, depth
    if isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _objects(inner, depth + 1)


def _check_size(schema: Schema) -> None:
    """llguidance takes quadratic time over properties, and follows references by recursion.

    It enters each target once, so no chain is deeper than the targets' deepest uses together.
    """
    counts, depths = [0], dict[str, int]()
    for part, depth in _objects(schema):
        lists = map(part.get, ("properties", "patternProperties", "required"))
        counts.append(max(len(x) if isinstance(x, dict | list) else 0 for x in lists))
        if isinstance(target := part.get("$ref"), str):
            depths[target] = max(depth, depths.get(target, 0))
    check_limit(max(counts), MOST_PROPERTIES, "an object has {} properties", InputError)
    check_limit(sum(counts), MOST_PROPERTIES_IN_ALL, "it has {} properties", InputError)
    what = "its references could lead {} levels deep"
    check_limit(sum(depths.values()), DEEPEST_REFERENCES, what, InputError)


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


def standalone(part: Any, root: Schema) -> Schema:
    """Returns a part of a schema, together with what its references need."""
    if not isinstance(part, dict):
        return {}
    bare = {key: value for key, value in part.items() if key not in NOTES}  # Equal ones are shared.
    if '"$ref"' not in json.dumps(bare):
        return bare
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {"allOf": [_relocated(bare)], "$defs": {"root": _relocated(whole)}}
