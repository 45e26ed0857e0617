"""Operators that take or give complex tensors, spelt out on their real and imaginary parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from kernweave.frontends.torch.arithmetic import atan2, hypot
from kernweave.frontends.torch.site import Complex, Converter, Site, mapped, named
from kernweave.frontends.torch.tensors import part_dtype_of
from kernweave.ir.graph import BOOL, DType, Node
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError

# These treat the two parts alike and apart, so their converters for real tensors serve.
PARTWISE = frozenset(
    """
    add sub neg sum mean cumsum where clone alias detach lift_fresh_copy copy view _unsafe_view
    view_copy squeeze squeeze_copy unsqueeze unsqueeze_copy expand permute t transpose slice select
    slice_scatter select_scatter split split_with_sizes cat repeat flip constant_pad_nd unfold
    diagonal as_strided index _unsafe_index index_select gather index_put _unsafe_index_put
    scatter_add masked_select zeros zeros_like new_zeros empty empty_like new_empty empty_strided
    empty_permuted new_empty_strided full full_like new_full fill scalar_tensor
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d
    """.split()  # noqa: SIM905
)
# The names of their arguments that hold elements, and not indices or sizes.
_ELEMENTS = ("self", "other", "tensors", "src", "value", "values", "fill_value", "s")
_MOST_FACTORS = 16  # of a whole power that is multiplied out


def _part(s: Site, value: Any, part: str) -> Any:
    """Returns the "real" or "imag" part of a tensor, a number or a list of them."""
    if isinstance(value, list | tuple):
        return [_part(s, x, part) for x in value]
    if isinstance(value, Complex | complex):
        return getattr(value, part)
    if part == "real":
        return value
    return (
        s.b.broadcast(s.b.constant(0, value.dtype), value.shape) if isinstance(value, Node) else 0
    )


def partwise(converter: Converter) -> Converter:
    """Returns the complex form of a converter whose operator is in `PARTWISE`."""

    def convert(s: Site, *given: Any, **keywords: Any) -> Any:
        names = [x.name for x in s.node.target._schema.arguments]
        named = [*zip(names, given, strict=False), *keywords.items()]
        if any(isinstance(x, complex) for name, x in named if name not in _ELEMENTS):
            raise UnsupportedError("a complex factor")
        if not s.example.is_complex() or s.node.target._overloadname == "dtype":
            raise UnsupportedError("complex numbers that become another type")

        def on(part: str) -> Any:
            parts = (_part(s, x, part) if n in _ELEMENTS else x for n, x in named[: len(given)])
            return converter(s, *parts, **keywords)

        real, imag = on("real"), on("imag")
        return Complex(real, imag) if isinstance(real, Node) else list(map(Complex, real, imag))

    return convert


class _Pair(NamedTuple):
    """A complex operand of a formula."""

    real: Term
    imag: Term

    def times(self, other: _Pair) -> _Pair:
        (a, b), (c, d) = self, other
        return _Pair(a * c - b * d, a * d + b * c)

    def over(self, other: _Pair) -> _Pair:
        """Divides by Smith's method, whose intermediates stay in range."""
        (a, b), (c, d) = self, other
        is_wide, is_zero = abs(c) >= abs(d), c.eq(0) & d.eq(0)
        ratio = is_wide.select(d / c, c / d)
        scale = is_wide.select(c + d * ratio, d + c * ratio)
        real = is_wide.select(a + b * ratio, a * ratio + b) / scale
        imag = is_wide.select(b - a * ratio, b * ratio - a) / scale
        return _Pair(is_zero.select(a / abs(c), real), is_zero.select(b / abs(c), imag))


_Result: TypeAlias = _Pair | Term


def _pair(s: Site, value: Any, dtype: DType | None = None) -> _Pair:
    return _Pair(*(Term(s.b, s.operand(_part(s, value, x), dtype)) for x in ("real", "imag")))


def _value(s: Site, result: _Result) -> Complex | Node:
    if isinstance(result, Term):
        return result.node
    return Complex(*(s.b.broadcast(part.node, s.shape) for part in result))


def _formula(compute: Callable[..., _Result]) -> Converter:
    return lambda s, *values: _value(s, compute(*(_pair(s, x) for x in values)))


def _polar(length: Term, angle: Term) -> _Pair:
    return _Pair(length * angle.apply("cos"), length * angle.apply("sin"))


def _exp(z: _Pair) -> _Pair:
    real, imag = _polar(z.real.apply("exp"), z.imag)
    return _Pair(real, z.imag.eq(0).select(z.imag, imag))  # An infinite length times 0 is NaN.


def _log(z: _Pair) -> _Pair:
    return _Pair(hypot(*z).apply("log"), atan2(z.imag, z.real))


def _sqrt(z: _Pair) -> _Pair:
    large = (hypot(*z) / 2 + abs(z.real) / 2).apply("sqrt")
    small = large.eq(0).select(0, abs(z.imag) / large / 2)
    imag = (z.real < 0).select(large, small)
    is_below = (z.imag < 0) | (1 / z.imag < 0)  # The sign of a zero picks the side of the cut.
    return _Pair((z.real < 0).select(small, large), is_below.select(-imag, imag))


def _sign(z: _Pair) -> _Pair:
    length = hypot(*z)
    return _Pair(*(length.eq(0).select(0, part / length) for part in z))


def _power(s: Site, x: Any, exponent: Any) -> Complex | Node:
    z, w = _pair(s, x), _pair(s, exponent)
    if isinstance(exponent, int | float) and exponent in range(1, _MOST_FACTORS + 1):
        return _value(s, functools.reduce(_Pair.times, [z] * int(exponent)))
    if isinstance(exponent, int | float) and exponent == 0:
        return _value(s, _pair(s, 1))
    vanishes = z.real.eq(0) & z.imag.eq(0) & (w.real > 0)
    return _value(s, _Pair(*(vanishes.select(0, part) for part in _exp(w.times(_log(z))))))


def _is_real(value: Any) -> bool:
    return not isinstance(value, Complex | complex)


def _divide(s: Site, x: Any, y: Any, rounding_mode: None = None) -> Complex | Node:
    z, w = _pair(s, x), _pair(s, y)
    return _value(s, _Pair(z.real / w.real, z.imag / w.real) if _is_real(y) else z.over(w))


def _equal(s: Site, *values: Any) -> Node:
    examples = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in s.node.args)
    dtype = part_dtype_of(torch.result_type(*examples))
    z, w = (_pair(s, x, dtype) for x in values)
    return (z.real.eq(w.real) & z.imag.eq(w.imag)).node


def _converted(s: Site, x: Node | Complex, *_: Any) -> Complex | Node:
    if s.example.is_complex():
        return _value(s, _pair(s, x))
    assert isinstance(x, Complex)
    real, imag = s.stored(x.real), s.stored(x.imag)
    return s.b.apply("or", real, imag) if s.dtype == BOOL else real


def interleaved(s: Site, x: Complex) -> Node:
    """Returns the parts along a new last axis."""
    parts = [s.b.reshape(part, (*part.shape, 1)) for part in (x.real, x.imag)]
    return s.b.concat(parts, x.real.rank)


def separated(s: Site, x: Node) -> Complex:
    """Undoes `interleaved`."""
    return Complex(*(s.b.reshape(s.b.narrow(x, x.rank - 1, n, 1), x.shape[:-1]) for n in (0, 1)))


def bilinear(converter: Converter) -> Converter:
    """Returns the complex form of a product's converter. A third operand is a bias."""

    def convert(s: Site, x: Complex, y: Complex, *bias: Complex | None) -> Complex:
        def product(left: Node, right: Node, part: str | None = None) -> Term:
            added = (getattr(z, part) if z and part else None for z in bias)
            return Term(s.b, converter(s, left, right, *added))

        real = product(x.real, y.real, "real") - product(x.imag, y.imag)
        return Complex(real.node, (product(x.real, y.imag, "imag") + product(x.imag, y.real)).node)

    return convert


def of_lengths(converter: Converter) -> Converter:
    """Returns the complex form of a converter that needs only the absolute values."""
    return lambda s, x, *rest: converter(s, hypot(*_pair(s, x)).node, *rest)


CONVERTERS: dict[str, Converter] = {
    "complex": _formula(lambda real, imag: _Pair(real.real, imag.real)),
    "polar": _formula(lambda length, angle: _polar(length.real, angle.real)),
    **named("view_as_real view_as_real_copy", interleaved),
    **named("view_as_complex view_as_complex_copy", separated),
    **named("_to_copy prims.convert_element_type", _converted),
    **named("ones ones_like new_ones", lambda s, *_: _value(s, _pair(s, 1))),
    **named("_conj _conj_physical conj_physical", _formula(lambda z: _Pair(z.real, -z.imag))),
    "_neg_view": lambda s, x: mapped(lambda part: s.b.apply("neg", part), x),
    "abs": _formula(lambda z: hypot(*z)),
    "angle": _formula(lambda z: atan2(z.imag, z.real)),
    "sgn": _formula(_sign),
    "mul": _formula(_Pair.times),
    "div": _divide,
    "reciprocal": lambda s, x: _divide(s, 1, x),
    "pow": _power,
    "exp": _formula(_exp),
    "log": _formula(_log),
    "sqrt": _formula(_sqrt),
    "eq": _equal,
    "ne": lambda s, x, y: s.b.apply("not", _equal(s, x, y)),
}
