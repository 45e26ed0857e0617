"""Times builds in alternating rounds, since a machine's speed drifts by more than they differ."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from kernweave.budget.layers import Layer
from kernweave.budget.trials import Trial, own_feeds
from kernweave.runtime.profile import StepRecord
from kernweave.timing.engine_process import median_seconds
from kernweave.workload.workload import Feeds

T = TypeVar("T")

_PROFILED_ROUNDS, _TIMED_ROUNDS = (3, 9), (5, 15)  # the fewest and the most
_ENOUGH_SECONDS = 4  # after which no more than the fewest rounds are run
_TURN_SECONDS = 0.01  # A shorter call is repeated for this long, which also refills the caches.


def _rounds(
    trials: Sequence[Trial],
    samples: Sequence[Feeds],
    measure: Callable[[Trial, Feeds], T],
    counts: tuple[int, int],
) -> list[list[list[T]]]:
    """Returns the measurements by round, by trial and by sample."""
    rounds: list[list[list[T]]] = []
    end = time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < (max if time.perf_counter() < end else min)(counts):
        first = len(rounds) % len(trials)  # no build always starts
        order = [*trials[first:], *trials[:first]]
        found = {x: [measure(x, own_feeds(x.model, feeds)) for feeds in samples] for x in order}
        rounds.append([found[x] for x in trials])
    return rounds


def _call(trial: Trial, feeds: Feeds) -> float:
    return median_seconds(partial(trial.model.run, feeds), _TURN_SECONDS)


def call_seconds(trials: Sequence[Trial], samples: Sequence[Feeds]) -> list[float]:
    """Returns the time of each build's mean call. Builds are compared only within a round."""
    seconds = np.mean(_rounds(trials, samples, _call, _TIMED_ROUNDS), axis=2)
    pace = seconds.mean(axis=1, keepdims=True)
    return list(map(float, np.median(seconds / pace, axis=0) * statistics.median(pace.flat)))


def _work(step: StepRecord) -> tuple[str, int, int, int]:
    return step.name, step.flops, step.bytes, step.tasks


def seconds_by_layer(calls: Sequence[Sequence[StepRecord]], layers: Sequence[Layer]) -> np.ndarray:
    """Shares out the time of a call, given several profiles of it.

    Noise only adds time, so each step counts as the fastest of those that do the same work. A step
    of no layer counts towards the next layer that runs. It then makes no difference whether a
    format's rounding is fused into the step before the layer. A step that names several layers is
    the first one's, and only prepares the others' operands.
    """
    least: dict[object, float] = defaultdict(lambda: math.inf)
    for step in chain.from_iterable(calls):
        least[_work(step)] = min(least[_work(step)], (step.end - step.start) / 1e9)
    number_of = {label: number for number, layer in enumerate(layers) for label in layer.labels}
    seconds, waiting = np.zeros(len(layers)), 0.0
    for step in calls[0]:
        waiting += least[_work(step)]
        if owners := [number_of[x] for x in step.sources if x in number_of]:
            seconds[owners[0]] += waiting
            waiting = 0.0
    return seconds


def _profile(trial: Trial, feeds: Feeds) -> list[StepRecord]:
    steps = trial.model.profile(feeds)
    is_short = bool(steps) and (steps[-1].end - steps[0].start) / 1e9 < _TURN_SECONDS
    return trial.model.profile(feeds) if is_short else steps  # Another build had the caches.


def layer_seconds(
    trials: Sequence[Trial], samples: Sequence[Feeds], layers: Sequence[Layer]
) -> np.ndarray:
    """Returns a row for each build, with each layer's time in a mean call."""
    rounds = _rounds(trials, samples, _profile, _PROFILED_ROUNDS)

    def row(trial: int) -> np.ndarray:
        by_sample = zip(*(x[trial] for x in rounds), strict=True)
        return np.asarray(np.mean([seconds_by_layer(x, layers) for x in by_sample], axis=0))

    return np.array([row(number) for number in range(len(trials))])
