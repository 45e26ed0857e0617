"""Where a graph's constants come from: a checkpoint, its own files, or a seed.

Whatever the source, a weight is returned with its output channels first and its depth last, which
is also the order of its BFP16 blocks in a file.
"""

from __future__ import annotations

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from functools import cache
from pathlib import PurePosixPath
from typing import NoReturn

import numpy as np

from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.dynamic_dispatch.metadata import BFP16, Op, Subgraph, Tensor
from kernweave.frontends.dynamic_dispatch.own_fields import own_fields
from kernweave.frontends.dynamic_dispatch.shapes import CONVOLUTIONS, NORMS, PRODUCTS
from kernweave.frontends.sources import RANDOM_WEIGHTS, Content, NotBeside, Source
from kernweave.ir.dtypes import BFLOAT16, UINT8
from kernweave.ir.formats import bfp16
from kernweave.ir.graph import FLOAT16, FLOAT32
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.pinned_file import PinnedFile

FLOATS = {"float": FLOAT32, "float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
_EMPTY_BIAS = ".empty_bias"  # ends the name of the zeros that stand in for an absent bias
_OTHER_WAYS = "give a safetensors checkpoint with --weights or weights=, or use --random-weights"


class Constant:
    """One use of a constant tensor, with the shape in which it is read."""

    def __init__(self, tensor: Tensor, op: Op | None = None) -> None:
        """`op` is None for a constant that ops take as an ordinary input."""
        self.tensor, self.op = tensor, op
        self.is_first = bool(op and op.constants[0] == tensor.name)
        self.is_weight = bool(op and self.is_first and op.kind in PRODUCTS + CONVOLUTIONS)
        self.is_transposed = bool(op and self.is_first and op.kind in PRODUCTS)
        self.shape = tensor.shape if self.is_weight or not op else (tensor.elements,)
        self.shape = self.shape[::-1] if self.is_transposed else self.shape

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], -(-self.shape[-1] // bfp16.BLOCK), bfp16.BLOCK + 1)

    @property
    def plain_size(self) -> int:
        """Its size in bytes, without any of the vendor's padding."""
        x = self.tensor
        packed = x.dtype == BFP16
        return math.prod(self.packed_shape) if packed else x.elements * FLOATS[x.dtype].itemsize


def constants_in(graph: Subgraph) -> list[Constant]:
    """Returns each use of a constant."""
    operands = (graph.tensors[name] for op in graph.ops for name in op.inputs)
    loose = [Constant(x) for x in operands if x.buffer == "const"]
    return [*(Constant(graph.tensors[x], op) for op in graph.ops for x in op.constants), *loose]


class Constants(ABC):
    """A source of the constants' values."""

    holds_declared_types = False  # if so, BFP16 comes as its bytes

    @abstractmethod
    def contents(self) -> list[Content]:
        """Returns everything that decides the values."""

    @abstractmethod
    def check(self, constant: Constant) -> None:
        """Refuses a constant that `read` could not give, without reading it."""

    @abstractmethod
    def read(self, constant: Constant) -> np.ndarray: ...


class RandomConstants(Constants):
    """Random values, scaled so that activations keep their size from layer to layer."""

    def contents(self) -> list[Content]:
        return [RANDOM_WEIGHTS.encode()]

    def check(self, constant: Constant) -> None:
        pass

    def read(self, constant: Constant) -> np.ndarray:
        name, shape = constant.tensor.name, constant.shape
        values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        values -= 0.5
        values *= math.sqrt(12 / math.prod(shape[1:])) if constant.is_weight else 0.2
        if constant.op and constant.op.kind in NORMS and constant.is_first:
            values += 1
        return np.zeros(shape, FLOAT32) if name.endswith(_EMPTY_BIAS) else values


def _module_of(op: Op) -> str:
    """Returns the path of the PyTorch module that an op came from.

    It is part of the op's name, except for a GroupNorm, where it is part of the output's name.
    """
    *path, last = (op.outputs[0] if op.kind == "GroupNorm" else op.name).split("/")[1:-1] or [""]
    if op.kind == "GroupNorm" and re.fullmatch(r"act(_\d+)?", last):
        last = "conv_norm_out" if not path else "norm1" if last == "act" else "norm2"
    return ".".join([*path, last])


def _with_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape + (1,) * (4 - len(shape))


class CheckpointConstants(Constants):
    """A PyTorch state dict, whose keys follow from the names of constants and ops."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def contents(self) -> list[Content]:
        return self._checkpoint.contents()

    def key_of(self, constant: Constant) -> tuple[str | None, int | None]:
        """Returns a constant's key, or None for zeros, and which half of its rows, if not all."""
        name, half = constant.tensor.name, None
        if split := re.fullmatch(r"(.*)\.split_([12])", name):
            name, half = split[1], int(split[2]) - 1
        keys = [name]
        if constant.op and (module := _module_of(constant.op)):
            keys.append(f"{module}.{'weight' if constant.is_first else 'bias'}")
        shapes, label = self._checkpoint.shapes, self._checkpoint.label
        key = next((x for key in keys for x in (key, f"unet.{key}") if x in shapes), None)
        if name.endswith(_EMPTY_BIAS) and key not in (None, name):
            raise ModelError(f"{label} has {key!r}, but the graph's layer has no bias")
        if key is None and not name.endswith(_EMPTY_BIAS):
            raise ModelError(f"{label} has no {keys[-1]!r} for the constant {name!r}")
        return key, half

    def check(self, constant: Constant) -> None:
        key, half = self.key_of(constant)
        rows, *rest = constant.shape
        wanted = (rows * (1 if half is None else 2), *(rest[-1:] + rest[:-1]))
        if not constant.op:
            wanted = constant.shape
        found = self._checkpoint.shapes[key] if key else wanted
        # A 1x1 convolution and a dense layer can stand for each other.
        if _with_four_axes(found) != _with_four_axes(wanted):
            raise ModelError(
                f"{self._checkpoint.label} has {key!r} with the shape {list(found)}, "
                f"but the constant {constant.tensor.name!r} needs {list(wanted)}"
            )

    def read(self, constant: Constant) -> np.ndarray:
        key, half = self.key_of(constant)
        if key is None:
            return np.zeros(constant.shape, FLOAT32)
        rows = constant.shape[0]
        values = self._checkpoint.read(
            key, None if half is None else slice(half * rows, (half + 1) * rows)
        )
        if constant.is_weight and values.ndim == 4:
            values = values.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(values, FLOAT32).reshape(constant.shape)


class FileConstants(Constants):
    """The values in the files that the graph itself names."""

    holds_declared_types = True

    def __init__(self, source: Source, graph: Subgraph) -> None:
        self._source, self._graph = source, graph
        self._sharers = Counter(self._name(x) for x in graph.packed_in("const"))
        self._file = cache(self._find)

    def _fail(self, x: Tensor, problem: str, error: type = ModelError) -> NoReturn:
        raise error(f"the constant {x.name!r} {problem}; {_OTHER_WAYS}")

    def _name(self, x: Tensor) -> str:
        return x.place.get("file_name", "").text().replace("\\", "/")

    def _find(self, name: str) -> PinnedFile:
        """Opens a file. Its path is often from another machine, so its base name is tried too."""
        failures = []
        for location in dict.fromkeys(
            [name, name.removeprefix(".cache/"), PurePosixPath(name).name]
        ):
            try:
                return self._source.companion(location)
            except (ModelError, OSError) as error:
                failures.append(error)
        # An error about a file that exists is more useful than one about a missing file.
        raise ModelError(str(min(failures, key=lambda x: isinstance(x, NotBeside))))

    def _extent(self, x: Tensor) -> tuple[PinnedFile, int]:
        """Returns a constant's file, and the offset at which it starts."""
        if not (name := self._name(x)):
            self._fail(x, "names no file")
        try:
            file = self._file(name)
        except ModelError as error:
            self._fail(x, f"cannot be read: {error}")
        start = x.place.get("file_offset", x.offset if self._sharers[name] > 1 else 0).integer(0)
        return file, start

    def contents(self) -> list[Content]:
        return list(dict.fromkeys(self._extent(x)[0] for x in self._graph.packed_in("const")))

    def check(self, constant: Constant) -> None:
        x, size = constant.tensor, constant.plain_size
        declared = x.place.get("file_size", x.size).integer(0)
        if declared > size or (x.dtype == BFP16 and own_fields(self._graph) is None):
            why = f"takes {declared} bytes where its values need {size}" * (declared > size)
            self._fail(
                x,
                f"{why or 'is BFP16 that Kernweave did not write'}: it is the vendor's opaque "
                "blob, packed for an NPU kernel in an order that is not published",
                UnsupportedError,
            )
        if declared < size:
            raise ModelError(f"the constant {x.name!r} needs {size} bytes, but declares {declared}")
        file, start = self._extent(x)
        length = file.size
        alone = self._sharers[self._name(x)] == 1 and "file_offset" not in x.place.value
        if length < start + size or (alone and length != size):
            raise ModelError(
                f"the constant {x.name!r} is bytes {start} to {start + size} of {file.label}, "
                f"which has {length}"
            )

    def read(self, constant: Constant) -> np.ndarray:
        x = constant.tensor
        file, start = self._extent(x)
        dtype, shape = (
            (UINT8, constant.packed_shape) if x.dtype == BFP16 else (FLOATS[x.dtype], x.shape)
        )
        values = file.read(start, constant.plain_size).view(dtype).reshape(shape)
        if x.dtype == BFP16:
            return values
        return values.T if constant.is_transposed else values.reshape(constant.shape)


def constants_of(source: Source, graph: Subgraph) -> Constants:
    weights = source.options.weights
    if weights is None:
        return FileConstants(source, graph)
    if isinstance(weights, str) and weights == RANDOM_WEIGHTS:
        return RandomConstants()
    return CheckpointConstants(Checkpoint(weights))
