"""Defines the error that a budget limits, and the margin that is kept below the budget."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from kernweave.support.difference import is_inexact, relative_error

Tensors = Mapping[str, np.ndarray]

LEAST_MARGIN, _MOST_MARGIN = 1.1, 2.0
_BLIND_MARGIN = 1.5  # for too few samples to tell how much their errors vary
_DEVIATIONS = 3
_MOST_SKEW = 3.0


def _tensor_error(found: np.ndarray, expected: np.ndarray) -> float:
    if is_inexact(expected.dtype) or found.shape != expected.shape:
        return relative_error(found, expected)
    # Labels and token numbers are not nearer for being close, so only equality counts.
    return np.count_nonzero(found != expected) / max(expected.size, 1)


def call_error(found: Tensors, expected: Tensors) -> float:
    """Returns the error of a call's worst output. A sequence of another length gives infinity."""
    if found.keys() != expected.keys():
        return math.inf
    return max((_tensor_error(found[name], x) for name, x in expected.items()), default=0.0)


def shows_errors(expected: Tensors) -> bool:
    """Tells whether a call's results hold anything but float zeros, NaNs and infinities."""
    return any(
        (np.isfinite(x) & (x != 0)).any() if is_inexact(x.dtype) else x.size
        for x in expected.values()
    )


def skew(errors: Sequence[float]) -> float:
    """Returns how many times a typical sample's error the worst one has, up to a limit."""
    typical = statistics.median(errors)
    return min(max(errors) / typical, _MOST_SKEW) if 0 < typical < math.inf else 1.0


def with_margin(errors: Sequence[float], known_skew: float = 1.0) -> float:
    """Returns an error that further samples of the same kind should seldom exceed.

    A sample that is sensitive to rounding gives a large error in some builds and not in others. So
    `known_skew` brings in what other builds have shown.
    """
    worst = max(errors)
    if len(errors) < 3 or math.isinf(worst):
        return _BLIND_MARGIN * worst
    # The second factor allows for how little a few samples say about their own spread.
    spread = statistics.stdev(errors) * math.sqrt(1 + 4 / len(errors))
    tail = min(statistics.fmean(errors) + _DEVIATIONS * spread, _MOST_MARGIN * worst)
    return max(tail, LEAST_MARGIN * max(worst, known_skew * statistics.median(errors)))
