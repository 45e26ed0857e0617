"""Element-wise operators, activations and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT64, Node
from kernweave.lowerings import elementary
from kernweave.lowerings.activations import gelu, logarithm, sigmoid
from kernweave.lowerings.arithmetic import is_nan, power
from kernweave.lowerings.determinant import determinant
from kernweave.lowerings.reductions import arg_extreme, mean
from kernweave.lowerings.shapes import axis_in
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check


def _primitive(op: str) -> Converter:
    return lambda s: s.b.apply(op, *s.operands)


def _unary(function: Callable[[Builder, Node], Node]) -> Converter:
    return lambda s: function(s.b, s[0])


def _chain(op: str) -> Callable[[Site], Node]:
    """Returns a converter that folds a binary op over any number of inputs."""
    return lambda s: functools.reduce(functools.partial(s.b.apply, op), s.operands)


def _is_inf(s: Site) -> Node:
    signs = [
        sign for sign, side in ((1, "positive"), (-1, "negative")) if s.attr(f"detect_{side}", 1)
    ]
    found = [s.b.apply("eq", s[0], sign * math.inf) for sign in signs]
    return functools.reduce(
        functools.partial(s.b.apply, "or"), found or [s.b.apply("lt", s[0], s[0])]
    )


def _modulo(s: Site) -> Node:
    b, divisor = s.b, s[1]
    rest = b.apply("rem", s[0], divisor)
    if s.attr("fmod", 0) or rest.dtype.kind == "u":
        return rest
    opposed = b.apply("xor", b.apply("lt", rest, 0), b.apply("lt", divisor, 0))
    wrapped = b.apply("select", opposed, b.apply("add", rest, divisor), rest)
    zero = b.apply("mul", _sign(b, divisor), 0)  # signed like the divisor
    return b.apply("select", b.apply("eq", rest, 0), zero if rest.dtype.kind == "f" else 0, wrapped)


def _bit_shift(s: Site) -> Node:
    x, count, direction = Term(s.b, s[0]), Term(s.b, s[1]), s.attr("direction")
    check(direction in ("LEFT", "RIGHT"), f"{direction!r} is not a direction")
    last = 8 * s[0].dtype.itemsize - 1
    inside, count = (count >= 0) & (count <= last), count & last
    if direction == "RIGHT":
        return inside.select(x >> count, x >> last >> 1).node
    return inside.select(x.apply("shl", count), 0).node


def _clip(s: Site) -> Node:
    x = s[0]
    for op, limit in (("max", s.optional(1)), ("min", s.optional(2))):
        if limit is not None:
            x = s.b.apply(op, x, s.b.reshape(limit, ()))
    return x


def _sign(b: Builder, x: Node) -> Node:
    rest = x if x.dtype.kind == "u" else b.apply("select", b.apply("lt", x, 0), -1, x)
    return b.apply("select", b.apply("lt", 0, x), 1, rest)


def _hard_sigmoid(b: Builder, x: Node, alpha: float, beta: float) -> Node:
    return b.apply("min", b.apply("max", b.apply("add", b.apply("mul", x, alpha), beta), 0), 1)


def _gelu(s: Site) -> Node:
    form = s.attr("approximate", "none")
    check(form in ("none", "tanh"), f"{form!r} is not an approximation")
    return gelu(s.b, s[0], form)


def _leaky(b: Builder, x: Node, slope: Node | float) -> Node:
    return b.apply("select", b.apply("lt", x, 0), b.apply("mul", x, slope), x)


def _elu(b: Builder, x: Node, alpha: float) -> Node:
    below = b.apply("mul", elementary.expm1(b, x), alpha)
    return b.apply("select", b.apply("lt", x, 0), below, x)


def _selu(s: Site) -> Node:
    alpha, gamma = (1.6732632, 1.050701) if s.opset >= 6 else (1.6732, 1.0507)
    return s.b.apply("mul", _elu(s.b, s[0], s.attr("alpha", alpha)), s.attr("gamma", gamma))


def _celu(s: Site) -> Node:
    x, alpha = Term(s.b, s[0]), float(s.attr("alpha", 1.0))
    return (x > 0).select(x, Term(s.b, elementary.expm1(s.b, (x / alpha).node)) * alpha).node


def _shrink(s: Site) -> Node:
    x, bias, limit = Term(s.b, s[0]), s.attr("bias", 0.0), s.attr("lambd", 0.5)
    x = x if s[0].dtype.kind == "f" else x.to(FLOAT64)
    shrunk: Term = (x < -limit).select(x + bias, (x > limit).select(x - bias, 0))
    return shrunk.to(s[0].dtype).node


def _softplus(b: Builder, x: Node) -> Node:
    """Returns max(x, 0) + log1p(exp(-|x|)), which neither overflows nor loses small results."""
    small = b.apply("exp", b.apply("neg", b.apply("abs", x)))
    return b.apply("add", b.apply("max", x, 0), elementary.log1p(b, small))


def _log_sum_exp(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    peak = b.reduce("max", x, axes)
    peak = b.apply("select", b.apply("lt", b.apply("abs", peak), math.inf), peak, 0)
    summed = b.reduce("sum", b.apply("exp", b.apply("sub", x, peak)), axes)
    return b.apply("add", b.apply("log", summed), peak)


def _sum_of_squares(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    return b.reduce("sum", b.apply("mul", x, x), axes)


def _apply_keepdims(s: Site, reduced: Node, axes: Sequence[int]) -> Node:
    """Drops the reduced axes, unless the node asks to keep them."""
    if s.attr("keepdims", 1):
        return reduced
    return s.b.reshape(reduced, [n for axis, n in enumerate(reduced.shape) if axis not in axes])


def _reduction(compute: Callable[[Builder, Node, Sequence[int]], Node]) -> Converter:
    def convert(s: Site) -> Node:
        axes = sorted({axis_in(axis, s[0].rank) for axis in s.integers(1, "axes") or []})
        if not s.attr("noop_with_empty_axes", 0) and not axes:
            axes = list(range(s[0].rank))
        return _apply_keepdims(s, compute(s.b, s[0], axes), axes)

    return convert


def _real_reduction(compute: Callable[[Builder, Node, Sequence[int]], Node]) -> Converter:
    """Returns a reduction with a root or a logarithm. An integer result is cut toward zero."""

    def in_floats(b: Builder, x: Node, axes: Sequence[int]) -> Node:
        return b.cast(compute(b, b.cast(x, FLOAT64) if x.dtype.kind in "iu" else x, axes), x.dtype)

    return _reduction(in_floats)


def _plain_reduction(kind: str) -> Converter:
    return _reduction(lambda b, x, axes: b.reduce(kind, x, axes))


def _arg_extreme(kind: str) -> Converter:
    def convert(s: Site) -> Node:
        axis, last = axis_in(s.attr("axis", 0), s[0].rank), s.attr("select_last_index", 0)
        return _apply_keepdims(s, arg_extreme(s.b, kind, s[0], axis, last), [axis])

    return convert


_SAME_NAME = "Add Sub Mul Div Neg Abs Sqrt Exp Erf Tanh Sin Cos Floor Ceil Round And Or Xor Not"
_DISCONTINUOUS = {"Floor", "Ceil", "Round", "Mod", "Sign", "IsInf", "ArgMax", "ArgMin", "Equal"}
_DISCONTINUOUS |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Shrink", "ThresholdedRelu"}
_COMPUTED: dict[str, Converter] = {
    **{name: _primitive(name.lower()) for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": _primitive(name.lower()) for name in ("And", "Or", "Xor", "Not")},
    **{name.capitalize(): _unary(function) for name, function in elementary.FUNCTIONS.items()},
    "Log": _unary(logarithm),
    "BitShift": _bit_shift,
    "Det": _unary(determinant),
    "Equal": _primitive("eq"),
    "Less": _primitive("lt"),
    "LessOrEqual": _primitive("le"),
    "Greater": lambda s: s.b.apply("lt", s[1], s[0]),
    "GreaterOrEqual": lambda s: s.b.apply("le", s[1], s[0]),
    "Max": _chain("max"),
    "Min": _chain("min"),
    "Sum": _chain("add"),
    "Mean": lambda s: s.b.apply("div", _chain("add")(s), len(s.inputs)),
    "Pow": lambda s: power(s.b, s[0], s[1]),
    "Mod": _modulo,
    "Reciprocal": lambda s: s.b.apply("div", 1, s[0]),
    "IsNaN": lambda s: is_nan(s.b, s[0]),
    "IsInf": _is_inf,
    "Sign": lambda s: _sign(s.b, s[0]),
    "Clip": _clip,
    "Relu": lambda s: s.b.apply("max", s[0], 0),
    "LeakyRelu": lambda s: _leaky(s.b, s[0], s.attr("alpha", 0.01)),
    "PRelu": lambda s: _leaky(s.b, s[0], s[1]),
    "Elu": lambda s: _elu(s.b, s[0], s.attr("alpha", 1.0)),
    "Selu": _selu,
    "Celu": _celu,
    "Shrink": _shrink,
    "ThresholdedRelu": lambda s: (Term(s.b, s[0]) > s.attr("alpha", 1.0)).select(s[0], 0).node,
    "Sigmoid": lambda s: sigmoid(s.b, s[0]),
    "Swish": lambda s: s.b.apply(
        "mul", s[0], sigmoid(s.b, s.b.apply("mul", s[0], s.attr("alpha", 1.0)))
    ),
    "HardSigmoid": lambda s: _hard_sigmoid(s.b, s[0], s.attr("alpha", 0.2), s.attr("beta", 0.5)),
    "HardSwish": lambda s: s.b.apply("mul", s[0], _hard_sigmoid(s.b, s[0], 1 / 6, 0.5)),
    "Softplus": lambda s: _softplus(s.b, s[0]),
    "Softsign": lambda s: s.b.apply("div", s[0], s.b.apply("add", s.b.apply("abs", s[0]), 1)),
    "Mish": lambda s: s.b.apply("mul", s[0], s.b.apply("tanh", _softplus(s.b, s[0]))),
    "Gelu": _gelu,
    **{f"Reduce{kind}": _plain_reduction(kind.lower()) for kind in ("Sum", "Prod", "Max", "Min")},
    "ReduceMean": _reduction(mean),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "ReduceL1": _reduction(lambda b, x, axes: b.reduce("sum", b.apply("abs", x), axes)),
    "ReduceL2": _real_reduction(lambda b, x, axes: b.apply("sqrt", _sum_of_squares(b, x, axes))),
    "ReduceLogSum": _real_reduction(lambda b, x, axes: b.apply("log", b.reduce("sum", x, axes))),
    "ReduceLogSumExp": _real_reduction(_log_sum_exp),
    "ArgMax": _arg_extreme("max"),
    "ArgMin": _arg_extreme("min"),
}
CONVERTERS: dict[str, Converter] = {
    **{name: in_float32(convert, name in _DISCONTINUOUS) for name, convert in _COMPUTED.items()},
    "Where": _primitive("select"),
}
