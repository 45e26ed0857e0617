"""Predicts a schedule's speed from the trials so far, by Gaussian process regression."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kernweave.kernels.knobs import Knob, Schedule
from kernweave.tuning.tables.measurement import Trial

# Standard deviations of the logarithm of the speed-up: between schedules, and of one measurement.
_SPREAD, _NOISE = 0.08, 0.03
_FLOOR = 0.75  # lower speed-ups are raised to this, so that they do not dominate the fit
_MOST_TRIALS = 400


class CostModel:
    """A Gaussian process that is fitted to one kernel's trials."""

    def __init__(self, knobs: Mapping[str, Knob], trials: Sequence[Trial]) -> None:
        self._knobs, trials = knobs, trials[-_MOST_TRIALS:]
        self._points = self._features([{}, *(trial.schedule for trial in trials)])
        gains = [0.0, *(math.log(max(trial.speedup, _FLOOR)) for trial in trials)]
        noise = np.diag([1e-8] + [_NOISE**2] * len(trials))  # the default is 1 by definition
        self._inverse = np.linalg.inv(self._covariance(self._points, self._points) + noise)
        self._weights = self._inverse @ gains

    def _features(self, schedules: Sequence[Schedule]) -> np.ndarray:
        """Returns each knob's rank among its options, scaled so that far options are unrelated."""
        columns = [
            np.searchsorted(knob.options, [x.get(name, knob.default) for x in schedules])
            / math.sqrt(len(knob.options) - 1)
            for name, knob in self._knobs.items()
        ]
        return np.stack(columns, axis=1)

    @staticmethod
    def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Half of the covariance comes from each knob alone, and half from all together."""
        distances = np.abs(a[:, None] - b[None])
        alone, together = np.exp(-distances).mean(-1), np.exp(-distances.sum(-1) / 2)
        return np.asarray(_SPREAD**2 * (alone + together))

    def predict(self, schedules: Sequence[Schedule]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and standard deviation of each schedule's logarithmic speed-up."""
        similarity = self._covariance(self._features(schedules), self._points)
        variance = 2 * _SPREAD**2 - ((similarity @ self._inverse) * similarity).sum(-1)
        return similarity @ self._weights, np.sqrt(np.maximum(variance, 0))
