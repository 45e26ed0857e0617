"""Turns the timestamps of profiled calls into a table of kernels, or a Chrome trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeAlias

from kernweave.runtime.profile import StepRecord

Call: TypeAlias = Sequence[StepRecord]


@dataclass(frozen=True)
class KernelReport:
    """The totals of the steps that have one name and do equal work, such as a product per layer."""

    name: str
    count: int
    seconds: float  # of all the steps together
    share: float  # of the whole call
    flops_per_second: float
    bytes_per_second: float
    roofline_share: float  # the time that the machine's peaks allow, over the time taken
    bound: str  # which peak sets that time: "compute" or "memory"
    barrier_seconds: float
    tasks: int
    sources: list[tuple[str, ...]]  # of each step


def _idle_ns(step: StepRecord, threads: int) -> float:
    """Returns how long the average worker had no task in this step."""
    busy = sum(end - start for _, _, start, end in step.spans)
    return max(0.0, float(step.end - step.start - busy / threads))


def report_kernels(
    calls: Sequence[Call], threads: int, peak_flops: float, peak_bytes: float
) -> list[KernelReport]:
    """Returns the reports, slowest first. A step's time is its median over the calls."""
    groups: dict[tuple[str, int, int], list[Call]] = defaultdict(list)
    for runs in zip(*calls, strict=True):
        groups[runs[0].name, runs[0].flops, runs[0].bytes].append(runs)
    times = {
        # At least a nanosecond: a step over an empty tensor may not move the clock.
        key: max(1, sum(median(run.end - run.start for run in runs) for runs in steps)) * 1e-9
        for key, steps in groups.items()
    }
    reports = []
    for (name, flops, traffic), steps in groups.items():
        seconds = times[name, flops, traffic]
        flop_rate, byte_rate = flops * len(steps) / seconds, traffic * len(steps) / seconds
        idle = sum(median(_idle_ns(run, threads) for run in runs) for runs in steps)
        reports.append(
            KernelReport(
                name=name,
                count=len(steps),
                seconds=seconds,
                share=seconds / sum(times.values()),
                flops_per_second=flop_rate,
                bytes_per_second=byte_rate,
                roofline_share=max(flop_rate / peak_flops, byte_rate / peak_bytes),
                bound="compute" if flop_rate / peak_flops > byte_rate / peak_bytes else "memory",
                barrier_seconds=idle * 1e-9,
                tasks=steps[0][0].tasks,
                sources=[runs[0].sources for runs in steps],
            )
        )
    return sorted(reports, key=lambda report: -report.seconds)


def typical_call(calls: Sequence[Call]) -> Call:
    """Returns the call of median duration."""
    by_length = sorted(calls, key=lambda call: call[-1].end if call else 0)
    return by_length[len(calls) // 2]


def chrome_trace(call: Call) -> dict[str, Any]:
    """Returns a trace with one track for the steps, and one for each worker's tasks."""

    def event(name: str, track: int, start: float, end: float, **args: Any) -> dict[str, Any]:
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        return {"name": name, "ph": "X", "pid": 0, "tid": track, **times, "args": args}

    events = []
    tracks = {0: "steps"}
    for step in call:
        work = {"sources": step.sources, "flops": step.flops, "bytes": step.bytes}
        events.append(event(step.name, 0, step.start, step.end, **work, tasks=step.tasks))
        for worker, task, start, end in step.spans:
            tracks[worker + 1] = f"worker {worker}"
            events.append(event(step.name, worker + 1, start, end, task=task))
    names = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": track, "args": {"name": name}}
        for track, name in sorted(tracks.items())
    ]
    return {"traceEvents": [*names, *events], "displayTimeUnit": "ns"}
