"""What OpenAI's two endpoints for completions share, and its description of a model."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.serving.errors import Refusal
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols.answer import Answer, event, merged, new_id
from kernweave.serving.protocols.fields import Fields, JsonObject, SamplingFields
from kernweave.support.limits import MOST_CHOICES

_LEAST_LOGPROB = -9999.0  # The API gives this in place of minus infinity, which JSON lacks.


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, float(logprob))


def token_name(spelling: bytes) -> str:
    """Returns a token's text, or its bytes as the API writes them if they are not whole text."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def model_entry(model: ServedModel) -> JsonObject:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "kernweave",
        "max_model_len": model.scheduler.context,  # vLLM's field, which clients know
    }


def model_list(model: ServedModel) -> JsonObject:
    return {"object": "list", "data": [model_entry(model)]}


class _NamedSchema(Fields):
    content: JsonObject | None = Field(default=None, alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: JsonObject | None = Field(default=None, alias="schema")  # as in llama.cpp


class _StreamOptions(Fields):
    include_usage: bool = False


class OpenAIFields(SamplingFields):
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    json_schema: JsonObject | None = Field(
        None, validation_alias=AliasChoices("json_schema", "guided_json")
    )

    def answer_schema(self) -> JsonObject | None:
        given = self.response_format
        if given.type == "text":
            return self.json_schema
        named = given.json_schema and given.json_schema.content
        if named is None and given.content is None and given.type == "json_schema":
            place = "response_format.json_schema.schema"
            raise Refusal(f"{place}: Field required", param=place)
        return named or given.content or {"type": "object"}

    def check_count(self, model: ServedModel, prompts: int) -> None:
        if (count := prompts * self.n) > (most := min(MOST_CHOICES, model.capacity)):
            raise Refusal(f"this asks for {count} choices, and the limit is {most}", param="n")


class OpenAIAnswer(Answer):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    NO_CONTENT: ClassVar[JsonObject]  # for the chunk that gives the finish reason

    def __init__(self, model: ServedModel, replies: Sequence[Reply], fields: OpenAIFields) -> None:
        super().__init__(replies, fields.stream, fields.n)
        self._spelling = model.text.token_bytes
        self._streams_usage = fields.stream_options.include_usage
        self._head: JsonObject = {
            "id": new_id(self.ID_PREFIX),
            "object": self.CHUNK_OBJECT if fields.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model.name,
        }
        if self._streams_usage:
            self._head["usage"] = None

    @abstractmethod
    def _choice(self, index: int, parts: Sequence[Part], scores: Sequence[Score]) -> JsonObject:
        """Returns the content of a choice. It is empty if a stream has nothing to send."""

    def _finish_reason(self, index: int) -> str:
        return "stop" if self.replies[index].stop_reason in ("end", "stop") else "length"

    def _shown(self, index: int, scores: Sequence[Score], is_last: bool) -> Sequence[Score]:
        """Even the stop token has a score, since evaluation harnesses count back from the end."""
        return scores

    def _usage(self) -> JsonObject:
        prompt, cached, generated = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chunk(self, index: int, content: JsonObject, reason: str | None = None) -> bytes:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": reason}
        return event({**self._head, "choices": [choice]})

    def whole(self, outputs: Sequence[tuple[Sequence[Part], Sequence[Score]]]) -> dict[str, Any]:
        choices = []
        for index, (parts, scores) in enumerate(outputs):
            content = self._choice(index, merged(parts), self._shown(index, scores, True))
            reason = self._finish_reason(index)
            choices.append({"index": index, "logprobs": None, **content, "finish_reason": reason})
        return {**self._head, "choices": choices, "usage": self._usage()}

    def events(
        self, index: int, parts: Sequence[Part], scores: Sequence[Score], is_last: bool
    ) -> bytes:
        content = self._choice(index, merged(parts), self._shown(index, scores, is_last))
        written = self._chunk(index, content) if content else b""
        if is_last:
            written += self._chunk(index, self.NO_CONTENT, self._finish_reason(index))
        return written

    def closing(self) -> bytes:
        usage = {**self._head, "choices": [], "usage": self._usage()}
        return (event(usage) if self._streams_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body(is_anthropic=False))
