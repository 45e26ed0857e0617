"""OpenAI's /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field, model_validator
from pydantic_core import from_json

from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.generation.turns import Named, ToolChoice
from kernweave.serving.errors import Refusal
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols.answer import Answer, new_id
from kernweave.serving.protocols.fields import (
    AS_TEXT_BLOCKS,
    Fields,
    Items,
    JsonObject,
    TextBlock,
    Thinking,
    text_as,
    with_notes_for_media,
)
from kernweave.serving.protocols.openai import OpenAIAnswer, OpenAIFields, finite, token_name
from kernweave.support.limits import MOST_TOP_LOGPROBS

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _RefusalBlock(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def _arguments(text: str) -> JsonObject:
    """Keeps what is valid of them, since a call that was cut short stays in an agent's history."""
    try:
        arguments = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


class _CalledFunction(Fields):
    name: str
    arguments: Annotated[JsonObject, text_as(_arguments)] = {}


class _Call(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Fields):
    UNSUPPORTED = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Items[Annotated[TextBlock | _RefusalBlock, Field(discriminator="type")]], AS_TEXT_BLOCKS
    ] = []
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[_Call] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_of_result(cls, value: Any) -> Any:
        match value:
            case {"role": "tool", "content": list(blocks)}:
                return value | {"content": with_notes_for_media(blocks)}
        return value

    def plain(self) -> JsonObject:
        more = self.model_dump(exclude={"role", "content", "refusal"}, exclude_none=True)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(block.text for block in self.content) or self.refusal,
            **{name: value for name, value in more.items() if value},
        }


class _Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _Mode(Fields):
    type: Literal["auto", "none", "required"]


class _NamedChoice(Fields):
    type: Literal["function"]
    function: _Function


class _AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _ChatFields(OpenAIFields):
    UNSUPPORTED = OpenAIFields.UNSUPPORTED | {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        # vLLM's
        "add_special_tokens": (False,),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
    }

    messages: Items[_Message] = Field(min_length=1)
    tools: Items[_Tool] = []
    tool_choice: Annotated[
        Annotated[_Mode | _NamedChoice | _AllowedChoice, Field(discriminator="type")],
        text_as(lambda mode: {"type": mode}),
    ] = _Mode(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    reasoning_effort: _Effort | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", AliasPath("reasoning", "enabled"))
    )
    thinking: Thinking | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def offer(self) -> tuple[list[JsonObject], ToolChoice]:
        """Returns the tools that the model may call, and whether it has to."""
        tools, choice = self.tools, self.tool_choice
        mode: ToolChoice
        if isinstance(choice, _AllowedChoice):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            if unknown := names - {tool.function.name for tool in tools}:
                raise Refusal(f"{min(unknown)!r} is not one of the tools", param="tool_choice")
            tools = [tool for tool in tools if tool.function.name in names]
            mode = choice.allowed_tools.mode
        else:
            mode = choice.type if isinstance(choice, _Mode) else Named(choice.function.name)
        return [tool.model_dump(exclude_none=True) for tool in tools], mode

    def variables(self) -> JsonObject:
        variables: JsonObject = {}
        if (effort := self.reasoning_effort) is not None:
            variables["enable_thinking"] = effort != "none"
            if effort != "none":
                variables["reasoning_effort"] = effort
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables | self.chat_template_kwargs

    def continues(self) -> bool:
        last = self.messages[-1]
        can_continue = last.role == "assistant" and not last.tool_calls
        if self.continue_final_message or self.add_generation_prompt is False:
            if not can_continue:
                message = "only an assistant's message without tool calls can be continued"
                raise Refusal(message, param="continue_final_message")
            return True
        is_declined = self.continue_final_message is False or self.add_generation_prompt
        return can_continue and not is_declined


class _ChatAnswer(OpenAIAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    NO_CONTENT = {"delta": {}}

    def __init__(self, model: ServedModel, replies: Sequence[Reply], fields: _ChatFields) -> None:
        super().__init__(model, replies, fields)
        self._gives_scores = fields.logprobs
        self._call_counts = [0] * len(replies)
        self._unopened = set(range(len(replies)))

    def _finish_reason(self, index: int) -> str:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self._call_counts[index] else reason

    def _shown(self, index: int, scores: Sequence[Score], is_last: bool) -> Sequence[Score]:
        """Leaves out the score of the stop token, which is no part of the message."""
        return scores[:-1] if is_last and self.replies[index].stop_reason == "end" else scores

    def _entry(self, token: int, logprob: float) -> JsonObject:
        spelling = self._spelling(token)
        return {"token": token_name(spelling), "logprob": finite(logprob), "bytes": list(spelling)}

    def _logprobs(self, scores: Sequence[Score]) -> JsonObject:
        content = [
            {**self._entry(x.token, x.logprob), "top_logprobs": [self._entry(*y) for y in x.top]}
            for x in scores
        ]
        return {"content": content, "refusal": None}

    def _delta(self, index: int, parts: Sequence[Part]) -> JsonObject:
        delta: JsonObject = {}
        calls: list[dict[str, Any]] = []
        for kind, text in parts:
            if kind == "call":
                number, function = self._call_counts[index], {"name": text, "arguments": ""}
                self._call_counts[index] += 1
                calls.append(
                    {
                        "index": number,
                        "id": new_id("call_"),
                        "type": "function",
                        "function": function,
                    }
                )
            elif kind != "arguments":
                name = "content" if kind == "answer" else "reasoning_content"
                delta[name] = delta.get(name, "") + text
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:  # An earlier chunk began this call.
                calls.append(
                    {"index": self._call_counts[index] - 1, "function": {"arguments": text}}
                )
        if calls:
            delta["tool_calls"] = calls
        return delta

    def _choice(self, index: int, parts: Sequence[Part], scores: Sequence[Score]) -> JsonObject:
        delta = self._delta(index, parts)
        logprobs = self._logprobs(scores) if self._gives_scores else None
        if self.is_streamed:
            return {"delta": delta, "logprobs": logprobs} if delta or scores else {}
        for call in (calls := delta.get("tool_calls", [])):
            del call["index"]
        message = {"role": "assistant", "content": None if calls else "", "refusal": None, **delta}
        return {"message": message, "logprobs": logprobs}

    def events(
        self, index: int, parts: Sequence[Part], scores: Sequence[Score], is_last: bool
    ) -> bytes:
        written = super().events(index, parts, scores, is_last)
        if index not in self._unopened:
            return written
        self._unopened.remove(index)
        return self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) + written


def answer_chat(model: ServedModel, body: bytes) -> Answer:
    fields = _ChatFields.parse(body)
    fields.check_count(model, 1)
    if fields.top_logprobs and not fields.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
    tools, tool_choice = fields.offer()
    turns = model.turns(
        [message.plain() for message in fields.messages],
        fields.variables(),
        tools=tools,
        tool_choice=tool_choice,
        parallel_calls=fields.parallel_tool_calls,
        schema=fields.answer_schema(),
        continues=fields.continues(),
        check=model.check_length,
    )
    replies = []
    for variant, turn in enumerate(islice(turns, fields.n)):
        request = fields.request(
            model,
            turn.prompt,
            reader=turn.reader,
            constraint=turn.constraint,
            top_logprobs=fields.top_logprobs if fields.logprobs else None,
        )
        replies.append(model.reply(request, variant))
    return _ChatAnswer(model, replies, fields)
