"""Element-wise arithmetic that takes more than one primitive: powers, NaN and infinity tests."""

from __future__ import annotations

import math

from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import FLOAT32, FLOAT64, Node


def is_nan(b: Builder, x: Node) -> Node:
    return b.apply("not", b.apply("eq", x, x))


def is_inf(b: Builder, x: Node) -> Node:
    return b.apply("eq", b.apply("abs", x if x.dtype.kind == "f" else b.cast(x, FLOAT32)), math.inf)


def power(b: Builder, x: Node, exponent: Node) -> Node:
    """Returns `x ** exponent` in the type of `x`. The exponents 2, 3 and 4 become products."""
    if scalar_of(exponent) in (2, 3, 4):
        x = b.broadcast(x, b.joint_shape(x.shape, exponent.shape))
        square = b.apply("mul", x, x)
        factor = {3.0: x, 4.0: square}.get(scalar_of(exponent) or 0)
        return b.apply("mul", square, factor) if factor else square
    keeps_dtype = x.dtype == exponent.dtype or "float" not in x.dtype.name + exponent.dtype.name
    common = x.dtype if keeps_dtype else FLOAT64
    return b.cast(b.apply("pow", b.cast(x, common), b.cast(exponent, common)), x.dtype)
