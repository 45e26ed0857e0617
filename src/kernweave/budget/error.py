"""Defines the error that a budget limits, and the margin that is kept below the budget."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from kernweave.support.difference import is_inexact, relative_error

Tensors = Mapping[str, np.ndarray]

_LEAST_MARGIN, _MOST_MARGIN = 1.1, 2.0
_BLIND_MARGIN = 1.5  # for too few samples to tell how much their errors vary
_DEVIATIONS = 3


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


def with_margin(errors: Sequence[float]) -> float:
    """Returns an error that further samples of the same kind should seldom exceed."""
    worst = max(errors)
    if len(errors) < 3 or math.isinf(worst):
        return _BLIND_MARGIN * worst
    # The second factor allows for how little a few samples say about their own spread.
    spread = statistics.stdev(errors) * math.sqrt(1 + 4 / len(errors))
    tail = statistics.fmean(errors) + _DEVIATIONS * spread
    return min(max(tail, _LEAST_MARGIN * worst), _MOST_MARGIN * worst)
