"""Sampling images at coordinates that are computed at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, estimate, maximum, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node
from kernweave.ir.indexing import element_steps
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.indices import clamped
from kernweave.lowerings.resampling import as_float, cubic_weight
from kernweave.lowerings.windows import (
    channels_first,
    channels_last,
    weighted_patches,
    window_places,
)
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit

_FAR = 2.0**40  # beyond any image, and still a whole number that int64 holds
_FEWEST_CHANNELS = 4  # that are worth loading as a vector
_COPIES_FOR_A_READ = 4  # elements that a transposing copy moves in the time of one scattered read


class Tap(NamedTuple):
    """One of the pixels that each sample blends, along one axis."""

    pixel: Node
    weight: Node | None
    counts: Node | None = None  # false where the tap contributes zero


def _whole(b: Builder, x: Node) -> Node:
    """Casts whole numbers to int64. Infinities and NaN become indices outside the image."""
    return b.cast(b.apply("select", b.apply("lt", b.apply("abs", x), _FAR), x, -_FAR), INT64)


def _taps(b: Builder, place: Node, mode: str) -> list[Tap]:
    """Returns the taps that interpolate at a coordinate."""
    if mode == "nearest":
        return [Tap(_whole(b, b.apply("round", place)), None)]
    floor = b.apply("floor", place)
    first, rest = _whole(b, floor), b.apply("sub", place, floor)
    if mode == "linear":
        return [Tap(first, b.apply("sub", 1, rest)), Tap(b.apply("add", first, 1), rest)]
    distances = {step: b.apply("abs", b.apply("sub", rest, step)) for step in range(-1, 3)}
    return [Tap(b.apply("add", first, i), cubic_weight(b, x, -0.75)) for i, x in distances.items()]


def _zero_outside(b: Builder, tap: Tap, size: Dim) -> Tap:
    """Returns the tap with zero padding: a pixel outside the image does not count."""
    inside = clamped(b, tap.pixel, size)
    return Tap(inside, tap.weight, b.apply("eq", inside, tap.pixel))


def _pixels(b: Builder, x: Node, reads: Dim) -> Node:
    """Returns the images with their channels last, for so many reads of a pixel.

    Unless those are few, a copy pays: it lets a pixel's channels be loaded as vectors.
    """
    pixels, channels = channels_last(b, x), estimate(x.shape[1])
    places = product(x.shape[2:]) * (x.shape[0] if isinstance(x.shape[0], int) else 1)
    is_read_often = estimate(reads) * _COPIES_FOR_A_READ >= estimate(places)
    is_stored_so = x.static or element_steps(pixels)[-1] == 1
    pays = channels >= _FEWEST_CHANNELS and is_read_often and not is_stored_so
    return b.emit("copy", pixels) if pays else pixels


def _terms(b: Builder, x: Node, image: Node, axes: Sequence[Sequence[Tap]]) -> list[Node]:
    """Returns the weighted pixel of every sample, for each combination of the axes' taps.

    `x` is [images, channels, spatial...], and `image` says which image each sample reads. The
    results have their channels last.
    """
    check_limit(math.prod(map(len, axes)), MOST_WRITTEN_OUT, "it blends {} pixels for a sample")
    samples = b.joint_shape(image.shape, *(taps[0].pixel.shape for taps in axes))
    pixels, terms = _pixels(b, x, product(samples) * math.prod(map(len, axes))), []
    for corner in itertools.product(*axes):
        indices = [image, *(tap.pixel for tap in corner)]
        term = b.emit("gather", pixels, *(b.broadcast(i, samples) for i in indices), axis=0)
        if weights := [tap.weight for tap in corner if tap.weight]:
            weight = _folded(b, "mul", weights)
            term = b.apply("mul", term, b.reshape(weight, (*weight.shape, 1)))
        if conditions := [tap.counts for tap in corner if tap.counts]:
            counts = _folded(b, "and", conditions)
            term = b.apply("select", b.reshape(counts, (*counts.shape, 1)), term, 0)
        terms.append(term)
    return terms


def _folded(b: Builder, op: str, operands: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(b.apply, op), operands)


def _column(b: Builder, x: Node, axis: int, number: int) -> Node:
    """Returns `x` at one index of an axis, without that axis."""
    return b.reshape(b.narrow(x, axis, number, 1), x.shape[:axis] + x.shape[axis + 1 :])


def _reflected(b: Builder, place: Node, size: Dim, align_corners: bool) -> Node:
    """Mirrors a coordinate into the image, at its outer pixels' centres or at their edges."""
    margin, span = (0.0, size - 1) if align_corners else (0.5, size)
    period = as_float(b, maximum(2 * span, 1), place)
    phase = b.apply("rem", b.apply("abs", b.apply("add", place, margin)), period)
    return b.apply("sub", b.apply("min", phase, b.apply("sub", period, phase)), margin)


def grid_sample(
    b: Builder, x: Node, grid: Node, mode: str, padding: str, align_corners: bool
) -> Node:
    """Samples `x` at the grid's coordinates, which run from -1 to 1 across the image.

    `mode` is nearest, linear or cubic, and `padding` is zeros, border or reflection.
    """
    count = x.rank - 2
    b.agree([x.shape[0], grid.shape[0]], f"the grid {grid} does not fit the batch of {x}")
    b.require(grid.shape[-1], "==", count, "the grid must have a coordinate for each axis")
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = b.apply("add", _column(b, grid, grid.rank - 1, count - 1 - axis), 1)
        place = b.apply("mul", shifted, as_float(b, size - align_corners, grid))
        place = b.apply("mul", place if align_corners else b.apply("sub", place, 1), 0.5)
        if padding == "reflection":
            place = _reflected(b, place, size, align_corners)
        if padding == "border":  # two pixels outside the image, every tap reads the edge
            place = b.apply("min", b.apply("max", place, -2), as_float(b, size + 1, place))
        taps = [
            t._replace(weight=t.weight and b.cast(t.weight, x.dtype)) for t in _taps(b, place, mode)
        ]
        if padding == "reflection" and mode == "cubic":
            mirrored = (
                _reflected(b, b.cast(t.pixel, place.dtype), size, align_corners) for t in taps
            )
            taps = [Tap(_whole(b, i), t.weight) for i, t in zip(mirrored, taps, strict=True)]
        taps = [_zero_outside(b, tap, size) for tap in taps]
        axes.append(taps if padding == "zeros" else [tap._replace(counts=None) for tap in taps])
    terms = _terms(b, x, b.iota(grid.shape[:-1], 0), axes)
    return channels_first(b, _folded(b, "add", terms))


def affine_grid(b: Builder, theta: Node, spatial: Sequence[Dim], align_corners: bool) -> Node:
    """Returns the grid for `grid_sample` that applies the affine matrices `theta`."""
    count = len(spatial)
    columns = b.reshape(theta, (theta.shape[0], *[1] * count, count, count + 1))
    terms = [_column(b, columns, count + 2, count)]
    for axis, size in enumerate(spatial):
        shape = tuple(size if a == axis else 1 for a in range(count + 1))
        twice = b.cast(b.apply("mul", b.iota(shape, axis), 2), theta.dtype)
        span = as_float(b, maximum(size - align_corners, 1), theta)
        place = b.apply("sub", b.apply("div", b.apply("add", twice, 1 - align_corners), span), 1)
        terms.append(b.apply("mul", _column(b, columns, count + 2, count - 1 - axis), place))
    return _folded(b, "add", terms)


def deformed_convolution(
    b: Builder, x: Node, w: Node, offsets: Node, mask: Node | None, window: Window, groups: int
) -> Node:
    """Convolves with each tap moved by an offset, and optionally scaled by a mask.

    `offsets` is [batch, groups of channels * taps * axes, places...]. `mask` is the same without
    the factor of the axes.
    """
    (batch, channels, *spatial), count = x.shape, x.rank - 2
    places = window_places(b, tuple(spatial), window)
    offset_groups = offsets.shape[1] // (len(window.taps) * count)
    samples = (batch * offset_groups, *window.sizes, *places)
    offsets = b.reshape(offsets, (*samples[: 1 + count], count, *places))
    axes = []
    for axis, size in enumerate(spatial):
        tap = b.apply("mul", b.iota(samples, 1 + axis), window.dilations[axis])
        start = b.apply("mul", b.iota(samples, 1 + count + axis), window.strides[axis])
        unmoved = b.apply("sub", b.apply("add", start, tap), b.sizes(window.before[axis]))
        place = b.apply("add", b.cast(unmoved, x.dtype), _column(b, offsets, 1 + count, axis))
        axes.append([_zero_outside(b, tap, size) for tap in _taps(b, place, "linear")])
    images = b.reshape(x, (batch * offset_groups, channels // offset_groups, *spatial))
    sampled = _folded(b, "add", _terms(b, images, b.iota(samples, 0), axes))
    if mask:
        sampled = b.apply("mul", sampled, b.reshape(mask, (*samples, 1)))
    sampled = b.reshape(channels_first(b, sampled), (batch, channels, *samples[1:]))
    return weighted_patches(b, sampled, w, groups)


class _BinSamples(NamedTuple):
    """The samples of RoIAlign's bins along one axis of the image.

    The tensors broadcast to [boxes, bins down, bins across, samples down, samples across].
    """

    taps: list[Tap]
    is_taken: Node  # each box has room for as many samples as the largest, but may take fewer
    per_bin: Node


def _bin_samples(
    b: Builder, x: Node, boxes: Node, axis: int, bins: int, samples: int, least_size: float | None
) -> _BinSamples:
    size = x.shape[2 + axis]
    low, high = (
        b.reshape(_column(b, boxes, 1, n - axis), (boxes.shape[0], 1, 1, 1, 1)) for n in (1, 3)
    )
    extent = b.apply("sub", high, low)
    extent = extent if least_size is None else b.apply("max", extent, least_size)
    pitch = b.apply("div", extent, bins)
    per_bin = b.constant(samples, x.dtype) if samples else b.apply("max", b.apply("ceil", pitch), 1)
    largest = b.apply("max", b.reduce("max", _whole(b, per_bin), range(per_bin.rank)), 1)
    most_samples = b.measured(b.reshape(largest, (1,)))[0]
    bin_number, sample = (
        b.cast(b.iota(tuple(n if a == at else 1 for a in range(5)), at), x.dtype)
        for at, n in ((1 + axis, bins), (3 + axis, most_samples))
    )
    within = b.apply("div", b.apply("mul", b.apply("add", sample, 0.5), pitch), per_bin)
    place = b.apply("add", b.apply("add", low, b.apply("mul", bin_number, pitch)), within)
    # A sample that lies more than a pixel outside the image contributes zero.
    near = b.apply("and", b.apply("le", -1, place), b.apply("le", place, as_float(b, size, x)))
    near = near if samples else b.apply("and", near, b.apply("lt", 0, pitch))
    place = b.apply("min", b.apply("max", place, 0), as_float(b, size - 1, x))
    taps = [Tap(clamped(b, t.pixel, size), t.weight, near) for t in _taps(b, place, "linear")]
    return _BinSamples(taps, b.apply("lt", sample, per_bin), per_bin)


def roi_align(
    b: Builder,
    x: Node,
    boxes: Node,
    images: Node,
    bins: tuple[int, int],
    samples: int,
    mode: str,
    least_size: float | None,
) -> Node:
    """Pools each box of an image into bins, by the "avg" or "max" of bilinear samples.

    `boxes` holds left, top, right and bottom, in pixels. `samples` is the number that a bin takes
    along each axis. If it is 0, a bin takes one for each pixel that it spans.
    """
    down, across = (_bin_samples(b, x, boxes, a, bins[a], samples, least_size) for a in (0, 1))
    terms = _terms(b, x, b.reshape(images, (images.size, 1, 1, 1, 1)), [down.taps, across.taps])
    taken = b.apply("and", down.is_taken, across.is_taken)
    count = b.apply("mul", down.per_bin, across.per_bin)
    taken, count = (b.reshape(t, (*t.shape, 1)) for t in (taken, count))
    if mode == "max":
        y = b.reduce("max", b.apply("select", taken, _folded(b, "max", terms), -math.inf), [3, 4])
    else:
        y = b.reduce("sum", b.apply("select", taken, _folded(b, "add", terms), 0), [3, 4])
        y = b.apply("div", y, count)
    return channels_first(b, b.reshape(y, (*y.shape[:3], y.shape[5])))
