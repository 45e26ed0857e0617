"""Transposed convolution, as ordinary convolutions that multiply no inserted zero.

Along an axis, output `q * stride + phase` is a convolution of the input at `q` with those taps that
land on the phase. Phases that read the same inputs are extra filters of one convolution: all of
them, if the stride divides the kernel. Interleaving the phases is a view, or folds into the store.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, Shape, ceil_div, maximum, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.windows import channels_first, channels_last, check_weights, group_share
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_TAPS, MOST_WRITTEN_OUT, check_limit


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same inputs."""

    lags: tuple[int, ...]  # how far each input lies behind `q`, farthest first
    taps: list[list[int]]  # for each phase, the kernel's tap that goes with each lag


def _phases(size: int, stride: int, dilation: int, together: bool) -> list[_Phases]:
    """Groups one axis's phases. With `together`, neighbours that read the same inputs share one."""

    def lags(taps: list[int]) -> tuple[int, ...]:
        return tuple(tap * dilation // stride for tap in taps)

    check_limit(stride, MOST_TAPS, "it has a stride of {}")
    landing: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(size)):
        landing[tap * dilation % stride].append(tap)
    if not together:
        return [_Phases(lags(taps), [taps]) for taps in landing]
    return [_Phases(key, list(run)) for key, run in itertools.groupby(landing, lags)]


def _convolve_phases(
    b: Builder, x: Node, w: Node, groups: int, phases: Sequence[_Phases], first: Shape, count: Shape
) -> Node:
    """Computes one group of phases along each axis, by a single convolution.

    Returns [batch, q, phase, q, phase, ..., filters], for `count` values of each `q` from `first`.
    """
    axes, widths = range(len(phases)), [len(p.taps) for p in phases]
    filters = w.shape[1]
    shape = (x.shape[0], *itertools.chain(*zip(count, widths, strict=True)), groups * filters)
    if not all(p.lags for p in phases):
        return b.broadcast(b.constant(0, x.dtype), shape)
    # Each phase's taps become the filters of one matrix.
    w = b.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    for axis in reversed(axes):
        w = b.emit("gather", w, b.constant(phases[axis].taps), axis=3 + axis)
    w = b.transpose(w, [*(4 + 2 * a for a in axes), 1, 0, *(3 + 2 * a for a in axes), 2])
    columns = groups * math.prod(widths) * filters
    matrix = b.reshape(w, (product(w.shape[: 1 + len(axes)]), columns))

    before = [p.lags[0] - q for p, q in zip(phases, first, strict=True)]
    after = [first[a] + count[a] - phases[a].lags[-1] - x.shape[1 + a] for a in axes]
    window = Window(
        tuple(len(p.lags) for p in phases),
        (1,) * len(phases),
        tuple(p.lags[0] - p.lags[1] if len(p.lags) > 1 else 1 for p in phases),
        tuple(maximum(pad, 0) for pad in before),
        tuple(maximum(pad, 0) for pad in after),
    )
    y = b.emit("conv", x, matrix, window=window, groups=groups)
    for axis in axes:
        y = b.narrow(y, 1 + axis, maximum(-before[axis], 0), count[axis])
    # Each axis of phases moves from among the filters to just after its own `q`.
    y = b.reshape(y, (x.shape[0], *count, groups, *widths, filters))
    pairs = itertools.chain(*((1 + a, 2 + len(axes) + a) for a in axes))
    return b.reshape(b.transpose(y, [0, *pairs, 1 + len(axes), y.rank - 1]), shape)


def _checked_channels(b: Builder, x: Node, w: Node, window: Window, groups: int) -> Dim:
    """Checks that the weights fit the data, and returns the number of input channels."""
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"{x.dtype} data")
    check_weights(w)
    check(w.dtype == x.dtype and w.shape[2:] == window.sizes, f"{w} does not fit {x}")
    channels = b.agree([x.shape[1], w.shape[0]], f"{w} does not fit the channels of {x}")
    return group_share(b, channels, groups, w) * groups


def transposed_convolution(
    b: Builder, x: Node, w: Node, bias: Node | None, window: Window, groups: int
) -> Node:
    """Returns the transposed convolution of `x`, which is [batch, channels, spatial...].

    `w` is [channels, filters of a group, taps...]. The window's pads are cut off the result. A
    negative pad, such as an output padding, extends the result instead.
    """
    channels = _checked_channels(b, x, w, window, groups)
    x = channels_last(b, b.conform(x, (x.shape[0], channels, *x.shape[2:])))
    w = b.conform(w, (channels, *w.shape[1:]))
    sizes = transposed_sizes(x.shape[1:-1], window)
    for size in sizes:
        b.require(size, ">=", 0, "the pads remove more than the result has")
    # Only the values of `q` whose outputs survive the cut are computed.
    spans = list(zip(window.before, sizes, window.strides, strict=True))
    first = tuple(low // stride for low, _, stride in spans)
    count = tuple(ceil_div(low + size, stride) - low // stride for low, size, stride in spans)
    # With one filter for each channel, a phase by itself suits the depthwise kernel.
    together = groups == 1 or (groups, w.shape[1]) != (channels, 1)
    axes = zip(window.sizes, window.strides, window.dilations, strict=True)
    choices = [_phases(*axis, together) for axis in axes]
    check_limit(math.prod(map(len, choices)), MOST_WRITTEN_OUT, "its strides make {} phases")

    def joined(chosen: list[_Phases]) -> Node:
        """Concatenates all the groups of phases along the axes for which none is chosen yet."""
        if len(chosen) == len(choices):
            return _convolve_phases(b, x, w, groups, chosen, first, count)
        parts = [joined([*chosen, phases]) for phases in choices[len(chosen)]]
        return b.concat(parts, 2 + 2 * len(chosen))

    whole = [product(pair) for pair in zip(count, window.strides, strict=True)]
    y = b.reshape(joined([]), (x.shape[0], *whole, groups * w.shape[1]))
    if bias is not None:  # added before the slice, so that it fuses into the convolution
        y = b.apply("add", y, b.reshape(bias, y.shape[-1:]))
    starts = (0, *(low % stride for low, _, stride in spans), 0)
    shape = (y.shape[0], *sizes, y.shape[-1])
    y = b.emit("slice", y, starts=starts, steps=(1,) * y.rank, shape=shape)
    return channels_first(b, y)


def transposed_sizes(spatial: Shape, window: Window) -> list[Dim]:
    """Returns the smallest input sizes for which a convolution's output is `spatial`."""
    axes = zip(spatial, window.strides, window.spare((0,) * len(spatial)), strict=True)
    return [(size - 1) * stride - spare for size, stride, spare in axes]
