"""The discrete Fourier transform, as matrix products.

A signal has the shape `[..., length, parts]`: one part if it is real, and two if it is complex.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim, ceil_div, minimum, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT64, Node
from kernweave.lowerings.products import matmul
from kernweave.lowerings.terms import Term
from kernweave.support.limits import check_shape

_LONGEST_DIRECT = 512  # beyond this, two short products beat one long one
_LONGEST_PRIME = 2048  # its basis takes 64 MB
_RADIX = 32


def _cosine(turns: Term, period: Dim, quarters: Term) -> Node:
    """Returns the cosine of `turns / period` of a circle plus `quarters` quarter circles.

    The angle is reduced in integers, so whole circles drop out exactly.
    """
    whole = Term(turns.b, turns.b.sizes(period))
    steps = (turns % whole * 4 + (quarters + 4) * whole) % (whole * 4)
    cosine = (steps.to(FLOAT64) / whole.to(FLOAT64) * (math.pi / 2)).apply("cos")
    return (steps % (whole * 2)).eq(whole).select(0, cosine).node


def _phasors(turns: Term, period: Dim) -> Node:
    """Returns exp(-2 pi i turns / period). The last axis of `turns`, of size 1, gets the parts."""
    return _cosine(turns, period, Term(turns.b, turns.b.iota((2,), 0)))


def _indices(b: Builder, length: Dim, trailing: int) -> Term:
    """Returns the indices up to `length`, followed by `trailing` axes of size 1."""
    return Term(b, b.iota((length, *[1] * trailing), 0))


def _complex_product(b: Builder, x: Node, y: Node) -> Node:
    """Multiplies a real or complex `x` by a complex `y`."""
    y = b.cast(y, x.dtype)
    if x.shape[-1] == 1:
        return b.apply("mul", x, y)
    p, q, r, s = (Term(b, b.narrow(z, z.rank - 1, part, 1)) for z in (x, y) for part in (0, 1))
    return b.concat([(p * r - q * s).node, (p * s + q * r).node], x.rank - 1)


def _conjugate(b: Builder, x: Node) -> Node:
    return x if x.shape[-1] == 1 else b.apply("mul", x, b.constant([1, -1], x.dtype))


def _padded(b: Builder, x: Node, length: Dim) -> Node:
    after = (*[0] * (x.rank - 2), length - x.shape[-2], 0)
    padded = b.emit("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)
    return b.conform(padded, (*x.shape[:-2], length, x.shape[-1]))


def _direct(b: Builder, x: Node, length: Dim, bins: Dim) -> Node:
    """Returns the first `bins` bins of the transform, by one product with the DFT matrix."""
    *batch, given, parts = x.shape
    turns = _indices(b, given, 3) * _indices(b, bins, 1)
    basis = _cosine(turns, length, _indices(b, 2, 0) - _indices(b, parts, 2))
    basis = b.reshape(b.cast(basis, x.dtype), (given * parts, bins * 2))
    rows = b.reshape(x, (product(batch), given * parts))
    return b.reshape(matmul(b, rows, basis), (*batch, bins, 2))


def _factored(b: Builder, x: Node, factors: list[Dim]) -> Node:
    """Transforms by Cooley and Tukey's method. The length is the product of the factors."""
    first, rest = factors[0], product(factors[1:])
    if len(factors) == 1:
        return _direct(b, x, first, first)
    batch, swap = x.shape[:-2], [0, 2, 1, 3]
    grid = b.reshape(_padded(b, x, first * rest), (product(batch), first, rest, x.shape[-1]))
    columns = _direct(b, b.transpose(grid, swap), first, first)
    twiddled = _complex_product(
        b, columns, _phasors(_indices(b, rest, 2) * _indices(b, first, 1), first * rest)
    )
    rows = _factored(b, b.transpose(twiddled, swap), factors[1:])
    return b.reshape(b.transpose(rows, swap), (*batch, first * rest, 2))


def _factors(length: int) -> list[int]:
    """Splits a length into factors that are short enough for `_direct`, or else prime."""
    if length <= _LONGEST_DIRECT:
        return [length]
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return [length] if first == 1 else _factors(first) + _factors(length // first)


def _by_convolution(b: Builder, x: Node, length: Dim, bins: Dim) -> Node:
    """Transforms any length by Bluestein's method, which uses a longer length that has factors.

    It works in float64, because the errors of three transforms and their chirps add up.
    """
    factors = [_RADIX, _RADIX, ceil_div(2 * length, _RADIX**2)]
    size = product(factors)

    def chirp(places: Term) -> Node:
        return _phasors(places * places, 2 * length)

    places = _indices(b, size, 1)
    response = _conjugate(b, chirp(places.apply("min", Term(b, b.sizes(size)) - places)))
    signal = _complex_product(b, b.cast(x, FLOAT64), chirp(_indices(b, x.shape[-2], 1)))
    spectrum = _complex_product(b, _factored(b, signal, factors), _factored(b, response, factors))
    convolved = _conjugate(b, _factored(b, _conjugate(b, spectrum), factors))
    result = _complex_product(
        b, b.narrow(convolved, x.rank - 2, 0, bins), chirp(_indices(b, bins, 1))
    )
    return b.cast(b.apply("div", result, b.cast(b.sizes(size), FLOAT64)), x.dtype)


def transform(b: Builder, x: Node, length: Dim, onesided: bool = False) -> Node:
    """Returns the DFT of a signal that is first cut, or padded with zeros, to `length`."""
    b.require(length, ">=", 1, "a transform needs at least one sample")
    check_shape([length])
    x = b.narrow(x, x.rank - 2, 0, minimum(x.shape[-2], length))
    bins = length // 2 + 1 if onesided else length
    if not isinstance(length, int) or max(factors := _factors(length)) > _LONGEST_PRIME:
        return _by_convolution(b, x, length, bins)
    if len(factors) == 1:
        return _direct(b, x, length, bins)
    return b.narrow(_factored(b, x, [*factors]), x.rank - 2, 0, bins)


def inverse_transform(b: Builder, x: Node, length: Dim, onesided: bool = False) -> Node:
    """Returns the inverse DFT. With `onesided`, half a spectrum gives a real signal."""
    if onesided:
        x = b.narrow(x, x.rank - 2, 0, minimum(x.shape[-2], length // 2 + 1))
        places = _indices(b, x.shape[-2], 1)
        unpaired = places.eq(0) | (places * 2).eq(b.sizes(length))
        x = unpaired.select(x, Term(b, x) * 2).node
    result = _conjugate(b, transform(b, _conjugate(b, x), length))
    result = b.narrow(result, x.rank - 1, 0, 1) if onesided else result
    return b.apply("div", result, b.cast(b.sizes(length), x.dtype))
