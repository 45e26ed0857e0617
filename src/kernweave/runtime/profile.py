"""When each task of one call ran, and on which worker."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from kernweave.contract.abi import SPAN_WORDS, Trace
from kernweave.contract.symbolic import evaluate, from_json
from kernweave.runtime.model import Model
from kernweave.runtime.segmented import SegmentedModel

if TYPE_CHECKING:
    from kernweave.runtime.cuda.model import CudaModel

_Span = tuple[int, int, int, int]  # worker, task, start, end
# The symbols' values, then each step's count of tasks and its spans.
_Measured = tuple[dict[str, int], list[tuple[int, list[_Span]]]]


@dataclass(frozen=True)
class StepRecord:
    """Times are nanoseconds from the start of the call. A step starts when the last one ended."""

    name: str
    sources: tuple[str, ...]
    flops: int
    bytes: int
    start: int
    end: int
    tasks: int
    spans: list[_Span]


def _traced(model: Model, feeds: Mapping[str, Any], capacity: int) -> np.ndarray:
    trace = np.full(Trace.SPANS + capacity * SPAN_WORDS, 0, np.int64)
    trace[Trace.CAPACITY] = capacity
    began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    model._call(feeds, trace.ctypes.data)
    count = int(trace[Trace.COUNT])
    if count > capacity:
        return _traced(model, feeds, count)
    spans = trace[Trace.SPANS :].reshape(-1, SPAN_WORDS)[:count]
    spans[:, -2:] -= began
    return spans


def _cpu_spans(model: Model, feeds: Mapping[str, Any]) -> _Measured:
    signature = model._signature
    symbols = signature.bind(signature.arrays(feeds))
    spans: list[list[_Span]] = [[] for _ in model._artifact.manifest["steps"]]
    for step, *span in _traced(model, feeds, 1 << 14).tolist():
        spans[step].append(tuple(span))
    return symbols, [(len(own), own) for own in spans]


def _gpu_spans(model: CudaModel, feeds: Mapping[str, Any]) -> _Measured:
    """A GPU is one worker, and a step's blocks are its tasks."""
    symbols, timings = model._time_steps(feeds)
    steps: list[tuple[int, list[_Span]]] = [(0, []) for _ in model._artifact.manifest["steps"]]
    clock = 0
    for step, blocks, nanoseconds in timings:
        steps[step] = blocks, [(0, 0, clock, clock + nanoseconds)]
        clock += nanoseconds
    return symbols, steps


def _of_segments(model: SegmentedModel, feeds: Mapping[str, Any]) -> list[StepRecord]:
    """As if they ran back to back. Each runs once more, for its results."""
    records: list[StepRecord] = []

    def run(segment: Model, own: Mapping[str, Any]) -> dict[str, np.ndarray]:
        found, results = profile_call(segment, own), segment.run(own)
        shift = (records[-1].end if records else 0) - (found[0].start if found else 0)
        for x in found:
            spans = [
                (worker, task, start + shift, end + shift) for worker, task, start, end in x.spans
            ]
            records.append(replace(x, start=x.start + shift, end=x.end + shift, spans=spans))
        return results

    model._call_through([partial(run, segment) for segment in model._segments], feeds)
    return records


def profile_call(model: Model, feeds: Mapping[str, Any]) -> list[StepRecord]:
    if isinstance(model, SegmentedModel):
        return _of_segments(model, feeds)
    if model._artifact.is_for_gpu:
        symbols, measured = _gpu_spans(cast("CudaModel", model), feeds)
    else:
        symbols, measured = _cpu_spans(model, feeds)
    size_of = symbols.__getitem__
    records, clock = [], min((span[2] for _, own in measured for span in own), default=0)
    for step, (tasks, own) in zip(model._artifact.manifest["steps"], measured, strict=True):
        start, clock = clock, max((span[3] for span in own), default=clock)
        flops, moved = (evaluate(from_json(step[key]), size_of) for key in ("flops", "bytes"))
        sources = tuple(step["sources"])
        records.append(StepRecord(step["name"], sources, flops, moved, start, clock, tasks, own))
    return records
