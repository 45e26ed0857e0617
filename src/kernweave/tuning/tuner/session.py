"""The search for the kernels' schedules. It confirms the best, and then races the whole model.

A race times two variants of the model in alternating rounds.
"""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernweave.backend.emit import Progress
from kernweave.frontends.akg.description import Description
from kernweave.kernels.knobs import overrides
from kernweave.tuning.tables.schedules import keys_of
from kernweave.tuning.tuner.records import Records
from kernweave.tuning.tuner.search import (
    FEWEST_ROUNDS,
    LEAST_SHARE,
    MOST_ROUNDS,
    Search,
    beyond_noise,
)
from kernweave.tuning.tuner.workbench import WHOLE, Variant, Workbench

_AT_ONCE = 6  # kernels that get a new candidate in the same variant
_CONFIRMATIONS = 2  # races in which a kernel's best schedules can become its winner
_SAVE_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    searches: list[Search]
    earlier_trials: int
    ratios: list[float]  # the whole model's speed-up in each round; empty if nothing was tuned
    interrupted: bool


class Session:
    """Tunes one model until a deadline, continuing from the trials that the table has."""

    def __init__(
        self,
        bench: Workbench,
        description: Description | None,
        table: Path,
        deadline: float,
        progress: Progress,
        seed: int | None = None,
    ) -> None:
        self._bench, self._description, self._deadline = bench, description, deadline
        self._records = Records(bench, table, description is not None)
        self.tuned = bench.default  # the variant with the winning schedules
        self._progress, self._rng, self._started = progress, random.Random(seed), time.monotonic()
        self._build_seconds = 0.0  # of the last variant
        samples = [bench.sample(bench.default) for _ in range(3)]
        self._round_seconds = (time.monotonic() - self._started) * 2 / len(samples)
        self.searches = self._started_searches(samples)

    def _started_searches(self, samples: list[dict[str, float]]) -> list[Search]:
        """Returns a search for each kernel that is worth tuning, the slowest first."""
        searches = []
        for digest, step in self._bench.default.steps.items():
            if any(digest not in sample for sample in samples):  # These inputs do not reach it.
                continue
            share = statistics.median(x[digest] / x[WHOLE] for x in samples)
            knobs = {n: k for n, k in step.generated.knobs.items() if k.searched and k.options[1:]}
            keys = keys_of(step.group, self._description)
            if knobs:
                searches.append(
                    Search(digest, keys, step.generated.kind, step.sources, share, knobs)
                )
        self._records.resume(searches)
        searches = [x for x in searches if x.share >= LEAST_SHARE or x.winner]
        return sorted(searches, key=lambda search: -search.share)

    def _save(self, decided: Mapping[str, object] | None = None) -> None:
        self._records.save(self.searches, decided)

    def _report(self, stage: str) -> None:
        total = max(round(self._deadline - self._started), 1)
        self._progress(stage, min(round(time.monotonic() - self._started), total), total)

    def _build(self, schedules: Mapping[str, dict[str, int]]) -> Variant:
        start = time.monotonic()
        variant = self._bench.build(schedules) if schedules else self._bench.default
        self._build_seconds = time.monotonic() - start
        return variant

    def _try(self, candidates: Mapping[str, dict[str, int]]) -> None:
        """Times a candidate for each of several kernels, all in one variant.

        Each kernel is timed by itself. If the results are wrong, the candidates are tried again one
        at a time.
        """
        bench, variant = self._bench, self._build(candidates)
        is_right = bench.is_right(variant)
        if not is_right and len(candidates) > 1:
            for digest, schedule in candidates.items():
                self._try({digest: schedule})
            return
        is_quick = self._round_seconds < 0.15
        ratios = bench.race(bench.default, variant, 4 if is_quick else 2) if is_right else {}
        for search in (x for x in self.searches if x.digest in candidates):
            # One knob's options may depend on another's, so record what the generator really used.
            if taken := overrides(variant.steps[search.digest].generated.knobs):
                search.note(taken, statistics.median(ratios.get(search.digest, [0])))

    def _search(self) -> None:
        """Runs trials until no candidate is left, or the remaining time is needed to confirm."""
        open_searches, saved = list(self.searches), time.monotonic()
        span = self._deadline - self._started
        while open_searches:
            trials = sum(len(search.trials) for search in self.searches)
            self._report(f"Searching ({trials} trials)")
            open_searches.sort(key=lambda search: search.effort)
            due = [x for x in open_searches[:_AT_ONCE] if x.effort <= 2 * open_searches[0].effort]
            proposals = {search.digest: search.propose(self._rng) for search in due}
            open_searches = [x for x in open_searches if proposals.get(x.digest, True)]
            began = time.monotonic()
            if candidates := {digest: x for digest, x in proposals.items() if x}:
                self._try(candidates)
            now = time.monotonic()
            if now - saved > _SAVE_SECONDS:
                self._save()
                saved = now
            # Reserve a quarter of the time for the deciding races, within their limits on rounds,
            # but never more than half.
            seconds_per_round = (_CONFIRMATIONS + 1) * self._round_seconds
            reserved = min(
                max(seconds_per_round * FEWEST_ROUNDS, span / 4),
                seconds_per_round * MOST_ROUNDS,
                span / 2,
            )
            if now + (now - began) + reserved > self._deadline:
                return

    def _rounds(self, races_left: int) -> int:
        """Returns the rounds that each remaining race can have before the deadline."""
        left = self._deadline - time.monotonic() - self._build_seconds * (races_left - 1)
        affordable = int(left / races_left / self._round_seconds)
        return min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)

    def _winners(self) -> dict[str, dict[str, int]]:
        return {search.digest: search.winner for search in self.searches if search.winner}

    def _confirm(self) -> tuple[Variant, dict[str, dict[str, int]]]:
        """Races each kernel's likeliest schedules against its present winner.

        Returns the best variant, and the schedules that have newly won.
        """
        bench, standing, won = self._bench, self._build(self._winners()), {}
        raced = {search.digest: [search.winner] for search in self.searches}
        for attempt in range(_CONFIRMATIONS):
            self._report("Confirming")
            rivals = {
                search.digest: schedule
                for search in self.searches
                for schedule in [x for x in search.ranked() if x not in raced[search.digest]][:1]
            }
            needed = 2 * (FEWEST_ROUNDS * self._round_seconds + self._build_seconds)
            if not rivals or (attempt and time.monotonic() + needed > self._deadline):
                break
            challenger = self._build(self._winners() | rivals)
            if not bench.is_right(challenger):
                break
            ratios = bench.race(standing, challenger, self._rounds(_CONFIRMATIONS + 1 - attempt))
            for search in (x for x in self.searches if x.digest in rivals):
                schedule, gains = rivals[search.digest], ratios[search.digest]
                raced[search.digest].append(schedule)
                search.note(schedule, speedup := search.speedup * statistics.median(gains))
                if beyond_noise(gains):
                    search.winner, search.speedup = schedule, speedup
                    won[search.digest] = schedule
            if any(won.get(digest) == schedule for digest, schedule in rivals.items()):
                standing = self._build(self._winners())
        return standing, won

    def _decide(self) -> list[float]:
        """Confirms and saves the winners, and returns the whole model's speed-up in each round."""
        bench, (tuned, won) = self._bench, self._confirm()
        if tuned is bench.default:
            self._save({})
            return []
        self._report("Racing the whole model")
        # A kernel can win at its neighbours' cost, so the whole model's time decides.
        ratios = bench.race(bench.default, tuned, self._rounds(1)) if bench.is_right(tuned) else {}
        if statistics.median(ratios.get(WHOLE, [0])) >= 1:
            self._save(won)
            self.tuned = tuned
            return ratios[WHOLE]
        withdrawn = self._winners()
        for search in (x for x in self.searches if x.winner):
            search.note(search.winner, statistics.median(ratios.get(search.digest, [0])))
            search.winner, search.speedup = {}, 1.0
        self._save(withdrawn)
        return []

    def run(self) -> Outcome:
        """Tunes the model. Ctrl-C saves the trials so far, and ends the run early."""
        earlier = sum(len(search.trials) for search in self.searches)
        try:
            self._search()
            return Outcome(self.searches, earlier, self._decide(), interrupted=False)
        except KeyboardInterrupt:
            self._save()
            return Outcome(self.searches, earlier, [], interrupted=True)
