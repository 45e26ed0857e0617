"""The search for the passes' choices, such as a convolution's algorithm or its layout.

A layer has few alternatives, so each is tried. One variant of the model tries an alternative for
every layer, and a layer's time is that of all the kernels that compute a part of it.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from kernweave.backend.emit import Progress
from kernweave.tuning.tuner.records import Records
from kernweave.tuning.tuner.search import (
    FEWEST_ROUNDS,
    LEAST_GAIN,
    LEAST_SHARE,
    MOST_ROUNDS,
    Search,
    beyond_noise,
)
from kernweave.tuning.tuner.workbench import WHOLE, Workbench

_SCREENING_ROUNDS = 4
_Candidates = Mapping[str, dict[str, int]]  # by the layers' digests


def _untried(search: Search) -> dict[str, int] | None:
    tried = [trial.schedule for trial in search.trials]
    alternatives = (
        {name: option}
        for name, knob in search.knobs.items()
        for option in knob.options
        if option != knob.default
    )
    return next((x for x in alternatives if x not in tried), None)


class LayerSession:
    """Searches until a deadline. Afterwards `best` has the winning choices."""

    def __init__(self, bench: Workbench, table: Path, deadline: float, progress: Progress) -> None:
        self._bench = self.best = bench
        self._records, self._deadline, self._progress = Records(bench, table), deadline, progress
        self.ratios: list[float] = []  # the whole model's speed-up in each round
        self._build_seconds, start = 0.0, time.monotonic()
        sample = bench.sample(bench.default) if bench.layers else {}
        self._round_seconds = 2 * (time.monotonic() - start)
        searches = [
            Search(x.digest, x.keys, x.kind, tuple(x.sources), share / sample[WHOLE], knobs)
            for x in bench.layers
            if (share := sample.get(x.digest))
            and (knobs := {name: k for name, k in x.knobs.chosen.items() if k.options[1:]})
        ]
        self._records.resume(searches)
        self.searches = [x for x in searches if x.share >= LEAST_SHARE or x.winner]
        self.searches.sort(key=lambda search: -search.share)

    def _built(self, candidates: _Candidates) -> Workbench | None:
        """Returns the model with these choices, or None if they change its results."""
        start = time.monotonic()
        other = self._bench.with_choices(candidates)
        self._build_seconds = time.monotonic() - start
        return other if self._bench.is_right(other.default) else None

    def _race(self, other: Workbench | None, rounds: int) -> dict[str, list[float]]:
        return self._bench.race(self._bench.default, other.default, rounds) if other else {}

    def _has_time(self) -> bool:
        """Tells whether one more variant leaves the time to confirm the best."""
        needed = 3 * (self._build_seconds + FEWEST_ROUNDS * self._round_seconds)
        return time.monotonic() + needed < self._deadline

    def _try(self, candidates: _Candidates) -> None:
        """Times the candidates together. If the results are wrong, it tries each half again."""
        other, items = self._built(candidates), list(candidates.items())
        if other is None and len(items) > 1:
            for half in (items[::2], items[1::2]):
                if self._has_time():
                    self._try(dict(half))
            return
        ratios = self._race(other, _SCREENING_ROUNDS)
        for search in (x for x in self.searches if x.digest in candidates):
            gains = ratios.get(search.digest, ratios.get(WHOLE, [0]))
            search.note(candidates[search.digest], statistics.median(gains))

    def _rounds(self) -> int:
        left = self._deadline - time.monotonic() - self._build_seconds
        return min(max(int(left / 2 / self._round_seconds), FEWEST_ROUNDS), MOST_ROUNDS)

    def _decide(self) -> None:
        """Races each layer's best trial again, and keeps the winners if the whole model gains."""
        best = {x.digest: max(x.trials, key=lambda y: y.speedup) for x in self.searches if x.trials}
        hopeful = {digest: x.schedule for digest, x in best.items() if x.speedup >= LEAST_GAIN}
        other = self._built(hopeful) if hopeful else None
        ratios, won = self._race(other, self._rounds()), {}
        for search in (x for x in self.searches if x.digest in hopeful):
            gains = ratios.get(search.digest, ratios.get(WHOLE, []))
            search.note(hopeful[search.digest], statistics.median(gains or [0]))
            if gains and beyond_noise(gains):
                won[search.digest] = search.trials[-1]
        if won and len(won) < len(hopeful):
            other = self._built({digest: trial.schedule for digest, trial in won.items()})
            ratios = self._race(other, self._rounds())
        # A layer can win at its neighbours' cost, so the whole model's time decides.
        if other and won and statistics.median(ratios[WHOLE]) >= 1:
            self.best, self.ratios = other, ratios[WHOLE]
        for search in self.searches:
            trial = won.get(search.digest) if self.ratios else None
            search.winner, search.speedup = (trial.schedule, trial.speedup) if trial else ({}, 1.0)
        self._records.save(self.searches, decided=best)

    def run(self) -> None:
        """Searches and decides. On Ctrl-C it saves the trials so far, and raises."""
        if not self.searches:
            return
        try:
            while candidates := {x.digest: y for x in self.searches if (y := _untried(x))}:
                self._progress("Trying algorithms, layouts and fusions", 0, 1)
                self._try(candidates)
                self._records.save(self.searches)
                if not self._has_time():
                    break
            self._progress("Confirming", 0, 1)
            self._decide()
        except KeyboardInterrupt:
            self._records.save(self.searches)
            raise
