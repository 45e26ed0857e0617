"""OpenAI's /v1/completions, which continues a prompt as it is."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.generation.text import Text
from kernweave.generation.turns import json_constraint
from kernweave.serving.errors import Refusal, unsupported
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols.answer import Answer
from kernweave.serving.protocols.fields import JsonObject
from kernweave.serving.protocols.openai import OpenAIAnswer, OpenAIFields, finite, token_name
from kernweave.support.limits import MOST_TOP_LOGPROBS

_Count = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


def _is_prompt(value: Any) -> bool:
    is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
    return is_tokens or isinstance(value, str)


class _CompletionFields(OpenAIFields):
    UNSUPPORTED = OpenAIFields.UNSUPPORTED | {"suffix": ("",), "add_special_tokens": (True,)}

    prompt: Any
    echo: bool = False
    logprobs: Annotated[_Count | None, BeforeValidator(lambda x: None if x is False else x)] = None
    best_of: int | None = None

    def prompts(self) -> list[str | list[int]]:
        if _is_prompt(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(_is_prompt, self.prompt)):
            return self.prompt
        message = "prompt: Input should be text, a list of token numbers, or a list of those"
        raise Refusal(message, param="prompt")


class _Offsets:
    """Finds where in a choice's text each of its tokens starts."""

    def __init__(self, text: Text, start: int = 0, echoed: int = 0) -> None:
        """The first `echoed` tokens are the prompt's, of which even the special ones are shown."""
        self._text, self._length, self._echoed = text, start, echoed
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def after(self, token: int) -> int:
        """Moves past a token, and returns the index of the character in which it starts."""
        start = self._length
        if self._echoed > 0 or token not in self._text.special_tokens:
            self._length += len(self._decoder.decode(self._text.token_bytes(token)))
        self._echoed -= 1
        return max(start, 0)


class _CompletionAnswer(OpenAIAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    NO_CONTENT = {"text": ""}

    def __init__(
        self, model: ServedModel, replies: Sequence[Reply], fields: _CompletionFields
    ) -> None:
        super().__init__(model, replies, fields)
        self._gives_scores = fields.logprobs is not None
        self._echoes: dict[int, str] = {}  # those that have yet to be written
        self._offsets = [_Offsets(model.text) for _ in replies]
        if fields.echo:
            for index, prompt in enumerate(x for x in fields.prompts() for _ in range(fields.n)):
                tokens = replies[index].request.prompt
                spelt = b"".join(map(self._spelling, tokens)).decode(errors="replace")
                self._echoes[index] = echo = prompt if isinstance(prompt, str) else spelt
                # A tokenizer may put a token or a space before the text.
                self._offsets[index] = _Offsets(model.text, len(echo) - len(spelt), len(tokens))

    def _logprobs(self, index: int, first: Sequence[int], scores: Sequence[Score]) -> JsonObject:
        """`first` holds a prompt's first token if that is echoed. Nothing predicts that token."""
        tokens = [*first, *(x.token for x in scores)]
        tops = [
            # Of two tokens with the same text, the likelier is written last and so stays.
            {
                token_name(self._spelling(token)): finite(logprob)
                for token, logprob in sorted([*x.top, (x.token, x.logprob)], key=lambda y: y[1])
            }
            for x in scores
        ]
        unknown = [None] * len(first)
        return {
            "tokens": [token_name(self._spelling(token)) for token in tokens],
            "token_logprobs": [*unknown, *(finite(x.logprob) for x in scores)],
            "top_logprobs": [*unknown, *(dict(reversed(top.items())) for top in tops)],
            "text_offset": [*map(self._offsets[index].after, tokens)],
        }

    def _choice(self, index: int, parts: Sequence[Part], scores: Sequence[Score]) -> JsonObject:
        first = self.replies[index].request.prompt[:1] if index in self._echoes else []
        text = self._echoes.pop(index, "") + "".join(part.text for part in parts)
        if self._gives_scores and (scores or first or not self.is_streamed):
            return {"text": text, "logprobs": self._logprobs(index, first, scores)}
        return {"text": text} if text or not self.is_streamed else {}


def answer_completion(model: ServedModel, body: bytes) -> Answer:
    fields = _CompletionFields.parse(body)
    prompts, schema, text = fields.prompts(), fields.answer_schema(), model.text
    fields.check_count(model, len(prompts))
    if fields.best_of not in (None, 1, fields.n):
        raise unsupported("a best_of other than n", "best_of")
    replies: list[Reply] = []
    for prompt in prompts:
        if isinstance(prompt, str):
            model.check_length(prompt)
        tokens = text.encode(prompt, chat=False) if isinstance(prompt, str) else prompt
        for variant in range(fields.n):
            request = fields.request(
                model,
                tokens,
                constraint=None if schema is None else json_constraint(text, schema),
                top_logprobs=fields.logprobs,
                scores_prompt=fields.echo and fields.logprobs is not None,
            )
            replies.append(model.reply(request, variant))
    return _CompletionAnswer(model, replies, fields)
