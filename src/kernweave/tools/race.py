"""Timing engines against each other: a process each, in short alternating rounds.

A machine's speed drifts by more than engines differ. So engines are compared round by round,
and only the median of those ratios is reported.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kernweave.errors import KernweaveError
from kernweave.tools import engine_process
from kernweave.tools.difference import relative_error

PEERS = ("onnxruntime", "openvino")
ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Entrant:
    engine: str
    model: Path  # an artifact for Kernweave, an ONNX file for a peer
    threads: int
    fixed_sizes: Mapping[str, int] = field(default_factory=dict)  # for a peer to specialise on


@dataclass(frozen=True)
class Estimate:
    median: float
    spread: float  # the interquartile range, as a share of the median

    @staticmethod
    def of(samples: Sequence[float]) -> Estimate:
        low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
        return Estimate(median, (high - low) / median)


@dataclass
class Result:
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
        """Above 1 where this engine is the faster."""
        return Estimate.of([b / a for a, b in zip(self.rounds, other.rounds, strict=True)])

    def error_against(self, other: Result) -> float:
        return max(relative_error(a, b) for a, b in zip(self.outputs, other.outputs, strict=True))


def check_peers(names: Sequence[str]) -> None:
    for name in names:
        if name not in PEERS:
            raise KernweaveError(f"unknown engine {name!r}; choose from {list(PEERS)}")
        if importlib.util.find_spec(name) is None:
            raise KernweaveError(f"{name} is not installed; add it with `pip install {name}`")


@dataclass
class _Child:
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


@contextmanager
def _started(entrant: Entrant, feeds: dict[str, str], out: Path) -> Iterator[tuple[_Child, Result]]:
    process = subprocess.Popen(
        [sys.executable, "-P", engine_process.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy's pool would spin at start-up
    )
    try:
        child = _Child(entrant.engine, process)
        job = {**vars(entrant), "model": str(entrant.model), "feeds": feeds, "outputs": str(out)}
        opening = child.ask(job)
        with np.load(out) as outputs:
            result = Result(**opening, outputs=list(outputs.values()))
        yield child, result
    finally:
        process.kill()
        process.communicate()


def race(
    entrants: Mapping[str, Entrant],
    feeds: Mapping[str, np.ndarray],
    rounds: int,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> dict[str, Result]:
    """Each entrant's result. With no rounds, the engines only open the model and call it once."""
    children: dict[str, _Child] = {}
    results: dict[str, Result] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernweave-")))
        files = {name: str(folder / f"input-{number}.npy") for number, name in enumerate(feeds)}
        for name, array in feeds.items():
            np.save(files[name], np.asarray(array, array.dtype.newbyteorder("="), order="C"))
        for number, (label, entrant) in enumerate(entrants.items()):
            progress("starting engines", number, len(entrants))
            started = _started(entrant, files, folder / f"outputs-{number}.npz")
            children[label], results[label] = stack.enter_context(started)
        order = list(entrants)
        for number in range(rounds):
            progress("timing", number, rounds)
            for label in order:
                reply = children[label].ask(ROUND_SECONDS)
                results[label].rounds.append(reply["seconds"])
                results[label].peak_bytes = reply["peak_bytes"]
            order.append(order.pop(0))  # no engine is always first
    return results
