"""Multiplies 4-bit weights by activations that are rounded to bytes, where the model allows that.

Each block of a row gets its own scale. The blocks are those of the weights' scales.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import estimate, product
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT32, UINT4, UINT8
from kernweave.ir.formats.quantised import in_blocks, peak_bits
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.nibble_product import WORD_ROWS
from kernweave.ir.registry import is_view
from kernweave.machine.target import Target
from kernweave.passes.precision.coded import Coded, steady_run, stored_type, thinned
from kernweave.passes.precision.rounding import TINY

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 256
_PANEL_VECTORS = 2


def _takes_bytes(weights: Node) -> bool:
    """Tells whether the frontend has marked all of these weights as content with 8-bit operands."""
    while not weights.attrs.get("takes_bytes") and (is_view(weights) or weights.op == "mul"):
        weights = weights.inputs[0]
    if weights.op == "concat":
        return all(map(_takes_bytes, weights.inputs))
    return bool(weights.attrs.get("takes_bytes"))


def _rounded_rows(b: Builder, x: Node, block: int) -> tuple[Node, Node, Node]:
    """Returns the rows as bytes, and each block's scale and sum. A NaN makes its scale NaN."""
    x = in_blocks(b, b.reshape(x, (product(x.shape[:-1]), x.shape[-1])), 1, block)
    peak = b.apply("max", b.bitcast(peak_bits(b, x, [2]), FLOAT32), TINY)
    codes = b.cast(b.apply("round", b.apply("mul", x, b.apply("div", 127, peak))), INT32)
    rows = b.reshape(b.cast(codes, INT8), (x.shape[0], x.shape[1] * block))
    return rows, b.apply("div", peak, 127), b.reduce("sum", codes, [2])


def _words(b: Builder, codes: Node, block: int) -> Node:
    """Packs the codes eight rows to a word, as [blocks, steps, columns]."""
    blocks = in_blocks(b, b.cast(codes, UINT8), 0, block)
    count, columns, steps = blocks.shape[0], codes.shape[1], block // WORD_ROWS
    halves = b.reshape(blocks, (count * steps, 2, 4, columns))
    low, high = (b.narrow(halves, 1, n, 1) for n in (0, 1))
    both, words = b.apply("or", low, b.apply("shl", high, 4)), b.constant(0, INT32)
    for n in range(4):
        words = b.apply("or", words, b.apply("shl", b.cast(b.narrow(both, 2, n, 1), INT32), 8 * n))
    return b.reshape(words, (count, steps, columns))


def nibble_product(b: Builder, node: Node, right: Coded, target: Target) -> Node | None:
    """Returns the matmul as an integer product, or None if it has to stay in float32."""
    fits = node.op == "matmul" and right.codes.rank == 2 and right.codes.dtype == UINT4
    if not (fits and right.scale and target.byte_kernel and _takes_bytes(node.inputs[1])):
        return None
    block = math.gcd(steady_run(right.scale, 0), steady_run(right.zero, 0), _LONGEST_BLOCK)
    if block < _SHORTEST_BLOCK:
        return None

    def in_panels(x: Node) -> Node:
        x = x if x.rank == 3 else b.reshape(x, (x.shape[0], 1, x.shape[1]))
        return b.transpose(in_blocks(b, x, 2, _PANEL_VECTORS * target.lanes), [2, 0, 1, 3])

    factors = b.cast(thinned(b, right.scale, 0, block), stored_type(right.scale))
    parts, shared_zero = [_words(b, right.codes, block), factors], 0
    if right.zero:
        zeros = b.cast(thinned(b, right.zero, 0, block), UINT8)
        values = static_value(zeros)
        varies = bool((values != values.flat[0]).any())
        parts, shared_zero = parts + [zeros] * varies, 1 if varies else int(values.flat[0])
    rows, scales, sums = _rounded_rows(b, node.inputs[0], block)
    by_block = (rows.shape[0], estimate(factors.shape[0]))
    left = (b.reshape(x, by_block) for x in (scales, b.apply("mul", sums, -shared_zero)))
    return b.emit("nibble_product", rows, *left, *map(in_panels, parts), shape=node.shape)
