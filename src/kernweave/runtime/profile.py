"""The profile of one call: when each task ran, and on which worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernweave.contract.formula_json import from_json
from kernweave.contract.symbolic import evaluate

Span = tuple[int, int, int, int]  # worker, task, start, end
StepTimes = tuple[int, list[Span]]  # a step's count of tasks, and its spans


@dataclass(frozen=True)
class StepRecord:
    """The work and the times of one step.

    Times are nanoseconds from the start of the call. A step starts when the one before it ended.
    """

    name: str
    sources: tuple[str, ...]
    flops: int
    bytes: int
    start: int
    end: int
    tasks: int
    spans: list[Span]
    number: int  # the step's place among those of all the model's segments
    segment: int
    sizes: Mapping[str, int]

    def delayed(self, delay: int) -> StepRecord:
        spans = [(worker, task, a + delay, b + delay) for worker, task, a, b in self.spans]
        return replace(self, start=self.start + delay, end=self.end + delay, spans=spans)


def step_records(
    steps: Sequence[Mapping[str, Any]],
    sizes: Iterable[Mapping[str, int]],
    times: Sequence[StepTimes],
) -> list[StepRecord]:
    """Joins the steps of a manifest with the sizes and the times that each had in one call.

    Unless they simply run in order, the steps also have a `number` and a `segment`.
    """
    records: list[StepRecord] = []
    clock = min((span[2] for _, spans in times for span in spans), default=0)
    for step, symbols, (tasks, spans) in zip(steps, sizes, times, strict=False):
        size_of = symbols.__getitem__
        start, clock = clock, max((span[3] for span in spans), default=clock)
        flops, moved = (evaluate(from_json(step[key]), size_of) for key in ("flops", "bytes"))
        work = step["name"], tuple(step["sources"]), flops, moved
        place = step.get("number", len(records)), step.get("segment", 0)
        records.append(StepRecord(*work, start, clock, tasks, spans, *place, symbols))
    return records
