"""Converts chat messages to the plain data that a template is given."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernweave.support.errors import InputError
from kernweave.support.limits import DEEPEST_VALUES

Message = dict[str, Any]

# It is appended to the text that the reply continues, and the prompt is cut off there. No message
# can hold a lone surrogate, and the space shows whether the template trims the text.
OPEN_END = "\ud800 "

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # one field, in several APIs
_OPTIONAL_SWITCHES = ("enable_thinking", "reasoning_effort")  # callers give them to any model


def checked_text(text: str, what: str) -> str:
    """Returns the text, unless it holds a lone surrogate, which no tokenizer can encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid text at character {error.start}") from None
    return text


def map_text(
    value: Any, change: Callable[[str], object], depth: int = 0, what: str = "a message"
) -> Any:
    """Returns a copy in JSON's types, with `change` applied to each string, keys included."""
    if depth > DEEPEST_VALUES:
        raise InputError(f"{what} is nested past the limit of {DEEPEST_VALUES} levels")

    def inner(part: Any) -> Any:
        return map_text(part, change, depth + 1, what)

    if isinstance(value, str):
        return change(str.__str__(value))  # an enum member counts as its value
    if isinstance(value, np.generic):
        return inner(value.item())
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {inner(key): inner(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [*map(inner, value)] if isinstance(value, list) else (*map(inner, value),)
    if dataclasses.is_dataclass(value):
        return inner({x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)})
    if hasattr(value, "model_dump"):  # as the tool calls of OpenAI's client have
        return inner(value.model_dump())
    return change(f"<{type(value).__name__}>")  # the placeholder that transformers writes too


def _is_message(x: Any) -> bool:
    return isinstance(x, Mapping) and bool(x.get("role")) and ("content" in x or "tool_calls" in x)


def variable_names(template: str) -> set[str]:
    """Returns the names that may be variables of a template, apart from the messages."""
    return set(re.findall(r"\w+", template)) - {"messages"}


def plain_variables(given: Mapping[str, Any], template: str) -> dict[str, Any]:
    """Checks the variables that a caller gives to a template, and returns them as plain data.

    A name that the template never mentions is refused, since it would have no effect.
    """
    mentioned, variables = variable_names(template), {}
    for name, value in given.items():
        if name not in mentioned:
            if value is None or name in _OPTIONAL_SWITCHES:
                continue
            raise InputError(f"{name!r} is neither an option nor a variable of the chat template")
        if name == "tools" and value is not None and not _is_list_of_mappings(value):
            raise InputError("tools must be a list of JSON schemas")
        variables[name] = map_text(value, partial(checked_text, what=name))
    return variables


def check_no_variables(given: Mapping[str, Any]) -> None:
    """Refuses a template's variables where the prompt passes through no template."""
    if given:
        raise InputError(f"{min(given)!r} is not an option, and no chat template is used")


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)


def plain_messages(given: Sequence[Any]) -> list[Message]:
    """Checks the messages, and returns them as plain dicts.

    As in transformers, fields of None are dropped, and reasoning gets its standard names.
    """
    if not all(map(_is_message, given)):
        raise InputError(
            "each message must be a mapping with a 'role' and a 'content' or 'tool_calls'"
        )
    messages = []
    for number, original in enumerate(given):
        fields = map_text(original, partial(checked_text, what=f"a field of message {number}"))
        message = {name: value for name, value in fields.items() if value is not None}
        if reasoning := [message[name] for name in REASONING_FIELDS if name in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        messages.append(message)
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def with_joined_parts(message: Message) -> Message:
    """Returns the message with one string in place of a content that is a list of text parts."""
    if isinstance(parts := message.get("content"), list | tuple) and all(map(_is_text_part, parts)):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def leave_open(message: Message, field: str) -> None:
    """Marks the end of a field's text as the place where the reply goes on."""
    if isinstance(given := message.get(field), str):
        for name in REASONING_FIELDS if field in REASONING_FIELDS else [field]:
            message[name] = given + OPEN_END
    elif isinstance(given, list | tuple) and (parts := [*filter(_is_text_part, given)]):
        parts[-1]["text"] += OPEN_END
    else:
        raise InputError(f"the last message has no text in {field!r} to continue")
