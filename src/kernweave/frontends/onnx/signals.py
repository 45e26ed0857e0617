"""Fourier transforms and the mel filter bank."""

from __future__ import annotations

import math

from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.graph import FLOAT64, Node
from kernweave.lowerings.fourier import inverse_transform, transform
from kernweave.lowerings.shapes import axis_in
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check


def _signal(s: Site) -> Node:
    """Returns input 0, after checking that it is a real or complex signal."""
    x = s[0]
    check(x.rank >= 2, f"{x} is not a signal")
    if not isinstance(x.shape[-1], int):
        raise UnsupportedError("an open last axis, which leaves open whether the signal is real")
    check(x.shape[-1] in (1, 2), f"the last axis of {x} must hold one or two parts")
    return x


def _dft(s: Site) -> Node:
    b, x, inverse, onesided = s.b, _signal(s), s.attr("inverse", 0), s.attr("onesided", 0)
    (axis,) = s.integers(2) or [s.attr("axis", 1) if s.opset < 20 else -2]
    axis = axis_in(axis, x.rank)
    check(axis < x.rank - 1, "the last axis holds the parts, and cannot be transformed")
    check(not onesided or x.shape[-1] == 1 + bool(inverse), f"{x} has no one-sided transform")
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (length,) = s.sizes(1) if s.optional(1) else [default]
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    compute = inverse_transform if inverse else transform
    result = compute(b, b.transpose(x, order), length, bool(onesided))
    return b.transpose(result, [order.index(a) for a in range(x.rank)])


def _stft(s: Site) -> Node:
    b, window, onesided = s.b, s.optional(2), s.attr("onesided", 1)
    # ONNX Runtime takes [batch, samples] as a real signal, and exporters rely on that.
    x = b.reshape(s[0], (*s[0].shape, 1)) if s[0].rank == 2 else _signal(s)
    check(x.rank == 3 and not (onesided and x.shape[2] == 2), f"{x} does not fit the transform")
    (step,) = s.sizes(1)
    (length,) = s.integers(3) or (window.shape if window else x.shape[1:2])
    b.require(step, ">=", 1, "frames must advance")
    b.require(x.shape[1], ">=", length, "the signal is shorter than a frame")
    shape = ((x.shape[1] - length) // step + 1, length)
    places = Term(b, b.iota(shape, 0)) * b.sizes(step) + b.iota(shape, 1)
    frames = b.emit("gather", x, places.node, axis=1)
    if window:
        frames = b.apply("mul", frames, b.reshape(window, (length, 1)))
    return transform(b, frames, length, bool(onesided))


def _mel_weight_matrix(s: Site) -> Node:
    """Returns triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    b, (bands,), (length,) = s.b, s.sizes(0), s.sizes(1)
    b.require(bands, ">=", 0, "the number of bands cannot be negative")
    b.require(length, ">=", 0, "a length cannot be negative")
    count, points, rate, lowest, highest = (
        Term(b, b.reshape(x, ())).to(FLOAT64) for x in s.operands
    )
    low, high = ((hertz / 700 + 1).apply("log") / math.log(10) for hertz in (lowest, highest))
    shape = (length // 2 + 1, bands)
    place, band = (Term(b, b.iota(shape, axis)).to(FLOAT64) for axis in (0, 1))

    def corner(number: int) -> Term:
        decades = (band + number) * ((high - low) / (count + 2)) + low
        hertz = (Term(b, b.constant(10, FLOAT64)).apply("pow", decades) - 1) * 700
        return ((points + 1) * hertz / rate).apply("floor")

    left, peak, right = map(corner, range(3))
    rising, falling = (place - left) / (peak - left), (right - place) / (right - peak)
    sides = (place < peak).select(rising, falling).apply("max", 0)
    return place.eq(peak).select(1, sides).to(dtype_of(s.attr("output_datatype", 1))).node


CONVERTERS: dict[str, Converter] = {
    "DFT": in_float32(_dft),
    "STFT": in_float32(_stft),
    "MelWeightMatrix": _mel_weight_matrix,
}
