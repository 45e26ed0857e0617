"""Guesses from a checkpoint's own multi-token head."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

import numpy as np

from kernweave.frontends.decoder.multi_token_head import HIDDEN_AFTER, HIDDEN_BEFORE
from kernweave.generation.engine import Engine
from kernweave.generation.prefixes import shared_length
from kernweave.generation.sampling import Sampler
from kernweave.generation.speculation.source import Guess
from kernweave.generation.state import DecoderState

_KEPT = 2048  # the most hidden states that wait for the head


class MultiTokenHead:
    """Follows one sequence. The head's own sequence has an entry for each pair of tokens.

    It leaves out the pairs whose hidden states it has not seen, such as those in a snapshot or at
    the start of a very long prompt. That makes its guesses a little worse, but changes no reply.
    """

    def __init__(self, engine: Engine) -> None:
        self._state = DecoderState(engine)
        self._rows: list[np.ndarray] = []  # the model's latest hidden states
        self._first = 0  # the position of the first of them
        self._text: list[int] = []  # as it was when the entries were made
        self._positions: list[int] = []  # of each entry's first token

    def observe(self, past: int, rows: np.ndarray) -> None:
        """Takes the hidden states of a step of the model, which began after `past` tokens."""
        kept = past - self._first
        if not 0 <= kept <= len(self._rows):
            self._first, kept = past, 0
        self._rows[kept:] = rows
        excess = max(len(self._rows) - _KEPT, 0)
        del self._rows[:excess]
        self._first += excess

    def _valid(self, text: list[int]) -> int:
        """Returns the position before which the entries still hold. The last pair's never does."""
        return max(min(shared_length(self._text, text), len(text) - 1) - 1, 0)

    def _missing(self, text: list[int]) -> range:
        """Returns the positions that need an entry, or none if the last one's state is unknown."""
        start, end = max(self._valid(text), self._first), len(text) - 1
        return range(start, end) if end <= self._first + len(self._rows) else range(0)

    def unread(self, text: list[int]) -> int:
        return len(self._missing(text))

    def guesses(self, text: list[int], sample: Sampler) -> Iterator[Guess]:
        if not (missing := self._missing(text)):
            return
        valid = self._valid(text)
        del self._text[valid + 1 :], self._positions[bisect_left(self._positions, valid) :]
        del self._positions[self._state._rewind(len(self._positions)) :]
        tokens = text[missing.start + 1 :]
        rows = np.array(self._rows[missing.start - self._first : missing.stop - self._first])
        for ahead in count():
            outputs = self._state._run(tokens, 1, {HIDDEN_BEFORE: rows})
            if not ahead:
                self._positions += missing
                self._text[valid:] = text[valid:]
            if (guess := sample.foresee(outputs["logits"][0], ahead)) is None:
                return
            yield Guess(*guess)
            tokens, rows = [guess[0]], outputs[HIDDEN_AFTER]
