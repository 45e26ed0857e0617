"""Convolution and pooling, which slide a window over a tensor.

`conv` and `pool` take channels last. A late pass turns some of them into `conv_planes` and
`pool_planes`, which take channels first.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from kernweave.contract.symbolic import Dim, Shape, product
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, widened
from kernweave.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS, identity_of
from kernweave.ir.ops.products import as_sums, product_dtype
from kernweave.ir.ops.views import slice_array
from kernweave.support.errors import check
from kernweave.support.limits import MOST_ELEMENTS, MOST_TAPS, check_limit

_FEW_FILTERS = 4


@dataclass(frozen=True)
class Window:
    """Describes how a window slides. Each field has one entry for each spatial axis."""

    sizes: Sizes
    strides: Sizes
    dilations: Sizes
    before: Shape  # the padding
    after: Shape
    most_taps: ClassVar[int] = MOST_TAPS

    def __post_init__(self) -> None:
        check_limit(math.prod(self.sizes), self.most_taps, "a window has {} taps")
        numbers = (*self.strides, *self.dilations, *self.before, *self.after)
        farthest = max((abs(n) for n in numbers if isinstance(n, int)), default=0)
        check_limit(farthest, MOST_ELEMENTS, "a window has a stride, a dilation or a pad of {}")

    @property
    def taps(self) -> list[Sizes]:
        """The positions within the window."""
        return list(itertools.product(*map(range, self.sizes)))

    @property
    def numbers(self) -> tuple[Sizes, Sizes, Sizes]:
        """The sizes, the dilations and the strides."""
        return self.sizes, self.dilations, self.strides

    @property
    def margins(self) -> dict[str, Shape]:
        """The attributes of the `pad` op that writes this window's padding into a tensor."""
        return {"before": (0, *self.before, 0), "after": (0, *self.after, 0)}

    def unpadded(self) -> Window:
        """Returns the same window for a tensor that already includes the padding."""
        zeros = (0,) * len(self.sizes)
        return replace(self, before=zeros, after=zeros)

    def spare(self, spatial: Shape) -> Shape:
        """Returns how far the window can move along each padded axis."""
        axes = zip(spatial, self.before, self.after, self.sizes, self.dilations, strict=True)
        return tuple(n + low + high - (k - 1) * d - 1 for n, low, high, k, d in axes)

    def source(self, position: Shape, tap: Shape) -> Shape:
        """Returns the input position that a tap reads. Leading axes may be given alone."""
        axes = zip(position, tap, self.strides, self.dilations, self.before, strict=False)
        return tuple(p * stride + t * dilation - low for p, t, stride, dilation, low in axes)

    def output(self, spatial: Shape) -> Shape:
        return tuple(n // s + 1 for n, s in zip(self.spare(spatial), self.strides, strict=True))


class WideWindow(Window):
    """A pool's window with more taps than a primitive takes. It may far exceed its input."""

    most_taps = MOST_ELEMENTS


def tap_views(out: Sizes, x: Array, window: Any, fill: float) -> Iterator[Array]:
    """Yields, for each tap of the window, what it reads at every output position."""
    margins = [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)]
    padded = np.pad(widened(x), margins, constant_values=fill)
    for tap in window.taps:
        starts = (0, *(t * d for t, d in zip(tap, window.dilations, strict=True)), 0)
        shape = (*out[:-1], x.shape[-1])
        yield slice_array(shape, padded, starts=starts, steps=(1, *window.strides, 1), shape=shape)


def conv_rule(x: Node, w: Node, *, window: Window, groups: int, **hints: int) -> Typed:
    """`x` is [batch, spatial..., channels]; `w` is [taps * channels of a group, filters]."""
    fits = w.rank == 2 and w.shape[0] * groups == product(window.sizes) * x.shape[-1]
    check(fits and w.shape[1] % groups == 0, f"{w} does not fit {x} in {groups} groups")
    return product_dtype(x, w), (x.shape[0], *window.output(x.shape[1:-1]), w.shape[1])


def convolve(out: Sizes, x: Array, w: Array, *, window: Window, groups: int, **hints: int) -> Array:
    depth, filters, pixels = x.shape[-1] // groups, out[-1] // groups, int(np.prod(out[:-1]))
    weights = w.astype(np.float64).reshape(len(window.taps), depth, groups, filters)
    result = np.zeros((groups, pixels, filters))
    for seen, weight in zip(tap_views(out, x, window, 0), weights, strict=True):
        result += seen.reshape(pixels, groups, depth).swapaxes(0, 1) @ weight.swapaxes(0, 1)
    return as_sums(result.swapaxes(0, 1).reshape(out), x)


def has_narrow_groups(filters: Dim, groups: int) -> bool:
    """Tells whether a convolution's groups have so few filters that narrow numbers gain nothing."""
    return groups > 1 and isinstance(filters, int) and filters <= _FEW_FILTERS * groups


def is_stencil(node: Node) -> bool:
    """Tells whether the node is a pool or a depthwise convolution, which never mix channels."""
    if node.op != "conv":
        return node.op == "pool"
    return bool(1 != node.attrs["groups"] == node.inputs[0].shape[-1] == node.shape[-1])


def _pool_rule(x: Node, *, kind: str, window: Window) -> Typed:
    check(x.dtype == FLOAT32, "pooling is a float32 primitive")
    return x.dtype, (x.shape[0], *window.output(x.shape[1:-1]), x.shape[-1])


def _pool(out: Sizes, x: Array, *, kind: str, window: Window) -> Array:
    step = ELEMENTWISE[REDUCTIONS[kind]].reference
    return functools.reduce(step, tap_views(out, x, window, identity_of(kind, x.dtype)))


def _conv_planes_rule(x: Node, w: Node, *, window: Window, groups: int) -> Typed:
    """`x` is [batch, channels, spatial...]; `w` is [filters, channels of a group, taps]."""
    fits = (w.shape[1] * groups, w.shape[2]) == (x.shape[1], math.prod(window.sizes))
    check(fits and x.dtype == w.dtype == FLOAT32, f"{w} does not fit {x} in {groups} groups")
    return x.dtype, (x.shape[0], w.shape[0], *window.output(x.shape[2:]))


def _pool_planes_rule(x: Node, *, kind: str, window: Window) -> Typed:
    check(x.dtype == FLOAT32, "pooling is a float32 primitive")
    return x.dtype, (*x.shape[:2], *window.output(x.shape[2:]))


def _on_planes(meaning: Callable[..., Array]) -> Callable[..., Array]:
    """Returns the channels-first form of a channels-last op's meaning."""

    def transposed(out: Sizes, x: Array, *weights: Array, **attrs: Any) -> Array:
        matrices = (w.T.reshape(-1, len(w)) for w in weights)
        y = meaning((out[0], *out[2:], out[1]), np.moveaxis(x, 1, -1), *matrices, **attrs)
        return np.moveaxis(y, -1, 1)

    return transposed


OPS = [
    Op("conv", Kind.STRUCTURED, conv_rule, convolve, dense_operands=(0,), is_product=True),
    Op("pool", Kind.STRUCTURED, _pool_rule, _pool, dense_operands=(0,)),
    Op(
        "conv_planes", Kind.STRUCTURED, _conv_planes_rule, _on_planes(convolve), dense_operands=(0,)
    ),
    Op("pool_planes", Kind.STRUCTURED, _pool_planes_rule, _on_planes(_pool), dense_operands=(0,)),
]
