"""Builds exact integer products, in the form that the target multiplies fastest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, unbroadcast
from kernweave.ir.dtypes import INT8, INT16, INT32, UINT8
from kernweave.ir.formats.quantised import flipped, repeated
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.integers import nonzero
from kernweave.machine.target import Target
from kernweave.passes.precision.coded import WHOLE, Coded, steady_run, thinned
from kernweave.passes.precision.headroom import MOST_LOAD, load
from kernweave.passes.precision.whole_words import in_whole_words

_EXACT_DEPTH = 2**24 // 255  # float32 holds every sum of so many codes


@dataclass(frozen=True)
class Activations:
    """Whole numbers as int16. If `low` is given, they lie within `low` to `low + 255`."""

    values: Node
    low: Node | None = None  # int16, of size 1 along every axis that the product sums over
    codes: Node | None = None  # with `low`, the same numbers as bytes, of which the least is `low`


def summed_axes(node: Node) -> list[int]:
    """Returns the axes of the left operand whose elements can meet in one result."""
    rank = node.inputs[0].rank
    return [rank - 1] if node.op == "matmul" else list(range(1, rank))


def one_for_each_sum(b: Builder, node: Node, part: Node) -> Node | None:
    """Thins a scale or zero point of the left operand to one value for each sum.

    The result is None if it varies within a sum.
    """
    if any(steady_run(part, axis) != WHOLE for axis in summed_axes(node)):
        return None
    for axis in summed_axes(node):
        part = thinned(b, part, axis)
    return part


def coded_activations(b: Builder, node: Node, left: Coded) -> Activations:
    codes = left.codes
    zero = left.zero or b.broadcast(b.constant(0, codes.dtype), codes.shape)
    values, steady = b.apply("centre", codes, zero), one_for_each_sum(b, node, zero)
    if steady is None or codes.dtype not in (INT8, UINT8):
        return Activations(values)
    lowest = b.constant(-128 if codes.dtype == INT8 else 0, codes.dtype)
    return Activations(values, b.apply("centre", lowest, steady), codes)


def _headroom(b: Builder, node: Node, right: Node) -> int:
    """Returns how many steps can share a 16-bit sum, or 0 if even one could saturate.

    It is found from the weights themselves, so the product is exact whatever the model claims.
    """
    for headroom in (2, 1) if right.static else ():
        padded = static_value(in_whole_words(b, node, right, 4 * headroom, False))
        if (load(padded.astype(INT16), headroom) <= MOST_LOAD).all():
            return headroom
    return 0


def _window_sums(b: Builder, x: Node, attrs: dict[str, Any]) -> Node:
    """Returns the sum of all that a convolution's window covers. Each pixel is added up once."""
    ones = b.broadcast(b.constant(1, INT8), (x.shape[-1], 1))
    pixels = b.emit("matmul", x, ones, **{k: v for k, v in attrs.items() if k == "headroom"})
    return b.cast(
        b.emit("pool", b.cast(pixels, FLOAT32), window=attrs["window"], kind="sum"), INT32
    )


def integer_product(
    b: Builder, node: Node, left: Activations, right: Node, zero: Node | None, target: Target
) -> Node:
    """Returns the matmul or convolution `node` of `left` with `right - zero`, as int32.

    `right` is int8, or int16 with no `zero`. `zero` has one row.
    """
    x, attrs, offset, headroom = left.values, node.attrs, None, 0
    kernel = target.byte_kernel if left.low is not None and right.dtype == INT8 else None
    if kernel and kernel.needs_headroom:
        if headroom := _headroom(b, node, right):
            attrs = attrs | {"headroom": headroom}
        else:
            kernel = None
    if kernel and left.low is not None and left.codes is not None:
        x = left.codes if left.codes.dtype == kernel.left else flipped(b, left.codes)
        offset = nonzero(b.apply("sub", -128 if kernel.left == INT8 else 0, left.low))
        if node.op == "conv" and offset is not None:
            # The padding stands for 0, which the offset moves too.
            window = attrs["window"]
            fill = b.cast(b.reshape(unbroadcast(offset), ()), kernel.left)
            x = b.emit("pad", x, fill, **window.margins)
            attrs = attrs | {"window": window.unpadded()}
    dot = 4 // x.dtype.itemsize * max(headroom, 1)
    x = in_whole_words(b, node, x, dot, True)

    def times(matrix: Node) -> Node:
        result = b.emit(node.op, x, in_whole_words(b, node, matrix, dot, False), **attrs)
        if offset is None:
            return result
        sums = b.reduce("sum", b.cast(matrix, INT32), [matrix.rank - 2])
        return b.apply("sub", result, b.apply("mul", b.cast(offset, INT32), sums))

    if zero is None:
        return times(right)
    groups, columns = attrs.get("groups", 1), right.shape[-1]
    depth, has_taps = right.shape[-2], node.op == "conv" and len(attrs["window"].taps) > 1
    if has_taps and groups == 1 and isinstance(depth, int) and depth <= _EXACT_DEPTH:
        sums = _window_sums(b, x, attrs)
        if offset is not None:
            sums = b.apply("sub", sums, b.apply("mul", b.cast(offset, INT32), depth))
    else:
        sums = times(b.broadcast(b.constant(1, INT8), (depth, groups)))
    if groups > 1:
        sums = repeated(b, sums, -1, estimate(columns) // groups, columns)
    return b.apply("sub", times(right), b.apply("mul", sums, b.cast(zero, INT32)))
