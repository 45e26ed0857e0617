"""Reads a layer's weights as rows, a few at a time, so that a large layer is never held whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node, Weight, ancestors
from kernweave.ir.interpreter import static_part
from kernweave.ir.parts import reads_rows

_CHUNK_WEIGHTS = 1 << 21


def weights_of(layer: Node) -> Node:
    return layer.inputs[layer.op != "gather"]


def rows_of(b: Builder, layer: Node, weights: Node) -> Node:
    """Returns a layer's weights as [rows, depth], with a row for each output or table entry."""
    rows = b.adopt(weights) if layer.op == "gather" else b.swap_last(b.adopt(weights))
    return b.reshape(rows, (estimate(rows.size) // estimate(rows.shape[-1]), rows.shape[-1]))


def is_read_whole(rows: Node) -> bool:
    """Tells whether reading any of the rows loads them all, as for an ONNX or a PyTorch model."""
    large = (x for x in ancestors([rows]) if isinstance(x.attrs.get("data"), Weight))
    return any(x.rank > 1 and not reads_rows(x) for x in large)


def chunks(rows: Node, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    count, depth = map(estimate, rows.shape)
    stop, length = count if stop is None else stop, max(_CHUNK_WEIGHTS // depth, 1)
    held = count if is_read_whole(rows) else length
    for first in range(start, stop, held):
        part = static_part(rows, 0, first, min(first + held, stop))
        yield from np.split(part, range(length, len(part), length))


def picked_rows(rows: Node, numbers: np.ndarray) -> np.ndarray:
    if is_read_whole(rows):
        return np.asarray(static_part(rows, 0, 0, estimate(rows.shape[0]))[numbers])
    return np.array([static_part(rows, 0, n, n + 1)[0] for n in numbers.tolist()], FLOAT32)


def form_of(*constants: Node) -> Hashable:
    """Returns how constants are made, in a form that is equal in every build of a model."""
    places = {node: place for place, node in enumerate(ancestors(constants))}
    steps = (
        (x.op, tuple(map(places.get, x.inputs)), tuple(sorted(x.attrs.items()))) for x in places
    )
    return *steps, *map(places.get, constants)
