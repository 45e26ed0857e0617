"""Hands 4-bit weights to the integer kernels for blocks, where the model allows that."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import UINT4, UINT8
from kernweave.ir.formats.blocks import SHORTEST_BLOCK, BlockFormat, Blocks, block_weights
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.registry import is_view
from kernweave.machine.target import Target
from kernweave.passes.precision.block_layers import block_layer
from kernweave.passes.precision.coded import Coded, steady_run, stored_type, thinned
from kernweave.passes.precision.weight_rows import form_of

_LONGEST_BLOCK = 256


def _takes_bytes(weights: Node) -> bool:
    """Tells whether the frontend has marked all of these weights as content with 8-bit operands."""
    while not weights.attrs.get("takes_bytes") and (is_view(weights) or weights.op == "mul"):
        weights = weights.inputs[0]
    if weights.op == "concat":
        return all(map(_takes_bytes, weights.inputs))
    return bool(weights.attrs.get("takes_bytes"))


def nibble_product(b: Builder, node: Node, right: Coded, target: Target) -> Node | None:
    """Returns the matmul as an integer product, or None if it has to stay in float32."""
    fits = node.op == "matmul" and right.codes.rank == 2 and right.codes.dtype == UINT4
    if not (fits and right.scale and target.byte_kernel and _takes_bytes(node.inputs[1])):
        return None
    block = math.gcd(steady_run(right.scale, 0), steady_run(right.zero, 0), _LONGEST_BLOCK)
    if block < SHORTEST_BLOCK:
        return None
    scales = b.cast(thinned(b, right.scale, 0, block), stored_type(right.scale))
    parts = [pad_axis(b, b.cast(right.codes, UINT8), 0, block), scales]
    format = BlockFormat("4-bit", 4, block, scales=scales.dtype)
    if right.zero:
        zeros = b.cast(thinned(b, right.zero, 0, block), UINT8)
        if len(values := np.unique(static_value(zeros))) == 1:
            format = replace(format, zero=int(values[0]))
        else:
            format, parts = replace(format, minima=UINT8), [*parts, zeros]

    def read(rows: slice) -> Blocks:
        return Blocks(*(static_value(part).T[rows] for part in parts))

    depth, columns = map(estimate, parts[0].shape)
    identity = format, form_of(*parts)
    weights = block_weights(b, format, (columns, depth), read, identity, is_read_whole=True)
    inputs = pad_axis(b, node.inputs[0], -1, block), b.swap_last(weights)
    return block_layer(b, replace(node, inputs=inputs), target)
