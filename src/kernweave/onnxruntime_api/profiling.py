"""The profile that `SessionOptions.enable_profiling` asks for, in the format of Chrome's traces."""

from __future__ import annotations

import json
import os
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from kernweave.onnxruntime_api.providers import PROVIDER
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.profile import StepRecord
from kernweave.support.errors import KernweaveError
from kernweave.support.output_files import atomic_write

_MOST_EVENTS = 1_000_000  # as in ONNX Runtime


def _steps(model: RuntimeModel, feeds: Mapping[str, Any]) -> list[StepRecord]:
    """Runs the model once more to time its steps, if that is possible and changes nothing."""
    with suppress(KernweaveError):
        return [] if model.updated else model.profile(feeds)
    return _steps(model.general(), feeds) if model.general else []


def _write(path: Path, events: list[dict[str, Any]], process: int) -> None:
    if os.getpid() == process:  # A forked child leaves the file to its parent.
        with atomic_write(path) as file:
            file.write(("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n").encode())


class Profile:
    """Collects events. They are written at `end`, or else when the session or the process ends."""

    def __init__(self, prefix: str, start: int) -> None:
        """`start` is the monotonic time, in nanoseconds, at which the session began to load."""
        now = time.monotonic_ns()
        self.start_ns, self._origin = time.time_ns() - (now - start), start
        self.name = f"{prefix}_{datetime.now().strftime('%Y-%m-%d_%H-%M-%S_%f')[:-3]}.json"
        self._events: list[dict[str, Any]] = []
        self.end = weakref.finalize(
            self, _write, Path(self.name).absolute(), self._events, os.getpid()
        )
        self.add("Session", "session_initialization", start, now)

    def add(self, category: str, name: str, start: int, end: int, **details: Any) -> None:
        """Records an event between two monotonic times, in nanoseconds."""
        if len(self._events) < _MOST_EVENTS:
            who = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"dur": (end - start) // 1000, "ts": (start - self._origin) // 1000, "ph": "X"}
            self._events.append({"cat": category, **who, **when, "name": name, "args": details})

    def add_run(self, model: RuntimeModel, feeds: Mapping[str, Any], start: int) -> None:
        """Records a run that has just ended, with an event for each of its kernels."""
        end = time.monotonic_ns()
        for step in _steps(model, feeds):
            name = f"{step.sources[-1] if step.sources else step.name}_kernel_time"
            details = {"op_name": step.name, "provider": PROVIDER, "nodes": step.sources}
            details["node_index"] = str(step.number)
            self.add("Node", name, start + step.start, start + step.end, **details)
        self.add("Session", "model_run", start, end)
