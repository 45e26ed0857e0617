"""The generation loop, which makes a reply's tokens as the caller reads its text."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from kernweave.generation.sampling import Sampler
from kernweave.generation.speculation.policy import Policy, Speculation
from kernweave.generation.state import DecoderState
from kernweave.generation.text import Text
from kernweave.support.errors import InputError, memory_to


class Generation:
    """One reply from `Decoder.generate`. Its tokens are generated as you iterate over it.

    Attributes:
        text: The text so far, without the stop token and other special tokens.
        tokens: The token numbers so far, including a stop token.
        state: The sequence that the reply extends.
    """

    text: str
    tokens: list[int]
    state: DecoderState

    def __init__(
        self,
        state: DecoderState,
        prompt: Any,
        text: Text,
        sample: Sampler,
        max_tokens: int,
        policy: Policy | None,
    ) -> None:
        self.state, self.text, self.tokens = state, "", []
        self._sample, self._stop_tokens = sample, text.stop_tokens
        start = time.perf_counter()
        self._logits, self._reused = state._prefill(prompt)
        self._prefill_seconds, self._decode_seconds = time.perf_counter() - start, 0.0
        self._prompt, self._changes = state.tokens, state._changes
        self._limit = min(max_tokens, state._engine.config.longest - len(state))
        self._reason_at_limit = "max_tokens" if self._limit == max_tokens else "context"
        self._stop_reason = None if self._limit else self._reason_at_limit
        self._speculation = policy and Speculation(policy, state._drafter, self._prompt, sample)
        self._guessed = self._accepted = 0
        self._stream = text.stream(self._prompt)

    def _next_tokens(self) -> list[int]:
        """Runs one step. Returns the guesses that the model agreed with, then its own token."""
        if not self.tokens:
            return [self._sample(self._logits)]
        speculation, left, chosen = self._speculation, self._limit - len(self.tokens), []
        most = min(left, self.state._room()) - 1
        guesses = speculation.guesses(most, left) if speculation else []
        logits = self.state._run([self.tokens[-1], *guesses], 1 + len(guesses))["logits"]
        if speculation:
            speculation.end_step(len(guesses))
        for row in logits:
            chosen.append(self._sample(row))
            if chosen != guesses[: len(chosen)] or chosen[-1] in self._stop_tokens:
                break
        if rejected := len(guesses) + 1 - len(chosen):
            self.state.trim(rejected)
        if speculation:
            speculation.score(chosen)
        self._guessed += len(guesses)
        self._accepted += len(chosen) - 1
        return chosen

    def _advance(self) -> str:
        """Runs one step, and returns the text that it completes, which may be empty."""
        if self.state._changes != self._changes:
            raise InputError("the reply cannot go on: its state was changed, or a step was cut off")
        self._changes = -1  # so that a step that is interrupted cannot be continued
        start = time.perf_counter()
        chosen = self._next_tokens()
        self.tokens += chosen
        if self._speculation:
            self._speculation.extend(chosen)
        if chosen[-1] in self._stop_tokens:
            self._stop_reason, chosen = "end", chosen[:-1]
        elif len(self.tokens) == self._limit:
            self._stop_reason = self._reason_at_limit
        piece = self._stream(chosen, self._stop_reason is not None)
        self.text += piece
        self._decode_seconds += time.perf_counter() - start
        self._changes = self.state._changes
        return piece

    def __iter__(self) -> Iterator[str]:
        """Generate the rest of the reply, and yield its text piece by piece.

        Raises:
            KernweaveError: The state was changed since the last piece, or a step was interrupted.
        """
        return self

    def __next__(self) -> str:
        try:
            while not self._stop_reason:
                if piece := self._advance():
                    return piece
        except Exception:
            with memory_to("generate a token"):  # As a decorator it would slow every step down.
                raise
        raise StopIteration

    def read(self) -> str:
        """Generate to the end of the reply, and return its whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def report(self) -> dict[str, Any]:
        """Counts and speeds for the reply so far, under these keys:

        - `prompt_tokens`, and `reused_tokens` for those of them that the state already held.
        - `generated_tokens`.
        - `guessed_tokens` and `accepted_guesses`, which count speculation's guesses.
        - `stop_reason`: `"end"`, `"max_tokens"` or `"context"`, or `None` until the reply ends.
        - `prefill_tokens_per_second` and `decode_tokens_per_second`, or `None` if that phase has
          computed nothing. The first token needs no step, so it does not count as decoded.
        """
        computed, stepped = len(self._prompt) - self._reused, len(self.tokens) - 1
        return {
            "prompt_tokens": len(self._prompt),
            "reused_tokens": self._reused,
            "generated_tokens": len(self.tokens),
            "guessed_tokens": self._guessed,
            "accepted_guesses": self._accepted,
            "stop_reason": self._stop_reason,
            "prefill_tokens_per_second": computed / self._prefill_seconds if computed else None,
            "decode_tokens_per_second": stepped / self._decode_seconds if stepped > 0 else None,
        }
