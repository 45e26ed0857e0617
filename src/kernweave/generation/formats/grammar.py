"""Writes the grammar of a reply, in llguidance's variant of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from kernweave.generation.formats.arguments import PYTHON_WORDS
from kernweave.generation.formats.reader import Expected
from kernweave.generation.formats.records import ID_LENGTH, PARAMETER, PARAMETER_END, Patterns
from kernweave.generation.formats.schemas import problem_with, standalone
from kernweave.generation.formats.tools import (
    NOTES,
    Parameters,
    Schema,
    Tool,
    branches,
    listed_values,
    parameters_of,
    type_of,
    types_of,
)
from kernweave.support.errors import InputError
from kernweave.support.limits import LARGEST_GRAMMAR, MOST_PROPERTIES, MOST_SCHEMAS, check_limit

# What becomes of the schema of a tool that is not strict. It is enforced as it is, or without the
# parts that llguidance refuses, or not at all: the arguments then only have to parse.
Effort = Literal["whole", "parts", "none"]

# Each gap is short, so that a small model cannot fill its reply with white space.
_SPACE = r" {1,2}| ?(\r?\n){1,2}[ \t]{0,40}"
# Without the escapes, a model that began to write \u00e9 would be forced into a control character.
_JSON_OPTIONS = {"whitespace_pattern": _SPACE, "json_allow_general_unicode_escapes": True}
_PIECES = re.compile("([~#$\ud800-\udfff])")
_MOST_UNORDERED = 64  # A rule's parameter has this many bits, one for each argument.
_DEEPEST_UNORDERED = 8  # levels of objects and arrays
_BRANCH_SIZE = 1 << 9  # The work of following one branch counts as this many characters.
_ANY_TEXT = "(?s:.*)"
_MAY_BE_OBJECT = {"properties", "$ref", "anyOf", "allOf"}
_NOT_FOR_STRINGS = {"items", "properties", "required", "additionalProperties"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


class Grammar:
    """Builds the rules for one reply."""

    def __init__(self, effort: Effort) -> None:
        self._effort, self._size = effort, 0
        self._schemas: dict[str, str] = {}
        self._values: dict[tuple[int, str | None, str], str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._lines = [f"SPACE: /{_SPACE}/", f"ID: /[A-Za-z0-9]{{{ID_LENGTH}}}/"]
        self._numbers: dict[str, int] = {}

    def _rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = name = f"rule_{len(self._lines)}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[body, options]

    def _pattern(self, pattern: str) -> str:
        fixed = {"~": "SPACE?", "#": "ID", "$": ""}
        fixed |= {character: f"<[{number}]>" for character, number in self._numbers.items()}
        pieces = filter(None, _PIECES.split(pattern))
        return " ".join(fixed.get(x, _literal(x)) for x in pieces) or '""'

    def _any_of(self, patterns: Patterns) -> str:
        return _either(self._pattern(pattern) for pattern in patterns or ("",))

    def _count(self, characters: int) -> None:
        self._size += characters
        check_limit(self._size, LARGEST_GRAMMAR, "the schemas take {} characters", InputError)

    def _branches(self, schema: Any, root: Schema) -> list[Schema]:
        """References let a small schema be large, so what they lead to is counted each time."""
        found = branches(schema, root)
        for branch in found or [{}]:
            self._count(max(len(json.dumps(branch)), _BRANCH_SIZE))
        return found

    def _json(self, schema: Schema, demander: str | None, otherwise: Schema) -> str:
        """`demander` names whoever demands that the whole schema be enforced."""
        options = _JSON_OPTIONS | {"lenient": demander is None}
        schema = schema | {"x-guidance": options}
        text = json.dumps(schema)
        if text in self._schemas:
            return self._schemas[text]
        self._count(len(text))
        check_limit(len(self._schemas) + 1, MOST_SCHEMAS, "there are {} schemas", InputError)
        if problem := problem_with(schema, self._effort != "whole"):
            if demander is not None:
                raise InputError(f"{demander} cannot be enforced: {problem}")
            schema = otherwise | {"x-guidance": options}
        return self._schemas.setdefault(text, self._rule(f"%json {json.dumps(schema)}"))

    def _in_any_order(self, entries: Sequence[tuple[str, bool]], comma: str, other: str) -> str:
        """Returns a rule for entries that come at most once each. Some of them are required."""
        ordered = sorted(entries, key=lambda entry: not entry[1])
        required = sum(is_required for _, is_required in entries)
        if len(entries) > _MOST_UNORDERED:  # Only tags get here, and those need no comma.
            listed = " ".join(x if is_required else f"({x})?" for x, is_required in entries)
            return self._rule(f"{listed} {f'({other})*' * bool(other)}")
        name = f"entries_{len(self._lines)}"
        for rule, before in ((name, ""), (f"{name}_more", comma)):
            choices = [
                f"{before} {entry} {name}_more::set_bit({bit}) %if bit_clear({bit})"
                for bit, (entry, _) in enumerate(ordered)
            ]
            choices += [f"{before} {other} {name}_more::_"] * bool(other)
            choices.append(f'"" %if is_ones([0:{required}])' if required else '""')
            self._lines.append(f"{rule}::_: " + "\n  | ".join(choices))
        return f"{name}::0x0"

    def _object(
        self, root: Schema, parameters: Parameters, demander: str | None, depth: int = 0
    ) -> str | None:
        """Returns a rule that takes the properties in any order, if the object is simple enough.

        llguidance would fix their order, and so keep a model from writing some.
        """
        named, required, others, unread = parameters
        if others or unread or not 0 < len(named) <= _MOST_UNORDERED:
            return None
        entries = []
        for name, schema in named.items():
            if schema is not False:
                value = self._value(schema, root, demander, depth + 1)
                key = _literal(json.dumps(name, ensure_ascii=False))
                entries.append((self._rule(f'{key} SPACE? ":" SPACE? {value}'), name in required))
        listed = self._in_any_order(entries, '"," SPACE?', "") if entries else ""
        return self._rule(f'"{{" SPACE? {listed} SPACE? "}}"')

    def _container(
        self, branch: Schema, root: Schema, demander: str | None, depth: int
    ) -> str | None:
        """Returns the rule for a simple object or array, and None for any other branch."""
        if branch.get("type") == "object":
            return self._object(root, parameters_of(branch), demander, depth)
        keywords, least = branch.keys() - NOTES - {"minItems"}, branch.get("minItems", 0)
        if keywords != {"type", "items"} or branch["type"] != "array" or least not in (0, 1):
            return None
        if not isinstance(items := branch["items"], dict) or not items.keys() & _MAY_BE_OBJECT:
            return None
        item = self._value(items, root, demander, depth + 1)
        return self._rule(f'"[" SPACE? ({item} ("," SPACE? {item})*){"?" * (not least)} SPACE? "]"')

    def _value(self, schema: Any, root: Schema, demander: str | None, depth: int = 1) -> str:
        """Returns the rule for JSON of a part of a tool's schema. Equal parts share one."""
        given = schema if isinstance(schema, dict) else {}
        bare = {keyword: value for keyword, value in given.items() if keyword not in NOTES}
        if (key := (id(root), demander, json.dumps(bare))) not in self._values:
            found = self._branches(bare, root)
            rest = [branch for branch in found if branch != {"type": "null"}]
            rule = None
            if len(rest) == 1 and depth <= _DEEPEST_UNORDERED:
                rule = self._container(rest[0], root, demander, depth)
            if rule and rest != found:
                rule = _either([rule, '"null"'])
            self._values[key] = rule or self._json(standalone(bare, root), demander, {})
        return self._values[key]

    def _text(self, branch: Schema, demander: str | None) -> str:
        """Returns the rule for a string in a tag, which has no quotes, up to the closing tag."""
        lengths = [branch.get("minLength", 0), branch.get("maxLength", "")]
        known = NOTES | _NOT_FOR_STRINGS | {"type", "minLength", "maxLength"}
        if demander is not None and (unknown := branch.keys() - known):
            raise InputError(
                f"{demander} cannot be enforced: this model writes strings without quotes, "
                f"where {min(unknown)!r} is not supported"
            )
        end = _literal(PARAMETER_END)
        if demander is None or lengths == [0, ""]:
            return self._rule(f"/(\\n{_ANY_TEXT})?/ {end}", "[lazy]")
        least, most = (x if x == "" else int(x) for x in lengths)
        unbroken = f"~(/{_ANY_TEXT}/ {end} /{_ANY_TEXT}/)"
        return self._rule(f"(/\\n(?s:.{{{least},{most}}})/ & {unbroken}) {end}", "[lazy]")

    def _tagged_value(self, schema: Any, root: Schema, demander: str | None) -> str:
        words: list[str] = []
        texts: list[Schema] = []
        values: list[Schema] = []
        for branch in self._branches(schema, root):
            types, listed = types_of(branch, root), listed_values(branch)
            if listed is not None:
                listed = [x for x in listed if type_of(x) in types or type_of(x) == "integer"]
                words += [x if isinstance(x, str) else json.dumps(x) for x in listed]
                words += [str(x) for x in listed if x is None or isinstance(x, bool)]
                continue
            for word, spelled in PYTHON_WORDS.items():
                words += [word] * (type_of(json.loads(spelled)) in types)
            (texts if "string" in types else values).append(branch)
        if texts:
            # Free text can spell any value, so the other branches would not be enforced.
            if demander is not None and any(x.keys() - NOTES - {"type"} for x in values):
                raise InputError(f"{demander} cannot be enforced: 'anyOf' mixes text with more")
            return _either(self._text(branch, demander) for branch in texts)
        choices = [_literal(word) for word in words if PARAMETER_END not in f"\n{word}"]
        if values:
            union = {"anyOf": values} if values[1:] else values[0]
            choices.append(self._value(union, root, demander))
        if not choices:
            return self._text({}, None)
        return f'"\\n" {_either(choices)} {_literal(PARAMETER_END)}'

    def _tags(self, root: Schema, parameters: Parameters, demander: str | None) -> str:
        named, required, others, unread = parameters
        unwritable = [name for name in named if re.search("[>\n]", name)]
        if demander is not None and unread + unwritable:
            raise InputError(
                f"{demander} cannot be enforced: this model writes each argument in a tag, "
                f"where {(unread + unwritable)[0]!r} is not supported"
            )
        entries = []
        for name, schema in named.items():
            if schema is not False and name not in unwritable:
                value = self._tagged_value(schema, root, demander)
                entry = self._rule(f"SPACE? {_literal(f'{PARAMETER}{name}>')} {value}")
                entries.append((entry, name in required))
        other = ""
        if others or (unread and demander is None):
            tags = [_literal(f"{PARAMETER}{name}>") for name in named]
            tag = f"/{PARAMETER}[^<>\\n]{{1,256}}>/" + (f" & ~{_either(tags)}" if tags else "")
            self._lines.append(f"{(terminal := f'TAG_{len(self._lines)}')}: {tag}")
            other = f"SPACE? {terminal} {self._tagged_value(others or True, root, demander)}"
        if not entries:
            return f"({other})*" if other else ""
        return self._in_any_order(entries, "", other)

    def _arguments(self, tool: Tool, is_xml: bool) -> str:
        root = {} if self._effort == "none" and not tool.is_strict else tool.schema
        demander = f"the schema of the strict tool {tool.name!r}" if tool.is_strict else None
        if demander and (problem := problem_with(root | {"x-guidance": {}}, True)):
            raise InputError(f"{demander} cannot be enforced: {problem}")
        if len((parameters := parameters_of(root)).named) > MOST_PROPERTIES:
            parameters = parameters_of(root := {})
        if is_xml:
            return self._tags(root, parameters, demander)
        if rule := self._object(root, parameters, demander):
            return rule
        is_open = parameters.named or parameters.others or parameters.unread
        closed = {} if is_open else {"additionalProperties": False}
        return self._json(root | closed | {"type": "object"}, demander, {"type": "object"})

    def _calls(self, expected: Expected, is_parallel: bool) -> str:
        calls = expected.dialect.calls
        # What surrounds the name is written once, so that the parser's work there stays small.
        befores, _, afters = zip(*(head.partition("@") for head in calls.head), strict=True)
        after = self._rule(self._any_of(afters))
        each = [
            f"{_literal(x.name)} {after} {self._arguments(x, calls.is_xml)}" for x in expected.tools
        ]
        call = self._rule(f"{self._any_of(befores)} {_either(each)} {self._any_of(calls.tail)}")
        more = f"({self._any_of(calls.between)} {call})*" if is_parallel and calls.between else ""
        opening = self._any_of(calls.opening + calls.hint)
        end = "" if calls.is_channel else f"{self._any_of(calls.closing)} SPACE?"
        return self._rule(f"{opening} {call} {more} {end}")

    def _reasoning(self, expected: Expected) -> str:
        reasoning = expected.dialect.reasoning
        if expected.stage == "answer" or not reasoning.opening or not reasoning.closing:
            return ""
        if (closing := reasoning.closing[0])[0] in self._numbers:
            rest = f"/{_ANY_TEXT}/ {self._pattern(closing)}"
        else:
            closings = _either(map(_literal, reasoning.closing))
            rest = self._rule(f"/{_ANY_TEXT}/ {closings}", "[lazy]")
        is_open = expected.stage == "reasoning"
        return rest if is_open else f"(SPACE? {self._any_of(reasoning.opening)} {rest})?"

    def _whole(self, start: str) -> str:
        text = "\n".join([f"start: {start}", *self._lines, ""])
        check_limit(len(text), LARGEST_GRAMMAR, "the schemas take {} characters", InputError)
        return text

    def of_json(self, schema: Schema) -> str:
        return self._whole(f"SPACE? {self._json(schema, 'the schema', {})}")

    def of_calls(self, expected: Expected, is_parallel: bool, follows_text: bool = False) -> str:
        """Returns the grammar of the rest of a reply, from where its calls start."""
        self._numbers = expected.dialect.markers.numbers
        ending = expected.dialect.reasoning.answer_closing[:1]
        lead = self._any_of(ending) if expected.dialect.calls.is_channel else '"\\n"'
        return self._whole(f"{lead * follows_text} {self._calls(expected, is_parallel)}")

    def of_reply(self, expected: Expected, is_parallel: bool, schema: Schema | None) -> str:
        """Returns the grammar of free reasoning, followed by calls or by JSON of the schema."""
        self._numbers = expected.dialect.markers.numbers
        reasoning, is_channel = expected.dialect.reasoning, expected.dialect.calls.is_channel
        choices = []
        if expected.tools and not (is_channel and expected.stage == "answer"):
            choices.append(f"{'SPACE?' * (not is_channel)} {self._calls(expected, is_parallel)}")
        if schema is not None:
            opening = self._any_of(reasoning.answer_opening) * (expected.stage != "answer")
            closing = self._any_of((*reasoning.answer_closing * (not is_channel), ""))
            choices.append(f"{opening} SPACE? {self._json(schema, 'the schema', {})} {closing}")
        return self._whole(f"{self._reasoning(expected)} {_either(choices)}")
