"""The replies that a decoder returns: a stream that generates as it is read, or a finished one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernweave.generation.reply import Reply, Request
from kernweave.generation.speculation.policy import Policy
from kernweave.generation.state import DecoderState
from kernweave.generation.text import Text
from kernweave.support.errors import InputError, memory_to


@dataclass(frozen=True)
class Completion:
    """One finished reply from `Decoder.generate_many`.

    Attributes:
        text: The text, without the stop token or stop string and without special tokens.
        tokens: The token numbers, including a stop token or those of a stop string.
        report: Counts and speeds, as in `Generation.report`.
    """

    text: str
    tokens: list[int]
    report: dict[str, Any]


class Generation:
    """One reply from `Decoder.generate`. Its tokens are generated as you iterate over it.

    Attributes:
        text: The text so far, without the stop token or stop string and without special tokens.
        tokens: The token numbers so far, including a stop token or those of a stop string.
        state: The sequence that the reply extends.
    """

    text: str
    tokens: list[int]
    state: DecoderState

    def __init__(
        self, state: DecoderState, request: Request, text: Text, policy: Policy | None
    ) -> None:
        config = state._engine.config
        self._reply = reply = Reply(request, text, config.vocabulary, config.longest)
        self.state, self.text, self.tokens, self._policy = state, "", reply.tokens, policy
        start = time.perf_counter()
        self._logits, reply.reused = state._prefill(request.prompt, text.stop_tokens)
        reply.read, reply.prefill_seconds = len(state), time.perf_counter() - start
        self._changes = state._changes

    def _advance(self) -> str:
        """Runs one step, and returns the text that it completes, which may be empty."""
        state, reply = self.state, self._reply
        if state._changes != self._changes:
            raise InputError("the reply cannot go on: its state was changed, or a step was cut off")
        self._changes = -1  # so that a step that is interrupted cannot be continued
        start, logits, guesses = time.perf_counter(), self._logits[None], None
        if reply.tokens:
            if self._policy:
                guesses = reply.guesses(self._policy, state._drafter, state._room())
            tokens = [reply.tokens[-1], *(guesses or ())]
            logits = state._run(tokens, len(tokens))["logits"]
        parts, _ = reply.take(logits, guesses)
        if rejected := len(state) + 1 - reply.read - len(reply.tokens):
            state.trim(rejected)
        self.text = reply.text
        reply.decode_seconds += time.perf_counter() - start
        self._changes = state._changes
        return "".join([part.text for part in parts])

    def __iter__(self) -> Iterator[str]:
        """Generate the rest of the reply, and yield its text piece by piece.

        Raises:
            KernweaveError: The state was changed since the last piece, or a step was interrupted.
        """
        return self

    def __next__(self) -> str:
        try:
            while not self._reply.stop_reason:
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

        - `prompt_tokens`, and `reused_tokens` for those of them that were not computed again.
        - `generated_tokens`.
        - `guessed_tokens` and `accepted_guesses`, which count speculation's guesses.
        - `stop_reason`: `"end"` for a stop token, `"stop"` for a stop string, `"max_tokens"` or
          `"context"`, or `None` until the reply ends.
        - `prefill_tokens_per_second` and `decode_tokens_per_second`, or `None` if that phase has
          computed nothing. The first token needs no step, so it does not count as decoded.
        """
        return self._reply.report
