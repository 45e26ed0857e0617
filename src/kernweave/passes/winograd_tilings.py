"""The ways in which Winograd's algorithm can cut up a convolution, and their matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import Node
from kernweave.ir.ops.windows import Window
from kernweave.ir.ops.winograd import Matrix

# Where the polynomials are evaluated, besides infinity. Further points would cost accuracy.
_POINTS = (0, 1, -1, 2, -2, 0.5)
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class Transforms:
    data: Matrix
    filter: Matrix
    result: Matrix
    divisor: int = 1  # by which the results are too large, for each axis


class Tiling(NamedTuple):
    """How each axis of a convolution is cut up."""

    side: int  # the outputs of a tile
    taps: int  # in one piece of the filter
    pieces: int = 1

    @property
    def points(self) -> int:
        return self.side + self.taps - 1


def tilings_of(window: Window) -> list[Tiling]:
    if window.sizes == (3, 3) and window.strides == (1, 1):
        return [Tiling(2, 3), Tiling(4, 3)]
    if window.strides != (1,) or window.sizes[0] < 3:
        return []
    return [Tiling(4, 3) if window.sizes == (3,) else Tiling(4, 4, -(-window.sizes[0] // 4))]


def may_use_winograd(node: Node) -> bool:
    """Tells whether a layer has a window, and enough channels, for any of the tilings."""
    if node.op != "conv" or node.attrs["groups"] != 1 or not tilings_of(node.attrs["window"]):
        return False
    return min(estimate(x.shape[-1]) for x in (node, node.inputs[0])) >= _FEWEST_CHANNELS


def transforms_of(tiling: Tiling, in_integers: bool = False) -> Transforms:
    """Returns the matrices for a tiling.

    They are those of Toom-Cook interpolation, transposed. All the fractions go into the filter's
    matrix, which is applied while compiling. In integers there are none, and the results come out
    as a multiple of the true ones.
    """
    side, taps, points = tiling.side, tiling.taps, np.array(_POINTS[: tiling.points - 1], float)
    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    data = [*(np.append(row, 0) for row in others), polynomial.polyfromroots(points)]
    scales = np.array([polynomial.polyval(p, row) for p, row in zip(points, others, strict=True)])
    filter = np.array([*polynomial.polyvander(points, taps - 1), np.eye(taps)[-1]])
    result = np.array([*polynomial.polyvander(points, side - 1), np.eye(side)[-1]]).T
    scales, divisor = np.append(scales, 1), 1
    if in_integers:
        divisor = math.lcm(*map(int, scales))
        result *= divisor / scales
    else:
        filter /= scales[:, None]
    data_rows, filter_rows, result_rows = (
        tuple(tuple(map(float, row)) for row in matrix) for matrix in (data, filter, result)
    )
    return Transforms(data_rows, filter_rows, result_rows, divisor)
