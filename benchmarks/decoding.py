"""Whisper's merged decoder against ONNX Runtime, token by token, so each call has a new length."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Mapping

import numpy as np
import onnxruntime

import kernweave
from benchmarks.arguments import BY_NAME, positive
from benchmarks.models import Feeds, model_path, whisper_step
from kernweave.reports.display import duration, table
from kernweave.support.difference import relative_error
from kernweave.timing.race import Estimate

Run = Callable[[Feeds], Mapping[str, np.ndarray]]
_LONGEST_PAST, _ROUND, _BAND = 360, 12, 120  # in calls


class _Decoder:
    """Feeds each call's keys and values to the next, as a real caller does."""

    def __init__(self, run: Run) -> None:
        self._run, self._feeds = run, whisper_step(1)
        self._tokens = np.random.default_rng(0).integers(1000, 30000, (_LONGEST_PAST, 1, 1))
        self.seconds: list[float] = []
        self.logits = np.zeros(0)

    def step(self) -> None:
        self._feeds["input_ids"] = self._tokens[len(self.seconds)]
        start = time.perf_counter()
        outputs = self._run(self._feeds)
        self.seconds.append(time.perf_counter() - start)
        self.logits = outputs["logits"]
        for name in (x for x in self._feeds if ".decoder." in x):
            self._feeds[name] = outputs[name.replace("past_key_values", "present")]


def _wait_for_idle_workers() -> None:
    """An engine's workers spin after a call, and would slow the other engine down."""
    while True:
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _one_text(ours: Run, peer: Run) -> tuple[list[list[float]], float]:
    """Returns each engine's seconds for each past, and the error of the last logits."""
    decoders = [_Decoder(ours), _Decoder(peer)]
    for number in range(_LONGEST_PAST // _ROUND):
        for decoder in decoders[:: -1 if number % 2 else 1]:
            _wait_for_idle_workers()
            for _ in range(_ROUND):
                decoder.step()
    return [x.seconds for x in decoders], relative_error(*(x.logits for x in decoders))


def _row(seconds: np.ndarray, first: int, end: int) -> list[str]:
    """`seconds` is [text, engine, past]. A round counts by its total, slow calls included."""
    ours, peer = (seconds[:, n, first:end].reshape(-1, _ROUND).mean(1) for n in (0, 1))
    speed, times = Estimate.of(peer / ours), (duration(float(np.median(x))) for x in (ours, peer))
    return [f"{first + 1} to {end}", *times, f"{speed.median:.2f}x", f"{speed.spread:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="(default: 2)")
    parser.add_argument("--texts", type=positive, default=3, help="to decode (default: 3)")
    arguments, path = parser.parse_args(), model_path(BY_NAME["whisper-decoder"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = arguments.threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def peer(feeds: Feeds) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, feeds), strict=True))

    ours = kernweave.compile(path, threads=arguments.threads).run
    times, errors = zip(*(_one_text(ours, peer) for _ in range(arguments.texts)), strict=True)
    bands = [*((n, n + _BAND) for n in range(0, _LONGEST_PAST, _BAND)), (0, _LONGEST_PAST)]
    rows = [_row(np.array(times), *band) for band in bands]
    print(table([["past", "kernweave", "onnxruntime", "speed", "spread"], *rows], "<>>>>"))
    print(f"The last logits differ by {max(errors):.0e}.")


if __name__ == "__main__":
    main()
