"""The transforms before and after the products of a Winograd convolution."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.ir.ops.windows import Window, conv_rule, convolve, tap_views
from kernweave.support.errors import check

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


def _to_tiles_rule(x: Node, *, window: Window, matrix: Matrix) -> Typed:
    """Each square patch P of an image becomes `matrix @ P @ matrix.T`, flattened."""
    check(x.dtype in (FLOAT32, BFLOAT16), f"cannot transform {x}")
    check(window.sizes == (len(matrix[0]),) * 2, "the matrix does not fit")
    return FLOAT32, (x.shape[0], *window.output(x.shape[1:-1]), len(matrix) ** 2, x.shape[-1])


def _to_tiles(out: Sizes, x: Array, *, window: Window, matrix: Matrix) -> Array:
    patches = np.stack(list(tap_views((*out[:-2], out[-1]), x, window, 0)), -2)
    return np.asarray(np.kron(matrix, matrix) @ patches)


def _from_tiles_rule(tiles: Node, x: Node, w: Node, *, window: Window, matrix: Matrix) -> Typed:
    """Transforms flattened patches in the same way, lays them side by side and crops them.

    The transforms smear an infinity or NaN over its whole tile. So wherever the result is not
    finite, it is taken from the plain convolution of `x` with `w` instead.
    """
    check(tiles.shape[3:] == (len(matrix[0]) ** 2, w.shape[1]), "the matrix does not fit")
    return conv_rule(x, w, window=window, groups=1)


def _from_tiles(
    out: Sizes, tiles: Array, x: Array, w: Array, *, window: Window, matrix: Matrix
) -> Array:
    (images, high, wide, _, filters), side = tiles.shape, len(matrix)
    patches = (np.kron(matrix, matrix) @ tiles).reshape(images, high, wide, side, side, filters)
    image = patches.swapaxes(2, 3).reshape(images, high * side, wide * side, filters)
    image = image[:, : out[1], : out[2]]
    return np.where(np.isfinite(image), image, convolve(out, x, w, window=window, groups=1))


OPS = [
    Op("to_tiles", Kind.STRUCTURED, _to_tiles_rule, _to_tiles, dense_operands=(0,)),
    Op("from_tiles", Kind.STRUCTURED, _from_tiles_rule, _from_tiles, dense_operands=(1,)),
]
