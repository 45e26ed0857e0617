"""Predicts a schedule's speed from the trials so far, by Gaussian process regression."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kernweave.kernels.knobs import Knob, Schedule
from kernweave.tuning.tables.measurement import Trial

# On the logarithm of the speed-up: how far schedules differ, and how far one measurement errs.
_SPREAD, _NOISE = 0.08, 0.03
_FLOOR = 0.75  # how bad a bad schedule is matters little, and would swamp the rest
_MOST_TRIALS = 400


class CostModel:
    def __init__(self, knobs: Mapping[str, Knob], trials: Sequence[Trial]) -> None:
        self._knobs, trials = knobs, trials[-_MOST_TRIALS:]
        self._points = self._features([{}, *(trial.schedule for trial in trials)])
        gains = [0.0, *(math.log(max(trial.speedup, _FLOOR)) for trial in trials)]
        noise = np.diag([1e-8] + [_NOISE**2] * len(trials))  # the default is 1 by definition
        self._inverse = np.linalg.inv(self._covariance(self._points, self._points) + noise)
        self._weights = self._inverse @ gains

    def _features(self, schedules: Sequence[Schedule]) -> np.ndarray:
        """Each knob's place among its options, scaled so that far options are unrelated."""
        columns = [
            np.searchsorted(knob.options, [x.get(name, knob.default) for x in schedules])
            / math.sqrt(len(knob.options) - 1)
            for name, knob in self._knobs.items()
        ]
        return np.stack(columns, axis=1)

    @staticmethod
    def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Half the effect is each knob's own, and half comes from how they go together."""
        distances = np.abs(a[:, None] - b[None])
        alone, together = np.exp(-distances).mean(-1), np.exp(-distances.sum(-1) / 2)
        return np.asarray(_SPREAD**2 * (alone + together))

    def predict(self, schedules: Sequence[Schedule]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each one's logarithmic speed-up."""
        near = self._covariance(self._features(schedules), self._points)
        variance = 2 * _SPREAD**2 - ((near @ self._inverse) * near).sum(-1)
        return near @ self._weights, np.sqrt(np.maximum(variance, 0))
