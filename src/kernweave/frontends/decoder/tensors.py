"""A checkpoint's tensors by their names within the text model, checked as they are taken."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NoReturn, TypeAlias

import numpy as np

from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.safetensors_file import FLOATS, StoredTensor
from kernweave.ir.graph import FLOAT32
from kernweave.support.errors import KernweaveError, ModelError

# Gives a run of rows, with a start and a stop. Rows are counted across all axes but the last.
ReadRows: TypeAlias = Callable[[slice], np.ndarray]


class Tensors:
    """`unused` holds the names that nothing has taken yet."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.label = checkpoint, checkpoint.label
        self._names = {
            name.removeprefix("model.").removeprefix("language_model.").removeprefix("model."): name
            for name in checkpoint.shapes
        }
        self.unused = set(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> StoredTensor:
        """Returns a tensor of any type and shape, without taking it."""
        if name not in self:
            raise ModelError(f"{self.label}: the config calls for {name!r}, which it lacks")
        return self._checkpoint.stored(self._names[name])

    def fail(self, name: str, problem: str, error: type[KernweaveError] = ModelError) -> NoReturn:
        raise error(f"{self.label}: {self._names.get(name, name)!r} {problem}")

    def take(
        self, name: str, shape: tuple[int | None, ...], types: Collection[str] = FLOATS
    ) -> StoredTensor:
        """Returns a tensor that has this shape and one of these types. None stands for any size."""
        tensor = self[name]
        if tensor.type_name not in types:
            listed = f"it has to be {' or '.join(types)}"
            wanted = "weights have to be floats" if types is FLOATS else listed
            self.fail(name, f"is {tensor.type_name}, and {wanted}")
        pairs = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(a not in (None, b) for a, b in pairs):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            self.fail(
                name, f"has the shape {list(tensor.shape)}, but the config calls for [{sizes}]"
            )
        self.unused.discard(name)
        return tensor

    def scales(self, name: str, shape: tuple[int, ...]) -> ReadRows:
        """Takes a tensor of scales, whose axes of length 1 may be left out or added.

        Returns a function that reads rows of it, and refuses any scale that is not finite.
        """
        stored = self[name].shape
        is_alike = [n for n in stored if n != 1] == [n for n in shape if n != 1]
        tensor = self.take(name, stored if is_alike else shape, [*FLOATS, "F8_E8M0"])
        tensor = tensor._replace(shape=(math.prod(shape[:-1]), shape[-1]))

        def read(rows: slice) -> np.ndarray:
            if not np.isfinite((values := tensor.read(rows)).astype(FLOAT32)).all():
                self.fail(name, "is damaged: it has a scale that is not finite")
            return values

        return read
