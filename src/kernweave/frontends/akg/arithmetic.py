"""Element-wise ops and reductions. A float16 result is rounded once for each op."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kernweave.frontends.akg.fractal import NZ, beside_fractal
from kernweave.frontends.akg.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, DType, Node
from kernweave.lowerings.arithmetic import is_inf, is_nan, power
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import check


def _parts(b: Builder, x: Node) -> tuple[Node, Node]:
    return b.apply("real", x), b.apply("imag", x)


def converted(b: Builder, x: Node, dtype: DType) -> Node:
    """Casts a tensor, which may be complex, to any type."""
    if x.dtype == dtype:
        return x
    if x.dtype == COMPLEX64:
        real, imag = (b.cast(part, dtype) for part in _parts(b, x))
        return b.apply("or", real, imag) if dtype == BOOL else real
    return b.apply("complex", b.cast(x, FLOAT32), 0) if dtype == COMPLEX64 else b.cast(x, dtype)


def _complex_quotient(b: Builder, x: Node, y: Node) -> Node:
    """Divides in float64, where the squares of float32 values neither overflow nor vanish."""
    p, q, r, s = (b.cast(part, FLOAT64) for part in (*_parts(b, x), *_parts(b, y)))
    times = functools.partial(b.apply, "mul")
    norm = b.apply("add", times(r, r), times(s, s))
    tops = b.apply("add", times(p, r), times(q, s)), b.apply("sub", times(q, r), times(p, s))
    return b.apply("complex", *(b.cast(b.apply("div", top, norm), FLOAT32) for top in tops))


def _apply(b: Builder, op: str, *operands: Node) -> Node:
    """Applies a primitive. For complex numbers it is spelt out on their parts."""
    if operands[0].dtype != COMPLEX64:
        return b.apply(op, *operands)
    if op == "div":
        return _complex_quotient(b, *operands)
    reals, imags = zip(*(_parts(b, x) for x in operands), strict=True)
    if op == "mul":
        real = b.apply("sub", b.apply(op, *reals), b.apply(op, *imags))
        imag = b.apply("add", b.apply(op, reals[0], imags[1]), b.apply(op, imags[0], reals[1]))
        return b.apply("complex", real, imag)
    if op == "abs":
        squares = (b.apply("mul", *[b.cast(part, FLOAT64)] * 2) for part in (*reals, *imags))
        return b.cast(b.apply("sqrt", b.apply("add", *squares)), FLOAT32)
    check(op in ("add", "sub", "neg", "eq"), "it is not defined for complex64")
    return b.apply("and" if op == "eq" else "complex", b.apply(op, *reals), b.apply(op, *imags))


def _broadcastable(s: Site, operands: list[Node]) -> list[Node]:
    """Reshapes the plain operands so that they broadcast with any in the FRACTAL_NZ format."""
    formats, listed = [tensor.format for tensor in s.op.operands], s.attr("data_format", "").value
    if isinstance(listed, list) and len(listed) == len(formats):  # one for each operand
        formats = [
            NZ if other == NZ else declared for declared, other in zip(formats, listed, strict=True)
        ]
    if NZ not in formats:
        return operands
    pairs = zip(operands, formats, strict=True)
    return [x if format == NZ else beside_fractal(s.b, x, s.shape) for x, format in pairs]


def _elementwise(arity: int, compute: Callable[..., Node]) -> Converter:
    def convert(s: Site) -> Node:
        s.takes(arity)
        result = compute(s.b, *_broadcastable(s, s.alike()))
        # Ascend files declare some comparisons in their operands' dtype.
        return converted(s.b, result, s.dtype) if result.dtype == BOOL else result

    return convert


def _primitive(op: str, arity: int) -> Converter:
    return _elementwise(arity, lambda b, *operands: _apply(b, op, *operands))


def _rounded_once(compute: Callable[..., Node]) -> Callable[..., Node]:
    """Wraps a formula so that float16 is computed in float32 and rounded only at the end."""

    def in_float32(b: Builder, *operands: Node) -> Node:
        if operands[0].dtype != FLOAT16:
            return compute(b, *operands)
        return b.cast(compute(b, *(b.cast(x, FLOAT32) for x in operands)), FLOAT16)

    return in_float32


def _reciprocal(b: Builder, x: Node) -> Node:
    return _apply(b, "div", b.constant(1, x.dtype), x)


def _logical(op: str, arity: int) -> Converter:
    return _elementwise(arity, lambda b, *xs: b.apply(op, *(converted(b, x, BOOL) for x in xs)))


def _add_n(s: Site) -> Node:
    return functools.reduce(functools.partial(_apply, s.b, "add"), _broadcastable(s, s.alike()))


def _select(s: Site) -> Node:
    s.takes(3)
    return s.b.apply("select", *_broadcastable(s, [converted(s.b, s[0], BOOL), *s.alike(1)]))


def _cast(s: Site) -> Node:
    s.takes(1, 2)
    s.check_dst_type()
    return converted(s.b, s[0], s.dtype)


def _complex(b: Builder, real: Node, imag: Node) -> Node:
    check(real.dtype == FLOAT32, f"complex64 has float32 parts, not {real.dtype}")
    return b.apply("complex", real, imag)


def _reduction(kind: str) -> Converter:
    def convert(s: Site) -> Node:
        s.takes(1, 2)
        b, x = s.b, s[0] if s[0].rank else s.b.reshape(s[0], (1,))
        axes = sorted({axis_in(axis, x.rank) for axis in s.integers("axis", [], operand=1)})
        if not axes and not s.attr("skip_mode", False).flag():
            axes = list(range(x.rank))
        if x.dtype == COMPLEX64 and kind == "sum":
            result = b.apply("complex", *(b.reduce(kind, part, axes) for part in _parts(b, x)))
        else:
            result = b.reduce(kind, x, axes)
        if s.attr("keep_dims", False).flag():
            return result
        return b.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])

    return convert


def _any_positive(s: Site) -> Node:
    s.takes(1)
    s.check_dst_type()
    b, x = s.b, s[0]
    hits = x if x.dtype == BOOL else b.apply("lt", 0, x)
    return b.reshape(converted(b, b.reduce("max", hits, range(x.rank)), s.dtype), ())


_BINARY = {"Add": "add", "TensorAdd": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div"}
_BINARY |= {"Maximum": "max", "Minimum": "min", "Equal": "eq", "Less": "lt", "LessEqual": "le"}
_UNARY = "Neg Abs Sqrt Exp Log Tanh Erf Sin Cos Floor"

CONVERTERS: dict[str, Converter] = {
    **{name: _primitive(op, 2) for name, op in _BINARY.items()},
    **{name: _primitive(name.lower(), 1) for name in _UNARY.split()},
    "Greater": _elementwise(2, lambda b, x, y: b.apply("lt", y, x)),
    "GreaterEqual": _elementwise(2, lambda b, x, y: b.apply("le", y, x)),
    "NotEqual": _elementwise(2, lambda b, x, y: b.apply("not", _apply(b, "eq", x, y))),
    "LogicalAnd": _logical("and", 2),
    "LogicalOr": _logical("or", 2),
    "LogicalNot": _logical("not", 1),
    "IsNan": _elementwise(1, is_nan),
    "IsInf": _elementwise(1, is_inf),
    "Reciprocal": _elementwise(1, _reciprocal),
    "Rsqrt": _elementwise(1, _rounded_once(lambda b, x: _reciprocal(b, b.apply("sqrt", x)))),
    "Pow": _elementwise(2, _rounded_once(power)),
    "AddN": _add_n,
    "Select": _select,
    "Cast": _cast,
    "CReal": _elementwise(1, lambda b, x: b.apply("real", x)),
    "CImag": _elementwise(1, lambda b, x: b.apply("imag", x)),
    "Complex": _elementwise(2, _complex),
    **{f"Reduce{kind}": _reduction(kind.lower()) for kind in ("Sum", "Prod", "Max", "Min")},
    "ElemAny": _any_positive,
}
