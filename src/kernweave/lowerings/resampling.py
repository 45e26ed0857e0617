"""Resizing, one axis at a time. Each axis takes a gather, or a weighted sum of a few gathers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernweave.contract.symbolic import Dim, ceil_div, estimate, maximum, minimum
from kernweave.ir.builder import Builder
from kernweave.ir.formats.quantised import saturated
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, Node
from kernweave.lowerings.indices import clamped
from kernweave.lowerings.windows import channels_first, channels_last
from kernweave.support.errors import UnsupportedError

ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_RADII = {"linear": 1, "cubic": 2}
_MOST_UNROLLED = 4


@dataclass(frozen=True)
class Method:
    """How to interpolate, in ONNX's terms."""

    mode: str = "nearest"
    transformation: str = "half_pixel"
    rounding: str = ROUNDINGS[0]
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    outside_value: float = 0.0  # of a crop that leaves the input


@dataclass(frozen=True)
class Stretch:
    """How one axis is resized."""

    axis: int
    size: Dim
    scale: tuple[Dim, Dim] | Node  # a numerator and a denominator keep ties exact
    crop: tuple[Node, Node] | None = None  # its start and end, as fractions of the axis


def as_float(b: Builder, size: Dim, like: Node) -> Node:
    """Returns a size as a scalar of the same type as `like`."""
    return b.cast(b.sizes(size), like.dtype)


def cubic_weight(b: Builder, distance: Node, a: float) -> Node:
    """Evaluates Keys' cubic convolution kernel at a distance of at least 0."""

    def polynomial(*factors: float) -> Node:
        result = b.constant(factors[0], distance.dtype)
        for factor in factors[1:]:
            result = b.apply("add", b.apply("mul", result, distance), factor)
        return result

    far = b.apply("select", b.apply("lt", distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return b.apply("select", b.apply("le", distance, 1), polynomial(a + 2, -a - 3, 0, 1), far)


def _scale(b: Builder, stretch: Stretch) -> tuple[Node, Node]:
    """Returns the scale's numerator and denominator."""
    if isinstance(stretch.scale, Node):
        return stretch.scale, b.constant(1, stretch.scale.dtype)
    up, down = (b.cast(b.sizes(n), FLOAT64) for n in stretch.scale)
    return up, down


def _places(b: Builder, old: Dim, stretch: Stretch, transformation: str) -> Node:
    """Returns the coordinate of each output element within an input axis of size `old`."""
    new, (up, down) = stretch.size, _scale(b, stretch)
    index = b.cast(b.iota((new,), 0), up.dtype)
    last, steps = as_float(b, old - 1, up), as_float(b, maximum(new - 1, 1), up)
    several = b.apply("lt", 1, b.sizes(new))

    def unscaled(shift: Node | float) -> Node:
        return b.apply("div", b.apply("mul", b.apply("add", index, shift), down), up)

    if transformation == "asymmetric":
        return unscaled(0)
    if transformation == "tf_half_pixel_for_nn":
        return unscaled(0.5)
    if transformation == "half_pixel":
        return b.apply("sub", unscaled(0.5), 0.5)
    if transformation == "pytorch_half_pixel":
        return b.apply("select", several, b.apply("sub", unscaled(0.5), 0.5), 0)
    if transformation == "half_pixel_symmetric":
        from_middle = unscaled(b.apply("mul", as_float(b, 1 - new, up), 0.5))
        return b.apply("add", from_middle, b.apply("mul", last, 0.5))
    if transformation == "align_corners":
        return b.apply("div", b.apply("mul", index, last), steps)
    if transformation == "tf_crop_and_resize" and stretch.crop:
        start, end = (b.cast(x, up.dtype) for x in stretch.crop)
        share = b.apply("select", several, b.apply("div", index, steps), 0.5)
        share = b.apply("add", start, b.apply("mul", share, b.apply("sub", end, start)))
        # The share is rounded to the crop's type, so a crop that ends at the edge stays inside.
        return b.apply("mul", b.cast(b.cast(share, stretch.crop[0].dtype), up.dtype), last)
    raise UnsupportedError(f"the coordinate transformation {transformation!r}")


def _nearest(b: Builder, places: Node, rounding: str) -> Node:
    if rounding in ("floor", "ceil"):
        return b.apply(rounding, places)
    if rounding == "round_prefer_ceil":
        return b.apply("floor", b.apply("add", places, 0.5))
    return b.apply("ceil", b.apply("sub", places, 0.5))


def _taps(b: Builder, old: Dim, stretch: Stretch, places: Node, how: Method) -> tuple[Node, Node]:
    """Returns the inputs that each output blends, and their weights. Both are [taps, outputs]."""
    radius: Dim = _RADII[how.mode]
    if how.antialias:
        # A size that has been rounded down gives a lower bound on its scale.
        up, down = (stretch.size, old) if isinstance(stretch.scale, Node) else stretch.scale
        radius = maximum(ceil_div(radius * down, maximum(up, 1)), radius)
    first = b.apply("sub", b.cast(b.apply("floor", places), INT64), b.sizes(radius - 1))
    sources = b.apply("add", b.iota((2 * radius, 1), 0), first)
    distance = b.apply("abs", b.apply("sub", b.cast(sources, places.dtype), places))
    if how.antialias:
        distance = b.apply("mul", distance, b.apply("min", b.apply("div", *_scale(b, stretch)), 1))
    if how.mode == "cubic":
        weights = cubic_weight(b, distance, how.cubic_a)
    else:
        weights = b.apply("max", b.apply("sub", 1, distance), 0)
    inside = clamped(b, sources, old)
    if how.exclude_outside:
        weights = b.apply("select", b.apply("eq", inside, sources), weights, 0)
    if how.exclude_outside or how.antialias:
        weights = b.apply("div", weights, b.reduce("sum", weights, [0]))
    # A tap without weight reads the nearest input, so that a distant NaN cannot get in.
    nearest = clamped(b, b.cast(b.apply("round", places), INT64), old)
    return b.apply("select", b.apply("eq", weights, 0), nearest, inside), weights


def _blend(b: Builder, x: Node, axis: int, sources: Node, weights: Node) -> Node:
    """Returns the weighted sum of the taps along an axis. A few taps are unrolled."""
    count, size = sources.shape
    trailing = (1,) * (x.rank - 1 - axis)

    def term(picks: Node, factors: Node) -> Node:
        factors = b.reshape(factors, picks.shape + trailing)
        return b.apply("mul", b.emit("gather", x, picks, axis=axis), factors)

    if isinstance(count, int) and count <= _MOST_UNROLLED:
        rows = ([b.narrow(t, 0, i, 1) for t in (sources, weights)] for i in range(count))
        terms = [term(b.reshape(picks, (size,)), factors) for picks, factors in rows]
        return functools.reduce(functools.partial(b.apply, "add"), terms)
    summed = b.reduce("sum", term(sources, weights), [axis])
    return b.reshape(summed, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _repeats(old: Dim, stretch: Stretch, how: Method) -> int | None:
    """Returns how often each input appears if the outputs are plain repeats, and else None."""
    if isinstance(stretch.scale, Node) or how.mode != "nearest":
        return None
    up, down = stretch.scale
    times = estimate(up) // max(estimate(down), 1)
    centred = "half_pixel" in how.transformation and not how.transformation.startswith("tf_")
    rounds = how.rounding.startswith("round")
    even = (centred and rounds) or (how.transformation, how.rounding) == ("asymmetric", "floor")
    return times if even and up == down * times and stretch.size == old * times else None


def _repeated(b: Builder, x: Node, times: dict[int, int]) -> Node:
    """Repeats each element along some axes, as a view that a convolution reads in place.

    An image is repeated with its channels last, so that each pixel stays contiguous.
    """
    is_image = x.rank > 2 and min(times) >= 2
    counts = [times.get(axis, 1) for axis in range(x.rank)]
    if is_image:
        x, counts = channels_last(b, x), [counts[0], *counts[2:], counts[1]]
    pairs = list(zip(x.shape, counts, strict=True))
    spaced = b.reshape(x, [n for size in x.shape for n in (size, 1)])
    x = b.reshape(b.broadcast(spaced, sum(pairs, ())), [size * n for size, n in pairs])
    return channels_first(b, x) if is_image else x


def _resized_integers(b: Builder, x: Node, stretches: Sequence[Stretch], how: Method) -> Node:
    """Interpolates in floats. As in ONNX Runtime, a plain linear result is cut toward zero."""
    y = resize(b, b.cast(x, FLOAT32 if x.dtype.itemsize == 1 else FLOAT64), stretches, how)
    if how.mode == "linear" and not how.antialias:
        # Weights that add up to a hair under 1 must not lower a whole number by 1.
        return saturated(b, b.apply("mul", y, 1 + 8 * float(np.finfo(y.dtype).eps)), x.dtype)
    return saturated(b, b.apply("round", y), x.dtype)


def resize(b: Builder, x: Node, stretches: Sequence[Stretch], how: Method) -> Node:
    """Resizes the axes that `stretches` name."""
    if how.mode in _RADII and x.dtype.kind in "iu" and x.dtype.itemsize <= 4:
        return _resized_integers(b, x, stretches, how)
    if how.mode != "nearest" and (how.mode not in _RADII or x.dtype.kind != "f"):
        raise UnsupportedError(f"{how.mode} interpolation of {x.dtype}")

    def order(stretch: Stretch) -> tuple[bool, int]:
        """Shrinks first, then enlarges. The last axis is resized while the tensor is smallest.

        That axis costs most, because it lies along the vector lanes.
        """
        grows = estimate(stretch.size) > estimate(x.shape[stretch.axis])
        return grows, -stretch.axis if grows else stretch.axis

    repeats: dict[int, int] = {}
    inside_crops: list[Node] = []
    for stretch in sorted(stretches, key=order):
        axis, old, scale = stretch.axis, x.shape[stretch.axis], stretch.scale
        b.require(stretch.size, ">=", 0, "a size cannot be negative")
        b.require(old, ">=", minimum(stretch.size, 1), "an empty axis cannot be enlarged")
        if not isinstance(scale, Node) and scale[0] == scale[1] and not stretch.crop:
            continue
        if count := _repeats(old, stretch, how):
            repeats[axis] = count
            continue
        places = _places(b, old, stretch, how.transformation)
        if how.mode == "nearest":
            sources = clamped(b, b.cast(_nearest(b, places, how.rounding), INT64), old)
            x = b.emit("gather", x, sources, axis=axis)
        else:
            sources, weights = _taps(b, old, stretch, places, how)
            x = _blend(b, x, axis, sources, b.cast(weights, x.dtype))
        if stretch.crop:
            last = as_float(b, old - 1, places)
            inside = b.apply("and", b.apply("le", 0, places), b.apply("le", places, last))
            inside_crops.append(b.reshape(inside, inside.shape + (1,) * (x.rank - 1 - axis)))
    for inside in inside_crops:
        x = b.apply("select", inside, x, how.outside_value)
    return _repeated(b, x, repeats) if repeats else x
