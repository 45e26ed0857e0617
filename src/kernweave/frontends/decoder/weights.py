"""A language model's weights, by the names and shapes that they have in Hugging Face's layout."""

from __future__ import annotations

from typing import Protocol

from kernweave.frontends.checkpoint import Checkpoint
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import ModelError


class Weights(Protocol):
    """What the layers ask of a model's files. Names are relative to the text model."""

    label: str  # names the files in errors
    unused: set[str]  # the names that no layer has asked for yet

    def __contains__(self, name: str) -> bool: ...

    def __call__(self, name: str, shape: tuple[int, ...]) -> Node:
        """Returns a weight as a float32 node. It has to exist, with that shape."""


class StoredWeights:
    """A checkpoint's tensors, by their names within the text model.

    Each is a constant of its stored type followed by a cast, so narrow weights stay narrow.
    """

    def __init__(self, b: Builder, checkpoint: Checkpoint) -> None:
        self._b, self._checkpoint, self.label = b, checkpoint, checkpoint.label
        self._names = {
            name.removeprefix("model.").removeprefix("language_model.").removeprefix("model."): name
            for name in checkpoint.shapes
        }
        self.unused = set(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __call__(self, name: str, shape: tuple[int, ...]) -> Node:
        if name not in self:
            raise ModelError(f"{self.label}: the config calls for {name!r}, which it lacks")
        stored, checkpoint = self._names[name], self._checkpoint
        if checkpoint.shapes[stored] != shape:
            raise ModelError(
                f"{self.label}: {stored!r} has the shape {list(checkpoint.shapes[stored])}, "
                f"but the config calls for {list(shape)}"
            )
        self.unused.discard(name)
        tensor = checkpoint.stored(stored)
        node = self._b.weight(tensor.read, checkpoint.dtype(stored), shape, None, tensor.read_rows)
        return self._b.cast(node, FLOAT32)
