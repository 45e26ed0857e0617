"""Runs convolutions and pools channels first, where a cost model favours that.

Channels last suits most layers, but it leaves lanes empty if a group has few filters, and a model's
inputs and outputs have to be transposed for it. Each layer has a cost in both layouts, and a tensor
costs a transposition if its producer and a reader differ. A minimum cut gives the cheapest choice
for the whole graph.

Costs are counted in multiply-adds at the processor's peak.
"""

from __future__ import annotations

import math
from collections import Counter

from kernweave.contract.symbolic import estimate, product
from kernweave.ir.builder import Builder, rewrite, unbroadcast
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops.windows import Window, is_stencil
from kernweave.ir.registry import is_view
from kernweave.lowerings.windows import channels_first, channels_last
from kernweave.machine.target import Target
from kernweave.passes.attention import LONGEST_PLAIN_SUM
from kernweave.passes.choices import Choose, by_default
from kernweave.passes.layout import sink_transposes, takes_any_layout
from kernweave.passes.min_cut import best_to_move
from kernweave.passes.operands import FEW_CHANNELS

_TRANSPOSING = 24  # one element
_STAGING, _FINISHING = 6, 6  # one element on its way into a channels-first kernel, and out of it
_ROW = 130  # starting one row of a channels-first kernel's input or output
_PRODUCT_RESULT, _PRODUCT_RUN = 8, 100  # a product's cost for a result, and for each tap of a pixel
_STENCIL_RESULT = 5
_CACHED_PLANES = 100  # From so many planes on, the pixels under a tile come from the L2 cache.
_MOST_STAGED = 1 << 12  # rows of the input under one row of the result
_FIRST, _LAST = "first", "last"


def _pointwise(rank: int) -> Window:
    ones, zeros = (1,) * rank, (0,) * rank
    return Window(ones, ones, ones, zeros, zeros)


def _is_pointwise(window: Window) -> bool:
    return window == _pointwise(len(window.sizes))


def _window_of(node: Node) -> Window:
    return node.attrs.get("window") or _pointwise(node.rank - 2)


def _can_move(node: Node) -> bool:
    """Tells whether the node is a layer that the channels-first kernel takes.

    A matmul of a batch of rows counts as a 1x1 convolution.
    """
    if node.op not in ("conv", "pool", "matmul") or node.static or node.rank < 3:
        return False
    if any(x.dtype != FLOAT32 or x.op == "widen" or x.size == 0 for x in node.inputs):
        return False
    window = _window_of(node)
    depth = math.prod(window.sizes)
    for w in node.inputs[1:]:
        if w.rank != 2 or not isinstance(w.size, int):
            return False
        depth = estimate(w.shape[0])
    reach = max(k * d + s for k, d, s in zip(*window.numbers, strict=True))
    return depth <= LONGEST_PLAIN_SUM and max(reach, depth // window.sizes[-1]) <= _MOST_STAGED


def _rounded_up(size: int, lanes: int) -> int:
    return -(-size // lanes) * lanes


def _saving(node: Node, lanes: int) -> int:
    """Predicts how much less a layer costs channels first. The result is often negative."""
    window, x = _window_of(node), node.inputs[0]
    images, *spatial, all_filters = (max(estimate(size), 1) for size in node.shape)
    groups = all_filters if node.op == "pool" else node.attrs.get("groups", 1)
    filters, channels = all_filters // groups, max(estimate(x.shape[-1]) // groups, 1)
    taps, pixels = math.prod(window.sizes), images * math.prod(spatial)
    depth = taps * channels

    if is_stencil(node):
        each_tap = 2.5 if node.attrs.get("kind") == "max" else 1.4
        last = _rounded_up(all_filters, lanes) * (each_tap * taps + _STENCIL_RESULT)
    else:
        width = _rounded_up(filters, lanes)
        last = groups * (width * (depth * (1.5 if width == lanes else 1) + _PRODUCT_RESULT))
        runs = taps // window.sizes[-1] if groups == 1 and channels < FEW_CHANNELS else taps
        last += groups * runs * _PRODUCT_RUN

    *_, down, across = (0, *((k - 1) * d // s for k, d, s in zip(*window.numbers, strict=True)))
    *_, height, width = (1, math.prod(spatial)) if _is_pointwise(window) else (1, *spatial)
    places = _rounded_up(height * (width + across), 3 * lanes) / (height * width)
    is_cached = channels * math.prod(window.strides) < _CACHED_PLANES
    sums = places * depth * (1.6 if not is_cached else 1.3 if filters < 3 else 1.15)
    copied = places * (1 + down / height) * math.prod(window.sizes[:-2] + window.strides[-2:])
    staging = copied * (_STAGING * min(window.strides[-1], 2) + _ROW / width / window.strides[-1])
    first = all_filters * (sums + _FINISHING + _ROW / width)
    first += groups * channels * staging * -(-filters // 64)
    return int(pixels * (last - first))


def _layout_in_memory(x: Node) -> str:
    """Returns the layout in which a view's last axis needs no transposition."""
    return _LAST if element_steps(x)[-1:] in ([], [0], [1]) else _FIRST


def _transposing_cost(x: Node) -> int:
    stored = unbroadcast(x)
    if stored.static or stored.rank < 3 or 1 in (stored.shape[-1], product(stored.shape[1:-1])):
        return 0
    return _TRANSPOSING * estimate(stored.size)


def _seen_through(x: Node, reader: Node) -> Node:
    """A concat reads any layout, even through views, as when it interleaves pixels."""
    base = base_of(x)
    return base if reader.op == "concat" and _layout_in_memory(x) == _LAST else x


def _layers_to_move(graph: Graph, target: Target) -> set[Node]:
    gains = {x: _saving(x, target.lanes) for x in graph.nodes if _can_move(x)}
    ties: Counter[tuple[Node, Node]] = Counter()
    decider = {x: x for x in gains}  # the layer whose layout each tensor follows

    def tie(layer: Node, other: Node | str, cost: int) -> None:
        if isinstance(other, str):
            gains[layer] += cost if other == _FIRST else -cost
        elif other is not layer:
            ties[layer, other] += cost

    def leave(x: Node) -> None:
        """Counts a read of `x` by something that takes it only as it is."""
        if (base := base_of(x)) in decider:
            tie(decider[base], _layout_in_memory(x), _transposing_cost(base))

    for node in graph.nodes if gains else ():
        operands = [_seen_through(x, node) for x in node.inputs]
        followed = [decider[x] for x in operands if x in decider]
        if followed and node not in gains and takes_any_layout(node, operands[0] in decider):
            decider[node] = followed[0]
            if node.op == "gather" and node.attrs["axis"] == node.rank - 2:
                tie(followed[0], _LAST, _transposing_cost(node))  # It would pick single pixels.
        for n, x in enumerate(() if is_view(node) else operands):
            is_followed = node in decider and (n == 0 or not (node in gains or node.op == "gather"))
            if not (is_followed and x in decider):
                leave(x)
            if is_followed and (cost := _transposing_cost(x)):
                tie(decider[node], decider.get(x) or _layout_in_memory(x), cost)
    for result in graph.results:
        leave(result)
    return best_to_move(gains, ties)


def _moved(b: Builder, node: Node, x: Node, *weights: Node) -> Node:
    x, window = channels_first(b, x), _window_of(node)
    if node.op == "pool":
        y = b.emit("pool_planes", x, **node.attrs)
    else:
        (w,), taps = weights, math.prod(window.sizes)
        w = b.transpose(b.reshape(w, (taps, w.shape[0] // taps, w.shape[1])), [2, 1, 0])
        if _is_pointwise(window):  # Its image may as well be one long row.
            x, window = b.reshape(x, (*x.shape[:2], product(x.shape[2:]))), _pointwise(1)
        y = b.emit("conv_planes", x, w, window=window, groups=node.attrs.get("groups", 1))
        y = b.reshape(y, (*y.shape[:2], *node.shape[1:-1]))
    return channels_last(b, y)


def use_channels_first(graph: Graph, target: Target, choose: Choose = by_default) -> Graph:
    """Moves the chosen layers, and the element-wise work after them, to channels first."""
    best = _layers_to_move(graph, target)
    # A lone matmul of a transformer is not worth the tuner's time.
    is_asked = any(x.op in ("conv", "pool") for x in graph.nodes)
    layers = (x for x in graph.nodes if x in best or (is_asked and _can_move(x)))
    moved = {x for x in layers if choose("channels_first", int(x in best), (0, 1), x)}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        return _moved(b, node, *(new[x] for x in node.inputs)) if node in moved else None

    if not moved:
        return graph
    return sink_transposes(rewrite(graph, rule), ("conv_planes", "pool_planes"))
