"""Convolution and pooling of tensors that are laid out [batch, channels, spatial...].

A tap is one element of a window, and a place is one position that the window slides to.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernweave.contract.symbolic import Dim, Shape, ceil_div, maximum, minimum, product
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT32
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, Node
from kernweave.ir.ops.elementwise import identity_of
from kernweave.ir.ops.windows import Window, has_narrow_groups
from kernweave.lowerings.arithmetic import is_nan
from kernweave.lowerings.products import matmul
from kernweave.lowerings.scatters import scatter
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_TAPS, check_limit

_EXACT_TERMS = 2**24 // 255**2  # float32 holds every sum of so many 8-bit products
_FEW_TAPS = 256


def channels_last(b: Builder, x: Node) -> Node:
    """Moves the channels last, where the windowed primitives take them.

    The builder cancels the transposes between two such primitives.
    """
    return b.transpose(x, [0, *range(2, x.rank), 1])


def channels_first(b: Builder, x: Node) -> Node:
    return b.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def per_channel(b: Builder, vector: Node, like: Node) -> Node:
    """Shapes a vector so that it broadcasts along the channels of `like`."""
    return b.reshape(vector, (like.shape[1],) + (1,) * (like.rank - 2))


def window_places(b: Builder, spatial: Shape, window: Window) -> Shape:
    """Returns how many places the window takes along each axis, and requires at least one."""
    for spare in window.spare(spatial):
        b.require(spare, ">=", 0, "the window is larger than the padded input")
    return window.output(spatial)


def _slide(b: Builder, op: str, x: Node, *weights: Node, window: Window, **attrs: object) -> Node:
    window_places(b, x.shape[2:], window)
    return channels_first(b, b.emit(op, channels_last(b, x), *weights, window=window, **attrs))


def patches(b: Builder, x: Node, window: Window, fill: float) -> Node:
    """Returns what each tap reads at each place, as [batch, channels, taps..., places...]."""
    check_limit(math.prod(window.sizes), MOST_TAPS, "a window has {} taps")
    places, count = window_places(b, x.shape[2:], window), x.rank - 2
    margins = {"before": (0, 0, *window.before), "after": (0, 0, *window.after)}
    x = b.emit("pad", x, b.constant(fill, x.dtype), **margins)
    for axis in reversed(range(count)):
        shape = (window.sizes[axis], places[axis])
        tap = b.apply("mul", b.iota(shape, 0), window.dilations[axis])
        source = b.apply("add", tap, b.apply("mul", b.iota(shape, 1), window.strides[axis]))
        x = b.emit("gather", x, source, axis=2 + axis)
    return b.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def summed_patches(b: Builder, x: Node, spatial: Shape, window: Window) -> Node:
    """Reverses `patches`, as col2im does: each pixel is the sum of the taps that lie on it."""
    count = len(spatial)
    x = b.transpose(x, [0, 1, *(2 + a + n for a in range(count) for n in (0, count))])
    for axis, size in enumerate(spatial):
        stride, at = window.strides[axis], 2 + axis
        shape, last = x.shape[at : at + 1] + (size,), b.sizes(x.shape[at + 1] - 1)
        tap, pixel = (
            b.iota(shape, 0),
            b.apply("add", b.iota(shape, 1), b.sizes(window.before[axis])),
        )
        start = b.apply("sub", pixel, b.apply("mul", tap, window.dilations[axis]))
        place = b.apply("min", b.apply("max", b.apply("div", start, stride), 0), last)
        lands = b.apply("eq", b.apply("mul", place, stride), start)
        lands = b.reshape(lands, shape + (1,) * (x.rank - at - 2))
        terms = b.apply("select", lands, b.emit("gather", x, tap, place, axis=at), 0)
        x = b.reshape(b.reduce("sum", terms, [at]), terms.shape[:at] + terms.shape[at + 1 :])
    return x


def weighted_patches(b: Builder, patch_values: Node, w: Node, groups: int) -> Node:
    """Returns a convolution, given the `patches` of its input."""
    depth, places = product(w.shape[1:]), patch_values.shape[w.rank :]
    columns = b.reshape(patch_values, (patch_values.shape[0], groups, depth, product(places)))
    y = matmul(b, b.reshape(w, (groups, w.shape[0] // groups, depth)), columns)
    return b.reshape(y, (patch_values.shape[0], w.shape[0], *places))


def check_weights(w: Node) -> None:
    """Refuses weights that no convolution takes. Their channels and filters may be open."""
    if 0 in w.shape or not all(isinstance(size, int) for size in w.shape[2:]):
        raise UnsupportedError("weights that are empty, or whose window is not constant")


def group_share(b: Builder, size: Dim, groups: int, w: Node) -> Dim:
    """Returns each group's part of an axis of the weights `w`, which the groups must divide."""
    check(groups > 0, "the number of groups must be positive")
    b.require(size % groups, "==", 0, f"{w} does not split into {groups} groups")
    return size // groups


def convolution(b: Builder, x: Node, w: Node, window: Window, groups: int) -> Node:
    """Convolves floats or int16. The int16 holds differences of 8-bit numbers, and gives int32."""
    check_weights(w)
    filters = group_share(b, w.shape[0], groups, w) * groups
    channels = b.agree([x.shape[1], w.shape[1] * groups], f"{w} does not fit the channels of {x}")
    depth = channels // groups if channels % groups == 0 else w.shape[1]
    x = b.conform(x, (x.shape[0], depth * groups, *x.shape[2:]))
    w = b.conform(w, (filters, depth, *w.shape[2:]))
    if x.dtype == FLOAT64:
        return weighted_patches(b, patches(b, x, window, 0), w, groups)
    matrix = b.reshape(
        b.transpose(w, [*range(2, w.rank), 1, 0]), (product(w.shape[1:]), w.shape[0])
    )
    is_exact = isinstance(terms := matrix.shape[0], int) and terms <= _EXACT_TERMS
    if x.dtype != FLOAT32 and is_exact and has_narrow_groups(filters, groups):
        x, matrix = b.cast(x, FLOAT32), b.cast(matrix, FLOAT32)
        return b.cast(_slide(b, "conv", x, matrix, window=window, groups=groups), INT32)
    return _slide(b, "conv", x, matrix, window=window, groups=groups)


def with_overhang(window: Window, spatial: Shape) -> Window:
    """Returns the window with the extra padding that rounds its number of places up."""
    after: list[Dim] = []
    for axis, spare in enumerate(window.spare(spatial)):
        stride = window.strides[axis]
        # The last window has to start inside the input or its leading padding.
        moves = minimum(
            ceil_div(spare, stride), (spatial[axis] + window.before[axis] - 1) // stride
        )
        after.append(maximum(window.after[axis] + moves * stride - spare, 0))
    return replace(window, after=tuple(after))


def _pool_within_input(b: Builder, kind: str, x: Node, window: Window) -> Node:
    """Pools one axis at a time, and visits no more taps than the axis has elements."""
    for axis, places in enumerate(window_places(b, x.shape[2:], window)):
        at, dilation = 2 + axis, window.dilations[axis]
        shape = (places, minimum(window.sizes[axis], ceil_div(x.shape[at], dilation)))
        start = Term(b, b.iota(shape, 0)) * window.strides[axis] - b.sizes(window.before[axis])
        tap = ((-start).apply("max", 0) + (dilation - 1)) / dilation + b.iota(shape, 1)
        source = start + tap * dilation
        inside = (tap < window.sizes[axis]) & (source < b.sizes(x.shape[at]))
        values = b.emit("gather", x, inside.select(source, 0).node, axis=at)
        counts = b.reshape(inside.node, shape + (1,) * (x.rank - at - 1))
        values = b.apply("select", counts, values, identity_of(kind, x.dtype))
        x = b.reshape(b.reduce(kind, values, [at + 1]), (*x.shape[:at], places, *x.shape[at + 1 :]))
    return x


def pool(b: Builder, kind: str, x: Node, window: Window) -> Node:
    """Returns the "sum" or "max" of each window."""
    taps, axes = math.prod(window.sizes), zip(x.shape[2:], window.sizes, strict=True)
    is_mostly_outside = any(isinstance(n, int) and k > 2 * n for n, k in axes)
    if taps > MOST_TAPS or (taps > _FEW_TAPS and is_mostly_outside):
        return _pool_within_input(b, kind, x, window)
    if x.dtype == FLOAT32:
        return _slide(b, "pool", x, window=window, kind=kind)
    if kind == "max" and x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
        largest = pool(b, kind, b.cast(x, FLOAT32), window)
        return b.cast(b.apply("max", largest, identity_of(kind, x.dtype)), x.dtype)
    return _over_taps(b, kind, patches(b, x, window, identity_of(kind, x.dtype)))


def _over_taps(b: Builder, kind: str, patch_values: Node) -> Node:
    end = patch_values.rank // 2 + 1
    return b.reshape(
        b.reduce(kind, patch_values, range(2, end)),
        patch_values.shape[:2] + patch_values.shape[end:],
    )


def max_pool_indices(b: Builder, x: Node, window: Window) -> Node:
    """Returns where each window's first maximum lies, as an offset into its channel's image."""
    nowhere, spatial = identity_of("min", INT64), x.shape[2:]
    patch_values = patches(b, x, window, identity_of("max", x.dtype))
    offsets = b.reshape(b.iota((product(spatial),), 0), (1, 1, *spatial))
    largest = b.apply("eq", patch_values, b.reduce("max", patch_values, range(2, x.rank)))
    largest = b.apply("or", largest, is_nan(b, patch_values))
    candidates = b.apply("select", largest, patches(b, offsets, window, nowhere), nowhere)
    return _over_taps(b, "min", candidates)


def unpooled(b: Builder, x: Node, offsets: Node, shape: Shape) -> Node:
    """Returns zeros of this shape, with each element of `x` written at its flat offset."""
    for size in shape:
        b.require(size, ">=", 0, "a size cannot be negative")
    zeros = b.broadcast(b.constant(0, x.dtype), (product(shape),))
    return b.reshape(scatter(b, zeros, [offsets], x), shape)


def average_pool(b: Builder, x: Node, declared: Window, window: Window, count_pads: bool) -> Node:
    """Returns the mean of each window.

    `window` is the `declared` one after `with_overhang`. The overhang never counts towards the
    divisor, and the declared padding does only with `count_pads`.
    """
    summed, spatial, counting = pool(b, "sum", x, window), x.shape[2:], window
    if count_pads:
        axes = zip(spatial, declared.before, declared.after, window.after, strict=True)
        spatial = tuple(n + low + minimum(high, reach) for n, low, high, reach in axes)
        overhang = (maximum(a - d, 0) for a, d in zip(window.after, declared.after, strict=True))
        counting = replace(window, before=(0,) * len(spatial), after=tuple(overhang))
    if all(pad == 0 for pad in counting.before + counting.after):
        return b.apply("div", summed, math.prod(window.sizes))
    ones = b.broadcast(b.constant(1, x.dtype), (1, 1, *spatial))
    return b.apply("div", summed, pool(b, "sum", ones, counting))
