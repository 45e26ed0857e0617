"""Races published packages as they are against the same programs under `kernweave exec`."""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from benchmarks.apps import halves
from benchmarks.apps.files import prepare
from benchmarks.apps.programs import KOKORO_FILES, PROGRAMS
from benchmarks.arguments import positive
from kernweave.reports.display import duration, table
from kernweave.support.difference import is_inexact, relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

_LAUNCHERS = {"onnxruntime": (), "kernweave": (sys.executable, "-m", "kernweave", "exec", "--")}
_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "ORT_DISABLE_TELEMETRY": "1"}
_TOLERANCE = 1e-3
_NOISE_FACTOR = 2  # by which an error may exceed what the last bits of the weights do
_HEADS = ["program", "ONNX Runtime", "Kernweave", "speed", "spread", "error", "allowed", "start-up"]


class Error(NamedTuple):
    found: float
    allowed: float


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative L2 error. Tokens, text and positions have to be equal."""
    if is_inexact(expected.dtype):
        return relative_error(found, expected)
    return 0 if np.array_equal(found, expected) else math.inf


def _entrants(engine: str, model: Path) -> dict[str, Entrant]:
    return {
        label: Entrant(engine, model, 0, environment=_ENVIRONMENT, launcher=launcher)
        for label, launcher in _LAUNCHERS.items()
    }


def _errors_by_halves(source: Path) -> list[Error]:
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
        apart, nudged = Path(folder, "apart.onnx"), Path(folder, "nudged.onnx")
        feeds = halves.cut(source, apart)
        theirs, ours = race(_entrants("onnxruntime", apart), feeds, 0).values()
        feeds = halves.nudge(apart, nudged, feeds)
        (noisy,) = race({"noisy": Entrant("onnxruntime", nudged, 0)}, feeds, 0).values()
    return [
        Error(_error(found, expected), max(_NOISE_FACTOR * _error(other, expected), _TOLERANCE))
        for found, other, expected in zip(ours.outputs, noisy.outputs, theirs.outputs, strict=True)
    ]


def _measure(folder: Path, name: str, rounds: int) -> tuple[list[str], float, bool]:
    """Returns a program's row of the table, its ratio of speeds, and whether its results agree."""
    results = race(_entrants("benchmarks.apps.programs:engine", folder / name), {}, rounds)
    if any(not result.version.startswith(label) for label, result in results.items()):
        raise KernweaveError(f"{name} did not run on the engines that it was meant for")
    theirs, ours = results.values()
    if name in KOKORO_FILES:
        errors = _errors_by_halves(folder / KOKORO_FILES[name])
    else:
        pairs = zip(ours.outputs, theirs.outputs, strict=True)
        errors = [Error(_error(*pair), _TOLERANCE) for pair in pairs]
    worst, speed = max(errors, key=lambda x: x.found / x.allowed), ours.speed_over(theirs)
    start_ups = (x.import_seconds + x.load_seconds + x.first_call_seconds for x in (theirs, ours))
    row = [name, duration(theirs.seconds.median), duration(ours.seconds.median)]
    row += [f"{speed.median:.2f}x", f"{speed.spread:.0%}", f"{worst.found:.1e}"]
    row += [f"{worst.allowed:.1e}", " / ".join(map(duration, start_ups))]
    return row, speed.median, worst.found <= worst.allowed < 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.apps", description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=positive, default=7, help="(default: 7)")
    arguments = parser.parse_args()
    prepare(folder := Path(platformdirs.user_cache_dir("kernweave-benchmarks"), "apps"))
    measured = []
    for name in arguments.programs:
        measured.append(_measure(folder, name, arguments.rounds))
        print(*measured[-1][0], sep="  ", file=sys.stderr)
    rows, speeds, _ = zip(*measured, strict=True)
    print(table([_HEADS, *rows], "<>>>>>>>"))
    print(f"The geometric mean is {statistics.geometric_mean(speeds):.2f}x.")
    if wrong := [row[0] for row, _, agrees in measured if not agrees]:
        raise KernweaveError(f"the results differ in {', '.join(wrong)}")


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
