"""The state of one sequence (its tokens and caches), and the steps that extend or trim it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.ngram_tables import NGramTables
from kernweave.generation.qsa_cache import CacheState, QSACache
from kernweave.generation.snapshot_file import Identity, read_snapshot, write_snapshot
from kernweave.runtime.resident import ResidentCall
from kernweave.runtime.single_call import SingleCallModel
from kernweave.support.errors import InputError, memory_to, whole_number

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Engine:
    """The compiled model and its settings, which all the sequences of one decoder share."""

    model: SingleCallModel
    config: DecoderConfig
    cache_dtype: np.dtype[Any]
    chunk: int  # the most tokens in one step
    identity: Identity
    ngram_tables: NGramTables | None = None


class DecoderState:
    """One sequence from `Decoder.start`: its tokens, its KV cache and any recurrent state.

    Only one thread at a time may use a state.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._shapes = engine, {x.name: x.shape for x in engine.model.inputs}
        outputs = {x.name for x in engine.model.outputs}
        self._recurrent = [x for x in self._shapes if f"{x}s" in outputs]
        layers = [x.removesuffix(".keys") for x in self._shapes if x.endswith(".keys")]
        self._caches = {layer: self._new_cache(layer) for layer in layers}
        self._call: ResidentCall | None = None  # bound to the caches' storage, until it moves
        self._tokens: list[int] = []
        self._logits: np.ndarray | None = None  # of the last token; unknown after a trim
        self._changes = 0  # lets a reply notice that someone else has changed the sequence
        # A recurrent state cannot be trimmed, so copies of it are kept, by the sequence's length.
        self._checkpoints = {0: self._zero_recurrent_state()}
        self._undo = 0  # how many tokens before a step's start keep their checkpoints too

    def _new_cache(self, layer: str) -> QSACache:
        heads, _, width = self._shapes[f"{layer}.keys"]
        room, index_width = self._shapes.get(f"{layer}.pooled", ("1", 0))
        return QSACache(
            kv_heads=int(heads),
            head_dim=int(width),
            index_dim=int(index_width),
            ratio=int(str(room).rpartition("_")[2]),
            dtype=self._engine.cache_dtype,
        )

    def _zero_recurrent_state(self) -> Arrays:
        return {x: np.zeros([*map(int, self._shapes[x])], np.float32) for x in self._recurrent}

    @property
    def tokens(self) -> list[int]:
        """A copy of the token numbers that the sequence holds."""
        return self._tokens.copy()

    def __len__(self) -> int:
        """The number of tokens that the sequence holds."""
        return len(self._tokens)

    def _checked(self, tokens: Any, past: int) -> list[int]:
        """Returns the tokens as a list, if they are valid and fit after `past` others."""
        config = self._engine.config
        given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(given, list | tuple | range) or not given:
            raise InputError("tokens must be a list of one or more token numbers")
        numbers = [whole_number("a token", token) for token in given]
        if max(numbers) >= config.vocabulary:
            raise InputError.out_of_range("tokens", max(numbers), config.vocabulary)
        if (length := past + len(numbers)) > config.longest:
            raise InputError(f"{length} tokens are more than the model's {config.longest}")
        return numbers

    def _truncate(self, length: int) -> None:
        for cache in self._caches.values():
            cache.trim(cache.offset - length)
        del self._tokens[length:]
        self._checkpoints = {n: x for n, x in self._checkpoints.items() if n <= length}

    def _extend_caches(self, tokens: int) -> ResidentCall:
        """Makes room for more tokens, and returns a call that is bound to the caches' storage."""
        call, self._call = self._call, None
        moved = [cache._extend(tokens) for cache in self._caches.values()]
        if call is None or any(moved):
            input_names = {spec.name for spec in self._engine.model.inputs}
            buffers = {
                name: array
                for layer, cache in self._caches.items()
                for kind, array in cache._storage().items()
                if (name := f"{layer}.{kind}") in input_names
            }
            call = ResidentCall(self._engine.model, buffers)
        self._call = call
        return call

    def _checkpoints_in(self, outputs: Arrays, length: int) -> dict[int, Arrays]:
        """Returns the recurrent states that a step gave, by the length of the sequence at each.

        The states belong to the step's last tokens, after which the sequence has `length` tokens.
        """
        checkpoints: dict[int, Arrays] = {}
        count = min(len(outputs["logits"]), 16)
        for name in self._recurrent:
            kept, shape = outputs[f"{name}s"], self._shapes[name]
            for n in range(count):  # successive windows overlap
                state = kept[n] if kept.ndim > len(shape) else kept[n : n + int(shape[0])]
                checkpoints.setdefault(length - count + 1 + n, {})[name] = state
        return checkpoints

    def _step(self, tokens: list[int], wanted: int) -> np.ndarray:
        """Calls the model once, and returns the logits of the last `wanted` tokens."""
        past = len(self._tokens)
        feeds = {"tokens": np.array(tokens, np.int64), "counts": np.array([past, wanted], np.int64)}
        for name in (x for x in self._shapes if x.startswith("tokens_before.")):
            padded = [-1] * int(name.partition(".")[2]) + self._tokens + tokens
            feeds[name] = np.array(padded[past : past + len(tokens)], np.int64)
        if tables := self._engine.ngram_tables:
            feeds |= tables.feeds([(self._tokens, tokens)])
        before = self._checkpoints[past] if self._recurrent else {}
        self._changes, self._logits = self._changes + 1, None
        try:
            outputs = self._extend_caches(len(tokens))(feeds | before)
            self._checkpoints = {
                **{n: x for n, x in self._checkpoints.items() if n >= past - self._undo},
                **self._checkpoints_in(outputs, past + len(tokens)),
            }
            self._tokens += tokens
        except BaseException:  # Even after Ctrl-C, the caches must hold just the tokens.
            self._truncate(past)
            raise
        self._logits = outputs["logits"][-1].copy()
        return outputs["logits"]

    @memory_to("feed the tokens")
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
        numbers, chunk = self._checked(tokens, len(self)), self._engine.chunk
        if whole_number("logits", logits, 1) > len(numbers):
            raise InputError(f"{len(numbers)} tokens cannot give {logits} rows of logits")
        rows, past, checkpoints = [], len(self), self._checkpoints
        try:
            for start in range(0, len(numbers), chunk):
                part = numbers[start : start + chunk]
                wanted = min(logits - (len(numbers) - start - len(part)), len(part))
                result = self._step(part, max(wanted, 1))
                rows += [result] * (wanted > 0)
            return np.concatenate(rows) if rows[1:] else rows[0]
        except Exception:  # the tokens are fed whole or not at all, so the caller can try again
            self._checkpoints, self._logits = checkpoints, None
            self._truncate(past)
            raise

    def _rewind(self, length: int) -> int:
        """Goes back to this length, or to the nearest checkpoint before it, and returns which."""
        if self._recurrent:
            length = max((n for n in self._checkpoints if n <= length), default=0)
        if length < len(self):
            self._changes, self._logits = self._changes + 1, None
            self._truncate(length)
            self._checkpoints = self._checkpoints or {0: self._zero_recurrent_state()}
        return length

    def trim(self, n: int) -> int:
        """Forget up to `n` of the last tokens, and return how many were forgotten.

        Trimming an attention layer costs nothing. A recurrent layer can go straight back to where
        the last step began, or to any of that step's last 16 tokens whose logits were asked for.
        To reach any other place, a model with such layers computes the sequence again.
        """
        trimmed = min(whole_number("n", n), len(self))
        kept = self._tokens[: len(self) - trimmed]
        if (reached := self._rewind(len(kept))) < len(kept):
            self.feed(kept[reached:])
        return trimmed

    def _prefill(self, tokens: Any) -> tuple[np.ndarray, int]:
        """Makes the sequence hold just these tokens, reusing the prefix that it shares with them.

        Returns the last token's logits, and how many tokens were reused.
        """
        numbers = self._checked(tokens, 0)
        if numbers == self._tokens and self._logits is not None:
            return self._logits, len(numbers)
        pairs = zip(numbers[:-1], self._tokens, strict=False)
        reused = self._rewind(sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return self.feed(numbers[reused:])[0], reused

    @memory_to("write a snapshot")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence to a snapshot file, which `Decoder.start` restores.

        An older snapshot at `path` is replaced only once the new one is whole.

        Raises:
            KernweaveError: The file cannot be written, or `path` holds a file that is no snapshot.
        """
        arrays = {"tokens": np.array(self._tokens, np.int64)}
        arrays |= self._checkpoints[len(self)] if self._recurrent else {}
        arrays |= {} if self._logits is None else {"logits": self._logits}
        for layer, cache in self._caches.items():
            parts = cache.state()._asdict().items()
            arrays |= {f"{layer}.{name}": x for name, x in parts if x is not None}
        write_snapshot(path, self._engine.identity, arrays)

    def _restore(self, path: str | os.PathLike[str]) -> None:
        with read_snapshot(path, self._engine.identity) as arrays:
            self._tokens = self._checked(arrays["tokens"], 0) if arrays["tokens"].size else []
            for layer, cache in self._caches.items():
                saved = CacheState._make(arrays.get(f"{layer}.{x}") for x in CacheState._fields)
                cache.restore(saved)
                if cache.offset != len(self):
                    raise InputError(f"{layer} holds {cache.offset} of {len(self)} tokens")
            shapes = {name: x.shape for name, x in self._zero_recurrent_state().items()}
            shapes |= {"logits": (self._engine.config.vocabulary,)} if "logits" in arrays else {}
            for name, shape in shapes.items():
                if arrays[name].dtype != np.float32 or arrays[name].shape != shape:
                    raise InputError(f"damaged: {name!r} is not float32{list(shape)}")
            self._checkpoints = {
                len(self): {name: arrays[name] for name in self._zero_recurrent_state()}
            }
            self._logits = arrays.get("logits")
