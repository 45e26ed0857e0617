"""Reads the tensors of a safetensors file.

The safetensors library is not used, because it opens a file by its path, and so could read a
different version from the one that was hashed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernweave.ir.dtypes import BFLOAT16, FLOAT8, POWER_OF_TWO
from kernweave.ir.graph import FLOAT16, FLOAT32, FLOAT64, DType
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field, parse_json
from kernweave.support.limits import LARGEST_TEXT_BYTES
from kernweave.support.pinned_file import PIECE, PinnedFile

FLOATS: dict[str, DType] = {"F64": FLOAT64, "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
FLOAT8S: dict[str, DType] = {"F8_E4M3": FLOAT8, "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2)}
INTEGERS = {f"{x.upper()}{8 * n}": np.dtype(f"{x}{n}") for x in "iu" for n in (1, 2, 4, 8)}
_TYPES = FLOATS | FLOAT8S | INTEGERS | {"F8_E8M0": POWER_OF_TWO}
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class StoredTensor(NamedTuple):
    file: PinnedFile
    start: int
    end: int
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return _TYPES[self.type_name]

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * self.dtype.itemsize

    def read_rows(self, rows: slice) -> np.ndarray:
        """Reads a run of rows, which are counted across all axes but the last."""
        return self._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1])).read(rows)

    def read_columns(self, columns: slice) -> np.ndarray:
        """Reads some columns of a matrix, and holds only a few whole rows at a time."""
        band = max(PIECE // self.row_bytes, 1)
        starts = range(0, self.shape[0], band)
        return np.concatenate([self.read(slice(n, n + band))[:, columns].copy() for n in starts])

    def read(self, rows: slice | None = None) -> np.ndarray:
        """Reads the tensor, or a run of its first axis."""
        dtype, shape, start = self.dtype, self.shape, self.start
        if rows is not None:
            wanted = range(shape[0])[rows]
            start += wanted.start * math.prod(shape[1:]) * dtype.itemsize
            shape = (len(wanted), *shape[1:])
        return self.file.read(start, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _tensor(file: PinnedFile, entry: Field, data_start: int) -> StoredTensor:
    type_name, shape = entry["dtype"].text(), entry["shape"].shape()
    offsets = [x.integer(0) for x in entry["data_offsets"].elements()]
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        entry["data_offsets"].expect("a start and an end")
    start, end = offsets
    if type_name in _TYPES and end - start != math.prod(shape) * _TYPES[type_name].itemsize:
        entry.fail(f"{end - start} bytes do not hold {type_name}{list(shape)}")
    return StoredTensor(file, data_start + start, data_start + end, type_name, shape)


def stored_tensors(file: PinnedFile) -> dict[str, StoredTensor]:
    """Parses and checks a file's header, and returns where each tensor lies."""
    label = f"{file.label}: cannot read it as a safetensors file"
    length = int.from_bytes(file.read(0, _LENGTH_BYTES).tobytes(), "little")
    if not 0 < length <= min(file.size - _LENGTH_BYTES, LARGEST_TEXT_BYTES):
        raise ModelError(f"{label}: it has {file.size} bytes, and claims a header of {length}")
    header = parse_json(file.read(_LENGTH_BYTES, length).tobytes(), label, ModelError)
    position = _LENGTH_BYTES + length
    tensors = {
        name: _tensor(file, entry, position)
        for name, entry in sorted(header.members().items())
        if name != "__metadata__"
    }
    # The format has the tensors fill the rest of the file, with no gap and no overlap.
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != position:
            raise ModelError(f"{label}: {name!r} does not start where the tensor before it ends")
        position = tensor.end
    if position != file.size:
        raise ModelError(f"{label}: truncated or damaged: it has {file.size} of {position} bytes")
    return tensors
