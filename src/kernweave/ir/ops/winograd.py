"""The transforms before and after the products of a Winograd convolution."""

from __future__ import annotations

from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.symbolic import Dim
from kernweave.ir.dtypes import BFLOAT16, INT8, INT16, UINT8
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, widened
from kernweave.ir.ops.windows import Window, conv_rule, convolve
from kernweave.support.errors import check

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


def tile_pixel(tile: Dim, place: Dim, side: int, dilation: int) -> Dim:
    """Returns where one place of a tile lies along an axis whose tiles advance by `side` places.

    With a dilation, a tile's places lie that far apart, and that many tiles are interleaved.
    """
    return (tile // dilation * side + place) * dilation + tile % dilation


def along_each_axis(matrix: Matrix, rank: int) -> Array:
    """Returns the matrix that transforms a flattened patch of this rank."""
    return reduce(np.kron, [np.array(matrix)] * rank)


def _pixels(tiles: int, places: int, side: int, dilation: int) -> Array:
    """Returns the pixel of each [tile, place] along an axis."""
    rows = [[tile_pixel(n, i, side, dilation) for i in range(places)] for n in range(tiles)]
    return np.array(rows, np.int64).reshape(tiles, places)


def _to_tiles_rule(x: Node, *, window: Window, matrix: Matrix) -> Typed:
    """Multiplies each patch of an image or a signal by the matrix along each axis, and flattens it.

    The window's strides are the sides of the tiles, as in `tile_pixel`. Integers give int16.
    """
    check(x.dtype in (FLOAT32, BFLOAT16, INT8, UINT8, INT16), f"cannot transform {x}")
    check(window.sizes == (len(matrix[0]),) * (x.rank - 2), "the matrix does not fit")
    axes = zip(window.spare(x.shape[1:-1]), window.strides, window.dilations, strict=True)
    grid = ((spare // (side * dilation) + 1) * dilation for spare, side, dilation in axes)
    dtype = INT16 if x.dtype.kind in "iu" else FLOAT32
    return dtype, (x.shape[0], *grid, len(matrix) ** (x.rank - 2), x.shape[-1])


def _to_tiles(out: Sizes, x: Array, *, window: Any, matrix: Matrix) -> Array:
    rank = x.ndim - 2
    patches = np.pad(widened(x), [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)])
    for axis in range(rank):
        steps = window.sizes[axis], window.strides[axis], window.dilations[axis]
        patches = np.take(patches, _pixels(out[1 + axis], *steps), 1 + axis)
        patches = np.moveaxis(patches, 2 + axis, -2)
    return np.asarray(along_each_axis(matrix, rank) @ patches.reshape(out))


def _from_tiles_rule(tiles: Node, x: Node, w: Node, *, window: Window, matrix: Matrix) -> Typed:
    """Transforms flattened patches in the same way, lays them side by side and crops them.

    The transforms smear an infinity or NaN over its whole tile. So wherever the result is not
    finite, it is taken from the plain convolution of `x` with `w` instead. Integers wrap around.
    """
    points = len(matrix[0]) ** (x.rank - 2)
    check(tiles.shape[-2:] == (points, w.shape[1]), "the matrix does not fit")
    return conv_rule(x, w, window=window, groups=1)


def _from_tiles(
    out: Sizes, tiles: Array, x: Array, w: Array, *, window: Window, matrix: Matrix
) -> Array:
    rank, side = x.ndim - 2, len(matrix)
    image = along_each_axis(matrix, rank) @ tiles
    image = image.reshape(*tiles.shape[:-2], *(side,) * rank, out[-1])
    for axis, dilation in enumerate(window.dilations, 1):
        image = np.moveaxis(image, rank + 1, axis + 1)
        count, before, after = image.shape[axis], image.shape[:axis], image.shape[axis + 2 :]
        order = np.argsort(_pixels(count, side, side, dilation), None)[: out[axis]]
        image = np.take(image.reshape(*before, count * side, *after), order, axis)
    if tiles.dtype.kind == "i":
        return np.asarray(image, np.int64)
    return np.where(np.isfinite(image), image, convolve(out, x, w, window=window, groups=1))


OPS = [
    Op("to_tiles", Kind.STRUCTURED, _to_tiles_rule, _to_tiles, dense_operands=(0,)),
    Op("from_tiles", Kind.STRUCTURED, _from_tiles_rule, _from_tiles, dense_operands=(1,)),
]
