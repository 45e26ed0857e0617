"""Operators that several formats have, in terms of the primitives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from kernweave.contract.symbolic import Dim, product
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, Node
from kernweave.support.errors import check


def axis_in(axis: int, rank: int) -> int:
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    result = [axis_in(axis, rank) for axis in axes]
    check(len(set(result)) == len(result), f"the axes {result} name one twice")
    return result


def is_nan(b: Builder, x: Node) -> Node:
    return b.apply("not", b.apply("eq", x, x))


def is_inf(b: Builder, x: Node) -> Node:
    return b.apply("eq", b.apply("abs", x if x.dtype.kind == "f" else b.cast(x, FLOAT32)), math.inf)


def arg_extreme(b: Builder, kind: str, x: Node, axis: int, last: bool = False) -> Node:
    """The first or last place of the maximum or minimum. NaN is both. The axis stays."""
    b.require(x.shape[axis], ">=", 1, "an empty axis has no extreme")
    hit = b.apply("or", b.apply("eq", x, b.reduce(kind, x, [axis])), is_nan(b, x))
    miss = b.constant(-1 if last else 2**63 - 1, INT64)
    places = b.apply("select", hit, b.iota(x.shape, axis), miss)
    return b.reduce("max" if last else "min", places, [axis])


def power(b: Builder, x: Node, exponent: Node) -> Node:
    if scalar_of(exponent) in (2, 3, 4):
        x = b.broadcast(x, b.joint_shape(x.shape, exponent.shape))
        square = b.apply("mul", x, x)
        others = {3.0: x, 4.0: square}.get(scalar_of(exponent) or 0)
        return b.apply("mul", square, others) if others else square
    exact = x.dtype == exponent.dtype or "float" not in x.dtype.name + exponent.dtype.name
    common = x.dtype if exact else FLOAT64
    return b.cast(b.apply("pow", b.cast(x, common), b.cast(exponent, common)), x.dtype)


def sigmoid(b: Builder, x: Node) -> Node:
    return b.apply("div", 1, b.apply("add", b.apply("exp", b.apply("neg", x)), 1))


def silu(b: Builder, x: Node) -> Node:
    return b.apply("mul", x, sigmoid(b, x))


def gelu(b: Builder, x: Node, form: str) -> Node:
    if form == "tanh":
        root = math.sqrt(2 / math.pi)
        slope = b.apply("add", b.apply("mul", b.apply("mul", x, x), 0.044715 * root), root)
        curve = b.apply("tanh", b.apply("mul", x, slope))
    else:
        curve = b.apply("erf", b.apply("mul", x, math.sqrt(0.5)))
    return b.apply("mul", b.apply("mul", x, 0.5), b.apply("add", curve, 1))


def mean(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    count = b.cast(b.sizes(product(x.shape[axis] for axis in axes)), x.dtype)
    return b.apply("div", b.reduce("sum", x, axes), count)


def softmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    powers = b.apply("exp", b.apply("sub", x, b.reduce("max", x, axes)))
    return b.apply("mul", powers, b.apply("div", 1, b.reduce("sum", powers, axes)))


def inverse_root(b: Builder, variance: Node, epsilon: float) -> Node:
    return b.apply("div", 1, b.apply("sqrt", b.apply("add", variance, epsilon)))


def standardised(
    b: Builder, x: Node, axes: Sequence[int], epsilon: float
) -> tuple[Node, Node, Node]:
    """With the mean and the factor. The variance is about the mean, since E[x²] - E[x]² cancels."""
    centre = mean(b, x, axes)
    centred = b.apply("sub", x, centre)
    inverse = inverse_root(b, mean(b, b.apply("mul", centred, centred), axes), epsilon)
    return b.apply("mul", centred, inverse), centre, inverse


def tile(b: Builder, x: Node, repeats: Sequence[Dim]) -> Node:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = b.broadcast(spaced, [n for pair in pairs for n in pair])
    return b.reshape(repeated, [times * size for times, size in pairs])


def matmul(b: Builder, left: Node, right: Node, widening: bool = False) -> Node:
    """NumPy's matmul: vectors are promoted, and batch axes broadcast.

    With `widening`, int16 operands give int32.
    """
    reason = f"cannot multiply {left} by {right}"
    check(left.rank > 0 and right.rank > 0 and left.dtype == right.dtype, reason)
    x = left if left.rank > 1 else b.reshape(left, (1, *left.shape))
    y = right if right.rank > 1 else b.reshape(right, (*right.shape, 1))
    depth = b.agree([x.shape[-1], y.shape[-2]], reason)
    batch, rows, columns = b.joint_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]
    x = b.broadcast(b.conform(x, (*x.shape[:-1], depth)), (*batch, rows, depth))
    y = b.conform(y, (*y.shape[:-2], depth, columns))
    if x.dtype != FLOAT32 and not widening:
        x = b.reshape(x, (*x.shape, 1))
        y = b.reshape(y, (*y.shape[:-2], 1, depth, columns))
        result = b.reduce("sum", b.apply("mul", x, y), [x.rank - 2])
    elif y.static and product(y.shape[:-2]) == 1:
        result = b.emit("matmul", x, b.reshape(y, (depth, columns)))
    else:
        result = b.emit("matmul", x, y if y.rank == 2 else b.broadcast(y, (*batch, depth, columns)))
    return b.reshape(result, (*batch, *[rows] * (left.rank > 1), *[columns] * (right.rank > 1)))
