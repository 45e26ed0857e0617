"""The model that is served, as the protocols see it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernweave.generation.batching.scheduler import Scheduler
from kernweave.generation.messages import variable_names
from kernweave.generation.reply import Reply, Request
from kernweave.generation.sampling import Sampling
from kernweave.generation.text import Text
from kernweave.generation.tokenizer import encoding_of
from kernweave.generation.turns import Turn, prepare_turns
from kernweave.serving.errors import Refusal
from kernweave.support.errors import ContextError

# A text with more bytes than this for each token of context is unlikely to fit.
_SUSPECT_BYTES = 8
# Such a text is counted in slices of so many characters. A cut adds fewer tokens than the slack.
_SLICE, _SLACK = 1 << 14, 16


@dataclass(frozen=True)
class ServedModel:
    """A model with the server's defaults. Its methods may be called on any thread.

    `capacity` is the most replies that may run or wait. `variables` go to the chat template.
    """

    name: str
    text: Text
    scheduler: Scheduler
    capacity: int
    sampling: Sampling
    variables: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    def without_paths(self, message: str) -> str:
        """Puts the model's name in place of its files' location, which is private."""
        folder = self.text._label
        return self.name + message.removeprefix(folder) if message.startswith(folder) else message

    def _too_long(self, length: int, remark: str = "") -> Refusal:
        """Agents look for these phrases of the two APIs, and then shorten their history."""
        context = self.scheduler.context
        message = (
            f"prompt is too long: {length} tokens > {min(context, length - 1)} maximum. "
            f"This model's maximum context length is {context} tokens.{remark}"
        )
        return Refusal(message, 400, "context_length_exceeded")

    def check_length(self, prompt: str) -> None:
        """Refuses a prompt that is far too long, having tokenised only as much as would fit."""
        context, count = self.scheduler.context, 0
        if len(prompt.encode()) <= _SUSPECT_BYTES * context:
            return
        for end in range(_SLICE, len(prompt), _SLICE):
            encoded = encoding_of(self.text._tokenizer.backend, prompt[end - _SLICE : end])
            if (count := count + len(encoded) - _SLACK) > context:
                estimate = count * len(prompt) // end
                raise self._too_long(estimate, " The prompt's length is an estimate.")

    def turns(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], **options: Any
    ) -> Iterator[Turn]:
        """Clients send the same variables to every model, so those without effect are dropped."""
        if not self.text.has_template:
            message = f"{self.name} has no chat template, so it serves only /v1/completions"
            raise Refusal(message, code="no_chat_template")
        template = self.text.dialect(bool(options.get("tools"))).chat.template
        known = variable_names(template) | {"enable_thinking"}
        used = {name: x for name, x in {**self.variables, **variables}.items() if name in known}
        return prepare_turns(self.text, messages, variables=used, **options)

    def reply(self, request: Request, variant: int = 0) -> Reply:
        """Prepares one of a prompt's replies. Each `variant` gets a seed of its own."""
        if variant and (seed := request.sampling.seed) is not None:
            request = replace(request, sampling=replace(request.sampling, seed=seed + variant))
        try:
            return self.scheduler.prepare(request)
        except ContextError:
            raise self._too_long(len(request.prompt)) from None
