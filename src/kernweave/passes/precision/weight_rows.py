"""Reads a layer's weights as rows, a few at a time, so that a large layer is never held whole."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_part

_CHUNK_WEIGHTS = 1 << 21


def weights_of(layer: Node) -> Node:
    return layer.inputs[layer.op != "gather"]


def rows_of(b: Builder, layer: Node, weights: Node) -> Node:
    """Returns a layer's weights as [rows, depth], with a row for each output or table entry."""
    rows = b.adopt(weights) if layer.op == "gather" else b.swap_last(b.adopt(weights))
    return b.reshape(rows, (estimate(rows.size) // estimate(rows.shape[-1]), rows.shape[-1]))


def chunks(rows: Node, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    count, depth = map(estimate, rows.shape)
    stop, length = count if stop is None else stop, max(_CHUNK_WEIGHTS // depth, 1)
    for first in range(start, stop, length):
        yield static_part(rows, 0, first, min(first + length, stop))
