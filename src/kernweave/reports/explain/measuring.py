"""Measures each step's time on this machine, and how the threads shared its work."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from kernweave.backend.emit import Progress
from kernweave.reports.display import counted
from kernweave.reports.explain.report import Phase, Report, Stage, Timing
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.targets import processor_for
from kernweave.timing.kernel_report import median_seconds
from kernweave.timing.roofs import roofs_of, workers_of
from kernweave.timing.step_totals import Call, step_totals

# Unless the number of calls is given, a slow model gets fewer.
_ROUNDS, _PATIENCE_SECONDS = 15, 10


def profiled_calls(
    model: RuntimeModel, feeds: Mapping[str, Any], rounds: int | None, progress: Progress
) -> list[Call]:
    progress("Timing", 0, rounds or _ROUNDS)
    model.run(feeds)  # pages in the weights and the arena
    calls: list[Call] = []
    start = time.perf_counter()
    while len(calls) < (rounds or _ROUNDS):
        calls.append(model.profile(feeds))
        if rounds is None and time.perf_counter() - start > _PATIENCE_SECONDS:
            break
    return calls


def with_times(report: Report, model: RuntimeModel, calls: Sequence[Call]) -> Report:
    """Returns the report with the times and the workers' loads of the profiled calls added."""
    threads, peaks = workers_of(model), roofs_of(model)
    totals = {step[0].first.number: step for step in step_totals(calls)}
    kernels, phases, loads = [], [], list[tuple[int, ...]]()
    for number, kernel in enumerate(report.kernels):
        if not kernel.runs:
            kernels.append(replace(kernel, time=0.0, idle=0.0))
            phases.append(Phase(number, []))
            continue
        step = sorted(totals[number], key=lambda total: total.nanoseconds)
        seconds = median_seconds([step])
        idle = median(total.idle_nanoseconds(threads) for total in step) * 1e-9
        kernels.append(replace(kernel, time=seconds, idle=idle))
        # Plot each kernel's median run. One whole call has stalls that the table would not show.
        typical = step[len(step) // 2]
        stage = Stage("compute", kernel.kind, seconds, len(loads), typical.nanoseconds)
        loads.append(tuple(typical.busy[worker] for worker in range(threads)))
        phases.append(Phase(number, [stage]))
    sample = f"each kernel's median over {len(calls)} calls" if len(calls) > 1 else "a single call"
    with_threads = f", with {counted(threads, 'thread')}" * (report.worker == "thread")
    note = f"Measured on {processor_for(model.target)}{with_threads}: {sample}."
    if any(kernel.runs > 1 for kernel in kernels):
        note += " A kernel in a loop is summed over the turns."
    return replace(
        report,
        timing=Timing("measured", note, sum(kernel.time or 0 for kernel in kernels), *peaks),
        kernels=kernels,
        phases=phases,
        loads=loads,
    )
