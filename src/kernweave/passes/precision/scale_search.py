"""Rounds weights to signed codes in blocks, and searches for the scale that suits each block best.

A weight becomes `code * step * scale`. A block of rows has a small whole step in each column, and a
column has one scale.

With error feedback, each block also makes up for the error of the blocks before it, as far as the
activations that they meet are correlated. That is GPTQ's method, with a block for its unit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernweave.ir.dtypes import BFLOAT16, INT8
from kernweave.ir.graph import FLOAT32
from kernweave.support.serial_blas import serial_blas

TINY = 1e-30  # keeps the reciprocal of a scale finite
_SLAB = 1 << 16  # weights that are searched at once, and so stay in the cache
_TRIALS = (0, -1, 1, -2)  # of a step, as the number of times that it is made a little larger


class Grid(NamedTuple):
    bits: int
    block: int
    most_step: int


class Rounded(NamedTuple):
    codes: np.ndarray  # int8 [depth, columns]
    steps: np.ndarray  # int8 [blocks, columns]
    scale: np.ndarray  # float32 [1, columns], which bfloat16 holds exactly


def feedback_of(products: np.ndarray, damping: float, block: int) -> np.ndarray:
    """Takes the mean products of some activations, and returns a matrix for error feedback.

    Its entry [i, j] is the share of row i's error that row j takes over. `damping` is added to the
    products' diagonal, in units of its mean, and stands for the doubt in the samples.
    """
    count = len(products)
    damped = products / max(products.diagonal().mean(), TINY) + damping * np.eye(count)
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.zeros((count, count), FLOAT32)
    for first in range(block, count, block):
        own = slice(first, first + block)
        shares[:first, own] = upper[:first, own] @ np.linalg.inv(upper[own, own])
    return shares


def _codes(values: np.ndarray, steps: np.ndarray, half: int) -> np.ndarray:
    codes = values * (1 / steps)[:, None]
    return np.asarray(np.clip(np.rint(codes, out=codes), -half, half - 1, out=codes))


def _best_steps(values: np.ndarray, grid: Grid) -> np.ndarray:
    """Takes [blocks, rows, columns] in units of the scale, and returns whole [blocks, columns].

    Each trial rounds the block, and then fits a step to those codes by least squares.
    """
    half, high, low = 1 << grid.bits - 1, values.max(1), values.min(1)
    # The lowest code has no opposite, so it goes to the block's largest magnitude.
    signs, plain = np.where(high > -low, -1, 1).astype(FLOAT32), np.maximum(high, -low) / half

    def whole(magnitudes: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(np.rint(magnitudes), 1, grid.most_step) * signs)

    best, least = signs, np.full_like(plain, np.inf)
    for trial in _TRIALS:
        codes = _codes(values, whole(plain * (1 + trial * min(0.05, 1 / half))), half)
        along, squares = (np.einsum("brc,brc->bc", codes, x) for x in (values, codes))
        steps = whole(np.abs(along) / np.maximum(squares, 1))
        error = steps * (steps * squares - 2 * along)  # less the sum of the values' squares
        best, least = np.where(error < least, steps, best), np.minimum(error, least)
    return best


def _round_span(values: np.ndarray, grid: Grid, shares: np.ndarray | None, out: Rounded) -> None:
    """Rounds whole blocks into `out`. With `shares`, it leaves their errors in `values`."""
    (depth, columns), block = values.shape, grid.block
    rows = block * (max(_SLAB // (block * columns), 1) if shares is None else 1)
    for first in range(0, depth, rows):
        slab = wanted = values[first : first + rows]
        if shares is not None:
            wanted = slab + shares[:first, first : first + rows].T @ values[:first]
        steps = _best_steps(blocks := wanted.reshape(-1, block, columns), grid)
        codes = _codes(blocks, steps, 1 << grid.bits - 1)
        out.codes[first : first + rows] = codes.reshape(slab.shape)
        out.steps[first // block : (first + rows) // block] = steps
        if shares is not None:
            slab -= codes[0] * steps


@serial_blas()
def rounded(values: np.ndarray, grid: Grid, feedback: Sequence[np.ndarray] = ()) -> Rounded:
    """Rounds finite float32 [depth, columns]. The `feedback` covers the depth span by span."""
    (depth, columns), block = values.shape, grid.block
    peak = np.maximum(values.max(0, keepdims=True), -values.min(0, keepdims=True))
    scale = np.maximum(peak, TINY) / (grid.most_step << grid.bits - 1)
    scale = scale.astype(BFLOAT16).astype(FLOAT32)
    scaled = np.zeros((depth + -depth % block, columns), FLOAT32)
    np.divide(values, scale, out=scaled[:depth])
    codes, steps = np.empty(scaled.shape, INT8), np.empty((len(scaled) // block, columns), INT8)
    first, spans = 0, list[np.ndarray | None](feedback)
    for shares in spans or [None]:
        end = len(scaled) if shares is None else first + len(shares)
        out = Rounded(codes[first:end], steps[first // block : end // block], scale)
        _round_span(scaled[first:end], grid, shares, out)
        first = end
    return Rounded(codes[:depth], steps, scale)
