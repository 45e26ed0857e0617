"""Parses and checks one GGUF file: its metadata, and where each tensor lies.

The gguf package's reader is not used. It opens a file by its path, and so could read a different
version from the one that was hashed. It also trusts the file's counts, and takes seconds over a
large vocabulary.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import gguf
import numpy as np

from kernweave.frontends.gguf.tensor_types import FLOATS, QUANTISED
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.limits import LARGEST_TEXT_BYTES, MOST_GGUF_ENTRIES, MOST_GGUF_ITEMS
from kernweave.support.pinned_file import PIECE, PinnedFile

_VERSIONS = (2, 3)
_MOST_AXES = 4
_TYPE_NAMES = {x.value: x.name for x in gguf.GGMLQuantizationType}
_SCALARS = {int(kind): np.dtype(x) for kind, x in gguf.GGUFReader.gguf_scalar_to_np.items()}
_LENGTH = struct.Struct("<Q")


class Strings:
    """An array of strings, which is cut up only when it is needed. They may not be valid UTF-8."""

    def __init__(self, data: bytes, starts: Sequence[int]) -> None:
        self._data, self._starts = data, starts  # of each string's length, and of what follows

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __str__(self) -> str:
        return f"{len(self)} strings"

    def items(self) -> list[bytes]:
        data, skipped = self._data, _LENGTH.size
        return [data[a + skipped : b] for a, b in zip(self._starts, self._starts[1:], strict=False)]


class StoredTensor(NamedTuple):
    file: PinnedFile
    start: int
    type_name: str
    shape: tuple[int, ...]  # with the axis that varies fastest last, as in NumPy
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        """Returns the bytes of a run of rows, counted across all axes but the last."""
        wanted, size = range(self.rows)[rows], self.row_bytes
        data = self.file.read(self.start + wanted.start * size, len(wanted) * size)
        return data.reshape(len(wanted), size)

    def floats(self, data: np.ndarray) -> np.ndarray:
        """Takes rows of the tensor's bytes to rows of float32."""
        if self.type_name in FLOATS:
            return data.view(FLOATS[self.type_name]).astype(np.float32)
        kind = QUANTISED[self.type_name]
        return kind.unpack(data).values(kind.format)


class Container(NamedTuple):
    file: PinnedFile
    metadata: dict[str, Any]  # numbers, flags, text, lists of numbers or flags, and `Strings`
    tensors: dict[str, StoredTensor]


class _Header:
    """Reads a header's values in turn. Its length is not known until it has been read."""

    def __init__(self, file: PinnedFile) -> None:
        self._file, self._data, self.position = file, b"", 0
        self._items = 0
        self.place = "its header"  # what is being read

    def fail(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._file.label}: cannot read it as a GGUF file: {problem}") from None

    def _reach(self, end: int) -> None:
        if end <= len(self._data):
            return
        if end > self._file.size:
            self.fail(f"truncated or damaged: its {self._file.size} bytes end within {self.place}")
        if end > LARGEST_TEXT_BYTES:
            self.fail(f"{self.place} ends past the limit of {LARGEST_TEXT_BYTES:,} bytes")
        wanted = max(end, 2 * len(self._data), PIECE)
        self._data += self._file.read(len(self._data), wanted - len(self._data)).tobytes()

    def take(self, count: int) -> bytes:
        self._reach(end := self.position + count)
        start, self.position = self.position, end
        return self._data[start:end]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        """Bytes that are not UTF-8 are kept, since they matter only if the text is used."""
        return self.take(self.integer(_LENGTH.size)).decode(errors="surrogateescape")

    def name(self, kind: str, known: dict[str, Any]) -> str:
        self.place = f"the name of {kind} {len(known)}"
        if len(name := self.text()) > 1024:
            self.fail(f"{self.place} has {len(name)} characters")
        if name in known:
            self.fail(f"the {kind} {name!r} appears twice")
        self.place = f"the {kind} {name!r}"
        return name

    def _strings(self, count: int) -> Strings:
        starts, at, length_at = [self.position], self.position, _LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(self._data):
                self._reach(at + 8)
            at += 8 + length_at(self._data, at)[0]
            starts.append(at)
        self._reach(at)
        self.position = at
        return Strings(self._data, starts)

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _SCALARS:
            self.fail(f"{self.place} has values of the unknown type {kind}")
        return list(
            np.frombuffer(self.take(count * _SCALARS[kind].itemsize), _SCALARS[kind]).tolist()
        )

    def value(self) -> Any:
        if (kind := self.integer(4)) == gguf.GGUFValueType.STRING:
            return self.text()
        if kind != gguf.GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.integer(4), self.integer(8)
        self._items += count
        if self._items > MOST_GGUF_ITEMS:
            self.fail(f"{self.place} has {count:,} items, and all may have {MOST_GGUF_ITEMS:,}")
        if kind == gguf.GGUFValueType.STRING:
            return self._strings(count)
        return self._numbers(kind, count)


def _counts(header: _Header, label: str) -> tuple[int, int]:
    """Reads the start of the file, and returns its numbers of tensors and of keys."""
    if header.integer(4) != gguf.GGUF_MAGIC:
        header.fail("it does not start with 'GGUF'")
    version = header.take(4)
    if int.from_bytes(version, "big") in _VERSIONS:
        raise UnsupportedError(f"{label}: this GGUF file is big-endian, which is not supported")
    if (number := int.from_bytes(version, "little")) not in _VERSIONS:
        raise UnsupportedError(f"{label}: GGUF version {number} is not supported, only 2 and 3")
    counts = header.integer(8), header.integer(8)
    for count, kind in zip(counts, ("tensors", "keys"), strict=True):
        if count > MOST_GGUF_ENTRIES:
            header.fail(f"it claims {count:,} {kind}, and the limit is {MOST_GGUF_ENTRIES:,}")
    return counts


def _tensor(header: _Header, file: PinnedFile) -> StoredTensor:
    """Reads a tensor's entry, whose start counts from that of the first tensor."""
    if not 0 < (rank := header.integer(4)) <= _MOST_AXES:
        header.fail(f"{header.place} has {rank} axes")
    shape = tuple(reversed([header.integer(8) for _ in range(rank)]))
    number, start = header.integer(4), header.integer(8)
    kind = _TYPE_NAMES.get(number, f"number {number}")
    if kind not in FLOATS and kind not in QUANTISED:
        raise UnsupportedError(
            f"{file.label}: {header.place} has the type {kind}, which is not supported; "
            f"Kernweave takes {', '.join([*FLOATS, *QUANTISED])}"
        )
    span, size = gguf.GGML_QUANT_SIZES[number]
    if 0 in shape or shape[-1] % span:
        header.fail(f"{header.place} has the shape {list(shape)}, which {kind} cannot hold")
    return StoredTensor(file, start, kind, shape, shape[-1] // span * size)


def read_container(file: PinnedFile) -> Container:
    header = _Header(file)
    tensor_count, key_count = _counts(header, file.label)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = header.name("key", metadata)
        metadata[key] = header.value()
    tensors: dict[str, StoredTensor] = {}
    for _ in range(tensor_count):
        name = header.name("tensor", tensors)
        tensors[name] = _tensor(header, file)
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        header.fail(f"{gguf.Keys.General.ALIGNMENT} is not a power of two")

    def padded(position: int) -> int:
        return int(gguf.GGUFWriter.ggml_pad(position, alignment))

    # The tensors fill the rest of the file, with no overlap, and with no gap but their padding.
    first, end = padded(header.position), header.position
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if first + tensor.start != padded(end):
            header.fail(f"{name!r} does not start where the tensor before it ends")
        tensors[name] = tensor._replace(start=padded(end))
        end = padded(end) + tensor.rows * tensor.row_bytes
    if file.size < end:
        header.fail(f"truncated or damaged: it has {file.size} of {end} bytes")
    if file.size > padded(end):
        header.fail(f"damaged: it has {file.size} bytes, but its tensors end at {end}")
    return Container(file, metadata, tensors)
