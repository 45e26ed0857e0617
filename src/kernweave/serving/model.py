"""The model that is served, as the protocols see it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernweave.generation.batching.scheduler import Scheduler
from kernweave.generation.messages import variable_names
from kernweave.generation.reply import Reply, Request
from kernweave.generation.sampling import Sampling
from kernweave.generation.text import Text
from kernweave.generation.turns import Turn, prepare_turn
from kernweave.serving.errors import Refusal
from kernweave.support.errors import ContextError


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

    def turn(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], **options: Any
    ) -> Turn:
        """Clients send the same variables to every model, so those without effect are dropped."""
        template = self.text.dialect(bool(options.get("tools"))).chat.template
        known = variable_names(template) | {"enable_thinking"}
        used = {name: x for name, x in {**self.variables, **variables}.items() if name in known}
        return prepare_turn(self.text, messages, variables=used, **options)

    def reply(self, request: Request, variant: int = 0) -> Reply:
        """Prepares one of a prompt's replies. Each `variant` gets a seed of its own."""
        if variant and (seed := request.sampling.seed) is not None:
            request = replace(request, sampling=replace(request.sampling, seed=seed + variant))
        try:
            return self.scheduler.prepare(request)
        except ContextError:
            # Agents look for these phrases of the two APIs, and then shorten their history.
            length, context = len(request.prompt), self.scheduler.context
            message = (
                f"prompt is too long: {length} tokens > {min(context, length - 1)} maximum. "
                f"This model's maximum context length is {context} tokens."
            )
            raise Refusal(message, 400, "context_length_exceeded") from None
