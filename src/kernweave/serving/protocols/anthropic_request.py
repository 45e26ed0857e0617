"""Reads the requests of Anthropic's Messages API as the chats that templates take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from kernweave.generation.turns import Named, ToolChoice, Turn
from kernweave.serving.errors import Refusal
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols.fields import (
    AS_TEXT_BLOCKS,
    Fields,
    Items,
    JsonObject,
    SamplingFields,
    TextBlock,
    Thinking,
    with_notes_for_media,
)

# Claude Code starts its system prompt with such a header, which differs in every request. It is
# meant for the API, and would keep the prefix cache from ever matching.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)*\s*")


class _TextSource(Fields):
    type: Literal["text"]
    data: str


class _Document(Fields):
    UNSUPPORTED = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: _TextSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _SearchResult(Fields):
    UNSUPPORTED = _Document.UNSUPPORTED

    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]

    @property
    def text(self) -> str:
        return "\n".join((self.title, self.source, *(block.text for block in self.content)))


class _ToolReference(Fields):
    """What a search for tools has found. The model is shown all tools from the start."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_Text = TextBlock | _Document | _SearchResult


class _Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[_Text | _ToolReference, Field(discriminator="type")]],
        AS_TEXT_BLOCKS,
        BeforeValidator(with_notes_for_media),
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def plain(self) -> JsonObject:
        mark = "Error: " if self.is_error or self.status == "failed" else ""
        content = mark + "\n".join(block.text for block in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block = _Text | _Thought | _ToolUse | _ToolResult
_FOREIGN_BLOCKS = {
    "assistant": (_ToolResult,),
    "user": (_Thought, _ToolUse),
    "system": (_Thought, _ToolUse, _ToolResult),
}


class _Message(Fields):
    UNSUPPORTED = {"output_config": ({},)}

    role: Literal["user", "assistant", "system"]
    clear_at: Literal["next_user_message", "never"] = "never"
    content: Annotated[Items[Annotated[_Block, Field(discriminator="type")]], AS_TEXT_BLOCKS]


def _plain_turn(role: str, blocks: Sequence[_Block]) -> Iterator[JsonObject]:
    """Yields one role's turn as chat messages. Each result of a tool is a message of its own."""
    for block in blocks:
        if isinstance(block, _FOREIGN_BLOCKS[role]):
            raise Refusal(f"a message of the role {role!r} cannot hold a {block.type} block")
    results = [x.plain() for x in blocks if isinstance(x, _ToolResult)]
    texts = [x.text for x in blocks if isinstance(x, _Text)]
    yield from results
    if results and not texts:
        return
    # An assistant's blocks are pieces of what the model wrote, with their own spacing.
    message: JsonObject = {
        "role": role,
        "content": ("" if role == "assistant" else "\n").join(texts),
    }
    if reasoning := "".join(x.thinking for x in blocks if isinstance(x, _Thought)):
        message["reasoning_content"] = reasoning
    if uses := [x for x in blocks if isinstance(x, _ToolUse)]:
        message["tool_calls"] = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.input}}
            for x in uses
        ]
    yield message


class _Tool(Fields):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject = Field(alias="input_schema")
    strict: bool | None = None
    input_examples: Items[JsonObject] | None = None

    def plain(self) -> JsonObject:
        return {
            "type": "function",
            "function": self.model_dump(exclude={"type"}, exclude_none=True),
        }


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def plain(self) -> ToolChoice:
        if self.type == "tool":
            return Named(self.name)
        return "required" if self.type == "any" else self.type


class _Format(Fields):
    type: Literal["json_schema"]
    content: JsonObject = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class MessagesFields(SamplingFields):
    UNSUPPORTED = SamplingFields.UNSUPPORTED | {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    messages: Items[_Message] = Field(min_length=1)
    system: Annotated[Items[TextBlock], AS_TEXT_BLOCKS] = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of output_config.format
    chat_template_kwargs: JsonObject = {}
    thread: None = None

    @field_validator("thread", mode="before")
    @classmethod
    def _refuse_thread(cls, _: Any) -> None:
        """On this refusal, the client's tool runner goes on by sending its whole history."""
        details = {"error_code": "thread_unsupported_request"}
        message = "this server keeps no thread; send the whole conversation in each request"
        raise Refusal(message, code="thread_declined", details=details)

    def _chat(self) -> list[JsonObject]:
        texts = (_BILLING_HEADER.sub("", block.text) for block in self.system)
        system = "\n".join(filter(None, texts))
        chat: list[JsonObject] = [{"role": "system", "content": system}] if system else []
        last = max((n for n, x in enumerate(self.messages) if x.role == "user"), default=0)
        shown = (x for n, x in enumerate(self.messages) if n >= last or x.clear_at == "never")
        for role, run in groupby(shown, lambda message: message.role):
            chat += _plain_turn(role, [block for message in run for block in message.content])
        return chat

    def _variables(self, model: ServedModel) -> JsonObject:
        """As in the API, a model thinks only if the request or the server's options ask for it."""
        variables: JsonObject = {"enable_thinking": model.variables.get("enable_thinking", False)}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables | self.chat_template_kwargs

    def turn(self, model: ServedModel, check: Callable[[str], None] | None = None) -> Turn:
        chat, form = self._chat(), self.output_config.format or self.output_format
        turns = model.turns(
            chat,
            self._variables(model),
            tools=[tool.plain() for tool in self.tools],
            tool_choice=self.tool_choice.plain(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            schema=form and form.content,
            continues=chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1],
            check=check,
        )
        return next(turns)
