"""Winograd's algorithm: a convolution as a batch of products with fewer multiplications.

It applies to the 3x3 filters of images, and to the filters of signals, which have one axis and may
be long. A long filter is cut into pieces of four taps. The tiles advance by four places too, so
each piece reads the transformed tile after the one that the piece before it reads. The products
are therefore themselves a convolution over the tiles, with one tap for each piece.

Its rounding errors spread over a whole tile, so an output that should be exactly zero is not. A
convolution stays direct where that could show: if its result is compared, rounded or divided by, or
if its weights are a fixed filter. A convolution of integers has no such errors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

from kernweave.contract.symbolic import Dim, ceil_div, estimate, product
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.dtypes import INT16, INT32, bits_of
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.op import Sizes
from kernweave.ir.ops.windows import Window
from kernweave.ir.ops.winograd import along_each_axis
from kernweave.machine.target import Target
from kernweave.passes.choices import Choose, by_default
from kernweave.passes.fixed_filters import has_fixed_filters
from kernweave.passes.precision.coded import Coded, thinned
from kernweave.passes.precision.headroom import Fit
from kernweave.passes.precision.rounding import scaled_columns
from kernweave.passes.sensitivity import SENSITIVE, OutputUses, find_uses
from kernweave.passes.winograd_integers import exact_tilings, true_sums
from kernweave.passes.winograd_tilings import Tiling, may_use_winograd, tilings_of, transforms_of

# In multiply-adds of equal time: one weight from memory, and one element through a transform. The
# latter is by the number of axes. A signal is often far longer than any cache.
_WEIGHT_COST, _TRANSFORM_COSTS = 17, {1: 100, 2: 45}
# Past so many bytes, one image's tiles and products leave the caches, and a transform costs more.
_CACHED_BYTES, _UNCACHED_TRANSFORM_COST = 8 << 20, 95
_SHORT_ROW = 128  # The processor does not prefetch scattered rows of up to so many channels.
# The weights may grow by this part of their size, or by so many bytes.
_GROWTH_SHARE, _FREE_GROWTH = 7, 256 << 20
_INTEGER_GROWTH_SHARE = 2  # Bytes become 16-bit numbers, so a seventh would cover hardly a layer.


def _tiles_along(node: Node, side: int) -> list[Dim]:
    """Returns the number of tiles that cover each axis of a convolution's result."""
    axes = zip(node.shape[1:-1], node.attrs["window"].dilations, strict=True)
    return [ceil_div(size, side * dilation) * dilation for size, dilation in axes]


def _is_uncached(node: Node, tiling: Tiling) -> bool:
    """Whether the convolution is of images so large that their tiles come from memory."""
    if node.rank != 4:
        return False
    tiles = product(_tiles_along(node, tiling.side))
    channels = node.inputs[0].shape[-1] + node.shape[-1]
    return 4 * tiling.points**2 * estimate(tiles * channels) > _CACHED_BYTES


def _is_candidate(node: Node) -> bool:
    return may_use_winograd(node) and node.inputs[1].static and not node.static


def _savings(node: Node, target: Target) -> dict[Tiling, int]:
    """Returns each tiling that is predicted to beat the direct convolution, with the saving."""
    window, (x, w) = node.attrs["window"], node.inputs
    if not _is_candidate(node):
        return {}
    images, *spatial, filters = map(estimate, node.shape)
    channels = estimate(x.shape[-1])

    is_whole, tilings = node.dtype == INT32, tilings_of(window)
    if is_whole and target.byte_kernel and target.byte_kernel.is_fused:
        return {}  # Bytes multiply at twice the speed of the transformed numbers there.
    multiplied, weight_cost = (INT16, _WEIGHT_COST / 2) if is_whole else (FLOAT32, _WEIGHT_COST)

    def cost(tiling: Tiling) -> int:
        tiles = images * math.prod(map(estimate, _tiles_along(node, tiling.side)))
        speed = target.speed(multiplied, tiles, tiling.pieces * channels, filters)
        products = tiling.pieces * channels * filters * max(tiles / speed, weight_cost)
        is_uncached = _is_uncached(node, tiling)
        each = _UNCACHED_TRANSFORM_COST if is_uncached else _TRANSFORM_COSTS[len(spatial)]
        transforms = each * tiles * (channels + filters) // (4 if is_whole else 2)
        return int(tiling.points ** len(spatial) * (products + transforms))

    pixels = max(images * math.prod(spatial), _WEIGHT_COST)
    if (fit := Fit.of(node.attrs)).headroom:
        direct_speed = fit.speed(estimate(w.shape[0]), filters)
    else:
        direct_speed = target.speed(x.dtype, pixels, estimate(w.shape[0]), filters)
    direct = int(estimate(w.size) * pixels // direct_speed)
    tilings = [tiling for tiling in tilings if cost(tiling) < 0.85 * direct]
    return {x: direct - cost(x) for x in (exact_tilings(node, tilings) if is_whole else tilings)}


def _bits(w: Node) -> int:
    return bits_of(w.inputs[0].dtype if w.op == "widen" else w.dtype)


def _bytes(w: Node) -> int:
    return estimate(w.size) * _bits(w) // 8


def _choose_tilings(
    graph: Graph, target: Target, outputs: OutputUses, choose: Choose
) -> dict[Node, Tiling]:
    """Picks the convolutions to rewrite, and a tiling for each.

    Transformed weights are larger, and their growth has a budget. The layers that save the most
    time for each added byte come first.
    """
    layers = [x for x in graph.nodes if x.op in ("conv", "matmul") and not x.static]
    weights = {x.inputs[1] for x in layers if x.inputs[1].static}
    size, spent = sum(map(_bytes, weights)), 0
    savings = {node: _savings(node, target) for node in layers if node.op == "conv"}

    def growth(node: Node, tiling: Tiling | None) -> int:
        if tiling is None:
            return 0
        w, sizes = node.inputs[1], node.attrs["window"].sizes
        for_each_tap = estimate(w.size) // math.prod(sizes) * (4 if _bits(w) == 32 else 2)
        return int(for_each_tap * tiling.pieces * tiling.points ** len(sizes) - _bytes(w))

    options = [(node, tiling) for node, by_tiling in savings.items() for tiling in by_tiling]
    tilings: dict[Node, Tiling] = {}
    is_fixed = cache(has_fixed_filters)
    uses = cache(lambda: find_uses(graph, outputs, is_fixed))

    def may_round(node: Node) -> bool:
        return not (uses()[node] & SENSITIVE or is_fixed(node))

    def legal_sides(node: Node) -> Iterator[int]:
        """Yields 0 for a direct convolution, and the other ways. Integers keep their default."""
        if node.dtype != INT32 and may_round(node):
            yield from (0, *(x.side for x in tilings_of(node.attrs["window"])))

    for node, tiling in sorted(options, key=lambda x: growth(*x) / savings[x[0]][x[1]]):
        # Whoever asks for 8-bit weights wants even a small model to stay small.
        budget = size // (_INTEGER_GROWTH_SHARE if node.dtype == INT32 else _GROWTH_SHARE)
        budget = max(budget, _FREE_GROWTH) if _bits(node.inputs[1]) >= 16 else budget
        added = growth(node, tiling) - growth(node, tilings.get(node))
        better = node not in tilings or savings[node][tiling] > savings[node][tilings[node]]
        fits = better and spent + added <= budget
        if fits and (node.dtype == INT32 or may_round(node)):
            tilings[node], spent = tiling, spent + added
    chosen = {}
    for node in filter(_is_candidate, layers):
        default = tilings[node].side if node in tilings else 0
        side = choose("winograd", default, legal_sides(node), node)
        if side:
            chosen[node] = next(x for x in tilings_of(node.attrs["window"]) if x.side == side)
    return chosen


def _products(
    b: Builder, tiles: Node, filters: Node, is_narrow: bool, steps: Sizes, gathers: bool
) -> Node:
    """Multiplies the tiles by transformed filters, which are [pieces, points, channels, filters].

    Neighbouring pieces of a signal's filter read tiles that lie `steps` apart. With `gathers`, the
    rows of each product are stored together, so that they stream in from memory.
    """
    (*grid, points, channels), (pieces, *_, columns) = tiles.shape, filters.shape
    if pieces == 1:
        filters = b.reshape(filters, filters.shape[1:])
    else:
        filters = b.transpose(filters, [0, 2, 1, 3])
        filters = b.reshape(filters, (pieces * channels, points * columns))
    # Narrow weights become 16-bit integers: the transforms would magnify a float's rounding.
    coded = scaled_columns(b, filters, INT16) if is_narrow else Coded(filters)
    if pieces == 1:
        rows = b.transpose(b.reshape(tiles, (product(grid), points, channels)), [1, 0, 2])
        products = b.emit("matmul", b.emit("copy", rows) if gathers else rows, coded.codes)
    else:
        window = Window((estimate(pieces),), (1,), steps, (0,), (0,))
        rows = b.reshape(tiles, (*grid, points * channels))
        products = b.emit("conv", rows, coded.codes, window=window, groups=points)
    if coded.scale:
        products = b.apply("mul", products, thinned(b, coded.scale, -2))
    if pieces != 1:
        return b.reshape(products, (*products.shape[:-1], points, columns))
    # The copy makes the product store each tile's points next to each other.
    return b.emit("copy", b.reshape(b.transpose(products, [1, 0, 2]), (*grid, points, columns)))


def _tiled(b: Builder, node: Node, x: Node, w: Node, tiling: Tiling) -> Node:
    window, rank, is_whole = node.attrs["window"], node.rank - 2, node.dtype == INT32
    matrices = transforms_of(tiling, is_whole)
    side, taps, pieces = tiling
    axes = zip(_tiles_along(node, side), node.shape[1:-1], window.sizes, strict=True)
    # The padding grows to fill the last tile, and the last piece of the filter.
    after = tuple(
        pad + tiles * side - size + (pieces * taps - length) * dilation
        for (tiles, size, length), pad, dilation in zip(
            axes, window.after, window.dilations, strict=True
        )
    )
    patches = Window(
        (tiling.points,) * rank, (side,) * rank, window.dilations, window.before, after
    )
    tiles = b.emit("to_tiles", x, window=patches, matrix=matrices.data)

    mixer = b.constant(along_each_axis(matrices.filter, rank), FLOAT32)
    for_each_tap = w.size // math.prod(window.sizes)
    by_tap = b.reshape(w, (math.prod(window.sizes), for_each_tap))
    if pieces * taps**rank != by_tap.shape[0]:
        by_tap = pad_axis(b, by_tap, 0, taps)
    by_tap = b.transpose(b.reshape(by_tap, (pieces, taps**rank, for_each_tap)), [1, 0, 2])
    filters = b.emit("matmul", mixer, b.reshape(by_tap, (taps**rank, pieces * for_each_tap)))
    filters = b.transpose(b.reshape(filters, (mixer.shape[0], pieces, for_each_tap)), [1, 0, 2])
    filters = b.reshape(filters, (pieces, *tiles.shape[-2:], w.shape[1]))
    gathers = _is_uncached(node, tiling) and estimate(x.shape[-1]) <= _SHORT_ROW
    filters, is_narrow = b.cast(filters, tiles.dtype), _bits(w) != 32 and not is_whole
    products = _products(b, tiles, filters, is_narrow, window.dilations, gathers)
    results = b.emit("from_tiles", products, x, w, window=window, matrix=matrices.result)
    return true_sums(b, results, tiling) if is_whole else results


def use_winograd(
    graph: Graph, target: Target, outputs: OutputUses | None = None, choose: Choose = by_default
) -> Graph:
    """Rewrites the convolutions that gain from it.

    If the graph is a segment, `outputs` says what later segments do with its outputs.
    """
    tilings = _choose_tilings(graph, target, outputs or {}, choose)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in tilings:
            return None
        return _tiled(b, node, new[node.inputs[0]], new[node.inputs[1]], tilings[node])

    return rewrite(graph, rule) if tilings else graph
