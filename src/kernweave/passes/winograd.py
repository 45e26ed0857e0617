"""Winograd's algorithm: a 3x3 convolution as a batch of products with fewer multiplications.

Its rounding errors spread over a whole tile, so an output that should be exactly zero is not. A
convolution stays direct where that could show: if its result is compared, rounded or divided by, or
if its weights are a fixed filter.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from kernweave.contract.symbolic import ceil_div, estimate
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.dtypes import INT16, bits_of
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.ops.windows import Window
from kernweave.ir.ops.winograd import Matrix
from kernweave.machine.target import Target
from kernweave.passes.fixed_filters import has_fixed_filters
from kernweave.passes.precision.coded import Coded, thinned
from kernweave.passes.precision.rounding import scaled_columns
from kernweave.passes.sensitivity import SENSITIVE, OutputUses, find_uses

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
# In multiply-adds of equal time: one weight from memory, and one element through a transform.
_WEIGHT_COST, _TRANSFORM_COST = 17, 45
_FEWEST_CHANNELS = 16
# The weights may grow by this part of their size, or by so many bytes.
_GROWTH_SHARE, _FREE_GROWTH = 7, 256 << 20


@dataclass(frozen=True)
class _Transforms:
    data: Matrix
    filter: Matrix
    result: Matrix


def _transforms(side: int) -> _Transforms:
    """Returns the matrices for output tiles of this side.

    They are those of Toom-Cook interpolation, transposed. All the fractions go into the filter's
    matrix, which is applied while compiling.
    """
    points = np.array(_POINTS[side], float)
    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    data = [*(np.append(row, 0) for row in others), polynomial.polyfromroots(points)]
    scales = np.array([polynomial.polyval(p, row) for p, row in zip(points, others, strict=True)])
    filter = [*(polynomial.polyvander(points, 2) / scales[:, None]), np.eye(3)[-1]]
    result = np.array([*polynomial.polyvander(points, side - 1), np.eye(side)[-1]]).T
    return _Transforms(
        *(tuple(tuple(map(float, row)) for row in m) for m in (data, filter, result))
    )


def _savings(node: Node, target: Target) -> dict[int, int]:
    """Returns each tile side that is predicted to beat the direct convolution, with the saving."""
    window, (x, w) = node.attrs["window"], node.inputs
    plain = window.sizes == (3, 3) and window.strides == window.dilations == (1, 1)
    if not plain or node.attrs["groups"] != 1 or not w.static or node.static:
        return {}
    images, high, wide, filters = map(estimate, node.shape)
    channels = estimate(x.shape[-1])
    if node.dtype != FLOAT32 or min(channels, filters) < _FEWEST_CHANNELS:
        return {}

    def cost(side: int) -> int:
        tiles = images * -(-high // side) * -(-wide // side)
        products = channels * filters * max(tiles, _WEIGHT_COST)
        return (side + 2) ** 2 * (products + _TRANSFORM_COST * tiles * (channels + filters) // 2)

    dot = target.micro_kernel(x.dtype).dot
    direct = 9 * channels * filters * max(images * high * wide, _WEIGHT_COST) // dot
    return {side: direct - cost(side) for side in _POINTS if cost(side) < 0.85 * direct}


def _bits(w: Node) -> int:
    return bits_of(w.inputs[0].dtype if w.op == "widen" else w.dtype)


def _bytes(w: Node) -> int:
    return estimate(w.size) * _bits(w) // 8


def _choose_sides(graph: Graph, target: Target, outputs: OutputUses) -> dict[Node, int]:
    """Picks the convolutions to rewrite, and a tile side for each.

    Transformed weights are larger, and their growth has a budget. The layers that save the most
    time for each added byte come first.
    """
    layers = [x for x in graph.nodes if x.op in ("conv", "matmul") and not x.static]
    weights = {x.inputs[1] for x in layers if x.inputs[1].static}
    share, spent = sum(map(_bytes, weights)) // _GROWTH_SHARE, 0
    savings = {node: _savings(node, target) for node in layers if node.op == "conv"}

    def growth(node: Node, side: int | None) -> int:
        w = node.inputs[1]
        itemsize = 4 if _bits(w) == 32 else 2
        return estimate(w.size) // 9 * (side + 2) ** 2 * itemsize - _bytes(w) if side else 0

    options = [(node, side) for node, by_side in savings.items() for side in by_side]
    sides: dict[Node, int] = {}
    is_fixed = cache(has_fixed_filters)
    uses = find_uses(graph, outputs, is_fixed) if options else {}
    for node, side in sorted(options, key=lambda x: growth(*x) / savings[x[0]][x[1]]):
        # Whoever asks for 8-bit weights wants even a small model to stay small.
        budget = max(share, _FREE_GROWTH) if _bits(node.inputs[1]) >= 16 else share
        added = growth(node, side) - growth(node, sides.get(node))
        better = node not in sides or savings[node][side] > savings[node][sides[node]]
        if better and spent + added <= budget and not (uses[node] & SENSITIVE or is_fixed(node)):
            sides[node], spent = side, spent + added
    return sides


def use_winograd(graph: Graph, target: Target, outputs: OutputUses | None = None) -> Graph:
    """Rewrites the 3x3 convolutions that gain from it.

    If the graph is a segment, `outputs` says what later segments do with its outputs.
    """
    sides = _choose_sides(graph, target, outputs or {})

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if (side := sides.get(node)) is None:
            return None
        x, w = (new[operand] for operand in node.inputs)
        window, matrices = node.attrs["window"], _transforms(side)
        spatial, points = node.shape[1:3], (side + 2) ** 2
        sizes = zip(window.after, spatial, strict=True)
        after = tuple(pad + ceil_div(n, side) * side - n for pad, n in sizes)
        patches = Window((side + 2,) * 2, (side,) * 2, (1, 1), window.before, after)
        tiles = b.emit("to_tiles", x, window=patches, matrix=matrices.data)
        *grid, _, channels = tiles.shape

        mixer = b.constant(np.kron(matrices.filter, matrices.filter), FLOAT32)
        filters = b.emit("matmul", mixer, b.reshape(w, (9, w.size // 9)))
        filters = b.reshape(filters, (points, channels, w.shape[1]))
        rows = b.reshape(tiles, (grid[0] * grid[1] * grid[2], points, channels))
        # Narrow weights become 16-bit integers: the transforms would magnify a float's rounding.
        coded = Coded(filters) if _bits(w) == 32 else scaled_columns(b, filters, INT16)
        products = b.emit("matmul", b.transpose(rows, [1, 0, 2]), coded.codes)
        if coded.scale:
            products = b.apply("mul", products, thinned(b, coded.scale, -2))
        # The copy makes the product store each tile's points next to each other.
        products = b.emit(
            "copy", b.reshape(b.transpose(products, [1, 0, 2]), (*grid, points, w.shape[1]))
        )
        return b.emit("from_tiles", products, x, w, window=window, matrix=matrices.result)

    return rewrite(graph, rule) if sides else graph
