"""Times builds in alternating rounds, since a machine's speed drifts by more than they differ."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kernweave.budget.layers import Layer
from kernweave.budget.trials import Trial, own_feeds
from kernweave.runtime.profile import StepRecord
from kernweave.timing.engine_process import median_seconds
from kernweave.workload.workload import Feeds

T = TypeVar("T")

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 15
_ENOUGH_SECONDS = 5  # after which no more than the fewest rounds are run
_TURN_SECONDS = 0.01  # A shorter call is repeated for this long, which also refills the caches.


def _rounds(
    trials: Sequence[Trial], samples: Sequence[Feeds], measure: Callable[[Trial, Feeds], T]
) -> list[list[list[T]]]:
    """Returns the measurements by round, by trial and by sample."""
    rounds: list[list[list[T]]] = []
    end = time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
        first = len(rounds) % len(trials)  # no build always starts
        order = [*trials[first:], *trials[:first]]
        found = {x: [measure(x, own_feeds(x.model, feeds)) for feeds in samples] for x in order}
        rounds.append([found[x] for x in trials])
    return rounds


def _call(trial: Trial, feeds: Feeds) -> float:
    return median_seconds(partial(trial.model.run, feeds), _TURN_SECONDS)


def call_seconds(trials: Sequence[Trial], samples: Sequence[Feeds]) -> list[float]:
    """Returns the time of each build's mean call. Builds are compared only within a round."""
    seconds = np.mean(_rounds(trials, samples, _call), axis=2)
    pace = seconds.mean(axis=1, keepdims=True)
    return list(map(float, np.median(seconds / pace, axis=0) * statistics.median(pace.flat)))


def seconds_by_layer(steps: Sequence[StepRecord], layers: Sequence[Layer]) -> np.ndarray:
    """Shares out a call's time. A step of no layer counts towards the next layer that runs.

    So it makes no difference whether a format's rounding is fused into the step before the layer.
    A step that names several layers is the first one's, and only prepares the others' operands.
    """
    number_of = {label: number for number, layer in enumerate(layers) for label in layer.labels}
    seconds, waiting = np.zeros(len(layers)), 0.0
    for step in steps:
        waiting += (step.end - step.start) / 1e9
        if owners := [number_of[x] for x in step.sources if x in number_of]:
            seconds[owners[0]] += waiting
            waiting = 0.0
    return seconds


def layer_seconds(
    trials: Sequence[Trial], samples: Sequence[Feeds], layers: Sequence[Layer]
) -> np.ndarray:
    """Returns each layer's time in each build. It is the least, since noise only adds to it."""

    def profiled(trial: Trial, feeds: Feeds) -> np.ndarray:
        steps = trial.model.profile(feeds)
        if steps and (steps[-1].end - steps[0].start) / 1e9 < _TURN_SECONDS:
            steps = trial.model.profile(feeds)  # Another build had the caches before.
        return seconds_by_layer(steps, layers)

    return np.asarray(np.min(_rounds(trials, samples, profiled), axis=0).mean(axis=1))
