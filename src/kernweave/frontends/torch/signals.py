"""Fourier transforms, and the windows and frequencies that go with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernweave.contract.symbolic import Dim, product
from kernweave.frontends.torch.complex_numbers import interleaved, separated
from kernweave.frontends.torch.site import Complex, Converter, Site, named
from kernweave.frontends.torch.tensors import as_array
from kernweave.ir.graph import FLOAT64, Node
from kernweave.lowerings.fourier import inverse_transform, transform
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError
from kernweave.support.limits import MOST_FOLDED_ELEMENTS, check_limit


def _along(
    s: Site, x: Node, axis: int, compute: Callable[..., Node], length: Dim, onesided: bool = False
) -> Node:
    """Transforms one axis of a signal, whose last axis holds the parts."""
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    result = compute(s.b, s.b.transpose(x, order), length, onesided)
    return s.b.transpose(result, [order.index(a) for a in range(x.rank)])


def _normalised(s: Site, x: Node, count: Dim, normalisation: int, is_inverse: bool) -> Node:
    """Divides by 1, by the root of `count` or by `count`. An inverse has divided by it already."""
    halves = 2 * is_inverse - normalisation
    factor = Term(s.b, s.b.cast(s.b.sizes(count), FLOAT64)).apply("pow", halves / 2)
    return s.b.apply("mul", x, factor.to(x.dtype).node) if halves else x


def _real_to_complex(s: Site, x: Node, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    signal = s.b.reshape(s.operand(x), (*x.shape, 1))
    for axis in reversed(dims):
        signal = _along(s, signal, axis, transform, x.shape[axis], onesided and axis == dims[-1])
    return separated(s, _normalised(s, signal, product(x.shape[a] for a in dims), norm, False))


def _complex_to_complex(
    s: Site, x: Complex, dims: Sequence[int], norm: int, forward: bool
) -> Complex:
    signal = interleaved(s, x)
    for axis in dims:
        signal = _along(s, signal, axis, transform if forward else inverse_transform, s.shape[axis])
    count = product(s.shape[axis] for axis in dims)
    return separated(s, _normalised(s, signal, count, norm, not forward))


def _complex_to_real(s: Site, x: Complex, dims: Sequence[int], norm: int, length: Dim) -> Node:
    signal = interleaved(s, x)
    for axis in dims:
        signal = _along(s, signal, axis, inverse_transform, s.shape[axis], axis == dims[-1])
    return _normalised(s, signal, product(s.shape[axis] for axis in dims), norm, True)


def _table(s: Site, length: Dim, *settings: Any) -> Node:
    """Returns a window, which is a constant. PyTorch works it out while the program compiles."""
    if not all(isinstance(x, int | float) for x in (length, *settings)):
        raise UnsupportedError("a length or a setting that is not constant")
    assert isinstance(length, int)
    check_limit(length, MOST_FOLDED_ELEMENTS, "a window of {} elements")
    return s.b.constant(
        as_array(s.node.target(length, *settings, dtype=s.example.dtype, device="cpu"))
    )


def _frequencies(s: Site, length: Dim, spacing: Any, wraps: bool = False) -> Node:
    bins, count = Term(s.b, s.b.iota(s.shape, 0)), s.b.sizes(length)
    bins = (bins * 2 < count).select(bins, bins - count) if wraps else bins
    span = Term(s.b, count).to(FLOAT64) * s.stored(spacing, FLOAT64)
    return (bins.to(FLOAT64) / span).node


CONVERTERS: dict[str, Converter] = {
    **named("hamming_window blackman_window bartlett_window kaiser_window", _table),
    "fft_rfftfreq": lambda s, length, spacing: _frequencies(s, length, spacing),
    "fft_fftfreq": lambda s, length, spacing: _frequencies(s, length, spacing, wraps=True),
}
TRANSFORMS: dict[str, Converter] = {
    "_fft_r2c": _real_to_complex,
    "_fft_c2c": _complex_to_complex,
    "_fft_c2r": _complex_to_real,
}
