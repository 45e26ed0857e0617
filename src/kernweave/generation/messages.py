"""Converts chat messages to the plain data that a template is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernweave.support.errors import InputError
from kernweave.support.limits import DEEPEST_VALUES

Message = dict[str, Any]

_REASONING = ("reasoning_content", "thinking", "reasoning")  # one field's names in several APIs


def checked_text(text: str, what: str) -> str:
    """Returns the text, unless it holds a lone surrogate, which no tokenizer can encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid text at character {error.start}") from None
    return text


def map_text(value: Any, change: Callable[[str], object], depth: int = 0) -> Any:
    """Returns a copy in JSON's types, with `change` applied to each string, keys included."""
    if depth > DEEPEST_VALUES:
        raise InputError(f"a message is nested past the limit of {DEEPEST_VALUES} levels")

    def inner(part: Any) -> Any:
        return map_text(part, change, depth + 1)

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


def plain_messages(given: Sequence[Any]) -> list[Message]:
    """Checks the messages, and returns them as plain dicts.

    As in transformers, fields of None are dropped, and reasoning gets its standard names.
    """
    if not all(isinstance(x, Mapping) and x.get("role") and "content" in x for x in given):
        raise InputError("each message must be a mapping with a 'role' and a 'content'")
    messages = []
    for number, original in enumerate(given):
        fields = map_text(original, partial(checked_text, what=f"a field of message {number}"))
        message = {name: value for name, value in fields.items() if value is not None}
        if reasoning := [message[name] for name in _REASONING if name in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        messages.append(message)
    return messages
