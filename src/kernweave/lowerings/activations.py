"""Activation functions, softmax among them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.elementary import log1p
from kernweave.lowerings.terms import Term


def sigmoid(b: Builder, x: Node) -> Node:
    return b.apply("div", 1, b.apply("add", b.apply("exp", b.apply("neg", x)), 1))


def silu(b: Builder, x: Node) -> Node:
    return b.apply("mul", x, sigmoid(b, x))


def gelu(b: Builder, x: Node, form: str) -> Node:
    """Returns GELU: its tanh approximation if `form` is "tanh", and otherwise the exact one."""
    if form == "tanh":
        root = math.sqrt(2 / math.pi)
        slope = b.apply("add", b.apply("mul", b.apply("mul", x, x), 0.044715 * root), root)
        curve = b.apply("tanh", b.apply("mul", x, slope))
    else:
        curve = b.apply("erf", b.apply("mul", x, math.sqrt(0.5)))
    return b.apply("mul", b.apply("mul", x, 0.5), b.apply("add", curve, 1))


def softmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    powers = b.apply("exp", b.apply("sub", x, b.reduce("max", x, axes)))
    return b.apply("mul", powers, b.apply("div", 1, b.reduce("sum", powers, axes)))


def log_softmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """Returns the logarithm of the softmax.

    The maximum's own term, which is 1, is kept out of the sum, where it would round the small terms
    away.
    """
    shifted = Term(b, x) - b.reduce("max", x, axes)
    peaks = shifted.eq(0)
    others = peaks.select(0, shifted.apply("exp")).reduce("sum", axes)
    sum_less_one = others + (peaks.to(x.dtype).reduce("sum", axes) - 1)
    return (shifted - log1p(b, sum_less_one.node)).node
