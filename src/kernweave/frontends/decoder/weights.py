"""A language model's weights, by the names and shapes that they have in Hugging Face's layout."""

from __future__ import annotations

from typing import Protocol

from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.decoder.storage import Quantisation, Stored, can_be_stacked, plain, stacked
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.support.errors import UnsupportedError


class Weights(Protocol):
    """What the layers ask of a model's files. Names are relative to the text model."""

    label: str  # names the files in errors
    unused: set[str]  # the names that no layer has asked for yet

    def __contains__(self, name: str) -> bool: ...

    def __call__(self, name: str, shape: tuple[int, ...]) -> Node:
        """Returns a weight as a float32 node. It has to exist, with that shape.

        A `*` in the name stands for each index of the first axis, as for the experts of a layer
        that are stored one by one.
        """


class StoredWeights:
    """The weights of safetensors files. Narrow and quantised ones stay as they are stored."""

    def __init__(
        self, b: Builder, checkpoint: Checkpoint, quantisation: Quantisation | None = None
    ) -> None:
        self._b, self._tensors, self._quantisation = b, Tensors(checkpoint), quantisation
        self.label, self.unused = checkpoint.label, self._tensors.unused

    def _is_quantised(self, name: str) -> bool:
        return bool(self._quantisation and self._quantisation.covers(self._tensors, name))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or self._is_quantised(name)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        if self._quantisation and len(shape) > 1 and self._is_quantised(name):
            return self._quantisation.stored(self._tensors, name, shape)
        return plain(self._tensors.take(name, shape))

    def __call__(self, name: str, shape: tuple[int, ...]) -> Node:
        if "*" not in name:
            return self._stored(name, shape).node(self._b, shape)
        parts = [self._stored(name.replace("*", str(n)), shape[1:]) for n in range(shape[0])]
        if not can_be_stacked(parts):
            problem = "are not all stored in one format, which is not supported"
            self._tensors.fail(name, problem, UnsupportedError)
        return stacked(self._b, parts, shape)
