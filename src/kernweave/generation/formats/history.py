"""Fits a conversation in OpenAI's form to what a chat template can write.

Tools, messages and results that the template would refuse or leave out are written in another way.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from kernweave.generation.formats.dialect import Dialect
from kernweave.generation.formats.records import ID_LENGTH
from kernweave.generation.formats.tools import Tool, parameters_of, types_of
from kernweave.generation.messages import REASONING_FIELDS, Message
from kernweave.support.errors import InputError

_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{ID_LENGTH}}}")
_TOOLS = """You can call these tools:
<tools>
{}
</tools>

To call a tool, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
The result will be sent to you between <tool_response> tags. If you need no tool, just answer."""
_WITH_TOOLS = "You are a helpful assistant with some tools."


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _call(given: Any, what: str, default_id: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{what}: each tool call must have a function with a name")
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise InputError(f"{what}: the arguments of a tool call must be an object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(given.get("id") or default_id), "type": "function", "function": function}


def _completed(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each message text, each call an id, and each result the id and the name of its call."""
    unanswered: dict[str, str] = {}
    for number, given in enumerate(messages):
        what, message = f"message {number}", {"content": "", **given}
        for field in ("role", "content", *REASONING_FIELDS):
            if not isinstance(message.get(field, ""), str):
                raise InputError(f"{what}: its {field} must be text")
        if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
            raise InputError(f"{what}: its tool_calls must be a list")
        if message["role"] == "developer":
            message["role"] = "system"
        elif message["role"] == "tool":
            call_id = str(message.get("tool_call_id") or next(iter(unanswered), f"call_{number}"))
            message["tool_call_id"] = call_id
            if call_id in unanswered:
                message.setdefault("name", unanswered.pop(call_id))
        if calls:
            calls = [_call(x, what, f"call_{number}_{n}") for n, x in enumerate(calls)]
            message["tool_calls"] = calls
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        yield message


def _in_order_of_calls(messages: Iterable[Message]) -> Iterator[Message]:
    """Sorts the results, since most templates leave only their order to match them with calls."""
    places: dict[str, int] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result["tool_call_id"], len(places)))
        else:
            places = {call["id"]: n for n, call in enumerate(run[-1].get("tool_calls", ()))}
        yield from run


def _short_id(given: str) -> str:
    digest = hashlib.sha256(given.encode()).hexdigest()
    return given if _SHORT_ID.fullmatch(given) else digest[:ID_LENGTH]


def _take_reasoning(message: Message) -> str:
    return next(filter(None, [message.pop(name, "") for name in REASONING_FIELDS]), "")


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Splits a message with several calls, and puts each result after its call."""
    done = 0
    for number, message in enumerate(messages):
        if number < done:
            continue
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        following = (messages[n] for n in range(number + 1, len(messages)))
        results: dict[str, list[Message]] = {}
        done = number + 1
        for result in takewhile(lambda x: x["role"] == "tool", following):
            results.setdefault(result["tool_call_id"], []).append(result)
            done += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(call["id"], [])
            message = {"role": "assistant", "content": ""}
        yield from (result for rest in results.values() for result in rest)


def _write_reply(message: Message, dialect: Dialect) -> None:
    """Moves the reasoning and the calls of a message to where the template will write them."""
    gap = dialect.calls.gap * bool(message["content"])
    written = None if dialect.writes_reasoning else dialect.reasoning.written
    if written and (reasoning := _take_reasoning(message)):
        before, between, after = written
        message["content"] = before + reasoning + between + message["content"] + after
    if not (calls := message.get("tool_calls")):
        return
    if not dialect.writes_calls and (written := dialect.calls.written):
        before, between, after = written
        listed = between.join(_json(call["function"]) for call in message.pop("tool_calls"))
        message["content"] += gap + before + listed + after
        return
    if dialect.refuses_answer_beside_reasoning and (reasoning := _take_reasoning(message)):
        message |= dict.fromkeys(REASONING_FIELDS, _joined(reasoning, message["content"]))
        message["content"] = ""
    for call in calls:
        if dialect.wants_short_ids:
            call["id"] = _short_id(call["id"])
        if dialect.wants_text_arguments:
            call["function"]["arguments"] = _json(call["function"]["arguments"])


def _with_results(messages: list[Message], dialect: Dialect) -> Iterator[Message]:
    """If the template has no role for results, those of one turn become a user's message."""
    results: list[str] = []
    for message in [*messages, None]:
        if message and message["role"] == "tool" and not dialect.writes_results:
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if results:
            yield {"role": "user", "content": "\n".join(results)}
            results = []
        if message and message["role"] == "tool":
            message["role"] = dialect.calls.result_role
            if dialect.wants_short_ids:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        if message:
            yield message


def _with_system(messages: list[Message], tools: Sequence[Tool], dialect: Dialect) -> list[Message]:
    """Adds the tools that the template will not list, and moves system messages that it refuses."""
    first = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(first) :]
    if not dialect.takes_late_system:
        first = [first[0] | {"content": _joined(*(x["content"] for x in first))}] if first else []
        rest = [x | {"role": "user"} if x["role"] == "system" else x for x in rest]
    if tools and not dialect.lists_tools:
        system = dict(first[0]) if first else {"role": "system", "content": ""}
        if field := dialect.calls.system_field:
            system[field] = _json([tool.function for tool in tools])
            system["content"] = system["content"] or _WITH_TOOLS
        else:
            listing = _TOOLS.format("\n".join(_json(tool.function) for tool in tools))
            system["content"] = _joined(system["content"], listing)
        first = [system, *first[1:]]
    ends_with_user = not rest or rest[-1]["role"] == "user"
    if not first or (dialect.takes_system if ends_with_user else dialect.always_takes_system):
        return first + rest
    user = rest.pop(0) if rest and rest[0]["role"] == "user" else {"role": "user", "content": ""}
    return [user | {"content": _joined(*(x["content"] for x in [*first, user]))}, *rest]


def _alternating(messages: list[Message]) -> list[Message]:
    """Makes the user and the assistant take turns. Calls and results do not count as turns."""
    fitted: list[Message] = []
    texts: list[list[str]] = []
    last = "assistant"
    for message in messages:
        role = message["role"]
        is_turn = role in ("user", "assistant") and "tool_calls" not in message
        if is_turn and role == last:
            if fitted and fitted[-1]["role"] == role and "tool_calls" not in fitted[-1]:
                fitted[-1] |= message
                texts[-1].append(message["content"])
                continue
            fitted.append({"role": "assistant" if role == "user" else "user"})
            texts.append([" "])  # Some templates refuse an empty message.
        last = role if is_turn else last
        fitted.append(dict(message))
        texts.append([message["content"]])
    return [x | {"content": _joined(*parts)} for x, parts in zip(fitted, texts, strict=True)]


def fitted_messages(
    given: Sequence[Message], tools: Sequence[Tool], dialect: Dialect
) -> list[Message]:
    """Returns the messages for the template. They may hold the characters of `dialect.markers`."""
    messages = list(_in_order_of_calls(_completed(given)))
    if dialect.writes_calls and not dialect.writes_several_calls:
        messages = list(_one_call_each(messages))
    for message in messages:
        if message["role"] == "assistant":
            _write_reply(message, dialect)
    messages = _with_system(list(_with_results(messages, dialect)), tools, dialect)
    return _alternating(messages) if dialect.alternates else messages


def _simplified(tool: Tool) -> dict[str, Any]:
    """Returns a tool's function with each parameter's schema moved into its description."""
    named, required, *_ = parameters_of(tool.schema)
    properties = {}
    for name, schema in named.items():
        types = types_of({"anyOf": [schema]}, {}) - {"null"}
        kind = types.pop() if len(types) == 1 else "any"
        properties[name] = {"type": kind, "description": _json(schema)}
    parameters = {"type": "object", "properties": properties, "required": required}
    return tool.function | {"parameters": parameters}


def listed_tools(
    tools: Sequence[Tool], dialect: Dialect, is_simple: bool
) -> list[dict[str, Any]] | None:
    """Returns the template's variable `tools`. Some templates fail on all but simple schemas."""
    if not tools or not dialect.lists_tools:
        return None
    functions = [_simplified(tool) if is_simple else tool.function for tool in tools]
    if dialect.wants_descriptions:
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        functions = [function | usual | function for function in functions]
    return [{"type": "function", "function": function} for function in functions]
