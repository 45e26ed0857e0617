"""Rewrites a layer whose weights are quantised in blocks, so that it reads them as they are stored.

A product rounds its activations to bytes, with a scale for each 32, and multiplies integers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, unbroadcast
from kernweave.ir.dtypes import INT32
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import Node
from kernweave.ir.panels import UNIT, PanelLayout
from kernweave.machine.target import Target
from kernweave.passes.precision.block_arithmetic import byte_kernel, rounding_for
from kernweave.passes.precision.block_packing import layout_of, packed_panels
from kernweave.passes.precision.block_rows import ROW_BITS, BlockRows, block_rows, has_blocks
from kernweave.support.errors import UnsupportedError

_PANEL_VECTORS = 2


def _packed(
    b: Builder, rows: BlockRows, depth: int, target: Target
) -> tuple[Node, PanelLayout, np.ndarray]:
    """Returns the panels of rows of one format, their layout, and any order of their depth.

    If the matrices differ in that order, it has a row for each.
    """
    (format, order), *others = rows.kinds()
    assert format
    layout = layout_of(format, _PANEL_VECTORS * target.lanes)
    names = rows.names.squeeze(rows.axis)
    panels = packed_panels(b, layout, rows.sources, names.reshape(-1, names.shape[-1]), depth)
    if others:
        orders = (rows.sources[name >> ROW_BITS].order for name in names[:, 0])
        listed = [np.frombuffer(x, np.int64) if x else np.arange(depth) for x in orders]
        return panels, layout, np.stack(listed)
    return panels, layout, np.frombuffer(order, np.int64)


def _lookup(b: Builder, node: Node, rows: BlockRows, target: Target) -> Node:
    (table, indices), axis = node.inputs, node.rank - 1
    count, depth = map(estimate, table.shape)
    panels, layout, order = _packed(b, rows, depth, target)
    found = b.emit("block_lookup", panels, indices, layout=layout, count=count)
    found = b.narrow(found, axis, 0, depth)
    return b.emit("gather", found, b.constant(order), axis=axis) if len(order) else found


def _product(b: Builder, node: Node, rows: BlockRows, target: Target) -> Node:
    (x, _, *picks), columns = node.inputs, rows.names.shape[-1]
    panels, layout, order = _packed(b, rows, estimate(x.shape[-1]), target)
    rounding = rounding_for(layout, byte_kernel(target))
    # The experts that a token picks share its rounded row.
    few = unbroadcast(x) if unbroadcast(x).shape[-1] == x.shape[-1] else x
    if order.ndim == 2:
        places = b.emit("gather", b.constant(np.argsort(order), INT32), *picks, axis=0)
        few = b.emit("gather", x, b.iota(x.shape, 0), b.iota(x.shape, 1), places, axis=0)
    elif len(order):
        few = b.emit("gather", few, b.constant(np.argsort(order)), axis=x.rank - 1)
    rounded = b.emit("round_rows", pad_axis(b, few, -1, UNIT), rounding=rounding)
    rounded = b.broadcast(rounded, (*x.shape[:-1], rounded.shape[-1]))
    attrs = {"layout": layout, "rounding": rounding, "columns": columns}
    return b.emit("block_product", rounded, panels, *picks, **attrs)


def _by_kind(rows: BlockRows) -> list[BlockRows]:
    """Cuts a product's weights into runs of columns that have one format."""
    kinds = list(dict.fromkeys(source.kind for source in rows.sources))
    numbers = np.array([kinds.index(x.kind) for x in rows.sources])[rows.names >> ROW_BITS]
    cuts = np.flatnonzero(np.diff(numbers.reshape(-1, numbers.shape[-1])).any(0)) + 1
    return [replace(rows, names=part) for part in np.split(rows.names, cuts, -1)]


def block_layer(b: Builder, node: Node, target: Target) -> Node | None:
    """Returns a matmul, a routed matmul or a lookup on packed blocks, or None if it has none."""
    is_lookup = node.op == "gather"
    weights = node.inputs[not is_lookup]
    rows = block_rows(weights)
    refusal = UnsupportedError(f"{node.where}: its quantised weights cannot be read as stored")
    if rows is None and has_blocks(weights):
        raise refusal
    if rows is None or not any(format for format, _ in rows.kinds()):
        return None
    parts = [rows] if is_lookup else _by_kind(rows)
    fits = weights.rank == 2 + (node.op == "routed_matmul") and node.op != "conv"
    fits = fits and rows.axis == weights.rank - 2 + is_lookup
    formats = [{format for format, _ in x.kinds()} for x in parts]
    fits = fits and not (is_lookup and len(rows.kinds()) > 1)
    if not fits or any(len(x) > 1 or None in x for x in formats):
        raise refusal
    if is_lookup:
        return _lookup(b, node, rows, target)
    return b.concat([_product(b, node, part, target) for part in parts], node.rank - 1)
