"""Sums up each step over all the times that it ran in one call, as it does in a loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.profile import StepRecord

Call: TypeAlias = Sequence[StepRecord]


@dataclass(frozen=True)
class StepTotal:
    first: StepRecord  # its first run, which says what the step is
    runs: int
    flops: int
    bytes: int
    tasks: int
    most_tasks: int  # in one run
    nanoseconds: int
    busy: Counter[int]  # the nanoseconds that each worker spent in its tasks

    def idle_nanoseconds(self, threads: int) -> float:
        """Returns how long the average worker had no task in this step."""
        return max(0.0, self.nanoseconds - self.busy.total() / threads)


def _total(runs: Sequence[StepRecord]) -> StepTotal:
    busy = Counter[int]()
    for worker, _, start, end in (span for run in runs for span in run.spans):
        busy[worker] += end - start
    return StepTotal(
        runs[0],
        len(runs),
        sum(run.flops for run in runs),
        sum(run.bytes for run in runs),
        sum(run.tasks for run in runs),
        max(run.tasks for run in runs),
        sum(run.end - run.start for run in runs),
        busy,
    )


def step_totals(calls: Sequence[Call]) -> list[list[StepTotal]]:
    """Returns, for each step that ran, its total in each of the calls in which it did."""
    steps: dict[object, dict[int, list[StepRecord]]] = defaultdict(lambda: defaultdict(list))
    for number, call in enumerate(calls):
        for run in call:  # Segments that Python joins each number their steps from 0.
            steps[run.number, run.name, run.sources][number].append(run)
    return [list(map(_total, by_call.values())) for by_call in steps.values()]


def steps_not_run(model: RuntimeModel, calls: Sequence[Call]) -> dict[int, int]:
    """Returns the number of each step of a routine that no call reached, with its segment's."""
    starts = model.artifact.manifest.get("segment_starts", ())
    reached = {run.number for call in calls for run in call}
    return {
        number: segment
        for segment, bounds in enumerate(zip(starts, starts[1:], strict=False))
        for number in range(*bounds)
        if number not in reached
    }
