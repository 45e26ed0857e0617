"""The search for one kernel's schedule: what to try next, and what looks best so far."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernweave.kernels.knobs import Knob
from kernweave.tuning.tables.keys import Keys
from kernweave.tuning.tables.measurement import Trial
from kernweave.tuning.tuner.cost_model import CostModel

LEAST_GAIN = 1.02
LEAST_SHARE = 0.005  # of the model's time, for a kernel or a layer to be worth tuning
FEWEST_ROUNDS, MOST_ROUNDS = 8, 40  # of a race that decides something
_POOL = 96  # candidates that the cost model ranks for each one that is measured
_PARENTS = 3  # the best schedules, which are mutated to make candidates


def beyond_noise(ratios: Sequence[float]) -> bool:
    """Whether the median gain is worth having, and significant at the 1% level.

    This is Wilcoxon's signed-rank test, which assumes nothing about the shape of the noise.
    """
    gains = sorted(map(math.log, ratios), key=abs)
    signed = sum(rank if gain > 0 else -rank for rank, gain in enumerate(gains, 1))
    deviation = math.sqrt(sum(rank**2 for rank in range(1, len(gains) + 1)))
    return statistics.median(ratios) >= LEAST_GAIN and signed > 2.4 * deviation


@dataclass
class Search:
    """The search for one kernel or layer, which stands for all those with its digest."""

    digest: str
    keys: Keys
    kind: str
    sources: tuple[str, ...]
    share: float  # of the model's time, over all kernels with this digest
    knobs: Mapping[str, Knob]  # those that have a choice
    trials: list[Trial] = field(default_factory=list)
    winner: dict[str, int] = field(default_factory=dict)
    speedup: float = 1.0
    proposed: list[dict[str, int]] = field(default_factory=list)

    @property
    def effort(self) -> float:
        """Trials per share of the model's time. The search with the least effort goes next."""
        return (len(self.trials) + 1) / self.share

    def note(self, schedule: dict[str, int], speedup: float) -> None:
        """Records a trial, which replaces any earlier trial of the same schedule."""
        self.trials = [x for x in self.trials if x.schedule != schedule]
        self.trials.append(Trial(schedule, round(speedup, 4)))

    def ranked(self) -> list[dict[str, int]]:
        """Returns the schedules that seem faster than the default, best first.

        One timing can flatter a schedule, so the order comes from the cost model, which also weighs
        the schedule's neighbours.
        """
        hopeful = [x.schedule for x in self.trials if x.speedup >= LEAST_GAIN]
        gains = CostModel(self.knobs, self.trials).predict(hopeful)[0]
        return [hopeful[number] for number in np.argsort(-gains)]

    def _mutated(self, parent: dict[str, int], rng: random.Random) -> dict[str, int]:
        child = dict(parent)
        for name in rng.sample(list(self.knobs), min(rng.choice((1, 1, 2, 3)), len(self.knobs))):
            knob = self.knobs[name]
            child[name] = rng.choice(knob.options)
            if child[name] == knob.default:
                del child[name]
        return child

    def propose(self, rng: random.Random) -> dict[str, int] | None:
        """Returns the most promising untried neighbour of the best schedules, or None."""
        parents = [{}, *self.ranked()[:_PARENTS]]
        known = [{}, *self.proposed, *(trial.schedule for trial in self.trials)]
        pool = [self._mutated(rng.choice(parents), rng) for _ in range(_POOL)]
        pool = [schedule for schedule in pool if schedule not in known]
        if not pool:
            return None
        gain, deviation = CostModel(self.knobs, self.trials).predict(pool)
        # Each further change is more likely to harm than to help.
        changes = np.array([len(schedule) for schedule in pool])
        self.proposed.append(pool[int(np.argmax(gain + deviation - 0.015 * changes))])
        return self.proposed[-1]
