"""Checks an error budget: its error on fresh inputs, its speed, and the time of its search."""

from __future__ import annotations

import argparse
import filecmp
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kernweave
from benchmarks.arguments import BY_NAME, named_rows, positive
from benchmarks.measure import OURS, compile_cold, onnx_file
from benchmarks.models import Feeds, Row
from benchmarks.samples import many_samples
from kernweave.passes.precision.request import BITS
from kernweave.reports.display import duration, table
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

ROWS = [BY_NAME[name] for name in ("bert", "vit", "resnet50")]
HEADS = ["row", "budget", "layers", "held out", "fresh", "time", "vs f32"]
HEADS += ["fastest single", "vs it", "spread", "search", "verdict"]
CHOSEN = "chosen"
MOST_SEARCH_SECONDS = 120  # for BERT
LEAST_SPEED = 0.97  # allows for the noise of a race


def _budgets(text: str) -> list[float]:
    return [float(x) for x in text.split(",")]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budget", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default=ROWS, help="rows that take text or pictures")
    add("--budgets", type=_budgets, default=[1e-3, 1e-2], help="default: 1e-3,1e-2")
    add("--formats", default=",".join(BITS), help="the single formats to compare with")
    add("--samples", type=positive, default=16, help="given to the search (default: 16)")
    add("--fresh", type=positive, default=8, help="that the search never sees (default: 8)")
    add("--threads", type=positive, default=2, help="default: 2")
    add("--rounds", type=positive, default=7, help="alternating rounds (default: 7)")
    return parser.parse_args()


class _Judge:
    """Measures builds against ONNX Runtime's float32 results, on the inputs of one row."""

    def __init__(self, model: Path, inputs: list[Feeds], threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options)
        self._inputs, self._threads = inputs, threads
        self._expected = [session.run(None, feeds) for feeds in inputs]

    def worst(self, artifact: Path, numbers: range, most: float = np.inf) -> float:
        """Returns the worst error on these inputs, or the first that is above `most`."""
        model, worst = kernweave.load(artifact, self._threads), 0.0
        for number in numbers:
            found = model.run(self._inputs[number]).values()
            if (worst := max(worst, *map(relative_error, found, self._expected[number]))) > most:
                break
        return worst


def _measure(row: Row, arguments: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    model, threads = onnx_file(row, "torchscript", folder), arguments.threads
    inputs = many_samples(row, arguments.samples + arguments.fresh)
    given, fresh = range(arguments.samples), range(arguments.samples, len(inputs))
    stacked = {name: np.concatenate([inputs[n][name] for n in given]) for name in inputs[0]}
    np.savez(samples := folder / "samples.npz", allow_pickle=False, **stacked)
    judge, errors = _Judge(model, inputs, threads), {}
    for name in dict.fromkeys(["f32", *arguments.formats.split(",")]):
        # These come from the cache, so that a later run of another budget costs less.
        kernweave.compile(model, threads=threads, precision=name).save(folder / name)
        errors[name] = judge.worst(folder / name, given, max(arguments.budgets))
    print(row.name, *(f"{name} {x:.1e}" for name, x in errors.items()), sep=", ", file=sys.stderr)
    for budget in arguments.budgets:
        options = [f"--max-error={budget}", f"--input={samples}", f"--threads={threads}"]
        stored = folder / "choice.json"
        seconds = compile_cold(model, folder / CHOSEN, [*options, f"--save-choice={stored}"])
        choice, error = json.loads(stored.read_text()), judge.worst(folder / CHOSEN, fresh)
        singles = [name for name, x in errors.items() if x <= budget or name == "f32"]
        # If the choice is one format, its artifact is that format's, and has nothing to race.
        twins = (x for x in singles if filecmp.cmp(folder / x, folder / CHOSEN, shallow=False))
        ours = next(twins, CHOSEN)
        entrants = {x: Entrant(OURS, folder / x, threads) for x in (ours, *singles)}
        results = race(entrants, inputs[fresh.start], arguments.rounds)
        speeds = {name: results[ours].speed_over(results[name]) for name in singles}
        rival = min(speeds, key=lambda name: speeds[name].median)
        faults = {
            "over the budget": error > budget,
            "slower": speeds[rival].median < LEAST_SPEED,
            "slow search": row.model == "bert" and seconds > MOST_SEARCH_SECONDS,
        }
        counts = Counter(choice["layers"].values()).most_common()
        yield [
            row.name,
            f"{budget:g}",
            ", ".join(f"{count} {name}" for name, count in counts),
            "none" if choice["held_out_error"] is None else f"{choice['held_out_error']:.1e}",
            f"{error:.1e}",
            duration(results[ours].seconds.median),
            f"{speeds['f32'].median:.2f}x",
            rival,
            f"{speeds[rival].median:.2f}x",
            f"{speeds[rival].spread:.0%}",
            duration(seconds),
            ", ".join(name for name, is_so in faults.items() if is_so) or "ok",
        ]


def main() -> None:
    arguments, lines = _parse(), []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            for line in _measure(row, arguments, Path(folder)):
                print(*line, sep="  ", file=sys.stderr)
                lines.append(line)
    print(table([HEADS, *lines], "<><>>>><>>><"))
    if any(line[-1] != "ok" for line in lines):
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
