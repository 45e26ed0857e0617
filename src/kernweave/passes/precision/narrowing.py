"""Rewrites layers so that they read narrow weights as stored, and multiply integers as integers.

Weights are narrow because the model holds them so, or because a precision was asked for. Any that
no rule here fits are left alone, and so are evaluated to float32.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.dtypes import (
    BFLOAT16,
    INT8,
    INT32,
    SIGNED,
    UINT8,
    bits_of,
)
from kernweave.ir.formats.quantised import dequantise, pad_axis, repeated
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.formats import HADAMARD_BLOCK
from kernweave.machine.target import Target
from kernweave.passes.precision.block_layers import block_layer
from kernweave.passes.precision.block_rows import has_blocks
from kernweave.passes.precision.coded import (
    WHOLE,
    Coded,
    as_coded,
    steady_run,
    stored_type,
    thinned,
    with_signed_codes,
)
from kernweave.passes.precision.dynamic_integers import (
    int4_weights,
    int8_weights,
    rotated_weights,
    rounded_activations,
)
from kernweave.passes.precision.halves import in_bfloat16_pairs
from kernweave.passes.precision.idle_bits import without_idle_bits
from kernweave.passes.precision.integer_products import (
    Activations,
    coded_activations,
    integer_product,
    one_for_each_sum,
    summed_axes,
)
from kernweave.passes.precision.layer_kinds import (
    bits_stored,
    can_be_kept,
    check_kept_layers,
    deciding_layers,
    is_early_on_images,
    is_layer,
    layers_to_plan,
)
from kernweave.passes.precision.nibble_products import nibble_product
from kernweave.passes.precision.own_blocks import own_block_layer
from kernweave.passes.precision.request import BITS, CALIBRATED, FULL, Precision
from kernweave.passes.precision.rounding import INT4_GROUP, round_weights
from kernweave.passes.precision.rounding_plan import WeightPlan, plan_rounding
from kernweave.passes.precision.short_integers import (
    gains_from_int16,
    int16_activations,
    int16_weights,
)
from kernweave.passes.precision.weight_rows import weights_of

_DEEPEST_SUM = 2**31 // 255**2  # no int32 sum of so many 8-bit products can overflow
_LARGEST_WEIGHT = 1e36  # beyond it, sums of a few could overflow
_GROUP_MULTIPLE, _LONGEST_GROUP = 4, 256  # rows under one header; the product loop sets the first


def _rows_per_tap(node: Node) -> int | None:
    """Returns the number of weight rows for each tap of a convolution, or None for a matmul."""
    taps = math.prod(node.attrs["window"].sizes) if node.op == "conv" else None
    return taps and estimate(node.inputs[1].shape[0]) // taps


def _scaled(b: Builder, x: Node, *scales: Node | None) -> Node:
    for scale in filter(None, scales):
        x = b.apply("mul", x, scale)
    return x


def _with_weights(b: Builder, node: Node, weights: Node) -> Node:
    return b.emit(node.op, node.inputs[0], weights, *node.inputs[2:], **node.attrs)


def _float_product(b: Builder, node: Node, coded: Coded) -> Node | None:
    """Returns a float product that widens the weights as it reads them, if their groups allow it.

    A scale that holds for a whole column moves to the epilogue. Other scales are applied in the
    register tile.
    """
    runs = {name: steady_run(getattr(coded, name), -2) for name in ("zero", "scale")}
    parts = {"zero": coded.zero, "scale": coded.scale if runs["scale"] else None}
    header = {name: part for name, part in parts.items() if part}
    right = coded.codes
    if header:
        group = math.gcd(*runs.values(), _rows_per_tap(node) or 0, _LONGEST_GROUP)
        if group % _GROUP_MULTIPLE:
            return None
        rows = (
            b.cast(thinned(b, part, -2, group), INT8 if name == "zero" else stored_type(part))
            for name, part in header.items()
        )
        right = b.emit("widen", right, *rows, parts=tuple(header), group=group, to=FLOAT32)
    column_scale = coded.scale and thinned(b, coded.scale, -2) if not runs["scale"] else None
    if column_scale and node.op == "routed_matmul":
        by_matrix = b.reshape(column_scale, (right.shape[0], right.shape[2]))
        column_scale = b.emit("gather", by_matrix, node.inputs[2], axis=0)
    return _scaled(b, _with_weights(b, node, right), column_scale)


def _gathered(b: Builder, node: Node, coded: Coded) -> Node:
    """Returns an embedding lookup that reads narrow rows, and widens only those that it picks."""
    indices, length = node.inputs[1], node.shape[-1]

    def rows(table: Node) -> Node:
        if bits_of(table.dtype) != 4:
            return b.emit("gather", table, indices, axis=0)
        # Two to a byte: a row's first half lies in the low nibbles.
        even = b.apply("and", b.cast(pad_axis(b, table, 1, 2), UINT8), 15)
        half = even.shape[1] // 2
        low, high = (b.narrow(even, 1, start, half) for start in (0, half))
        both = b.emit("gather", b.apply("add", low, b.apply("mul", high, 16)), indices, axis=0)
        halves = [b.cast(x, table.dtype) for x in (both, b.apply("shr", both, 4))]
        return b.narrow(b.concat(halves, both.rank - 1), both.rank - 1, 0, table.shape[1])

    def spread(part: Node) -> Node:
        run = steady_run(part, 1)
        few = b.cast(thinned(b, part, 1, run), stored_type(part))
        few = thinned(b, few, 0) if steady_run(part, 0) == WHOLE else rows(few)
        few = b.cast(few if few.rank <= node.rank else b.reshape(few, few.shape[1:]), part.dtype)
        return repeated(b, few, -1, run, length) if run else few

    scale = spread(coded.scale) if coded.scale else b.constant(1, FLOAT32)
    return dequantise(b, rows(coded.codes), scale, coded.zero and spread(coded.zero))


class Narrower:
    """Rewrites single layers for one target and one precision.

    Given their `graph`, it lets `int4` and `int8` weigh the layers against each other and learn
    from the activations. It knows a layer by its serial, which a copy with new operands keeps.
    """

    def __init__(self, target: Target, precision: Precision, graph: Graph | None = None) -> None:
        self._target, self._precision = target, precision
        self._plans: dict[int, WeightPlan] = {}
        if graph and (layers := layers_to_plan(graph, precision)):
            plans = plan_rounding(graph, layers, precision)
            self._plans = {layer.serial: plan for layer, plan in plans.items()}

    def _pairs_up(self, node: Node) -> bool:
        return self._precision.format_for(node) == "bf16" and self._target.multiplies(BFLOAT16)

    def converts(self, node: Node) -> bool:
        """Tells whether the precision applies to this kind of node."""
        is_attention = node.op == "attention" and not node.static
        return is_layer(node) or (is_attention and self._pairs_up(node))

    def _integers(self, b: Builder, node: Node, left: Activations, right: Coded) -> Node:
        zero = right.zero and thinned(b, right.zero, -2)
        kernel = self._target.byte_kernel
        if not right.codes.static and zero and (kernel is None or kernel.needs_headroom):
            # The numbers are multiplied in 16 bits anyway, where the zero point costs nothing.
            wide = b.apply("centre", right.codes, zero)
            return integer_product(b, node, left, wide, None, self._target)
        return integer_product(b, node, left, right.codes, zero, self._target)

    def _given_integers(self, b: Builder, node: Node) -> Node:
        """Rewrites a product that the model itself states in integers."""
        x, w = node.inputs
        left, right = as_coded(b, x), as_coded(b, w)
        values = coded_activations(b, node, left) if left and left.codes.dtype in SIGNED else None
        right = right and with_signed_codes(b, right)
        if not right or right.codes.dtype != INT8 or steady_run(right.zero, -2) != WHOLE:
            right = Coded(w)
        return self._integers(b, node, values or Activations(x), right)

    def _quantised_pair(self, b: Builder, node: Node, right: Coded) -> Node | None:
        """Turns a float product of two dequantised operands into an integer one, if it is exact."""
        left = as_coded(b, node.inputs[0])
        if not left or left.codes.dtype not in SIGNED or right.codes.dtype != INT8:
            return None
        by_column = steady_run(right.zero, -2) == steady_run(right.scale, -2) == WHOLE
        left_scale = left.scale and one_for_each_sum(b, node, left.scale)
        if not by_column or (left.scale and not left_scale):
            return None
        if estimate(right.codes.shape[-2]) > _DEEPEST_SUM:
            return None
        sums = self._integers(b, node, coded_activations(b, node, left), right)
        return _scaled(
            b, b.cast(sums, FLOAT32), left_scale, right.scale and thinned(b, right.scale, -2)
        )

    def _dynamic(self, b: Builder, node: Node, name: str, plan: WeightPlan | None) -> Node | None:
        """Rounds the weights now and the activations at run time, and multiplies integers."""
        (x, w), factors = node.inputs, plan.factors if plan else None
        values = rotated_weights(b, w, factors)
        if not np.abs(values).max() < _LARGEST_WEIGHT:
            return None
        if name == "int4":
            group = math.gcd(_rows_per_tap(node) or 0, INT4_GROUP)
            taps = estimate(w.shape[-2]) // (_rows_per_tap(node) or estimate(w.shape[-2]))
            feedback = [*plan.feedback] * taps if plan and group == INT4_GROUP else []
            right, column_scale = int4_weights(b, values, group, feedback)
        else:
            kernel = self._target.byte_kernel
            right, column_scale = int8_weights(b, values, bool(kernel and kernel.needs_headroom))
        x = x if factors is None else b.apply("mul", x, b.constant(1 / factors))
        left, scale = rounded_activations(b, x, summed_axes(node))
        sums = self._integers(b, node, left, Coded(right))
        return _scaled(b, b.cast(sums, FLOAT32), scale, column_scale)

    def _in_int16(self, b: Builder, node: Node) -> Node | None:
        """Rounds both operands to 16-bit integers, unless float32 activations are the faster."""
        if not gains_from_int16(node):
            return None
        values = static_value(w := node.inputs[1])
        if not np.abs(values).max() < _LARGEST_WEIGHT:
            return None
        right, column_scale = int16_weights(b, w, values)
        left, scale = int16_activations(b, node)
        sums = self._integers(b, node, left, Coded(right))
        return _scaled(b, b.cast(sums, FLOAT32), column_scale, scale)

    def converted(self, b: Builder, node: Node) -> Node | None:
        """Returns the layer in the precision that was asked for, or None to leave it as it is."""
        name, (x, w) = self._precision.format_for(node), node.inputs[:2]
        if name == "f32":
            return None
        if node.op == "attention":
            return in_bfloat16_pairs(b, node)
        plan, weights = self._plans.get(node.serial), weights_of(node)
        if plan and plan.in_blocks:
            return own_block_layer(b, node, plan, self._target)
        if has_blocks(weights):
            return None
        name = "int8" if plan and plan.bits == 8 else name
        stored_bits = bits_stored(b, weights)
        is_wide_product = node.op != "gather" and stored_bits >= BITS[name]
        if is_wide_product and self._pairs_up(node) and (paired := in_bfloat16_pairs(b, node)):
            return paired
        if is_wide_product and name == "int16" and (short := self._in_int16(b, node)):
            return short
        if stored_bits <= BITS[name]:
            return None
        if node.op == "gather":
            coded = round_weights(b, b.swap_last(x), name)
            return _gathered(b, node, coded.mapped(b.swap_last)) if coded else None
        if is_early_on_images(node) and BITS[name] < 16:
            return self._in_int16(b, node) if name in CALIBRATED else None
        in_blocks = (_rows_per_tap(node) or 0) % HADAMARD_BLOCK == 0 and node.op != "routed_matmul"
        if name in CALIBRATED and in_blocks and estimate(w.shape[-2]) <= _DEEPEST_SUM:
            return self._dynamic(b, node, name, plan)
        coded = round_weights(b, w, name, _rows_per_tap(node))
        if coded is None:
            return None
        # Very few weights are folded as they are made, groups and all. They are rounded even so.
        rounded = dequantise(b, coded.codes, coded.scale or b.constant(1, FLOAT32), None)
        return _float_product(b, node, coded) or _with_weights(b, node, rounded)

    def narrowed(self, b: Builder, node: Node) -> Node | None:
        """Returns a replacement for the node, whose operands have to belong to the builder `b`."""
        if node.op in ("matmul", "conv") and node.dtype == INT32 and not node.static:
            return self._given_integers(b, node)
        if self.converts(node) and (converted := self.converted(b, node)):
            return converted
        if is_layer(node) and (on_blocks := block_layer(b, node, self._target)):
            return on_blocks
        if node.op == "matmul" and node.dtype == FLOAT32 and not node.inputs[1].static:
            coded = as_coded(b, node.inputs[1])
            return self._quantised_pair(b, node, with_signed_codes(b, coded)) if coded else None
        if not is_layer(node):
            return None
        coded = as_coded(b, node.inputs[node.op != "gather"])
        if coded is None:
            return without_idle_bits(b, node, self._target)
        if node.op == "gather":
            return _gathered(b, node, coded)
        may_round = not self._precision.patterns_for(node)
        if may_round and (in_bytes := nibble_product(b, node, coded, self._target)):
            return in_bytes
        coded = with_signed_codes(b, coded)
        return self._quantised_pair(b, node, coded) or _float_product(b, node, coded)


def narrow_layers(graph: Graph, target: Target, precision: Precision) -> Graph:
    check_kept_layers([node for node in graph.nodes if can_be_kept(node)], precision)
    narrower, as_stored = Narrower(target, precision, graph), Narrower(target, FULL)
    deciding = deciding_layers(graph, precision)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        chosen = as_stored if node in deciding else narrower
        return chosen.narrowed(b, replace(node, inputs=tuple(new[x] for x in node.inputs)))

    return rewrite(graph, rule)
