"""Named weights from safetensors files or from memory, read one tensor at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kernweave.frontends.safetensors_file import FLOATS, StoredTensor, stored_tensors
from kernweave.frontends.sources import Content, Source, locate
from kernweave.ir.graph import DType
from kernweave.support.difference import is_inexact
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import looks_like_json
from kernweave.support.pinned_file import PinnedFile


def _in_folder(folder: Path) -> Path:
    """Finds the one checkpoint of a model's folder, or of a pipeline's `unet`.

    A variant, such as `model.fp16.safetensors`, is taken only if there is no plainer name.
    """
    folder = folder / "unet" if (folder / "unet").is_dir() else folder
    found = [*folder.glob("*.safetensors.index*.json")] or [*folder.glob("*.safetensors")]
    dots = min((path.name.count(".") for path in found), default=0)
    plainest = sorted(path for path in found if path.name.count(".") == dots)
    if len(plainest) != 1:
        names = [path.name for path in plainest]
        raise ModelError(f"{folder}: name one safetensors file; it holds {names or 'none'}")
    return plainest[0]


def _shards(source: Source) -> list[PinnedFile]:
    """Returns the files that an index lists, or else the source's own file."""
    if not looks_like_json(source.read(4096)):
        assert isinstance(source.pinned, PinnedFile)
        return [source.pinned]
    index = source.json["weight_map"]
    return [source.companion(x) for x in sorted({x.text() for x in index.members().values()})]


class Checkpoint:
    """Tensors by name. `shapes` lists them all without reading any."""

    def __init__(self, weights: Any) -> None:
        """Takes a safetensors file, an index of shards, a folder, or a state dict."""
        self._stored: dict[str, StoredTensor] = {}
        self._arrays: dict[str, Any] = {}
        if isinstance(weights, Mapping):
            self.label, self._arrays = "the weights", dict(weights)
            self.shapes = {name: tuple(np.shape(x)) for name, x in self._arrays.items()}
            return
        if not isinstance(weights, str | os.PathLike):
            raise ModelError(f"weights is a path or a mapping, not {type(weights).__name__}")
        source = locate(_in_folder(Path(weights)) if os.path.isdir(weights) else weights)
        self.label = source.label
        for file in _shards(source):
            self._stored |= stored_tensors(file)
        self.shapes = {name: tensor.shape for name, tensor in self._stored.items()}

    def contents(self) -> list[Content]:
        """Returns everything that decides the tensors' values."""
        digest = hashlib.sha256()
        for name in self._arrays:
            array = np.ascontiguousarray(self._from_memory(name))
            digest.update(repr((name, array.dtype, array.shape)).encode())
            digest.update(array.reshape(-1).view(np.uint8).data if array.dtype != object else b"")
        return [digest.digest(), *dict.fromkeys(x.file for x in self._stored.values())]

    def _from_memory(self, name: str) -> np.ndarray:
        value = self._arrays[name]
        if hasattr(value, "detach"):  # a PyTorch tensor, whose bfloat16 NumPy cannot take
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        return np.asarray(value)

    def _refuse(self, name: str, dtype: str) -> NoReturn:
        raise ModelError(f"{self.label}: {name!r} is {dtype}, and weights have to be floats")

    def dtype(self, name: str) -> DType:
        """Returns the type of a tensor that is stored in a file. It has to be a float."""
        stored = self._stored[name].type_name
        return FLOATS[stored] if stored in FLOATS else self._refuse(name, stored)

    def stored(self, name: str) -> StoredTensor:
        """Returns where a tensor lies in its file. It may be of any type."""
        return self._stored[name]

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        if name in self._arrays:
            values = self._from_memory(name)
            if not is_inexact(values.dtype) or values.dtype.kind == "c":
                self._refuse(name, values.dtype.name)
            return values if rows is None else values[rows]
        self.dtype(name)  # which refuses all but floats
        return self._stored[name].read(rows)
