"""Products of 8-bit codes, which stay integers until their sums are scaled."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT16, SIGNED, UINT8
from kernweave.ir.formats.quantised import quantise, saturated
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.products import matmul
from kernweave.support.errors import check


class Quantised(NamedTuple):
    """The tensor `(codes - zero) * scale`. The scale and the zero point broadcast to the codes."""

    codes: Node
    scale: Node
    zero: Node | None


def nonzero(zero: Node | None) -> Node | None:
    """Returns the zero point, or None if it is absent or all zeros."""
    vanishes = zero is None or (zero.static and not static_value(zero).astype(np.float32).any())
    return None if vanishes else zero


def centred(b: Builder, codes: Node, zero: Node | None) -> Node:
    """Returns 8-bit codes less their zero point, as int16."""
    check(codes.dtype in SIGNED, f"it multiplies 8-bit integers, not {codes.dtype}")
    codes, zero = b.kept_as_stored(codes), nonzero(zero)
    return (
        b.apply("centre", codes, b.broadcast(zero, codes.shape)) if zero else b.cast(codes, INT16)
    )


def dynamically_quantised(b: Builder, x: Node) -> Quantised:
    """Rounds a tensor to uint8 codes that span its values and 0."""
    check(x.dtype == FLOAT32, f"it takes float32, not {x.dtype}")
    low, high = (
        b.reshape(b.apply(kind, b.reduce(kind, x, range(x.rank)), 0), ()) for kind in ("min", "max")
    )
    span = b.apply("sub", high, low)
    scale = b.apply("select", b.apply("eq", span, 0), 1, b.apply("div", span, 255))
    zero = saturated(b, b.apply("round", b.apply("div", b.apply("neg", low), scale)), UINT8)
    return Quantised(quantise(b, x, scale, zero, UINT8), scale, zero)


def integer_sums(b: Builder, left: Quantised, right: Quantised) -> Node:
    """Returns the int32 product of two matrices' codes, before any scale is applied."""
    x, y = (centred(b, operand.codes, operand.zero) for operand in (left, right))
    return matmul(b, x, y, widening=True)


def scaled_product(b: Builder, left: Quantised, right: Quantised) -> Node:
    """Returns the product in float32. No scale may vary along the summed axis."""
    sums = b.cast(integer_sums(b, left, right), FLOAT32)
    return b.apply("mul", sums, b.apply("mul", left.scale, right.scale))
