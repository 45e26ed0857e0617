"""Named weights from safetensors files or from memory, read one tensor at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from safetensors import SafetensorError, safe_open

from kernweave.difference import is_inexact
from kernweave.errors import ModelError
from kernweave.frontends.sources import Source, locate
from kernweave.input_files import check_input
from kernweave.ir.graph import FLOAT16, FLOAT32, FLOAT64, DType
from kernweave.ir.narrow import BFLOAT16
from kernweave.json_fields import looks_like_json

_FLOATS: dict[str, DType] = {"F64": FLOAT64, "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opened for each tensor, since every page that a mapping has touched counts as memory."""
    check_input(path, ModelError)
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path}: cannot read it as a safetensors file: {error}") from None


def _in_folder(folder: Path) -> Path:
    """The one checkpoint of a model's folder, or of a pipeline's `unet`. Variants come last."""
    folder = folder / "unet" if (folder / "unet").is_dir() else folder
    found = [*folder.glob("*.safetensors.index*.json")] or [*folder.glob("*.safetensors")]
    dots = min((path.name.count(".") for path in found), default=0)
    plainest = sorted(path for path in found if path.name.count(".") == dots)
    if len(plainest) != 1:
        names = [path.name for path in plainest]
        raise ModelError(f"{folder}: name one safetensors file; it holds {names or 'none'}")
    return plainest[0]


def _shards(source: Source) -> list[Path]:
    assert isinstance(source.content, Path)
    if not looks_like_json(source.read(4096)):
        return [source.content]
    index = source.json["weight_map"]
    return [source.companion(x) for x in sorted({x.text() for x in index.members().values()})]


class Checkpoint:
    def __init__(self, weights: Any) -> None:
        """A safetensors file, an index of shards, a folder, or a mapping such as a state dict."""
        self._files: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        self._arrays: Mapping[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        if isinstance(weights, Mapping):
            self.label, self._arrays = "the weights", weights
            self.shapes = {name: tuple(np.shape(x)) for name, x in weights.items()}
            return
        if not isinstance(weights, str | os.PathLike):
            raise ModelError(f"weights is a path or a mapping, not {type(weights).__name__}")
        source = locate(_in_folder(Path(weights)) if os.path.isdir(weights) else weights)
        self.label = source.label
        for path in _shards(source):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    self._files[name], tensor = path, file.get_slice(name)
                    self.shapes[name] = tuple(tensor.get_shape())
                    self._types[name] = tensor.get_dtype()

    def contents(self) -> list[bytes | Path]:
        digest = hashlib.sha256()
        for name in self._arrays:
            array = np.ascontiguousarray(self._from_memory(name))
            digest.update(repr((name, array.dtype, array.shape)).encode())
            digest.update(array.reshape(-1).view(np.uint8).data if array.dtype != object else b"")
        return [digest.digest(), *dict.fromkeys(self._files.values())]

    def _from_memory(self, name: str) -> np.ndarray:
        value = self._arrays[name]
        if hasattr(value, "detach"):  # a PyTorch tensor, whose bfloat16 NumPy cannot take
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        return np.asarray(value)

    def _refuse(self, name: str, dtype: str) -> NoReturn:
        raise ModelError(f"{self.label}: {name!r} is {dtype}, and weights have to be floats")

    def dtype(self, name: str) -> DType:
        """Of a tensor in a file."""
        stored = self._types[name]
        return _FLOATS[stored] if stored in _FLOATS else self._refuse(name, stored)

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        if name in self._arrays:
            values = self._from_memory(name)
            if not is_inexact(values.dtype) or values.dtype.kind == "c":
                self._refuse(name, values.dtype.name)
            return values if rows is None else values[rows]
        dtype = self.dtype(name)
        with _opened(self._files[name]) as file:
            values = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
            return np.asarray(values, dtype)
