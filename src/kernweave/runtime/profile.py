"""When each task of one call ran, and on which worker."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernweave.artifact.abi import SPAN_WORDS, Trace
from kernweave.runtime.model import Model
from kernweave.symbolic import evaluate, from_json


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
    spans: list[tuple[int, int, int, int]]  # worker, task, start, end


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


def profile_call(model: Model, feeds: Mapping[str, Any]) -> list[StepRecord]:
    steps, signature = model._artifact.manifest["steps"], model._signature
    size_of = signature.bind(signature.arrays(feeds)).__getitem__
    spans: list[list[tuple[int, int, int, int]]] = [[] for _ in steps]
    for step, *span in _traced(model, feeds, 1 << 14).tolist():
        spans[step].append(tuple(span))
    records, clock = [], min((span[2] for own in spans for span in own), default=0)
    for step, own in zip(steps, spans, strict=True):
        start, clock = clock, max((span[3] for span in own), default=clock)
        flops, moved = (evaluate(from_json(step[key]), size_of) for key in ("flops", "bytes"))
        sources = tuple(step["sources"])
        records.append(StepRecord(step["name"], sources, flops, moved, start, clock, len(own), own))
    return records
