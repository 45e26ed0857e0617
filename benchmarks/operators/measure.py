"""Checks one case against ONNX Runtime, and times the two engines in alternating rounds.

Both engines run in this process, since starting a process would take longer than a case does.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnxruntime

import kernweave
from benchmarks.operators.net import Case, Net, Openness
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.engine_process import median_seconds
from kernweave.timing.race import Estimate

_TOLERANCE = 1e-3  # of the relative L2 error
_ROUND_SECONDS = 0.03
_PAUSE_SECONDS, _MOST_PAUSES = 0.005, 200


@dataclass(frozen=True)
class Timing:
    our_seconds: float
    peer_seconds: float
    speed: Estimate  # ours over the peer's, round by round


def _round(call: Callable[[], object]) -> float:
    """Times one engine, once the other's threads have stopped spinning."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - used < _PAUSE_SECONDS / 5:
            break
    call()  # This wakes the pool and refills the caches.
    return median_seconds(call, _ROUND_SECONDS)


class Pair:
    """One case, loaded in both engines."""

    def __init__(self, case: Case, openness: Openness, threads: int) -> None:
        net = Net()
        model = net.model(case(net), openness)
        start = time.perf_counter()
        self._ours = partial(kernweave.compile(model, threads=threads).run, net.feeds)
        self.compile_seconds = time.perf_counter() - start
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._peer = partial(session.run, None, net.feeds)

    def checked_error(self) -> float:
        """Returns the largest relative error of an output, and raises if that is too large."""
        pairs = zip(self._ours().values(), self._peer(), strict=True)
        errors = [relative_error(ours, theirs) for ours, theirs in pairs]
        if wrong := [error for error in errors if not error < _TOLERANCE]:
            raise KernweaveError(f"the results differ by {wrong[0]:.1e}")
        return max(errors)

    def timing(self, rounds: int) -> Timing:
        pairs = [(_round(self._ours), _round(self._peer)) for _ in range(rounds)]
        ours, peer = (Estimate.of(times).median for times in zip(*pairs, strict=True))
        return Timing(ours, peer, Estimate.of([theirs / own for own, theirs in pairs]))
