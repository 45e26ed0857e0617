"""Activation functions, softmax among them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernweave.ir.builder import Builder, unbroadcast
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


def log_of_shifted_sum(b: Builder, shifted: Node, axes: Sequence[int]) -> Node:
    """Returns `log(sum(exp(shifted)))`, for numbers whose maximum along the axes is 0.

    The maximum's own term, which is 1, is kept out of the sum, where it would round the small terms
    away.
    """
    peaks = Term(b, shifted).eq(0)
    others = peaks.select(0, b.apply("exp", shifted)).reduce("sum", axes)
    return log1p(b, (others + (peaks.to(shifted.dtype).reduce("sum", axes) - 1)).node)


def log_softmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    shifted = b.apply("sub", x, b.reduce("max", x, axes))
    return b.apply("sub", shifted, log_of_shifted_sum(b, shifted, axes))


def logarithm(b: Builder, x: Node) -> Node:
    """Returns `log(x)`. Where that ends a log-softmax which a model spells out, it is as exact."""
    total = x.inputs[0] if x.op == "reshape" else x
    if total.op == "reduce" and total.attrs["kind"] == "sum" and total.inputs[0].op == "exp":
        (shifted,), axes = total.inputs[0].inputs, total.attrs["axes"]
        if shifted.op == "sub" and unbroadcast(shifted.inputs[1]) is b.reduce(
            "max", shifted.inputs[0], axes
        ):
            return b.reshape(log_of_shifted_sum(b, shifted, axes), x.shape)
    return b.apply("log", x)
