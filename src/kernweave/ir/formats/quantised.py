"""Quantisation with scales and zero points, and helpers for blocks. Operands broadcast."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div
from kernweave.ir.builder import Builder, scalar_of, with_views
from kernweave.ir.dtypes import INT8, INT32, NIBBLES, SIGNED, UINT8, limits_of
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.indexing import view_chain


def saturated(b: Builder, x: Node, dtype: DType) -> Node:
    """Casts `x`, and takes values beyond the type's range to its ends."""
    low, high = limits_of(dtype)
    inside = b.apply("min", b.apply("max", x, low), high)
    return b.cast(b.cast(inside, INT8) if dtype in NIBBLES else inside, dtype)


def quantise(b: Builder, x: Node, scale: Node, zero: Node | None, dtype: DType) -> Node:
    steps = b.apply("div", x, scale)
    steps = steps if "float" in dtype.name else b.apply("round", steps)
    steps = steps if zero is None else b.apply("add", steps, b.cast(zero, steps.dtype))
    return saturated(b, steps, dtype)


def dequantise(b: Builder, codes: Node, scale: Node, zero: Node | None) -> Node:
    if zero is not None and codes.dtype in SIGNED:
        codes = b.apply("centre", codes, zero)
    elif zero is not None:
        exact = FLOAT32 if "float" in codes.dtype.name else INT32
        codes = b.apply("sub", b.cast(codes, exact), b.cast(zero, exact))
    return b.apply("mul", b.cast(codes, FLOAT32), scale)


def is_flip(node: Node) -> bool:
    """Tells whether the node is one that `flipped` makes."""
    if node.op != "bitcast" or {node.dtype, node.inputs[0].dtype} != {INT8, UINT8}:
        return False
    return node.inputs[0].op == "xor" and scalar_of(node.inputs[0].inputs[1]) in (128, -128)


def flipped(b: Builder, codes: Node) -> Node:
    """Turns int8 codes into uint8 ones by adding 128, or the other way round, beneath any views."""
    base, views = view_chain(codes)
    if is_flip(base):
        result = base.inputs[0].inputs[0]
    else:
        top_bit, other = (-128, UINT8) if base.dtype == INT8 else (128, INT8)
        result = b.bitcast(b.apply("xor", base, top_bit), other)
    return with_views(b, result, views)


def pad_axis(b: Builder, x: Node, axis: int, multiple: int) -> Node:
    """Pads the end of an axis with zeros, up to a multiple."""
    spare = ceil_div(x.shape[axis], multiple) * multiple - x.shape[axis]
    after = tuple(spare if a == axis % x.rank else 0 for a in range(x.rank))
    return b.emit("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)


def in_blocks(b: Builder, x: Node, axis: int, block: int) -> Node:
    """Splits an axis in two: the blocks, and the positions within a block."""
    axis %= x.rank
    blocks = (ceil_div(x.shape[axis], block), block)
    return b.reshape(pad_axis(b, x, axis, block), (*x.shape[:axis], *blocks, *x.shape[axis + 1 :]))


def joined_blocks(b: Builder, x: Node, axis: int, length: Dim) -> Node:
    """Joins the axes `axis` and `axis + 1` into one of this length, which undoes `in_blocks`."""
    joined = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return b.narrow(b.reshape(x, joined), axis, 0, length)


def repeated(b: Builder, x: Node, axis: int, times: int, length: Dim) -> Node:
    """Repeats each element `times` along the axis, and cuts the result to `length`."""
    axis %= x.rank
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = b.broadcast(b.reshape(x, (*before, 1, *after)), (*before, times, *after))
    return joined_blocks(b, spread, axis, length)


def peak_bits(b: Builder, x: Node, axes: list[int]) -> Node:
    """Returns the bits of the greatest magnitude, as int32. `x` is float32, or its bits.

    Comparing bits is cheaper than comparing floats, and it ranks NaN above everything.
    """
    bits = x if x.dtype == INT32 else b.bitcast(x, INT32)
    return b.reduce("max", b.apply("and", bits, 0x7FFFFFFF), axes)
