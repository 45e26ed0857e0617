"""Answers the passes' choices, and files each under a digest of the layer that it concerns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kernweave.fusion.description import kernel_digest
from kernweave.ir.graph import Node, labels_of
from kernweave.kernels.knobs import Knobs, Schedule
from kernweave.tuning.tables.kernel_keys import layer_keys
from kernweave.tuning.tables.keys import Keys


@dataclass
class Layer:
    """All the equal layers of a model, and what the passes have asked about them."""

    digest: str
    keys: Keys
    kind: str
    knobs: Knobs
    sources: dict[str, None] = field(default_factory=dict)  # labels of the model's nodes, in order


def _digest(nodes: Sequence[Node]) -> str:
    """Hashes the nodes' ops, attributes and tensors. Tables store it, so its form must stay."""

    def entry(node: Node) -> tuple[object, ...]:
        tensors = ((x.dtype.name, x.shape, x.static) for x in (*node.inputs, node))
        return node.op, tuple(sorted(node.attrs.items())), *tensors

    return kernel_digest(("layer", *map(entry, nodes)))


class Choices:
    """A `Choose` that takes what is `wanted` for a layer's keys and digest, if that is legal."""

    def __init__(self, wanted: Callable[[Keys, str], Schedule]) -> None:
        self._wanted = wanted
        self.layers: dict[str, Layer] = {}

    def __call__(self, name: str, default: int, options: Iterable[int], *layer: Node) -> int:
        digest = _digest(layer)
        if digest not in self.layers:
            keys = layer_keys(layer[0])
            knobs = Knobs(self._wanted(keys, digest))
            self.layers[digest] = Layer(digest, keys, f"{layer[0].op} layer", knobs)
        self.layers[digest].sources |= dict.fromkeys(labels_of(layer))
        return self.layers[digest].knobs.choose(name, default, options)
