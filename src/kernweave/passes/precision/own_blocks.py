"""Rounds a layer's float weights into blocks while they are packed, and multiplies those."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from kernweave.contract.symbolic import Dim, estimate
from kernweave.ir.builder import Builder, unbroadcast
from kernweave.ir.dtypes import BFLOAT16, UINT8
from kernweave.ir.formats.blocks import BlockFormat, Blocks, block_weights
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.panels import UNIT
from kernweave.machine.target import Target
from kernweave.passes.precision.block_layers import block_layer
from kernweave.passes.precision.rounding_plan import WeightPlan, rotated, without_factor
from kernweave.passes.precision.scale_search import Grid, rounded
from kernweave.passes.precision.weight_rows import chunks, form_of, is_read_whole, weights_of
from kernweave.support.pinned_file import content_digest

_MOST_STEP = 127


def _format_of(plan: WeightPlan) -> BlockFormat:
    """A row has one scale, and each of its blocks a step."""
    bits, blocks = plan.bits, -(-estimate(plan.rows.shape[1]) // UNIT)
    scales = BFLOAT16 if blocks > 1 else FLOAT32  # A single block's step joins its scale.
    return BlockFormat(f"int{bits}", bits, UNIT, 1 << bits - 1, group=blocks, scales=scales)


def _rounded_rows(plan: WeightPlan, format: BlockFormat, rows: np.ndarray) -> Blocks:
    rows = rows if plan.factors is None else rows * plan.factors
    if rows.shape[1] < format.span:
        rows = np.pad(rows, [(0, 0), (0, format.span - rows.shape[1])])
    codes, steps, scale = rounded(rotated(rows.T), Grid(plan.bits, UNIT, _MOST_STEP), plan.feedback)
    unsigned = np.ascontiguousarray((codes.view(UINT8) + format.zero).T)
    if format.group == 1:
        return Blocks(unsigned, (scale * steps).T)
    return Blocks(unsigned, scale.T.astype(format.scales), steps=steps.T)


def _read(plan: WeightPlan, format: BlockFormat, wanted: slice) -> Blocks:
    parts = chunks(plan.rows, wanted.start, wanted.stop)
    return Blocks.joined([_rounded_rows(plan, format, rows) for rows in parts])


def _identity(plan: WeightPlan) -> Hashable:
    """Returns what decides the blocks, in a form that is equal in every build of a model."""
    arrays = (b"" if x is None else x.tobytes() for x in (plan.factors, *plan.feedback))
    return form_of(plan.rows), plan.bits, content_digest(arrays)


def own_block_layer(b: Builder, node: Node, plan: WeightPlan, target: Target) -> Node:
    """Returns a matmul, a routed matmul or a lookup with the weights that the plan gives it."""
    format, (weights, factor) = _format_of(plan), without_factor(weights_of(node))
    (count, depth), span = map(estimate, plan.rows.shape), format.span
    read = partial(_read, plan, format)
    rows = block_weights(b, format, (count, span), read, _identity(plan), is_read_whole(plan.rows))

    def on_blocks(*inputs: Node, width: Dim) -> Node:
        found = block_layer(
            b, replace(node, inputs=inputs, shape=(*node.shape[:-1], width)), target
        )
        assert found
        return found

    def balanced(x: Node) -> Node:
        return x if plan.factors is None else b.apply("mul", x, b.constant(1 / plan.factors))

    if node.op == "gather":
        padded = b.emit("hadamard", on_blocks(rows, node.inputs[1], width=span))
        padded = b.emit("copy", padded)  # The transform has to be computed for whole blocks.
        result = balanced(b.narrow(padded, node.rank - 1, 0, depth))
    else:
        (x, _, *picks), columns = node.inputs, node.shape[-1]
        few = unbroadcast(x) if unbroadcast(x).shape[-1] == depth else x
        left = b.emit("hadamard", pad_axis(b, balanced(few), -1, UNIT))
        right = b.swap_last(b.reshape(rows, (*weights.shape[:-2], columns, span)))
        result = on_blocks(b.broadcast(left, (*x.shape[:-1], span)), right, *picks, width=columns)
    return result if factor is None else b.apply("mul", result, factor)
