"""Builds exact integer products, in the form that the target multiplies fastest."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import ceil_div, estimate
from kernweave.ir.builder import Builder, unbroadcast
from kernweave.ir.dtypes import INT8, INT16, INT32, UINT8
from kernweave.ir.formats.quantised import flipped, repeated
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.integers import nonzero
from kernweave.machine.target import Target
from kernweave.passes.precision.coded import WHOLE, Coded, steady_run, thinned
from kernweave.passes.precision.headroom import Fit, fastest_fit, fit_without_spills
from kernweave.passes.precision.whole_words import in_whole_words, summed_run

_EXACT_DEPTH = 2**24 // 255  # float32 holds every sum of so many codes
_FEWEST_SPILLING_ROWS = 8


@dataclass(frozen=True)
class Activations:
    """Whole numbers as int16. If `low` is given, they lie within `low` to `low + 255`."""

    values: Node
    low: Node | None = None  # int16, of size 1 along every axis that the product sums over
    codes: Node | None = None  # the same numbers as the model's own bytes, if it has those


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


def _fit(b: Builder, node: Node, codes: Node | None, right: Node, lanes: int) -> Fit:
    """Finds the headroom from the weights themselves, so no claim of a model's can spoil a sum."""
    if not right.static or right.size == 0:
        return Fit()
    most = 2
    if node.op == "conv":
        right = in_whole_words(b, node, right, 4, False)
        # Two steps share a sum only within a tap, so a tap has to have an even number of them.
        most = 1 if ceil_div(estimate(summed_run(node)), 4) % 2 else 2
    # Few rows wait for their weights, of which spills would only make more.
    has_many_rows = estimate(node.size) >= _FEWEST_SPILLING_ROWS * estimate(node.shape[-1])
    is_one_matrix = right.rank == 2 and node.attrs.get("groups", 1) == 1 and right.op != "widen"
    # Without codes, the weights are Kernweave's own, which were rounded to have headroom.
    if codes is None or not (has_many_rows and is_one_matrix):
        return fit_without_spills(static_value(right), most)
    # Codes that the caller gives need not come from a quantiser, and may well be spread evenly.
    has_outliers = node.op == "matmul" and base_of(codes).op != "input"
    return fastest_fit(static_value(right), most, lanes, has_outliers)


def _as_bytes(
    b: Builder, left: Activations, shift: Node, pads: Window | None, dtype: DType
) -> Node:
    """Returns the activations plus `shift`, with any window's padding written out."""
    if left.codes is None or (pads and unbroadcast(shift).size != 1):
        x = left.values
        x = b.emit("pad", x, b.constant(0, INT16), **pads.margins) if pads else x
        return b.cast(b.apply("add", x, shift), dtype)
    x = left.codes if left.codes.dtype == dtype else flipped(b, left.codes)
    if pads is None:
        return x
    return b.emit("pad", x, b.cast(b.reshape(unbroadcast(shift), ()), dtype), **pads.margins)


def _window_sums(b: Builder, x: Node, window: Window, hints: dict[str, int]) -> Node:
    """Returns the sum of all that a convolution's window covers. Each pixel is added up once."""
    ones = b.broadcast(b.constant(1, INT8), (x.shape[-1], 1))
    pixels = b.emit("matmul", x, ones, **hints)
    return b.cast(b.emit("pool", b.cast(pixels, FLOAT32), window=window, kind="sum"), INT32)


def integer_product(
    b: Builder, node: Node, left: Activations, right: Node, zero: Node | None, target: Target
) -> Node:
    """Returns the matmul or convolution `node` of `left` with `right - zero`, as int32.

    `right` is int8, or int16 with no `zero`. `zero` has one row.
    """
    x, attrs, offset, fit = left.values, node.attrs, None, Fit()
    kernel = target.byte_kernel if left.low is not None and right.dtype == INT8 else None
    if kernel and kernel.needs_headroom:
        fit = _fit(b, node, left.codes, right, target.lanes)
        kernel = kernel if fit.headroom else None
    hints = {name: value for name, value in fit._asdict().items() if value}
    hints_for_ones = {"headroom": fit.headroom} if fit.headroom else {}
    if kernel and left.low is not None:
        shift = b.apply("sub", -128 if kernel.left == INT8 else 0, left.low)
        offset, window = nonzero(shift), attrs.get("window")
        if offset and window:  # The padding stands for 0, which the offset moves too.
            attrs = attrs | {"window": window.unpadded()}
        x = _as_bytes(b, left, shift, window if offset else None, kernel.left)
    dot = 4 // x.dtype.itemsize if node.op == "conv" else 1  # A matmul may end within a word.
    x = in_whole_words(b, node, x, dot, True)

    def times(matrix: Node, hints: dict[str, int]) -> Node:
        result = b.emit(node.op, x, in_whole_words(b, node, matrix, dot, False), **attrs, **hints)
        if offset is None:
            return result
        sums = b.reduce("sum", b.cast(matrix, INT32), [matrix.rank - 2])
        return b.apply("sub", result, b.apply("mul", b.cast(offset, INT32), sums))

    if zero is None:
        return times(right, hints)
    groups, columns = attrs.get("groups", 1), right.shape[-1]
    depth, has_taps = right.shape[-2], node.op == "conv" and len(attrs["window"].taps) > 1
    if has_taps and groups == 1 and isinstance(depth, int) and depth <= _EXACT_DEPTH:
        sums = _window_sums(b, x, attrs["window"], hints_for_ones)
        if offset is not None:
            sums = b.apply("sub", sums, b.apply("mul", b.cast(offset, INT32), depth))
    else:
        sums = times(b.broadcast(b.constant(1, INT8), (depth, groups)), hints_for_ones)
    if groups > 1:
        sums = repeated(b, sums, -1, estimate(columns) // groups, columns)
    return b.apply("sub", times(right, hints), b.apply("mul", sums, b.cast(zero, INT32)))
