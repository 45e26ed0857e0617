"""Times engines against each other, each in its own process, in short alternating rounds.

A machine's speed drifts by more than engines differ. So engines are compared round by round,
and only the median of those ratios is reported.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kernweave.onnxruntime_api import installed
from kernweave.onnxruntime_api.replacing import restoring_variables
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing import engine_process

PEERS = ("onnxruntime", "openvino")
ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Entrant:
    """One engine in a race, with its model and settings."""

    engine: str  # a name in engine_process.ENGINES, or "module:function" for one like them
    model: Path  # an artifact for Kernweave, an ONNX file for a peer
    threads: int
    fixed_sizes: Mapping[str, int] = field(default_factory=dict)  # for a peer to specialise on
    updated: Sequence[str] = ()  # inputs that a call changes; appended to `Result.outputs`
    environment: Mapping[str, str] = field(default_factory=dict)
    launcher: Sequence[str] = ()  # a command that starts the engine's Python
    most_rounds: int | None = None  # for an engine so slow that it would take all the time


@dataclass(frozen=True)
class Estimate:
    """A summary of noisy measurements."""

    median: float
    spread: float  # the interquartile range, as a share of the median

    @staticmethod
    def of(samples: Sequence[float]) -> Estimate:
        low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
        return Estimate(median, (high - low) / median)


@dataclass
class Result:
    """What a race measured of one entrant."""

    version: str
    import_seconds: float
    load_seconds: float
    first_call_seconds: float
    outputs: list[np.ndarray]
    rounds: list[float] = field(default_factory=list)  # each round's median call, in seconds
    peak_bytes: int = 0

    @property
    def seconds(self) -> Estimate:
        return Estimate.of(self.rounds)

    def speed_over(self, other: Result) -> Estimate:
        """Returns the ratio of speeds in the rounds that both ran. Above 1, this one is faster."""
        return Estimate.of([b / a for a, b in zip(self.rounds, other.rounds, strict=False)])

    def error_against(self, other: Result) -> float:
        if len(self.outputs) != len(other.outputs):  # A sequence has another length.
            return math.inf
        return max(map(relative_error, self.outputs, other.outputs), default=0.0)


def check_peers(names: Sequence[str]) -> None:
    for name in names:
        if name not in PEERS:
            raise KernweaveError(f"unknown engine {name!r}; choose from {list(PEERS)}")
        if not (installed.folders() if name == "onnxruntime" else importlib.util.find_spec(name)):
            raise KernweaveError(f"{name} is not installed; add it with `pip install {name}`")


@dataclass
class _Child:
    """A process that runs engine_process.py."""

    engine: str
    process: subprocess.Popen[str]

    def ask(self, request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):  # reported below, with the exit status
            print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise KernweaveError(f"{self.engine} stopped with status {self.process.wait()}")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise KernweaveError(f"{self.engine} cannot run the model: {reply['error']}")
        return reply


class Processes:
    """The engines' processes, by label. Races that share them start each engine only once."""

    def __init__(self) -> None:
        self._children: dict[str, _Child] = {}

    def child(self, label: str, entrant: Entrant) -> _Child:
        if label not in self._children:
            # Under `kernweave exec`, Kernweave would otherwise race against itself.
            environment = os.environ | restoring_variables()
            process = subprocess.Popen(
                [*entrant.launcher, sys.executable, "-P", engine_process.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                # NumPy's pool would spin at start-up.
                env={**environment, "OPENBLAS_NUM_THREADS": "1", **entrant.environment},
            )
            self._children[label] = _Child(entrant.engine, process)
        return self._children[label]

    def close(self) -> None:
        """Stops every process. A later race starts new ones, as it must after a failure."""
        while self._children:
            process = self._children.popitem()[1].process
            process.kill()
            process.communicate()


def _saved(value: Any, path: str) -> Any:
    """Writes an input to a file, or a sequence to several. Returns their paths, in its form."""
    if isinstance(value, list):
        return [_saved(item, f"{path}-{number}") for number, item in enumerate(value)]
    if value is None:
        return None
    np.save(f"{path}.npy", np.asarray(value, value.dtype.newbyteorder("="), order="C"))
    return f"{path}.npy"


def _open(child: _Child, entrant: Entrant, feeds: dict[str, Any], out: Path) -> Result:
    job = {**vars(entrant), "model": str(entrant.model), "feeds": feeds, "outputs": str(out)}
    start_up = child.ask(job)
    with np.load(out) as outputs:
        return Result(**start_up, outputs=list(outputs.values()))


def race(
    entrants: Mapping[str, Entrant],
    feeds: Mapping[str, Any],
    rounds: int,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
    processes: Processes | None = None,
) -> dict[str, Result]:
    """Runs the race, and returns each entrant's result.

    With no rounds, the engines only open the model and call it once.
    """
    children: dict[str, _Child] = {}
    results: dict[str, Result] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernweave-")))
        processes = processes or stack.enter_context(closing(Processes()))
        files = {x: _saved(feeds[x], f"{folder}/input-{number}") for number, x in enumerate(feeds)}
        for number, (label, entrant) in enumerate(entrants.items()):
            progress("starting engines", number, len(entrants))
            children[label] = child = processes.child(label, entrant)
            results[label] = _open(child, entrant, files, folder / f"outputs-{number}.npz")
        order = list(entrants)
        for number in range(rounds):
            progress("timing", number, rounds)
            for label in order:
                if number < (entrants[label].most_rounds or rounds):
                    reply = children[label].ask(ROUND_SECONDS)
                    results[label].rounds.append(reply["seconds"])
                    results[label].peak_bytes = reply["peak_bytes"]
            order.append(order.pop(0))  # no engine is always first
    return results
