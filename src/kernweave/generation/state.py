"""The state of one sequence (its tokens and caches), and the steps that extend or trim it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kernweave.frontends.decoder.multi_token_head import HIDDEN
from kernweave.generation.engine import Arrays, Engine
from kernweave.generation.held import Piece
from kernweave.generation.prefixes import chosen_marks, shared_length, turn_ends
from kernweave.generation.saved_state import checked_part, from_arrays, to_arrays
from kernweave.generation.snapshot_file import read_snapshot, write_snapshot
from kernweave.ir.graph import FLOAT32
from kernweave.support.errors import InputError, memory_to, whole_number

_MOST_MARKS = 2


class DecoderState:
    """One sequence from `Decoder.start`: its tokens, its KV cache and any recurrent state.

    Only one thread at a time may use a state. `copy.copy` and `copy.deepcopy` do what `fork` does.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._held = engine, engine.empty()
        self._logits: np.ndarray | None = None  # of the last token; unknown after a trim
        self._changes = 0  # lets a reply notice that someone else has changed the sequence
        self._undo = 0  # see `Piece.undo`
        self._marks: list[int] | None = None  # see `Piece.marks`
        self._drafter: Any = None  # the `Drafter` that follows this sequence, if there is one
        # Takes the length before each step, and the hidden states that a multi-token head needs.
        self._observe: Callable[[int, np.ndarray], None] | None = None

    @property
    def tokens(self) -> list[int]:
        """A copy of the token numbers that the sequence holds."""
        return self._held.tokens

    def __len__(self) -> int:
        """The number of tokens that the sequence holds."""
        return self._held.length

    def fork(self) -> DecoderState:
        """Return an independent state with the same tokens.

        No cache is copied: the two share the memory of the tokens that they have in common.
        """
        other = DecoderState(self._engine)
        other._held, other._logits = self._held.fork(), self._logits
        return other

    def __copy__(self) -> DecoderState:
        """Return the same as `fork`."""
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> DecoderState:
        """Return the same as `fork`."""
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the caches' contents, since their addresses mean nothing in another process."""
        return DecoderState, (self._engine,), self._arrays()

    def __setstate__(self, arrays: Arrays) -> None:
        """Take the arrays of a pickle or a snapshot."""
        if arrays["tokens"].size:
            self._held = from_arrays(
                self._engine, self._engine.checked(arrays["tokens"], 0), arrays
            )
        if "logits" in arrays:
            shape = (self._engine.config.vocabulary,)
            self._logits = checked_part(arrays, "logits", FLOAT32, shape)

    def _arrays(self) -> Arrays:
        logits = {} if self._logits is None else {"logits": self._logits}
        return to_arrays(self._engine, self._held) | logits

    def _room(self) -> int:
        return self._engine.room(self._held.length)

    def _step(self, tokens: list[int], wanted: int, feeds: Arrays | None = None) -> Arrays:
        """Calls the model once, and returns its outputs. The last `wanted` tokens are wanted."""
        self._changes, self._logits = self._changes + 1, None
        places = range(len(tokens) - wanted, len(tokens))
        piece = Piece(self._held, tokens, places, self._undo, self._marks)
        (self._held,), outputs = self._engine.step([piece], feeds)
        if (hidden := outputs.pop(HIDDEN, None)) is not None and self._observe:
            self._observe(piece.held.length, hidden)
        if wanted:
            self._logits = outputs["logits"][-1].copy()
        return outputs

    def _run(self, numbers: list[int], wanted: int, feeds: Arrays | None = None) -> Arrays:
        """Feeds checked tokens in chunks, and returns each of the model's outputs for them all.

        `feeds` has a row for each token, for any input that the model's layers declared. Earlier
        rows are not kept, so such a sequence is not computed again at a switch.
        """
        engine, before, chunk = self._engine, self._held, self._engine.chunk
        steps, end = [], before.length + len(numbers)
        try:
            if engine.switches and not feeds and engine.switches_passed(end) != before.switches:
                numbers, self._held = before.tokens + numbers, engine.empty(end)
            for start in range(0, len(numbers), chunk):
                part = numbers[start : start + chunk]
                count = min(wanted - (len(numbers) - start - len(part)), len(part))
                rows = feeds and {name: x[start : start + chunk] for name, x in feeds.items()}
                steps.append(self._step(part, max(count, 0), rows))
            if len(steps) == 1:
                return steps[0]
            return {name: np.concatenate([x[name] for x in steps]) for name in steps[0]}
        except BaseException as error:
            # After an error the caller can try again. Ctrl-C keeps the chunks that were read.
            if isinstance(error, Exception) or len(self) < before.length:
                self._held, self._logits = before, None
            raise

    def feed(self, tokens: Sequence[int] | np.ndarray, logits: int = 1) -> np.ndarray:
        """Run the model on more tokens, and add them to the sequence.

        Args:
            tokens: One or more token numbers.
            logits: For how many of the last tokens to return logits.

        Returns:
            A float32 array with a row for each of those tokens, and a column for each token of
            the vocabulary.

        Raises:
            KernweaveError: A token is not in the vocabulary, the sequence would outgrow the
                model's context, `logits` exceeds the number of tokens, or memory ran out. The
                sequence then holds the tokens that it held before.
        """
        try:
            numbers = self._engine.checked(tokens, self._held.length)
            if (wanted := whole_number("logits", logits, 1)) > len(numbers):
                raise InputError(f"{len(numbers)} tokens cannot give {logits} rows of logits")
            return self._run(numbers, wanted)["logits"]
        except Exception:
            with memory_to("feed the tokens"):  # As a decorator it would slow every step down.
                raise

    def _rewind(self, length: int) -> int:
        """Goes back to this length, or to the nearest that can go on, and returns which."""
        if length < len(self):
            self._changes, self._logits = self._changes + 1, None
            self._held = self._engine.rewound(self._held, length)
        return len(self)

    def trim(self, n: int) -> int:
        """Forget up to `n` of the last tokens, and return how many were forgotten.

        Trimming an attention layer costs nothing. A layer with a sliding window can go straight
        back to 64 tokens before the last step. A recurrent layer can go straight back to where
        the last step began, or to any of that step's last 16 tokens whose logits were asked for.
        To reach any other place, a model with such layers computes the sequence again, from the
        start or from the end of one of its last prompt's turns.
        """
        trimmed, numbers = min(whole_number("n", n), len(self)), self._held.numbers
        length = len(self) - trimmed
        if (reached := self._rewind(length)) < length:
            self.feed(numbers[reached:length])
        return trimmed

    def _prefill(
        self, numbers: list[int], stop_tokens: Collection[int] = ()
    ) -> tuple[np.ndarray, int]:
        """Makes the sequence hold just these tokens, reusing the prefix that it shares with them.

        Returns the last token's logits, and how many tokens were reused.
        """
        engine, held = self._engine, self.tokens
        is_alike = engine.switches_passed(len(numbers)) == self._held.switches
        if is_alike and numbers == held and self._logits is not None:
            return self._logits, len(numbers)
        reused = self._rewind(shared_length(numbers[:-1], held) if is_alike else 0)
        if engine.needs_marks:
            ends = turn_ends(numbers, stop_tokens)
            self._marks = chosen_marks(len(numbers), ends, reused, self._held.marks, _MOST_MARKS)
        try:
            return self.feed(numbers[reused:])[0], reused
        finally:
            self._marks = None

    @memory_to("write a snapshot")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence to a snapshot file, which `Decoder.start` restores.

        An older snapshot at `path` is replaced only once the new one is whole.

        Raises:
            KernweaveError: The file cannot be written, or `path` holds a file that is no snapshot.
        """
        write_snapshot(path, self._engine.identity, self._arrays())

    def _restore(self, path: str | os.PathLike[str]) -> None:
        with read_snapshot(path, self._engine.identity) as arrays:
            self.__setstate__(arrays)
