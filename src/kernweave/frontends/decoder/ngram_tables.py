"""Looks n-gram embeddings up in the checkpoint's own files, before each step.

The tables may be far larger than memory, and a token needs only a few rows. So they are neither
loaded nor copied. The rows come from the system's page cache through reads and not a mapping, since
a mapped file that someone truncates would end the process.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernweave.frontends.decoder.ngrams import NGrams, rows_input, table_module
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.frontends.safetensors_file import FLOAT8S, FLOATS
from kernweave.ir.graph import FLOAT32
from kernweave.support.errors import ModelError, UnsupportedError


class _Table:
    """One layer's table, which a checkpoint may store in shards, and the constants of its hash."""

    def __init__(self, tensors: Tensors, module: str, ngrams: NGrams) -> None:
        self._ngrams, heads = ngrams, (ngrams.longest - 1) * ngrams.heads
        self._width, table = ngrams.width // heads, f"{module}.ngram_embedding"

        def integers(name: str, count: int) -> np.ndarray:
            return tensors.take(f"{module}.{name}", (count,), ["I64"]).read()

        self._multipliers = integers("layer_multipliers", ngrams.longest)
        self._sizes = integers("ngram_heads_vocab_sizes", heads)
        self._offsets = integers("ngram_heads_offsets", heads)
        numbered = (f"{table}.shard_{number}.weight" for number in itertools.count())
        names = list(itertools.takewhile(tensors.__contains__, numbered)) or [f"{table}.weight"]
        self._shards = [tensors.take(x, (None, self._width), FLOATS | FLOAT8S) for x in names]
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in self._shards)])
        self._scale = np.ones(1, FLOAT32)
        if any(shard.type_name in FLOAT8S for shard in self._shards):
            name = f"{table}.weight_scale"
            self._scale = tensors.scales(name, (1,))(slice(0, 1)).astype(FLOAT32)
        self._check(tensors, module)
        for shard in self._shards:
            shard.file.keep_open()

    def _check(self, tensors: Tensors, module: str) -> None:
        if extra := [name for name in tensors.unused if name.startswith(f"{module}.")]:
            raise UnsupportedError(f"{tensors.label}: the config gives no use for {min(extra)!r}")
        if self._sizes.min() < 1 or self._offsets.min() < 0:
            raise ModelError(f"{tensors.label}: {module!r} gives a head no rows of its table")
        end = max(map(sum, zip(self._offsets.tolist(), self._sizes.tolist(), strict=True)))
        if (rows := end + -end % self._ngrams.row_multiple) != self._starts[-1]:
            raise ModelError(
                f"{tensors.label}: the table of {module!r} has {self._starts[-1]} rows, "
                f"but its heads call for {rows}"
            )

    def _rows(self, numbers: np.ndarray) -> np.ndarray:
        """Reads the rows with these numbers, which are in rising order."""
        ends, parts = np.searchsorted(numbers, self._starts), []
        wanted = [
            (self._shards[n], numbers[ends[n] : ends[n + 1]] - self._starts[n])
            for n in np.flatnonzero(np.diff(ends))
        ]
        for shard, rows in wanted:  # so that the disk works on all of them at once
            shard.expect_rows(rows)
        for shard, rows in wanted:
            try:
                parts.append(shard.scattered_rows(rows).astype(FLOAT32))
            except ModelError as error:
                raise ModelError(
                    f"{shard.file.label}: it has changed or cannot be read, and the model reads "
                    "its n-gram embeddings from it as it runs; open the model again"
                ) from error
        return np.asarray(np.concatenate(parts) * self._scale)

    def embeddings(self, recent: np.ndarray) -> np.ndarray:
        """Takes [tokens, longest], which is each token followed by those before it."""
        hashes = np.bitwise_xor.accumulate(recent * self._multipliers, 1)[:, 1:]
        numbers = np.repeat(hashes, self._ngrams.heads, 1) % self._sizes + self._offsets
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._rows(distinct)[places].reshape(len(recent), -1)


class NGramTables:
    """A model's tables. Threads may share them."""

    def __init__(self, tensors: Tensors, ngrams: NGrams) -> None:
        self._ngrams = ngrams
        self._tables = {x: _Table(tensors, table_module(x), ngrams) for x in ngrams.layers}

    def _recent(self, earlier: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        end, reach = self._ngrams.end_token, self._ngrams.longest - 1
        history = np.array([*[end] * reach, *earlier[-reach:], *tokens], np.int64)
        recent = sliding_window_view(history, reach + 1)[-len(tokens) :, ::-1].copy()
        before = recent[:, 1:]
        before[np.logical_or.accumulate(before == end, 1)] = end
        return recent

    def feeds(self, pieces: Iterable[tuple[Sequence[int], Sequence[int]]]) -> dict[str, np.ndarray]:
        """Returns a step's inputs. Each piece is a sequence's tokens so far, and its new ones."""
        recent = np.concatenate([self._recent(*piece) for piece in pieces])
        return {rows_input(name): table.embeddings(recent) for name, table in self._tables.items()}
