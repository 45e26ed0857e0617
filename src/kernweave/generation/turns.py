"""Prepares the assistant's next turn in a chat: its prompt, its reader and its constraint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kernweave.generation.parts import Constraint, Part, Reader
from kernweave.generation.text import Text
from kernweave.support.errors import InputError


class Named(NamedTuple):
    """The choice of one tool, which the reply has to call."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


class Turn(NamedTuple):
    """What one reply needs. The reader and the constraint hold its state, so they serve once."""

    prompt: list[int]
    reader: Reader
    constraint: Constraint | None


def prepare_turn(
    text: Text,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: ToolChoice = "auto",
    parallel_calls: bool = True,
    schema: Mapping[str, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    continues: bool = False,
) -> Turn:
    """Returns the turn that follows these messages, which are in OpenAI's chat form."""
    if schema is not None or continues or tool_choice not in ("auto", "none"):
        raise InputError("schemas, required calls and continued messages are not supported")
    prompt = text.encode(messages, True, {**(variables or {}), "tools": list(tools) or None})
    stream = text.stream(prompt)

    def reader(tokens: Sequence[int], is_last: bool) -> list[Part]:
        return [Part("answer", piece)] if (piece := stream(tokens, is_last)) else []

    return Turn(prompt, reader, None)


def json_constraint(text: Text, schema: Mapping[str, Any]) -> Constraint:
    """Returns the constraint that makes a whole reply JSON of this schema."""
    raise InputError("schemas are not supported")


def warm_up(text: Text) -> None:
    """Builds now what the first turn would otherwise have to wait for."""
    _ = text.stop_tokens
