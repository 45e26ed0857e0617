"""Padding that repeats a tensor's own elements."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, minimum
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.indices import clamped


def _sources(b: Builder, mode: str, size: Dim, low: Dim, high: Dim) -> Node:
    """Returns, for each position of a padded axis, the position that it copies."""
    places = b.apply("sub", b.iota((low + size + high,), 0), b.sizes(low))
    if mode == "edge":
        return clamped(b, places, size)
    if mode == "wrap":
        return b.apply("rem", b.apply("add", places, b.sizes(low * size)), b.sizes(size))
    phase = b.apply("rem", b.apply("abs", places), b.sizes(2 * size - 2))
    return b.apply("min", phase, b.apply("sub", b.sizes(2 * size - 2), phase))


def extended(b: Builder, x: Node, mode: str, axis: int, low: Dim, high: Dim) -> Node:
    """Pads an axis by at least 0 at each end. `mode` is edge, reflect or wrap."""
    if (low, high) == (0, 0):
        return x
    size = x.shape[axis]
    b.require(size, ">=", minimum(low + high, 1), "an empty axis has nothing to repeat")
    return b.emit("gather", x, _sources(b, mode, size, low, high), axis=axis, margin=low)
