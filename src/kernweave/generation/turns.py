"""Prepares the assistant's next turn in a chat: its prompt, its reader and its constraint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from kernweave.generation.formats.dialect import Dialect
from kernweave.generation.formats.history import fitted_messages, listed_tools
from kernweave.generation.formats.reader import Expected, ReplyReader
from kernweave.generation.formats.records import SPACES, Stage
from kernweave.generation.formats.tools import Schema, Tool, checked_tools, plain_json, standard
from kernweave.generation.messages import Message, leave_open, plain_messages, plain_variables
from kernweave.generation.parts import Constraint, Reader
from kernweave.generation.text import Text
from kernweave.support.errors import InputError, ModelError

_TAIL = 64  # the prompt's last tokens, which show whether it has opened the reasoning


class Named(NamedTuple):
    """The choice of one tool, which the reply has to call."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


class Turn(NamedTuple):
    """What one reply needs. The reader and the constraint hold its state, so they serve once."""

    prompt: list[int]
    reader: Reader
    constraint: Constraint | None


class _Banned(NamedTuple):
    """A `Constraint` that only keeps the model from one token."""

    token: int

    def restrict(self, logits: np.ndarray) -> None:
        logits[self.token : self.token + 1] = -np.inf

    def accept(self, token: int) -> None:
        pass


def _checked_schema(given: Mapping[str, Any]) -> Schema:
    if not isinstance(given, Mapping):
        raise InputError("the schema must be a JSON object")
    schema: Schema = standard(plain_json(given, "the schema"))
    return schema


def _callable(tools: list[Tool], choice: ToolChoice) -> list[Tool]:
    if isinstance(choice, Named):
        if not (named := [tool for tool in tools if tool.name == choice.name]):
            raise InputError(f"tool_choice names {choice.name!r}, which is not among the tools")
        return named
    if choice not in ("auto", "none", "required"):
        raise InputError(f"tool_choice must be auto, none, required or a tool, not {choice!r}")
    if choice == "required" and not tools:
        raise InputError("tool_choice is 'required', but there are no tools")
    return [] if choice == "none" else tools


def _opening_token(dialect: Dialect) -> int | None:
    """Returns the token without which no call can start, if the format has one."""
    calls = dialect.calls
    if calls.is_channel or calls.hint or not calls.opening:
        return None
    return dialect.added.get(dialect.markers.spelled(calls.opening[0].partition("~")[0]))


def _leave_open(messages: list[Message]) -> tuple[Stage, str]:
    """Marks the end of the last message. Returns which part of it goes on, and that part's text."""
    last = messages[-1]
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise InputError("only an assistant's message without tool calls can be continued")
    content, reasoning = last.get("content", ""), last.get("reasoning_content", "")
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise InputError("only text can be continued")
    if content:
        leave_open(last, "content")
        return "answer", content
    if reasoning:
        leave_open(last, "reasoning_content")
        return "reasoning", reasoning
    messages.pop()
    return "start", ""


def _stage_after(tail: str, dialect: Dialect, stage: Stage, written: str) -> tuple[Stage, str]:
    """Corrects the stage and the text that is written by what the prompt really ends with."""
    reasoning, stripped = dialect.reasoning, tail.rstrip(SPACES)
    if not written:
        if stripped.endswith(reasoning.opening):
            return "reasoning", ""
        is_closed = stripped.endswith(reasoning.closing) and not dialect.calls.is_channel
        return "answer" if is_closed else "start", ""
    if stage == "answer" and written.lstrip(SPACES).startswith(reasoning.opening):
        stage = "start"
    return stage, written.rstrip() if tail == stripped else written  # Some templates trim it.


def _prompt(
    dialect: Dialect,
    messages: list[Message],
    tools: list[Tool],
    given: Mapping[str, Any],
    is_open: bool,
    check: Callable[[str], None] | None,
) -> list[int]:
    if "tools" in given:
        raise InputError("tools cannot be given as a variable of the chat template")
    variables = plain_variables(given, dialect.chat.template)
    if dialect.has_thinking_switch and isinstance(given.get("enable_thinking"), bool):
        variables.setdefault("thinking", given["enable_thinking"])
    fitted, spellings = fitted_messages(messages, tools, dialect), dialect.markers.spellings

    def encoded(is_simple: bool) -> list[int]:
        listed = {"tools": listed_tools(tools, dialect, is_simple)}
        return dialect.chat.encode_plain(fitted, variables | listed, spellings, is_open, check)

    if tools and dialect.lists_tools:
        with suppress(ModelError):
            return encoded(False)
    try:
        return encoded(True)
    except ModelError as error:
        if dialect.works:  # The template is sound, so it failed on something in this request.
            raise InputError(str(error)) from None
        raise


def _constraint(
    text: Text,
    expected: Expected,
    watcher: ReplyReader,
    must_call: bool,
    is_parallel: bool,
    schema: Schema | None,
) -> Constraint:
    from kernweave.generation.formats.constraint import Enforced, EnforcedCalls

    grammars, markers = text.grammars, expected.dialect.markers
    if watcher.begun_call is not None or (schema is None and not must_call):
        matcher = grammars.matcher(lambda grammar: grammar.of_calls(expected, is_parallel))
        calls = EnforcedCalls(grammars, matcher, watcher, markers)
        if watcher.begun_call is not None and not calls.has_begun:
            raise InputError(
                "the message to continue has begun a call that its tool does not allow"
            )
        return calls
    if schema is None and expected.stage == "answer" and expected.written:
        matcher = grammars.matcher(lambda grammar: grammar.of_calls(expected, is_parallel, True))
        return Enforced(grammars, matcher)
    matcher = grammars.matcher(lambda grammar: grammar.of_reply(expected, is_parallel, schema))
    if (advanced := grammars.after(matcher, expected.written, markers)) is None:
        raise InputError("the message to continue is not the start of a reply that is allowed")
    whole, dialect = Enforced(grammars, advanced), expected.dialect
    may_reason = expected.stage != "answer" and dialect.reasoning.opening
    if not (may_reason and expected.tools and dialect.calls.ends_reasoning):
        return whole
    # The grammar of the whole reply would take a call within the reasoning for free text.
    matcher = grammars.matcher(lambda grammar: grammar.of_calls(expected, is_parallel))
    return EnforcedCalls(grammars, matcher, watcher, markers, whole)


def prepare_turns(
    text: Text,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: ToolChoice = "auto",
    parallel_calls: bool = True,
    schema: Mapping[str, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    continues: bool = False,
    check: Callable[[str], None] | None = None,
) -> Iterator[Turn]:
    """Yields a turn for each reply that is wanted to these messages, which are in OpenAI's form.

    `schema` is a JSON schema for the answer. With `continues`, the last message is the assistant's
    and goes on; the reader then leaves out the text that it already has. `check` may refuse the
    prompt's text before it is encoded.
    """
    shown = checked_tools(tools)
    allowed, dialect = _callable(shown, tool_choice), text.dialect(bool(shown))
    must_call = tool_choice not in ("auto", "none")
    answer_schema = None if schema is None or must_call else _checked_schema(schema)
    # Tools that may not be called stay in the prompt if that is safe, so that it is reused.
    banned = _opening_token(dialect) if shown and not allowed else None
    if not allowed and banned is None:
        shown, dialect = [], text.dialect(False)
    plain = plain_messages(messages)
    stage, written = _leave_open(plain) if continues and plain else ("start", "")
    if not plain:
        raise InputError("there are no messages")
    prompt = _prompt(dialect, plain, shown, variables or {}, bool(written), check)
    tail = b"".join(map(text.token_bytes, prompt[-_TAIL:])).decode(errors="replace")
    stage, written = _stage_after(dialect.markers.marked(tail), dialect, stage, written)
    expected = Expected(dialect, allowed, stage, written, answer_schema is not None)
    is_enforced = bool(allowed) or answer_schema is not None
    is_parallel = parallel_calls and not isinstance(tool_choice, Named)
    constraint: Constraint | None = None if banned is None else _Banned(banned)
    while True:
        if is_enforced:
            watcher = ReplyReader(expected, text.stream(prompt, is_exact=True))
            constraint = _constraint(text, expected, watcher, must_call, is_parallel, answer_schema)
        yield Turn(prompt, ReplyReader(expected, text.stream(prompt, is_enforced)), constraint)


def prepare_turn(text: Text, messages: Sequence[Mapping[str, Any]], **options: Any) -> Turn:
    """Returns the turn for a single reply. The options are those of `prepare_turns`."""
    return next(prepare_turns(text, messages, **options))


def json_constraint(text: Text, schema: Mapping[str, Any]) -> Constraint:
    """Returns the constraint that makes a whole reply JSON of this schema."""
    from kernweave.generation.formats.constraint import Enforced

    checked = _checked_schema(schema)
    return Enforced(text.grammars, text.grammars.matcher(lambda grammar: grammar.of_json(checked)))


def warm_up(text: Text) -> None:
    """Builds now what the first turns would otherwise have to wait for."""
    if text.has_template:
        text.dialect(True)
        text.dialect(False)
        _ = text.grammars
