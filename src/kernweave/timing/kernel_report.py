"""Turns the timestamps of profiled calls into a table of kernels, or a Chrome trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from kernweave.timing.step_totals import Call, StepTotal, step_totals


@dataclass(frozen=True)
class KernelReport:
    """The totals of the steps that have one name and do equal work, such as a product per layer."""

    name: str
    segment: int
    count: int
    runs: int  # of each step, in one call
    seconds: float  # of all the steps together
    share: float  # of the whole call
    flops_per_second: float
    bytes_per_second: float
    roofline_share: float  # the time that the machine's peaks allow, over the time taken
    bound: str  # which peak sets that time: "compute" or "memory"
    barrier_seconds: float
    tasks: int  # the most in one run
    sources: list[tuple[str, ...]]  # of each step


def median_seconds(steps: Sequence[Sequence[StepTotal]]) -> float:
    """Sums the steps' median times. A step over an empty tensor may not move the clock."""
    return max(1, sum(median(total.nanoseconds for total in step) for step in steps)) * 1e-9


def report_kernels(
    calls: Sequence[Call], threads: int, peak_flops: float, peak_bytes: float
) -> list[KernelReport]:
    """Returns the reports, slowest first.

    A step's time is its median over the calls, in each of which a loop's turns are summed.
    """
    groups: dict[tuple[str, int, int, int], list[list[StepTotal]]] = defaultdict(list)
    for step in step_totals(calls):
        first = step[0].first
        groups[first.name, first.segment, step[0].flops, step[0].bytes].append(step)
    whole, reports = sum(map(median_seconds, groups.values())), []
    for (name, segment, flops, traffic), steps in groups.items():
        seconds = median_seconds(steps)
        flop_rate, byte_rate = flops * len(steps) / seconds, traffic * len(steps) / seconds
        idle = sum(median(total.idle_nanoseconds(threads) for total in step) for step in steps)
        reports.append(
            KernelReport(
                name=name,
                segment=segment,
                count=len(steps),
                runs=steps[0][0].runs,
                seconds=seconds,
                share=seconds / whole,
                flops_per_second=flop_rate,
                bytes_per_second=byte_rate,
                roofline_share=max(flop_rate / peak_flops, byte_rate / peak_bytes),
                bound="compute" if flop_rate / peak_flops > byte_rate / peak_bytes else "memory",
                barrier_seconds=idle * 1e-9,
                tasks=steps[0][0].most_tasks,
                sources=[step[0].first.sources for step in steps],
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
