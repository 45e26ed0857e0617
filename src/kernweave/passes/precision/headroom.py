"""Finds whether int8 weights can be multiplied by bytes into 16-bit sums that never saturate.

Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With a headroom of 2, it
goes on to add the next step's pair, four rows further down, before widening.
"""

from __future__ import annotations

import numpy as np

MOST_LOAD = 128  # times 255, it still fits 16 bits


def load(weights: np.ndarray, headroom: int) -> np.ndarray:
    """Returns, for each column, the greatest sum of weights of one sign that meet in 16 bits.

    The depth has to be a multiple of `4 * headroom`.
    """
    *batch, depth, columns = weights.shape
    steps = weights.reshape(*batch, depth // (4 * headroom), headroom, 2, 2, columns)
    meeting = [steps[..., step, :, row, :] for step in range(headroom) for row in (0, 1)]
    twice = sum(map(np.abs, meeting)) + np.abs(sum(meeting))
    return np.asarray(twice.max((-3, -2), initial=0)[..., None, :] / 2)
