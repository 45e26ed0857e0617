"""Checks the tools of a request, and finds the parameters in their schemas."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from kernweave.generation.messages import checked_text, map_text
from kernweave.support.errors import InputError
from kernweave.support.limits import MOST_TOOLS, check_limit

Schema = dict[str, Any]

# These keywords restrict no value.
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}

_NAME = re.compile(r"""[^\s"'\\<>\[\]\x00-\x1f\x7f]{1,256}""")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_ANY_TYPE = [name for name in _TYPES.values() if name != "integer"]
_MOST_STEPS = 128  # references and alternatives that are followed for one parameter
_FORMATS_OF_ANY_TEXT = ("path", "file-path", "directory-path", "password", "binary")
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


class Tool(NamedTuple):
    """`function` is what the model is shown. A strict tool's schema has to be enforced in full."""

    name: str
    schema: Schema
    is_strict: bool
    function: dict[str, Any]


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def plain_json(value: Any, what: str) -> Any:
    """Returns a copy in JSON's types, unless it is nested too deeply or holds invalid text."""
    return json.loads(json.dumps(map_text(value, partial(checked_text, what=what), what=what)))


def standard(schema: Any) -> Any:
    """Rewrites what pydantic, zod and OpenAPI write, and llguidance would refuse or overlook."""
    if isinstance(schema, list):
        return [*map(standard, schema)]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            result[keyword] = standard(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: standard(part) for name, part in value.items()}
    if isinstance(result.get("anyOf"), list):  # zod's way to say that a value may be left out
        result["anyOf"] = [part for part in result["anyOf"] if part != {"not": {}}]
    elif "discriminator" in result and "oneOf" in result:  # Its tag keeps the alternatives apart.
        result["anyOf"] = result.pop("oneOf")
    if result.get("propertyNames") == {"type": "string"}:
        del result["propertyNames"]
    if result.get("format") in _FORMATS_OF_ANY_TEXT:
        del result["format"]
    if result.get("uniqueItems") is False:
        del result["uniqueItems"]
    if result.pop("nullable", None) is True and isinstance(result.get("type"), str):
        result["type"] = [result["type"], "null"]
    return result


def _tool(given: Any, what: str) -> Tool:
    given = plain_json(given, what)
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise InputError(f"{what} must be a function with a name")
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{what}: a name must have 1 to 256 characters, without spaces, quotes or brackets"
        )
    shown = {key: value for key, value in function.items() if value is not None and key != "strict"}
    if not isinstance(schema := shown.get("parameters", {}), dict):
        raise InputError(f"{what}: its parameters must be a JSON schema")
    return Tool(name, standard(schema or {"properties": {}}), function.get("strict") is True, shown)


def checked_tools(given: Sequence[Mapping[str, Any]]) -> list[Tool]:
    check_limit(len(given), MOST_TOOLS, "the request has {} tools", InputError)
    tools: dict[str, Tool] = {}
    for number, each in enumerate(given):
        tool = _tool(each, f"tools[{number}]")
        if tools.setdefault(tool.name, tool) != tool:
            raise InputError(f"tools[{number}]: another tool is also named {tool.name!r}")
    return list(tools.values())


def target_of(root: Schema, reference: Any) -> Any:
    """Returns the part of the schema that a `$ref` points to, or None."""
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(part, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(part):
            part = part[int(step)]
        elif isinstance(part, dict):
            part = part.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return part


def _alternatives(schema: Schema, root: Schema) -> list[Any] | None:
    """Returns the schemas of which this one is no more than the union."""
    if len(schema) > len(NOTES) + 1 or len(keywords := schema.keys() - NOTES) != 1:
        return None
    value = schema[keyword := keywords.pop()]
    if keyword == "$ref":
        return None if (target := target_of(root, value)) is None else [target]
    if not isinstance(value, list):
        return None
    return value if keyword == "anyOf" or (keyword == "allOf" and len(value) == 1) else None


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Follows references and `anyOf`, and returns the schemas that a value may have."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found
        if (part := waiting.pop(0)) is not False:
            part = part if isinstance(part, dict) else {}
            if (inner := _alternatives(part, root)) is None:
                found.append(part)
            else:
                waiting += inner[:_MOST_STEPS]
    return [schema]


def listed_values(branch: Schema) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def _types(branch: Schema, root: Schema) -> Iterator[str]:
    if (values := listed_values(branch)) is not None and "type" not in branch:
        yield from map(type_of, values)
    elif "type" in branch:
        named = (
            branch["type"][: len(_TYPES)] if isinstance(branch["type"], list) else [branch["type"]]
        )
        yield from (x for name in named for x in ([name] if name in _TYPES.values() else _ANY_TYPE))
    elif isinstance(inner := branch.get("oneOf") or branch.get("anyOf"), list):
        for each in branches({"anyOf": inner}, root):
            yield from _types({"type": each.get("type", _ANY_TYPE)}, root)
    elif branch.keys() & {"properties", "required", "additionalProperties", "items"}:
        yield from ("object", "array")
    else:
        yield from _ANY_TYPE


def types_of(branch: Schema, root: Schema) -> set[str]:
    """Returns the types that a branch is meant for, or more if that is hard to tell."""
    return set(_types(branch, root))


class Parameters(NamedTuple):
    """A tool's arguments, one by one. `others` is the schema of those that it does not name.

    `unread` lists the keywords that relate the arguments to each other, which this leaves out.
    """

    named: dict[str, Any]
    required: list[str]
    others: Any
    unread: list[str]


def parameters_of(root: Schema) -> Parameters:
    """A tool that lists properties gets no others, unless its schema says that it takes them."""
    found = branches(root, root)
    schema = found[0] if len(found) == 1 else root
    named, required = schema.get("properties"), schema.get("required")
    others = schema.get("additionalProperties", not isinstance(named, dict))
    others = True if others == {} else others
    required = [x for x in required if isinstance(x, str)] if isinstance(required, list) else []
    named = dict(named) if isinstance(named, dict) else {}
    named |= {name: others or True for name in required if name not in named}
    unread = schema.keys() - NOTES - {"type", "properties", "required", "additionalProperties"}
    return Parameters(named, list(dict.fromkeys(required)), others, sorted(unread))
