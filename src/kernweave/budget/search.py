"""Searches for the fastest formats that keep a model within an error budget.

1. Each single format is compiled and run on the samples.
2. Profiles of those builds give each layer's time in each format.
3. For the formats that are fast but break the budget, a probe gives each layer's own error.
4. A few mixtures are compiled and run. Each corrects the prediction for the next.
5. The builds that meet the budget race, and the winner is checked on the held-out samples.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kernweave.budget import speed
from kernweave.budget.choice import Candidate, PrecisionChoice
from kernweave.budget.error import LEAST_MARGIN, skew, with_margin
from kernweave.budget.mixing import fastest_mixture
from kernweave.budget.sensitivity import Sensitivity
from kernweave.budget.trials import Trial, Trials
from kernweave.ir.dtypes import BFLOAT16
from kernweave.machine.target import Target
from kernweave.passes.precision.request import BITS, MIXED
from kernweave.support.errors import UnsupportedError

_HELD_OUT_EVERY = 4
_MOST_MIXTURES = 3  # and one more if a held-out sample fails
_MOST_PROBES = 2
_HOPELESS = 20  # Only the first probe is spent on a format with so many times the budget's error.
_TIE = 1.02  # Times within this factor cannot be told apart.
_FIRST_MARGIN = 1.4  # the guess, before any mixture has run, for what `with_margin` will ask
# The share of the budget that a mixture is aimed at. The last one must not miss.
_AIM, _LAST_AIM = 0.9, 0.8


def _finer_formats(target: Target) -> dict[str, tuple[str, float]]:
    """Names, for some formats, one that rounds the same numbers more finely.

    The factor is about half the usual ratio of their errors. It spares the compile of a format that
    is sure to break the budget.
    """
    finer = {"int4": ("int8", 2.0), "fp8": ("bfp16", 2.0)}
    if target.multiplies(BFLOAT16):
        return finer | {"bfp16": ("f16", 8.0)}
    return finer | {"bfp16": ("bf16", 1.5), "bf16": ("f16", 4.0)}


class Search:
    """One search. It remembers its builds, in case a held-out sample sends it back."""

    def __init__(self, trials: Trials, budget: float) -> None:
        self._trials, self._budget = trials, budget
        numbers = range(len(trials.samples))
        self._held_out = list(numbers[:0:-_HELD_OUT_EVERY])[::-1]
        self._seen = [x for x in numbers if x not in self._held_out]
        self._singles, self._mixtures = [trials.float32], list[Trial]()
        self._sensitivities: dict[str, Sensitivity] = {}
        # Nothing would check the error of a layer that no sample reaches, so it stays as it is.
        kept = np.array([layer.is_kept for layer in trials.layers], bool)
        self._is_free = np.array(trials.reached(self._seen), bool) & ~kept
        self._typical = self._of_typical_sizes()
        self._seconds = np.zeros((1, len(kept)))  # of each layer, in each single format

    def _of_typical_sizes(self) -> list[int]:
        """Picks the samples to time: one from each half by size, the smaller one first."""
        samples = self._trials.samples
        sizes = {n: sum(getattr(x, "size", 1) for x in samples[n].values()) for n in self._seen}
        ordered = sorted(sizes, key=sizes.__getitem__)
        picked = (ordered[len(ordered) * quarter // 4] for quarter in (1, 3))
        return list({sizes[number]: number for number in picked}.values())

    def _worst(self, trial: Trial) -> float:
        """Returns the worst error on the search's samples. It stops once the budget is broken."""
        self._trials.errors(trial, self._seen, self._budget)
        return max(trial.errors.get(number, 0) for number in self._seen)

    def _hardest_sample(self, trial: Trial) -> int:
        return self._seen[np.argmax(self._trials.errors(trial, self._seen))]

    def _with_margin(self, trial: Trial) -> float:
        errors = self._trials.errors(trial, self._seen)
        complete = (
            x for x in (*self._singles, *self._mixtures) if x.errors.keys() >= {*self._seen}
        )
        return with_margin(errors, max(skew([x.errors[n] for n in self._seen]) for x in complete))

    def _strain(self, trial: Trial) -> float:
        """Returns a mixture's error with its margin, as a share of what is allowed.

        It need not be safer than the single format that would be chosen in its place.
        """
        allowed = max(self._budget, self._with_margin(self._fastest_single()))
        on_samples = LEAST_MARGIN * max(self._trials.errors(trial, self._seen)) / self._budget
        return max(self._with_margin(trial) / allowed, on_samples)

    def _meets(self, trial: Trial) -> bool:
        """A mixture is fitted to the samples, so it has to leave a margin. One format is not."""
        return (
            self._strain(trial) <= 1 if trial.name == MIXED else self._worst(trial) <= self._budget
        )

    def _fastest_single(self) -> Trial:
        return min(filter(self._meets, self._singles), key=lambda x: self._predicted(x.formats))

    def _predicted(self, formats: Sequence[str]) -> float:
        return self._total(self._seconds, formats)

    def _check_repeatable(self) -> None:
        error = self._trials.error_of(self._trials.float32.model, self._seen[0])
        if error > self._budget / 10:
            raise UnsupportedError(
                f"the model's outputs differ by {error:.1e} between two calls with the same "
                "inputs, which would hide the error of any format; turn off its random numbers"
            )

    def _try_single_formats(self) -> None:
        finer, errors = _finer_formats(self._trials.target), dict[str, float]()
        for name in (x for x in BITS if x != "f32"):
            other, factor = finer.get(name, ("", 0))
            errors[name] = factor * errors.get(other, 0)
            if errors[name] <= self._budget:
                formats = [name if is_free else "f32" for is_free in self._is_free]
                self._singles.append(self._trials.build(name, formats))
                errors[name] = self._worst(self._singles[-1])

    def _probe(self) -> None:
        """Probes the formats that break the budget, if they could beat those that meet it."""
        best = self._seconds[self._singles.index(self._fastest_single())]
        promise = {}
        for trial, its_seconds in zip(self._singles, self._seconds, strict=True):
            gain = np.maximum(best - its_seconds, 0)[self._is_free].sum()
            if not self._meets(trial) and gain > 2 * (_TIE - 1) * best.sum():
                # A large error may be one layer's fault, so it counts for less than it seems to.
                promise[trial] = gain * max(self._budget / self._worst(trial), 1 / _HOPELESS)
        ranked = sorted(promise, key=promise.__getitem__, reverse=True)
        hopeful = [x for x in ranked[1:] if self._worst(x) < _HOPELESS * self._budget]
        for trial in [*ranked[:1], *hopeful][:_MOST_PROBES]:
            if trial.name not in self._sensitivities:
                found = Sensitivity(self._trials, trial.name, self._budget)
                found.measure(self._hardest_sample(trial))
                self._sensitivities[trial.name] = found

    def _shares(self) -> np.ndarray:
        """Guesses each layer's share of an error. One that a probe found sensitive gets more."""
        probed = (x.squares for x in self._sensitivities.values() if x.squares is not None)
        known = [x * self._is_free for x in probed if np.isfinite(x).all()]
        profiles = [x / x.sum() for x in (self._is_free, *known) if x.any()]
        return np.asarray(np.mean(profiles, axis=0))

    def _squares(self, trial: Trial) -> np.ndarray:
        """Returns what each layer adds to the squared error in this single format."""
        if trial.name == "f32":
            return np.zeros(len(self._is_free))
        if (probed := self._sensitivities.get(trial.name)) and probed.squares is not None:
            # Whole numbers in the outputs hide small errors, so no layer counts as free of error.
            squares = np.maximum(probed.squares, self._budget**2 * self._shares() / 1000)
        else:
            squares = min(self._worst(trial), 1) ** 2 * self._shares()
        return np.where(self._is_free, squares, math.inf)

    def _total(self, table: np.ndarray, formats: Sequence[str]) -> float:
        """Adds up a table that has a row for each single format and a column for each layer."""
        names = [x.name for x in self._singles]
        return float(table[list(map(names.index, formats)), range(len(formats))].sum())

    def _next_mixture(self, last: Trial | None, aim: float) -> tuple[str, ...]:
        """Returns the formats to try. The `last` mixture shows how far off the prediction is."""
        if last and not self._meets(last):
            for name in self._sensitivities.keys() & set(last.formats):
                self._sensitivities[name].measure(self._hardest_sample(last))
        squares = np.array(list(map(self._squares, self._singles)))
        allowance = (self._budget / _FIRST_MARGIN) ** 2
        if last:
            correction = np.clip(aim / max(self._strain(last), 1e-30), 0.3, 3) ** 2
            allowance = self._total(squares, last.formats) * correction
        rows = fastest_mixture(self._seconds, squares, allowance)
        return tuple(self._singles[row].name for row in rows)

    def _try_mixtures(self, last: Trial | None, tries: int) -> None:
        """Builds mixtures for as long as they promise to beat the builds that meet the budget."""
        for left in reversed(range(tries)):
            formats = self._next_mixture(last, _AIM if left else _LAST_AIM)
            built = [*self._singles, *self._mixtures]
            best = min(self._predicted(x.formats) for x in built if self._meets(x))
            if _TIE * self._predicted(formats) >= best:
                return
            last = next((x for x in built if x.formats == formats), None)
            if last is None:
                self._mixtures.append(last := self._trials.build(MIXED, formats))

    def _race(self) -> tuple[Trial, dict[Trial, float]]:
        """Returns the winner and the times. A tie goes to a single format, then to less error."""
        self._trials.progress("Timing", 0, 1)
        entrants = list(filter(self._meets, [*self._singles, *self._mixtures]))
        samples = [self._trials.samples[number] for number in self._typical]
        times = dict(zip(entrants, speed.call_seconds(entrants, samples), strict=True))
        tied = [x for x in entrants if times[x] <= _TIE * min(times.values())]
        return min(tied, key=lambda x: (x.name == MIXED, self._worst(x))), times

    def _holds(self, trial: Trial) -> bool:
        """Checks the held-out samples. After a failure, those that ran join the search."""
        errors = self._trials.errors(trial, self._held_out, self._budget)
        if max(errors, default=0) <= self._budget:
            return True
        self._seen += self._held_out[: len(errors)]
        del self._held_out[: len(errors)]
        return False

    def run(self) -> PrecisionChoice:
        trials, first_held_out = self._trials, len(self._held_out)
        self._check_repeatable()
        if self._is_free.any():
            self._try_single_formats()
            trials.progress("Timing the layers", 0, 1)
            samples = [trials.samples[number] for number in self._typical]
            self._seconds = speed.layer_seconds(self._singles, samples, trials.layers)
        failed = None
        while True:  # Each turn but the last uses up a held-out sample.
            if self._is_free.any() and len(self._mixtures) <= _MOST_MIXTURES:
                self._probe()
                tries = max(_MOST_MIXTURES - len(self._mixtures), 1)
                self._try_mixtures(failed, tries)
            winner, times = self._race()
            if self._holds(winner):
                return self._choice(winner, times, first_held_out - len(self._held_out))
            failed = winner if winner.name == MIXED else None

    def _choice(self, winner: Trial, times: dict[Trial, float], moved: int) -> PrecisionChoice:
        def worst(numbers: Sequence[int]) -> float | None:
            return max(self._trials.errors(winner, numbers), default=None)

        tried = [*self._singles, *self._mixtures]
        return PrecisionChoice(
            layers=self._trials.by_name(winner.formats),
            max_error=self._budget,
            search_error=self._worst(winner),
            held_out_error=worst(self._held_out),
            search_samples=len(self._seen),
            held_out_samples=len(self._held_out),
            moved_samples=moved,
            seconds=times[winner],
            float32_seconds=times[self._trials.float32],
            target=self._trials.target.name,
            threads=winner.model.threads,
            candidates=[Candidate(x.name, self._worst(x), times.get(x)) for x in tried],
        )
