"""Element-wise operators and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kernweave.frontends.torch.examples import SYMBOLIC
from kernweave.frontends.torch.site import Converter, Site, named, primitive, promoted
from kernweave.frontends.torch.tensors import dtype_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, Node
from kernweave.lowerings import elementary
from kernweave.lowerings.activations import gelu, sigmoid, silu
from kernweave.lowerings.arithmetic import is_inf, is_nan, power
from kernweave.lowerings.terms import Term


def _formula(compute: Callable[..., Term], exact: bool = False) -> Converter:
    """Returns a converter for a formula over terms of the result's type."""
    return promoted(lambda b, *nodes: compute(*(Term(b, x) for x in nodes)).node, exact)


def _sum(op: str) -> Converter:
    def convert(s: Site, x: Any, y: Any, alpha: Any = 1) -> Node:
        if s.dtype == BOOL:
            return s.b.apply("or", s.stored(x), s.b.apply("and", s.stored(y), s.stored(alpha)))
        return s.b.apply(op, s.operand(x), s.b.apply("mul", s.operand(y), s.operand(alpha)))

    return convert


def _multiply(s: Site, x: Any, y: Any) -> Node:
    return s.b.apply("and" if s.dtype == BOOL else "mul", s.operand(x), s.operand(y))


def _truncated(x: Term) -> Term:
    return (x < 0).select(x.apply("ceil"), x.apply("floor"))


def _rounds_differently(x: Term, y: Term) -> Term:
    """Returns where rounding a quotient down differs from rounding it toward zero."""
    rest = x % y
    return ((rest < 0) ^ (y < 0)) & rest.eq(0).apply("not")


def _floor_divide(x: Term, y: Term) -> Term:
    if x.node.dtype.kind != "f":
        return _rounds_differently(x, y).select(x / y - 1, x / y)
    # The plain quotient may round up to a whole number.
    whole = ((x - x % y) / y).apply("round")
    return y.eq(0).select(x / y, _rounds_differently(x, y).select(whole - 1, whole))


def _divide(s: Site, x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    top, bottom = (Term(s.b, s.operand(v, exact=bool(rounding_mode))) for v in (x, y))
    if rounding_mode == "floor":
        return _floor_divide(top, bottom).node
    cut = rounding_mode == "trunc" and top.node.dtype.kind == "f"
    return (_truncated(top / bottom) if cut else top / bottom).node


def _comparison(op: str, swapped: bool = False, negated: bool = False) -> Converter:
    def convert(s: Site, *values: Any) -> Node:
        examples = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in s.node.args)
        plain = [x.node.pytype(1) if isinstance(x, SYMBOLIC) else x for x in examples]
        common = torch.result_type(*plain)
        dtype = dtype_of(torch.uint8 if common == torch.bool and op != "eq" else common)
        operands = [s.operand(s.stored(x, dtype), dtype, exact=True) for x in values]
        result = s.b.apply(op, *(operands[::-1] if swapped else operands))
        return s.b.apply("not", result) if negated else result

    return convert


def _predicate(compute: Callable[[Builder, Node], Node]) -> Converter:
    return lambda s, x: compute(s.b, s.operand(x, x.dtype, exact=True))


def _rounding(compute: Callable[[Term], Term]) -> Converter:
    return lambda s, x: x if x.dtype.kind in "iub" else _formula(compute, exact=True)(s, x)


def _clamp(s: Site, x: Node, low: Any, high: Any = None) -> Node:
    x = s.operand(x)
    for op, limit in (("max", low), ("min", high)):
        x = x if limit is None else s.b.apply(op, x, s.operand(limit))
    return x


def _power(s: Site, x: Any, exponent: Any) -> Node:
    b, base = s.b, s.operand(x)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        root = b.apply("sqrt", base)
        return root if exponent > 0 else b.apply("div", 1, root)
    return power(b, base, s.operand(exponent))


def _sign(s: Site, x: Node) -> Node:
    value = Term(s.b, s.operand(x, exact=True))
    if x.dtype == BOOL:
        return x
    return s.b.apply("sub", *(s.operand(side.node) for side in (value > 0, value < 0)))


def _elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    below = Term(x.b, elementary.expm1(x.b, (x * input_scale).node)) * alpha
    return (x > 0).select(x, below) * scale


def _celu(x: Term, alpha: Term) -> Term:
    return (x > 0).select(x, Term(x.b, elementary.expm1(x.b, (x / alpha).node)) * alpha)


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    smooth = Term(x.b, elementary.log1p(x.b, (x * beta).apply("exp").node)) / beta
    return (x * beta > threshold).select(x, smooth)


def _hard_sigmoid(x: Term) -> Term:
    return (x + 3).apply("max", 0).apply("min", 6) / 6


def atan2(y: Term, x: Term) -> Term:
    def negative(v: Term) -> Term:
        return (v < 0) | (v.eq(0) & (1 / v < 0))

    slope = y.eq(0).select(abs(y * 0) * abs(x).apply("min", 1), abs(y / x))
    slope = (abs(x).eq(math.inf) & abs(y).eq(math.inf)).select(1, slope)
    acute = Term(x.b, elementary.atan(x.b, slope.node))
    angle = negative(x).select(math.pi - acute, acute)
    return negative(y).select(-angle, angle)


def hypot(x: Term, y: Term) -> Term:
    """Returns the length of a vector, without squaring anything that could overflow."""
    large, small = abs(x).apply("max", abs(y)), abs(x).apply("min", abs(y))
    ratio = large.eq(0).select(0, small / large)
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return is_infinite.select(math.inf, large * (ratio * ratio + 1).apply("sqrt"))


_SMOOTH = "neg abs sqrt exp log erf tanh sin cos"
_ELEMENTARY = "log1p expm1 sinh cosh asinh acosh atanh atan asin acos tan"
CONVERTERS: dict[str, Converter] = {
    **{name: primitive(name) for name in _SMOOTH.split()},
    **{name: promoted(getattr(elementary, name)) for name in _ELEMENTARY.split()},
    **{
        f"{family}_{op}": primitive(op)
        for family in ("bitwise", "logical")
        for op in ("and", "or", "xor", "not")
    },
    "add": _sum("add"),
    "sub": _sum("sub"),
    "mul": _multiply,
    "div": _divide,
    "fmod": primitive("rem", exact=True),
    "remainder": _formula(
        lambda x, y: _rounds_differently(x, y).select(x % y + y, x % y), exact=True
    ),
    "pow": _power,
    "maximum": primitive("max"),
    "minimum": primitive("min"),
    **named("clamp hardtanh", _clamp),
    "reciprocal": _formula(lambda x: 1 / x),
    "rsqrt": _formula(lambda x: 1 / x.apply("sqrt")),
    "log2": _formula(lambda x: x.apply("log") / math.log(2)),
    "log10": _formula(lambda x: x.apply("log") / math.log(10)),
    "exp2": promoted(lambda b, x: b.apply("pow", 2, x)),
    "atan2": _formula(atan2),
    "_neg_view": primitive("neg"),
    "hypot": _formula(hypot),
    "angle": _formula(lambda x: x.eq(x).select((x < 0).to(x.node.dtype) * math.pi, x)),
    "sign": _sign,
    "floor": _rounding(lambda x: x.apply("floor")),
    "ceil": _rounding(lambda x: x.apply("ceil")),
    "round": _rounding(lambda x: x.apply("round")),
    "trunc": _rounding(_truncated),
    "eq": _comparison("eq"),
    "ne": _comparison("eq", negated=True),
    "lt": _comparison("lt"),
    "le": _comparison("le"),
    "gt": _comparison("lt", swapped=True),
    "ge": _comparison("le", swapped=True),
    "isnan": _predicate(is_nan),
    "isinf": _predicate(is_inf),
    "where.self": lambda s, c, x, y: s.b.apply(
        "select", s.stored(c, BOOL), s.stored(x), s.stored(y)
    ),
    "relu": _formula(lambda x: x.apply("max", 0)),
    "leaky_relu": _formula(lambda x, slope: (x < 0).select(x * slope, x)),
    "elu": _formula(_elu),
    # PyTorch would decompose these three into a separate comparison, which would keep the
    # convolution before them from using Winograd's algorithm.
    "_prelu_kernel": _formula(lambda x, slope: (x > 0).select(x, x * slope)),
    "celu": _formula(_celu),
    "softplus": _formula(_softplus),
    "sigmoid": promoted(sigmoid),
    "silu": promoted(silu),
    "gelu": lambda s, x, approximate: gelu(s.b, s.operand(x), approximate),
    "hardsigmoid": _formula(_hard_sigmoid),
    "hardswish": _formula(lambda x: x * _hard_sigmoid(x)),
}
