"""Fits int8 weights to byte products whose 16-bit sums must not saturate.

Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With a headroom of 2, it
goes on to add the next step's pair, four rows further down, before widening. The weights of one sign
that meet in such a sum may add up to 128. Where they come to more, the excess *spills*: it is taken
out of the matrix, and the kernel multiplies it in a step of its own. So the product is always exact,
and the share of steps that spill decides whether it beats one of 16-bit integers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

MOST_LOAD = 128  # times 255, it still fits 16 bits
SPILL_SHARES = 16  # The room for spills is counted in sixteenths of the matrix.
# The time of a step, by its headroom, as a share of that of four float32 steps. With no headroom it
# takes two steps of 16-bit integers. The last figure is for a step that has spilled.
_STEP_TIMES, _SPILL_TIME = (0.68, 0.53, 0.42), 0.9
_SAMPLED_COLUMNS = 128


class Fit(NamedTuple):
    """How a product multiplies its bytes. The fields are attributes of the op."""

    headroom: int = 0  # the steps that share a 16-bit sum, or 0 for products of 16-bit integers
    spills: int = 0  # the room that its spills need

    @property
    def speed(self) -> float:
        """The estimated speed, as a multiple of float32's."""
        spilled = max(self.spills - 0.5, 0) / SPILL_SHARES
        return 1 / (_STEP_TIMES[self.headroom] + spilled * _SPILL_TIME)


class Spills(NamedTuple):
    """Extra steps, each for one vector of columns, in the order of those vectors."""

    vectors: np.ndarray
    steps: np.ndarray
    weights: np.ndarray  # [spill, lane, row of the step]


def _meeting(weights: np.ndarray, headroom: int) -> list[np.ndarray]:
    """Returns views of the weights that share 16-bit sums. The depth has to fill whole sums."""
    *batch, depth, columns = weights.shape
    steps = weights.reshape(*batch, depth // (4 * headroom), headroom, 2, 2, columns)
    return [steps[..., step, :, row, :] for step in range(headroom) for row in (0, 1)]


def load(weights: np.ndarray, headroom: int) -> np.ndarray:
    """Returns, for each column, the greatest sum of weights of one sign that meet in 16 bits."""
    meeting = _meeting(weights, headroom)
    twice = sum(map(np.abs, meeting)) + np.abs(sum(meeting))
    return np.asarray(twice.max((-3, -2), initial=0)[..., None, :] / 2)


def _clip(weights: np.ndarray, headroom: int) -> None:
    """Lessens the later weights of each sum, in place, until it cannot saturate."""
    first, *later = _meeting(weights, headroom)
    up, down = (
        MOST_LOAD - np.maximum(first, 0, dtype="i2"),
        -MOST_LOAD - np.minimum(first, 0, dtype="i2"),
    )
    for part in later:
        part[...] = np.maximum(np.minimum(part, up), down)
        up -= np.maximum(part, 0)
        down -= np.minimum(part, 0)


def split(weights: np.ndarray, headroom: int, lanes: int) -> tuple[np.ndarray, Spills]:
    """Returns a matrix that has this headroom, and the steps that make up the difference."""
    depth, columns = weights.shape
    whole = np.pad(weights, [(0, -depth % (4 * headroom)), (0, -columns % lanes)])
    _clip(kept := np.array(whole, order="C"), headroom)
    excess = np.ascontiguousarray(whole - kept).reshape(-1, 4, whole.shape[1] // lanes, lanes)
    rows = np.bitwise_or.reduce(excess, 1)
    vectors, steps = np.nonzero(rows.view(f"u{min(lanes, 8)}").any(-1).T)
    words = np.ascontiguousarray(excess[steps, :, vectors])
    # What is too much even for a step of its own takes a second one.
    _clip(first := words.copy(), 1)
    again = (words != first).any((1, 2))
    vectors, steps = (np.concatenate([x, x[again]]) for x in (vectors, steps))
    words, order = np.concatenate([first, (words - first)[again]]), np.argsort(vectors, stable=True)
    return kept[:depth, :columns], Spills(vectors[order], steps[order], words[order].swapaxes(1, 2))


def most_spills(depth: int, columns: int, lanes: int, room: int) -> int:
    return -(-depth // 4) * -(-columns // lanes) * room // SPILL_SHARES


def _fit(weights: np.ndarray, headroom: int, lanes: int) -> Fit:
    count = len(split(weights, headroom, lanes)[1].steps)
    steps = most_spills(weights.shape[0], weights.shape[1], lanes, SPILL_SHARES)
    return Fit(headroom, math.ceil(count * SPILL_SHARES / steps))


def fastest_fit(weights: np.ndarray, most_headroom: int, lanes: int, may_spill: bool) -> Fit:
    """Returns the fastest way to multiply these weights exactly."""
    headrooms = range(most_headroom, 0, -1) if weights.size else ()
    if not may_spill:
        rows = [*[(0, 0)] * (weights.ndim - 2), (0, -weights.shape[-2] % 8), (0, 0)]
        whole = np.pad(weights, rows).astype("i2")
        return Fit(next((n for n in headrooms if (load(whole, n) <= MOST_LOAD).all()), 0))
    fits = [Fit(), *(_fit(weights[:, :_SAMPLED_COLUMNS], n, lanes) for n in headrooms)]
    best = max(fits, key=lambda fit: fit.speed)
    best = _fit(weights, best.headroom, lanes) if best.headroom else best
    return max(Fit(), best, key=lambda fit: fit.speed)
