"""Fits int8 weights to byte products whose 16-bit sums must not saturate.

Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With a headroom of 2, it
goes on to add the next step's pair, four rows further down, before widening. The weights of one
sign that meet in such a sum may add up to 128. Where they come to more, the excess *spills*: it is
taken out of the matrix, and the kernel multiplies it in a step of its own. So the product is always
exact, and the share of steps that spill decides whether it beats one of 16-bit integers.

Weights with a scale for each column fill their range, and would spill too often. But nearly all of
them have headroom for 7-bit numbers, which `kernels/cpu/product/outliers.py` makes of the codes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

MOST_LOAD = 128  # times 255, it still fits 16 bits
_MOST_SHORT_LOAD = 258  # the same for 127
SPILL_SHARES = 16  # The room for spills is counted in sixteenths of the matrix.
# The time of a step, by its headroom, as a share of that of four float32 steps. With no headroom it
# takes two steps of 16-bit integers. The last figure is for a step that has spilled.
_STEP_TIMES, _SPILL_TIME = (0.68, 0.53, 0.42), 0.9
_SAMPLED_COLUMNS = 128


class Fit(NamedTuple):
    """How a product multiplies its bytes. The fields are attributes of the op."""

    headroom: int = 0  # the steps that share a 16-bit sum, or 0 for products of 16-bit integers
    spills: int = 0  # the room that its spills need
    outliers: int = 0  # 1 if the kernel splits 7-bit numbers off the left operand

    @staticmethod
    def of(attrs: Mapping[str, Any]) -> Fit:
        return Fit(*(attrs.get(name, 0) for name in Fit._fields))

    def speed(self, depth: int, columns: int) -> float:
        """Estimates a product's speed, as a multiple of float32's."""
        time = _STEP_TIMES[self.headroom] + max(self.spills - 0.5, 0) / SPILL_SHARES * _SPILL_TIME
        # Outliers cost some steps of their own, a pass over each row, and a pass over the sums.
        return 1 / (time + self.outliers * (0.03 + 3 / columns + 22 / depth))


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


def _clip(weights: np.ndarray, headroom: int, most: int = MOST_LOAD) -> None:
    """Lessens the later weights of each sum, in place, until its load is at most `most`."""
    first, *later = _meeting(weights, headroom)
    up, down = most - np.maximum(first, 0, dtype="i2"), -most - np.minimum(first, 0, dtype="i2")
    for part in later:
        part[...] = np.maximum(np.minimum(part, up), down)
        up -= np.maximum(part, 0)
        down -= np.minimum(part, 0)


def split(weights: np.ndarray, fit: Fit, lanes: int) -> tuple[np.ndarray, Spills]:
    """Returns a matrix that has this headroom, and the steps that make up the difference."""
    depth, columns = weights.shape
    whole = np.pad(weights, [(0, -depth % (4 * fit.headroom)), (0, -columns % lanes)])
    _clip(
        kept := np.array(whole, order="C"),
        fit.headroom,
        _MOST_SHORT_LOAD if fit.outliers else MOST_LOAD,
    )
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


def _measured(weights: np.ndarray, fit: Fit, lanes: int) -> Fit:
    """Returns the fit with the room for spills that these weights need."""
    count = len(split(weights, fit, lanes)[1].steps)
    steps = most_spills(weights.shape[0], weights.shape[1], lanes, SPILL_SHARES)
    return fit._replace(spills=math.ceil(count * SPILL_SHARES / steps))


def fit_without_spills(weights: np.ndarray, most_headroom: int) -> Fit:
    rows = [*[(0, 0)] * (weights.ndim - 2), (0, -weights.shape[-2] % 8), (0, 0)]
    whole, headrooms = np.pad(weights, rows).astype("i2"), range(most_headroom, 0, -1)
    return Fit(next((n for n in headrooms if (load(whole, n) <= MOST_LOAD).all()), 0))


def fastest_fit(weights: np.ndarray, most_headroom: int, lanes: int, has_outliers: bool) -> Fit:
    """Returns the fastest fit for one matrix. `has_outliers` if most of a row's codes are alike."""
    options = [Fit(n) for n in range(most_headroom, 0, -1)] + [Fit(2, 0, 1)] * has_outliers

    def speed(fit: Fit) -> float:
        return fit.speed(weights.shape[0], weights.shape[1])

    sample = weights[:, :: -(-weights.shape[1] // _SAMPLED_COLUMNS)]
    best = max(Fit(), *(_measured(sample, fit, lanes) for fit in options), key=speed)
    return max(Fit(), _measured(weights, best, lanes), key=speed) if best.headroom else best
