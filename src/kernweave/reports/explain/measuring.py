"""Measures each step's time on this machine, and how the threads shared its work."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernweave.backend.emit import Progress
from kernweave.reports.display import counted
from kernweave.reports.explain.report import Phase, Report, Stage, Timing
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.profile import StepRecord
from kernweave.runtime.targets import processor_for
from kernweave.timing.kernel_report import Call, report_kernels
from kernweave.timing.roofs import roofs_of, workers_of

# Unless the number of calls is given, a slow model gets fewer.
_ROUNDS, _PATIENCE_SECONDS = 15, 10


def _profiled_calls(
    model: RuntimeModel, feeds: Mapping[str, np.ndarray], rounds: int | None, progress: Progress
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


def _length_ns(step: StepRecord) -> int:
    return step.end - step.start


def _busy_ns(step: StepRecord, threads: int) -> tuple[int, ...]:
    busy = [0] * threads
    for worker, _, start, end in step.spans:
        busy[worker] += end - start
    return tuple(busy)


def with_times(
    report: Report,
    model: RuntimeModel,
    feeds: Mapping[str, np.ndarray],
    rounds: int | None,
    progress: Progress,
) -> Report:
    """Profiles the model, and returns the report with the times and the workers' loads added."""
    calls, threads = _profiled_calls(model, feeds, rounds, progress), workers_of(model)
    peaks = roofs_of(model)
    kernels, phases, loads = [], [], []
    for number, kernel in enumerate(report.kernels):
        runs: list[Call] = [[call[number]] for call in calls]
        (timed,) = report_kernels(runs, threads, *peaks)
        kernels.append(replace(kernel, time=timed.seconds, idle=timed.barrier_seconds))
        # Plot each kernel's median run. One whole call has stalls that the table would not show.
        step = sorted((run for (run,) in runs), key=_length_ns)[len(runs) // 2]
        loads.append(_busy_ns(step, threads))
        stage = Stage("compute", step.name, timed.seconds, number, _length_ns(step))
        phases.append(Phase(number, [stage]))
    sample = f"each kernel's median over {len(calls)} calls" if len(calls) > 1 else "a single call"
    with_threads = f", with {counted(threads, 'thread')}" * (report.worker == "thread")
    note = f"Measured on {processor_for(model.target)}{with_threads}: {sample}."
    return replace(
        report,
        timing=Timing("measured", note, sum(kernel.time or 0 for kernel in kernels), *peaks),
        kernels=kernels,
        phases=phases,
        loads=loads,
    )
