"""Anthropic's /v1/messages, its count of tokens, and its description of a model."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.serving.errors import Refusal
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols.answer import Answer, event, merged, new_id
from kernweave.serving.protocols.anthropic_request import MessagesFields
from kernweave.serving.protocols.fields import JsonObject

_STOP_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {  # a delta's type and field, for each kind of part
    "answer": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has no signature. None is checked.


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name.encode())


def _block(kind: str, text: str) -> JsonObject:
    if kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": text, "input": {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
    return {"type": "text", "text": text}


class _MessageAnswer(Answer):
    keep_alive = _event("ping")

    def __init__(self, model: ServedModel, reply: Reply, fields: MessagesFields) -> None:
        super().__init__([reply], fields.stream)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = model.name
        self._hides_thinking = fields.thinking is not None and fields.thinking.display == "omitted"
        self._kinds: list[str] = []  # the kind of part that began each block so far
        self._has_started = False

    def _usage(self) -> JsonObject:
        """`input_tokens` leaves out the cached tokens, whereas OpenAI's count includes them."""
        prompt, cached, generated = self.token_counts()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }

    def _ending(self) -> JsonObject:
        (reply,) = self.replies
        reason = _STOP_REASONS[str(reply.stop_reason)]
        if reason == "end_turn" and "call" in self._kinds:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": reply.stop_text or None}

    def _visible(self, parts: Sequence[Part]) -> Sequence[Part]:
        if self._hides_thinking:
            parts = [x._replace(text="") if x.kind == "reasoning" else x for x in parts]
        return merged(parts)

    def whole(self, outputs: Sequence[tuple[Sequence[Part], Sequence[Score]]]) -> dict[str, Any]:
        content: list[JsonObject] = []
        for kind, text in self._visible(outputs[0][0]):
            if kind != "arguments":
                content.append(_block(kind, text))
                self._kinds.append(kind)
            elif text.strip():  # They are incomplete if the reply was cut short.
                content[-1]["input"] = from_json(text, allow_partial=True)
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def _delta(self, **delta: str) -> bytes:
        return _event("content_block_delta", index=len(self._kinds) - 1, delta=delta)

    def _end_block(self) -> bytes:
        if not self._kinds:
            return b""
        stop = _event("content_block_stop", index=len(self._kinds) - 1)
        if self._kinds[-1] == "reasoning":
            return self._delta(type="signature_delta", signature=_SIGNATURE) + stop
        return stop

    def _next_block(self, part: Part) -> bytes:
        block = _block(part.kind, part.text if part.kind == "call" else "")
        if "signature" in block:
            block["signature"] = ""
        ending, index = self._end_block(), len(self._kinds)
        self._kinds.append(part.kind)
        return ending + _event("content_block_start", index=index, content_block=block)

    def events(
        self, index: int, parts: Sequence[Part], scores: Sequence[Score], is_last: bool
    ) -> bytes:
        written = []
        if not self._has_started:  # Only now is it known how much of the prompt was cached.
            self._has_started = True
            usage = self._usage() | {"output_tokens": 0}
            message: JsonObject = {**self._head, "content": [], "usage": usage}
            message |= dict.fromkeys(("stop_reason", "stop_sequence"))
            written.append(_event("message_start", message=message))
        for part in self._visible(parts):
            if part.kind == "call" or (
                part.kind != "arguments" and self._kinds[-1:] != [part.kind]
            ):
                written.append(self._next_block(part))
            if part.kind != "call" and part.text:
                kind, name = _DELTAS[part.kind]
                written.append(self._delta(type=kind, **{name: part.text}))
        return b"".join(written)

    def closing(self) -> bytes:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return self._end_block() + ending + _event("message_stop")

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body(is_anthropic=True), b"error")


def answer_message(model: ServedModel, body: bytes) -> Answer:
    fields = MessagesFields.parse(body)
    if fields.max_tokens is None:
        raise Refusal("max_tokens: Field required", param="max_tokens")
    turn = fields.turn(model, model.check_length)
    request = fields.request(model, turn.prompt, reader=turn.reader, constraint=turn.constraint)
    return _MessageAnswer(model, model.reply(request), fields)


def count_tokens(model: ServedModel, body: bytes) -> JsonObject:
    return {"input_tokens": len(MessagesFields.parse(body).turn(model).prompt)}


def model_entry(model: ServedModel) -> JsonObject:
    return {
        "type": "model",
        "id": model.name,
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.scheduler.context,
        "max_tokens": model.scheduler.context,
    }


def model_list(model: ServedModel) -> JsonObject:
    ends = dict.fromkeys(("first_id", "last_id"), model.name)
    return {"data": [model_entry(model)], "has_more": False, **ends}
