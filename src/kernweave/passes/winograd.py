"""Winograd's algorithm: a 3x3 convolution as a batch of products with fewer multiplications."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.narrow import INT16
from kernweave.ir.ops import Matrix, Window
from kernweave.passes.coded import Coded, thinned
from kernweave.passes.precision import scaled_columns
from kernweave.symbolic import ceil_div, estimate

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
# In multiply-adds of equal time: one weight from memory, and one element through a transform.
_WEIGHT_COST, _TRANSFORM_COST = 17, 45
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class _Transforms:
    data: Matrix
    filter: Matrix
    result: Matrix


def _transforms(side: int) -> _Transforms:
    """Toom-Cook interpolation, transposed. The fractions all go into the filter's matrix."""
    points = np.array(_POINTS[side], float)
    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    data = [*(np.append(row, 0) for row in others), polynomial.polyfromroots(points)]
    scales = np.array([polynomial.polyval(p, row) for p, row in zip(points, others, strict=True)])
    filter = [*(polynomial.polyvander(points, 2) / scales[:, None]), np.eye(3)[-1]]
    result = np.array([*polynomial.polyvander(points, side - 1), np.eye(side)[-1]]).T
    return _Transforms(
        *(tuple(tuple(map(float, row)) for row in m) for m in (data, filter, result))
    )


def _best_side(node: Node) -> int | None:
    """The tile size that is predicted to be fastest, if any beats the direct convolution."""
    window, (x, w) = node.attrs["window"], node.inputs
    plain = window.sizes == (3, 3) and window.strides == window.dilations == (1, 1)
    if not plain or node.attrs["groups"] != 1 or not w.static or node.static:
        return None
    if node.dtype != FLOAT32 or w.op == "widen" or w.dtype.itemsize < 2:
        return None  # the transformed weights would be many times the size of these
    images, high, wide, filters = map(estimate, node.shape)
    channels = estimate(x.shape[-1])
    if min(channels, filters) < _FEWEST_CHANNELS:
        return None

    def cost(side: int) -> int:
        tiles = images * -(-high // side) * -(-wide // side)
        products = channels * filters * max(tiles, _WEIGHT_COST)
        return (side + 2) ** 2 * (products + _TRANSFORM_COST * tiles * (channels + filters) // 2)

    side = min(_POINTS, key=cost)
    direct = 9 * channels * filters * max(images * high * wide, _WEIGHT_COST)
    return side if cost(side) < 0.85 * direct else None


def use_winograd(graph: Graph) -> Graph:
    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        side = _best_side(node) if node.op == "conv" else None
        if side is None:
            return None
        (x, w), window, matrices = (
            (new[x] for x in node.inputs),
            node.attrs["window"],
            _transforms(side),
        )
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
        # 16-bit weights stay 16-bit, as integers: the transforms would magnify a float's rounding.
        coded = Coded(filters) if w.dtype == FLOAT32 else scaled_columns(b, filters, INT16)
        products = b.emit("matmul", b.transpose(rows, [1, 0, 2]), coded.codes)
        if coded.scale:
            products = b.apply("mul", products, thinned(b, coded.scale, -2))
        # The copy makes the product store each tile's points next to each other.
        products = b.emit(
            "copy", b.reshape(b.transpose(products, [1, 0, 2]), (*grid, points, w.shape[1]))
        )
        return b.emit("from_tiles", products, x, w, window=window, matrix=matrices.result)

    return rewrite(graph, rule) if any(node.op == "conv" for node in graph.nodes) else graph
