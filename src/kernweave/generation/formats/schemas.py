"""Tells whether llguidance can enforce a JSON schema, and cuts parts out of one."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kernweave.generation.formats.tools import Schema
from kernweave.support.errors import InputError
from kernweave.support.limits import LARGEST_SCHEMA, MOST_REFERENCES, check_limit

PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # Its long errors would quote the reply.

_LONGEST_PROBLEM = 300


def brief(error: str) -> str:
    """Returns the first line of llguidance's error, without its place in our grammar."""
    line = re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", error.strip())
    return line.partition("\n")[0][:_LONGEST_PROBLEM]


def problem_with(schema: str, compiles: bool) -> str:
    """Returns why a schema cannot be enforced, if so. Without `compiles`, only its size counts."""
    try:
        check_limit(len(schema), LARGEST_SCHEMA, "it has {} characters", InputError)
        check_limit(schema.count('"$ref"'), MOST_REFERENCES, "it has {} references", InputError)
    except InputError as error:
        return str(error)
    grammar = f"start: %json {schema}"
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
    if '"$ref"' not in json.dumps(part):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {"allOf": [_relocated(part)], "$defs": {"root": _relocated(whole)}}
