"""Replays MTPLX's cache traces on `QSACache`, and compares every value that they record."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernweave.generation.qsa_cache import CacheState, QSACache
from kernweave.generation.qsa_trace import Trace
from kernweave.support.errors import memory_to
from kernweave.support.progress import Progress

_HEADS, _HEAD_DIM = 2, 256  # A trace does not record these. They are Qwen3.8-Flash-Next's.
_PERIOD = 257  # of the numbers that a trace appends
_BUFFERS = ("keys", "values", "raw keys", "pooled keys", "mirror")
_FIELDS = (
    "offset",
    "pooled_len",
    "capacities",
    "reserved",
    "nbytes",
    "trimmed",
    "shapes",
    "sha256",
)
# One difference tends to cause others, so few are listed for each trace.
_LISTED_OF_TRACE, _LISTED = 3, 30


@dataclass(frozen=True)
class Difference:
    line: int
    field: str  # its path within the line
    meaning: str
    recorded: Any
    replayed: Any


@dataclass
class Tally:
    agreeing: int = 0
    compared: int = 0


@dataclass
class Replay:
    traces: int
    actions: int
    fields: dict[str, Tally] = field(default_factory=lambda: {x: Tally() for x in _FIELDS})
    differing_lines: list[int] = field(default_factory=list)  # one for each trace that differs
    first_differences: list[Difference] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not self.differing_lines


class _Hashed:
    """An array that the trace describes. Its numbers are dropped once they are final."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.array, self.digest = [*array.shape], array, ""

    def finish(self) -> _Hashed:
        floats = np.ascontiguousarray(self.array, "<f4").ravel()
        self.digest = hashlib.sha256(floats.data).hexdigest()
        del self.array
        return self


class _Step(NamedTuple):
    counters: dict[str, Any]
    arrays: list[tuple[str, _Hashed]]


def _numbers(shape: tuple[int, ...], step: int, factor: int, shift: int) -> np.ndarray:
    """Returns what the recorder appended at this step. The numbers are exact in every dtype."""
    period = (factor * np.arange(_PERIOD) + 39 * step + shift) % _PERIOD
    count = math.prod(shape)
    numbers = np.tile(((period - 128) / 128).astype(np.float32), count // _PERIOD + 1)
    return numbers[:count].reshape(shape)


def _append(cache: QSACache, trace: Trace, step: int, tokens: int) -> None:
    blocks = (cache.offset + tokens) // trace.ratio - cache.pooled_len
    shape, factor = (1, tokens, _HEADS, _HEAD_DIM), 34 if step % 2 else 17
    keys, values = (_numbers(shape, step, 17, shift).swapaxes(1, 2) for shift in (47, 60))
    raw = _numbers((1, tokens, trace.dim), step, factor, 21)
    cache.append(keys, values, raw, _numbers((1, blocks, trace.dim), step, factor, 34))


class _Allocations:
    """Follows the whole buffers, whose digests show them as they were when they were replaced."""

    def __init__(self) -> None:
        self._living: dict[str, _Hashed] = {}

    def update(self, cache: QSACache) -> Iterator[tuple[str, _Hashed]]:
        for name, array in zip(_BUFFERS, cache._whole_buffers(), strict=True):
            if array is None:
                continue
            if name in self._living and self._living[name].shape != [*array.shape]:
                self._living.pop(name).finish()
            self._living.setdefault(name, _Hashed(array)).array = array
            yield f"the whole buffer of the {name}", self._living[name]

    def finish(self) -> None:
        while self._living:
            self._living.popitem()[1].finish()


def _steps(trace: Trace) -> list[_Step]:
    """Runs a trace's actions, and returns what the recorder would have noted after each."""
    sizes = {"kv_heads": _HEADS, "head_dim": _HEAD_DIM, "index_dim": trace.dim}
    cache = QSACache(**sizes, ratio=trace.ratio, dtype=trace.dtype)
    allocations, saved, steps = _Allocations(), CacheState(None, None, None, None), []
    for number, action in enumerate(trace.actions):
        counters, arrays = {}, []
        match action.name:
            case "append":
                _append(cache, trace, number, *action.arguments)
            case "reserve":
                cache.reserve(*action.arguments)
            case "ensure":
                cache.ensure(*action.arguments)
            case "trim":
                counters["trimmed"] = cache.trim(*action.arguments)
            case "snapshot":
                saved = cache.snapshot()
            case "restore":
                cache.restore(saved)
                allocations.finish()
            case "view" if (view := cache.view()) is not None:
                arrays.append(("the view", _Hashed(view).finish()))
        arrays += allocations.update(cache)
        valid = zip(_BUFFERS, cache.state(), strict=False)
        arrays += [(f"the valid {name}", _Hashed(x).finish()) for name, x in valid if x is not None]
        counters |= {x: getattr(cache, x) for x in action.recorded if x not in counters}
        steps.append(_Step(counters, arrays))
    allocations.finish()
    return steps


def _comparisons(trace: Trace) -> Iterator[tuple[str, Difference]]:
    """Yields each recorded value beside the replayed one, under its field's name."""

    def pair(path: str, meaning: str, recorded: Any, replayed: Any) -> Difference:
        return Difference(trace.line, trace.prefix + path, meaning, recorded, replayed)

    count = 0
    for number, (action, step) in enumerate(zip(trace.actions, _steps(trace), strict=True)):
        after = f"after {action.name}({', '.join(map(str, action.arguments))})"
        for name, value in action.recorded.items():
            yield name, pair(f"actions[{number}].{name}", after, value, step.counters[name])
        for what, array in step.arrays:
            if count < len(trace.shapes):
                meaning = f"{what} {after}, which is actions[{number}]"
                yield "shapes", pair(f"shapes[{count}]", meaning, trace.shapes[count], array.shape)
                yield (
                    "sha256",
                    pair(f"sha256[{count}]", meaning, trace.digests[count], array.digest),
                )
            count += 1
    if count != len(trace.shapes):
        yield "shapes", pair("shapes", "the number of arrays", len(trace.shapes), count)


@memory_to("replay the trace")
def replay_traces(traces: Sequence[Trace], progress: Progress) -> Replay:
    replay = Replay(len(traces), sum(len(trace.actions) for trace in traces))
    for done, trace in enumerate(traces):
        progress("Replaying", done, len(traces))
        differences = []
        for name, values in _comparisons(trace):
            replay.fields[name].compared += 1
            if values.recorded == values.replayed:
                replay.fields[name].agreeing += 1
            else:
                differences.append(values)
        if differences:
            replay.differing_lines.append(trace.line)
            replay.first_differences += differences[:_LISTED_OF_TRACE]
    del replay.first_differences[_LISTED:]
    return replay
