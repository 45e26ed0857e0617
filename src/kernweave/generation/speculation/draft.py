"""Guesses from a draft model: a smaller model that has the same vocabulary."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kernweave.frontends.decoder.model import DecoderModel
from kernweave.generation.engine import Engine
from kernweave.generation.model_text import text_of
from kernweave.generation.prefixes import shared_length
from kernweave.generation.sampling import Sampler
from kernweave.generation.speculation.source import MOST_GUESSES, Guess
from kernweave.generation.state import DecoderState
from kernweave.generation.text import Text
from kernweave.support.errors import ModelError


def check_vocabulary(draft: DecoderModel, model: DecoderModel, text: Text) -> None:
    """Refuses a draft whose token numbers mean other text than those of the model and its `text`.

    Models of one family may pad their vocabularies differently, or add tokens at the end.
    """
    refusal = f"{draft.label} cannot be the draft, because its vocabulary differs from the model's"
    own, other = text_of(draft).token_names(), text.token_names()
    sizes = draft.config.vocabulary, model.config.vocabulary
    if not (own and other) and sizes[0] != sizes[1]:
        raise ModelError(f"{refusal}: it has {sizes[0]} tokens, and the model has {sizes[1]}")
    if differing := [n for n, name in own.items() if other.get(n, name) != name]:
        n = min(differing)
        raise ModelError(f"{refusal}: its token {n} is {own[n]!r}, and the model's is {other[n]!r}")


class DraftModel:
    """Follows one sequence with a sequence of the draft model."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        """`vocabulary` is that of the model which checks the guesses."""
        self._state, self._vocabulary = DecoderState(engine), vocabulary
        self._state._undo = MOST_GUESSES
        self._read: list[int] = []  # The state holds at least these.

    def unread(self, text: list[int]) -> int:
        return max(len(text) - shared_length(self._read, text), 1)

    def guesses(self, text: list[int], sample: Sampler) -> Iterator[Guess]:
        state, config = self._state, self._state._engine.config
        del self._read[len(text) - self.unread(text) :]
        del self._read[state._rewind(len(self._read)) :]
        tokens = text[len(self._read) :]
        for ahead in count():
            if len(state) + len(tokens) > config.longest:
                return
            logits = state.feed([x if x < config.vocabulary else 0 for x in tokens])
            self._read += tokens
            if (guess := sample.foresee(logits[0, : self._vocabulary], ahead)) is None:
                return
            yield Guess(*guess)
            tokens = [guess[0]]
