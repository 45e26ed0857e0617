"""Looks n-gram embeddings up in the checkpoint's own files, before each step.

The tables may be far larger than memory, and a token needs only a few rows. So they are neither
loaded nor copied. The rows come from the system's page cache through reads and not a mapping, since
a mapped file that someone truncates would end the process.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernweave.frontends.decoder.ngrams import NGrams, rows_input, table_module
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.frontends.safetensors_file import FLOAT8S, FLOATS, StoredTensor
from kernweave.ir.graph import FLOAT32
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.pinned_file import PinnedFile

if TYPE_CHECKING:
    from kernweave.frontends.gguf.model import GgufModel

_CONSTANTS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"


class Shard(NamedTuple):
    """Rows of a table that follow one another in a file."""

    file: PinnedFile
    start: int
    rows: int
    row_bytes: int
    decode: Callable[[np.ndarray], np.ndarray]  # takes rows of bytes to rows of float32

    def expect(self, numbers: np.ndarray) -> None:
        self.file.expect((self.start + numbers * self.row_bytes).tolist(), self.row_bytes)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        try:
            data = self.file.runs((self.start + numbers * self.row_bytes).tolist(), self.row_bytes)
        except ModelError as error:
            raise ModelError(
                f"{self.file.label}: it has changed or cannot be read, and the model reads its "
                "n-gram embeddings from it as it runs; open the model again"
            ) from error
        return self.decode(np.frombuffer(data, np.uint8).reshape(len(numbers), -1))


class Hashing(NamedTuple):
    """The int64 constants that take an n-gram to a row for each head."""

    multipliers: np.ndarray  # for a token, and for each before it
    sizes: np.ndarray  # the rows of each head
    offsets: np.ndarray  # the first row of each head


class Table:
    """One layer's table."""

    def __init__(
        self, label: str, hashing: Hashing, shards: Sequence[Shard], multiple: int | None = None
    ) -> None:
        """`label` names it in errors. Its rows are padded to a `multiple`, if that is known."""
        self._hashing, self._shards = hashing, shards
        self._starts = np.cumsum([0, *(shard.rows for shard in shards)])
        if hashing.sizes.min() < 1 or hashing.offsets.min() < 0:
            raise ModelError(f"{label} gives a head no rows")
        end = max(map(sum, zip(hashing.offsets.tolist(), hashing.sizes.tolist(), strict=True)))
        rows, wanted = int(self._starts[-1]), end + -end % (multiple or 1)
        if rows < wanted or (multiple and rows > wanted):
            raise ModelError(f"{label} has {rows} rows, but its heads call for {wanted}")
        for shard in shards:
            shard.file.keep_open()

    def _rows(self, numbers: np.ndarray) -> np.ndarray:
        """Reads the rows with these numbers, which are in rising order."""
        ends = np.searchsorted(numbers, self._starts)
        wanted = [
            (self._shards[n], numbers[ends[n] : ends[n + 1]] - self._starts[n])
            for n in np.flatnonzero(np.diff(ends)).tolist()
        ]
        for shard, rows in wanted:  # so that the disk works on all of them at once
            shard.expect(rows)
        return np.concatenate([shard.read(rows) for shard, rows in wanted])

    def embeddings(self, recent: np.ndarray) -> np.ndarray:
        """Takes [tokens, longest], which is each token followed by those before it."""
        multipliers, sizes, offsets = self._hashing
        hashes = np.bitwise_xor.accumulate(recent * multipliers, 1)[:, 1:]
        numbers = np.repeat(hashes, len(sizes) // hashes.shape[1], 1) % sizes + offsets
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._rows(distinct)[places].reshape(len(recent), -1)


def checkpoint_table(tensors: Tensors, ngrams: NGrams, layer: str) -> Table:
    """Finds a layer's table in safetensors files, whole or in shards."""
    module, heads = table_module(layer), ngrams.all_heads
    counts = zip(_CONSTANTS, (ngrams.longest, heads, heads), strict=True)
    hashing = Hashing._make(tensors.take(f"{module}.{x}", (n,), ["I64"]).read() for x, n in counts)
    table, scale = f"{module}.ngram_embedding", np.ones(1, FLOAT32)
    numbered = (f"{table}.shard_{number}.weight" for number in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, numbered)) or [f"{table}.weight"]
    stored = [tensors.take(x, (None, ngrams.width // heads), FLOATS | FLOAT8S) for x in names]
    if any(x.type_name in FLOAT8S for x in stored):
        scale = tensors.scales(f"{table}.weight_scale", (1,))(slice(0, 1)).astype(FLOAT32)
    if extra := [name for name in tensors.unused if name.startswith(f"{module}.")]:
        raise UnsupportedError(f"{tensors.label}: the config gives no use for {min(extra)!r}")

    def decode(tensor: StoredTensor, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows.view(tensor.dtype).astype(FLOAT32) * scale)

    shards = [Shard(x.file, x.start, x.shape[0], x.row_bytes, partial(decode, x)) for x in stored]
    return Table(f"{tensors.label}: the table of {module!r}", hashing, shards, ngrams.row_multiple)


def gguf_table(model: GgufModel) -> Table:
    """Finds the one table of a GGUF file, whose config holds the constants of the hash."""
    tensor = model.tensors[name := model.config["ngram_table"].text()]
    hashing = Hashing._make(np.array(model.config[x].value, np.int64) for x in _CONSTANTS)
    shard = Shard(tensor.file, tensor.start, tensor.rows, tensor.row_bytes, tensor.floats)
    return Table(f"{model.label}: {name!r}", hashing, [shard])


class NGramTables:
    """A model's tables, by their layers' names. Threads may share them."""

    def __init__(self, ngrams: NGrams, tables: Mapping[str, Table]) -> None:
        self._ngrams, self._tables = ngrams, tables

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
