"""Finds how much each layer adds to the outputs' error when it has a certain format."""

from __future__ import annotations

import math
import time

import numpy as np

from kernweave.budget.probe import narrowing
from kernweave.budget.trials import Trials

# For the calls on the first sample, and on a later one. If that is too short for a call for each
# layer, runs of neighbouring layers are measured together.
_FIRST_SECONDS, _LATER_SECONDS = 15, 3
_FEWEST_RUNS = 8
_MOST_MISSES = 8  # So many runs in a row whose layers each break the budget end the measuring.


class Sensitivity:
    """The squared error of each layer in one format. Those of several layers roughly add up."""

    def __init__(self, trials: Trials, name: str, budget: float) -> None:
        self._trials, self._name, self._budget = trials, name, budget
        self._probe, self._measured = trials.probe(name), set[int]()
        # It is summed over the samples, and is infinite for a layer that was given up on.
        self.squares: np.ndarray | None = None

    def measure(self, sample: int) -> None:
        """Adds the errors on one more sample. Samples differ in the layers that hurt them most."""
        if self._probe is None or sample in self._measured:
            return
        trials, count = self._trials, len(self._trials.layers)
        for _ in range(2):  # The first call also reads the weights.
            start = time.perf_counter()
            trials.error_of(self._probe, sample, narrowing(range(0)))
        seconds = _LATER_SECONDS if self._measured else _FIRST_SECONDS
        length = math.ceil(count / max(seconds / (time.perf_counter() - start), _FEWEST_RUNS))
        runs = [range(first, min(first + length, count)) for first in range(0, count, length)]
        squares, misses = np.full(count, math.inf), 0
        # In a scattered order, the first few runs stand for the whole model.
        for done, place in enumerate(np.random.default_rng(0).permutation(len(runs))):
            trials.progress(f"Probing {self._name}", done, len(runs))
            run = runs[place]
            error = min(trials.error_of(self._probe, sample, narrowing(run)), 1e9)
            squares[run] = error**2 / len(run)
            misses = misses + 1 if squares[run.start] > self._budget**2 else 0
            if misses == _MOST_MISSES and not self._measured:
                break
        self.squares = squares if self.squares is None else self.squares + squares
        self._measured.add(sample)
