"""One reply, apart from the model: it takes logits, and gives tokens and text until it ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernweave.generation.parts import Constraint, Part, Reader
from kernweave.generation.sampling import Sampler, Sampling, Score, optional_count, score
from kernweave.generation.speculation.policy import Policy, Speculation
from kernweave.generation.speculation.source import Drafter
from kernweave.generation.stop_strings import StopStrings, checked_stops
from kernweave.generation.text import Text


@dataclass(frozen=True)
class Request:
    """What a reply is asked for. A reader and a constraint serve only one reply."""

    prompt: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: Sequence[str] | str | None = ()
    reader: Reader | None = None  # Without one, all the text is the answer.
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # If this is given, even as 0, each token gets a `Score`.
    scores_prompt: bool = False  # Each token of the prompt but the first gets one too.
    ignores_end: bool = False  # A stop token does not end the reply, unless it has a constraint.

    def __post_init__(self) -> None:
        max_tokens = optional_count("max_tokens", self.max_tokens)
        vars(self).update(max_tokens=max_tokens, stop=checked_stops(self.stop))


def _plain_reader(text: Text, prompt: list[int]) -> Reader:
    stream = text.stream(prompt)
    return lambda tokens, is_last: [Part("answer", stream(tokens, is_last))]


class Reply:
    """The tokens and the answer so far. Whoever runs the model fills in what the prompt cost."""

    def __init__(self, request: Request, text: Text, vocabulary: int, context: int) -> None:
        self.request, self.text = request, ""
        self.tokens: list[int] = []
        self.reused = self.read = 0  # tokens of the prompt; those that are read include the reused
        self.prefill_seconds = self.decode_seconds = 0.0
        self._sample = Sampler(request.sampling, request.prompt, vocabulary, request.constraint)
        goes_on = request.ignores_end and not request.constraint
        self._stop_tokens = frozenset() if goes_on else text.stop_tokens
        self._stops = StopStrings(stops := checked_stops(request.stop))
        # A special token never reaches the text, so a stop string finds it by its number.
        special = text.special_tokens if stops else {}
        self._special_stops = {token: x for token, x in special.items() if x in stops}
        self._reader = request.reader or _plain_reader(text, request.prompt)
        room, most = context - len(request.prompt), request.max_tokens
        self._limit = room if most is None else min(most, room)
        self._reason_at_limit = "max_tokens" if self._limit == most else "context"
        self.stop_reason = None if self._limit else self._reason_at_limit
        self._speculation: Speculation | None = None
        self._followed = self._guessed = self._accepted = 0

    @property
    def stop_text(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        if self.stop_reason != "stop":
            return None
        return self._stops.found or self._special_stops[self.tokens[-1]]

    def guesses(self, policy: Policy, drafter: Drafter | None, room: int) -> list[int]:
        """Returns the guesses to check in a step that has room for so many tokens."""
        if self._speculation is None:
            self._speculation = Speculation(policy, drafter, self.request.prompt, self._sample)
        self._speculation.extend(self.tokens[self._followed :])
        self._followed, left = len(self.tokens), self._limit - len(self.tokens)
        return self._speculation.guesses(min(left, room) - 1, left)

    def _add(self, token: int, parts: list[Part]) -> None:
        """Adds a token to the reply, and what it completes to `parts`."""
        self.tokens.append(token)
        if token in self._stop_tokens:
            self.stop_reason = "end"
        elif token in self._special_stops:
            self.stop_reason = "stop"
        elif len(self.tokens) == self._limit:
            self.stop_reason = self._reason_at_limit
        elif self.request.constraint:
            self.request.constraint.accept(token)
        stops, is_last = self._stops, self.stop_reason is not None
        for part in self._reader([] if self.stop_reason in ("end", "stop") else [token], is_last):
            if part.kind != "answer":
                parts += [Part("answer", stops.release()), part]
                continue
            parts.append(Part("answer", stops(part.text)))
            if stops.found is not None:
                self.stop_reason = "stop"
                return
        if is_last:
            parts.append(Part("answer", stops.release()))

    def take(
        self, logits: np.ndarray, guesses: list[int] | None = None
    ) -> tuple[list[Part], list[Score]]:
        """Chooses a token from each row of logits, for as long as the guesses were right.

        `guesses` are those that the step checked, if `guesses()` was called for it.
        """
        speculation = None if guesses is None else self._speculation
        guesses, start, top = guesses or [], len(self.tokens), self.request.top_logprobs
        if speculation:
            speculation.end_step(len(guesses))
        parts: list[Part] = []
        scores = []
        for row, guess in zip(logits, [*guesses, None], strict=True):
            self._add(token := self._sample(row), parts)
            if top is not None:
                scores.append(score(row, token, top))
            if token != guess or self.stop_reason:
                break
        if speculation:
            speculation.score(self.tokens[start:])
        if self.stop_reason:
            self._speculation = None  # A drafter holds a KV cache of its own.
        self._guessed += len(guesses)
        self._accepted += len(self.tokens) - start - 1
        self.text += "".join([part.text for part in parts if part.kind == "answer"])
        return [part for part in parts if part.text], scores

    @property
    def report(self) -> dict[str, Any]:
        """The counts and speeds that `Generation.report` describes."""
        computed, stepped = self.read - self.reused, len(self.tokens) - 1
        return {
            "prompt_tokens": len(self.request.prompt),
            "reused_tokens": self.reused,
            "generated_tokens": len(self.tokens),
            "guessed_tokens": self._guessed,
            "accepted_guesses": self._accepted,
            "stop_reason": self.stop_reason,
            "prefill_tokens_per_second": computed / self.prefill_seconds if computed else None,
            "decode_tokens_per_second": stepped / self.decode_seconds if stepped > 0 else None,
        }
