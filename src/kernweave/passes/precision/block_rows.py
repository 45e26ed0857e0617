"""Finds the stored blocks behind a constant expression that only picks and moves their rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from kernweave.ir.formats.blocks import BlockFormat, BlockWeight
from kernweave.ir.graph import Node, ancestors
from kernweave.ir.interpreter import static_value
from kernweave.ir.op import Sizes, replace_axis
from kernweave.ir.ops.views import slice_array

ROW_BITS = 40  # A row's name has its source's number above these bits, and its own number in them.


@dataclass(frozen=True)
class Source:
    weight: BlockWeight | None  # None stands for a tensor that is not quantised in blocks.
    order: bytes = b""  # If the depth is permuted: as int64, the stored place of each element.

    @property
    def kind(self) -> tuple[BlockFormat | None, bytes]:
        return self.weight.format if self.weight else None, self.order


@dataclass(frozen=True, eq=False)
class BlockRows:
    """A tensor whose every line along `axis` is a stored row."""

    sources: tuple[Source, ...]
    names: np.ndarray  # of the rows. It has the tensor's shape, with 1 for the axis.
    axis: int

    def kinds(self) -> set[tuple[BlockFormat | None, bytes]]:
        """Returns the formats and orders that the rows have. One product can take only one."""
        counts = np.bincount(self.names.ravel() >> ROW_BITS)
        return {self.sources[n].kind for n in np.flatnonzero(counts)}


def has_blocks(node: Node) -> bool:
    """Tells whether the node is a constant expression that uses block-quantised weights."""
    constants = (x.attrs.get("data") for x in ancestors([node])) if node.static else ()
    return any(isinstance(data, BlockWeight) for data in constants)


def _numbered(weight: BlockWeight | None, node: Node, axis: int) -> BlockRows:
    shape = cast(Sizes, replace_axis(node.shape, axis, 1))
    return BlockRows((Source(weight),), np.arange(math.prod(shape)).reshape(shape), axis)


def _joined(node: Node) -> BlockRows | None:
    found = [block_rows(x) for x in node.inputs]
    axes = {x.axis for x in found if x}
    if len(axes) != 1 or (axis := axes.pop()) == node.attrs["axis"]:
        return None
    sources: list[Source] = []
    names = []
    for part, operand in zip(found, node.inputs, strict=True):
        part = part or _numbered(None, operand, axis)
        names.append(part.names + (len(sources) << ROW_BITS))
        sources += part.sources
    return BlockRows(tuple(sources), np.concatenate(names, node.attrs["axis"]), axis)


def _gathered(node: Node, rows: BlockRows) -> BlockRows | None:
    (x, indices, *others), axis = node.inputs, node.attrs["axis"]
    picks = static_value(indices)
    if others:
        return None
    if axis != rows.axis:
        moved = rows.axis + (picks.ndim - 1) * (axis < rows.axis)
        return BlockRows(rows.sources, np.take(rows.names, picks, axis), moved)
    stored = np.arange(cast(int, x.shape[axis]))
    if picks.ndim != 1 or not np.array_equal(np.sort(picks), stored):
        return None
    orders = (np.frombuffer(x.order, np.int64) if x.order else stored for x in rows.sources)
    pairs = zip(rows.sources, orders, strict=True)
    return replace(rows, sources=tuple(Source(x.weight, y[picks].tobytes()) for x, y in pairs))


def _viewed(node: Node, rows: BlockRows) -> BlockRows | None:
    old, new, axis = cast(Sizes, node.inputs[0].shape), cast(Sizes, node.shape), rows.axis
    if node.op == "transpose":
        perm = node.attrs["perm"]
        return BlockRows(rows.sources, rows.names.transpose(perm), perm.index(axis))
    if node.op == "reshape":
        for place, size in enumerate(new):
            if (size, math.prod(new[:place])) == (old[axis], math.prod(old[:axis])):
                shape = (*new[:place], 1, *new[place + 1 :])
                return BlockRows(rows.sources, rows.names.reshape(shape), place)
    if node.op == "slice" and (new[axis], node.attrs["steps"][axis]) == (old[axis], 1):
        return replace(rows, names=slice_array(new, rows.names, **node.attrs))
    return None


def block_rows(node: Node) -> BlockRows | None:
    """Returns the rows that a constant expression consists of, or None if it has another form."""
    if isinstance(weight := node.attrs.get("data"), BlockWeight):
        return _numbered(weight, node, node.rank - 1)
    if not node.static or node.op not in ("concat", "gather", "transpose", "reshape", "slice"):
        return None
    if node.op == "concat":
        return _joined(node)
    rows = block_rows(node.inputs[0])
    return rows and (_gathered(node, rows) if node.op == "gather" else _viewed(node, rows))
