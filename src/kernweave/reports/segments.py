"""Finds where each of a model's segments lies, and how often and at what sizes a call ran it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.layouts import flattened
from kernweave.contract.script import SIZES, run_script
from kernweave.contract.symbolic import Dim, evaluate
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import interpret
from kernweave.ir.routines import Control, Routine, Run
from kernweave.ir.segments import Split
from kernweave.plan.program import Planned, Program
from kernweave.runtime.profile import StepRecord

Sizes: TypeAlias = Mapping[str, int]
Arrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class SegmentSummary:
    """What the reports say of a segment."""

    number: int
    within: tuple[str, ...]  # the branches and loops around it, from the outside in
    steps: int
    runs: int
    sizes: dict[str, tuple[int, int]]  # the least and the greatest value of each symbol


@dataclass
class SegmentRuns:
    """One segment of a plan, with the sizes at which it ran in one call."""

    number: int
    program: Program
    first_step: int  # among the steps of all segments
    within: tuple[str, ...]
    symbols: Sequence[str]
    _runs: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def note_run(self, sizes: Sizes) -> None:
        self._runs[tuple(sizes[name] for name in self.symbols)] += 1

    @property
    def count(self) -> int:
        return self._runs.total()

    @property
    def distinct_sizes(self) -> list[Sizes]:
        return [dict(zip(self.symbols, values, strict=True)) for values in self._runs]

    @property
    def largest_sizes(self) -> Sizes | None:
        """The sizes of the run that needed the largest arena, if there was any run."""
        arena = self.program.arena
        return max(
            self.distinct_sizes, key=lambda x: (arena.offsets(x)[1], *x.values()), default=None
        )

    def total(self, amount: Dim) -> int:
        """Sums a formula, such as a step's FLOPs, over the runs."""
        runs = zip(self.distinct_sizes, self._runs.values(), strict=True)
        return sum(count * evaluate(amount, sizes.__getitem__) for sizes, count in runs)

    def summary(self) -> SegmentSummary:
        columns = zip(self.symbols, zip(*self._runs, strict=True), strict=False)
        sizes = {name: (min(values), max(values)) for name, values in columns}
        return SegmentSummary(self.number, self.within, len(self.program.steps), self.count, sizes)


def _parts(node: Node) -> list[str]:
    """Names the inner graphs of a loop or a branch. The compiler adds some branches of its own."""
    owner = node.where or "the model"
    if node.op == "text":
        return []
    if node.op == "loop":
        return [f"the body of {owner}"]
    if any(origin.kind == "If" for origin in node.origins):
        return [f"the {side} branch of {owner}" for side in ("then", "else")]
    return [f"branch {number} of those added for {owner}" for number in (1, 2)]


def placed_segments(
    routine: Routine, within: tuple[str, ...] = ()
) -> Iterator[tuple[Run, tuple[str, ...]]]:
    """Yields the step that runs each segment, with the branches and loops that it lies in."""
    for step in routine.steps:
        if isinstance(step, Run):
            yield step, within
        elif isinstance(step, Control):
            for part, inner in zip(_parts(step.node), step.routines, strict=True):
                yield from placed_segments(inner, (*within, part))


def _segments_of(plan: Planned) -> list[SegmentRuns]:
    if isinstance(plan, Program):
        return [SegmentRuns(0, plan, 0, (), plan.signature.symbols)]
    starts = list(accumulate((len(x.steps) for x in plan.segments), initial=0))
    return [
        SegmentRuns(run.segment, plan.segments[run.segment], starts[run.segment], within, run.sizes)
        for run, within in sorted(placed_segments(plan.split.routine), key=lambda x: x[0].segment)
    ]


def follow_call(
    split: Split, feeds: Mapping[str, Any], visit: Callable[[int, Arrays], None]
) -> None:
    """Interprets a call, and shows `visit` each segment's number and operands before it runs.

    A segment that ends the call is only visited, since nothing depends on its results.
    """
    last = split.routine.steps[-1] if split.routine.steps else None

    def run(number: int, operands: Arrays) -> Mapping[str, Any]:
        visit(number, operands)
        segment = split.segments[number]
        if isinstance(last, Run) and last.segment == number:
            return dict.fromkeys(segment.outputs)
        return interpret(segment, operands)

    arrays = split.signature.arrays(flattened(feeds, split.input_layout))
    segments = [partial(run, number) for number in range(len(split.segments))]
    run_script(split.routine.script(), segments, split.signature.bind(arrays), arrays)


def runs_by_interpreter(plan: Planned, feeds: Mapping[str, Any] | None) -> list[SegmentRuns]:
    """Returns the segments that have steps. The plan may be for any target.

    A model of one segment is not run at all, and needs no feeds if its sizes are fixed.
    """
    segments = _segments_of(plan)
    if isinstance(plan, Program):
        signature = plan.signature
        segments[0].note_run({} if feeds is None else signature.bind(signature.arrays(feeds)))
        return segments

    def visit(number: int, operands: Arrays) -> None:
        segment = segments[number]
        segment.note_run(dict(zip(segment.symbols, operands[SIZES].tolist(), strict=True)))

    follow_call(plan.split, feeds or {}, visit)
    return [segment for segment in segments if segment.program.steps]


def runs_in_profile(plan: Planned, call: Sequence[StepRecord]) -> list[SegmentRuns]:
    """Returns the segments that have steps, as a profiled call of the compiled plan ran them."""
    segments = _segments_of(plan)
    for record in call:
        if record.number == segments[record.segment].first_step:
            segments[record.segment].note_run(record.sizes)
    return [segment for segment in segments if segment.program.steps]
