"""Tune each benchmark model, then race the tuned artifact against the default one."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.arguments import named_rows, positive
from benchmarks.measure import compile_cold, onnx_file
from benchmarks.models import ROWS, Row
from kernweave.reports.display import duration, table
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

HEADS = ["row", "default", "trials", "changed", "best change", "tuner's gain", "raced"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default=ROWS, help="comma-separated; by default the main rows")
    add("--budget", default="60s", help="for each row (default: 60s)")
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=21, help="of the closing race (default: 21)")
    add("--keep", type=Path, metavar="DIR", help="keep the tables in this folder")
    return parser.parse_args()


def _measure(row: Row, arguments: argparse.Namespace, folder: Path) -> list[str]:
    model, feeds = onnx_file(row, "torchscript", folder), row.feeds()
    inputs, stored = folder / "inputs.npz", (arguments.keep or folder) / f"{row.name}.json"
    np.savez(inputs, allow_pickle=False, **feeds)
    options = [f"--table={stored}", f"--threads={arguments.threads}"]
    command = ["tune", str(model), f"--input={inputs}", f"--budget={arguments.budget}", "--json"]
    tuner = subprocess.run(
        [sys.executable, "-m", "kernweave", *command, *options], stdout=subprocess.PIPE
    )
    if tuner.returncode:
        raise KernweaveError(f"tuning {row.name} failed")
    report = json.loads(tuner.stdout)
    entrants = {
        name: Entrant("kernweave", folder / f"{name}.kw", arguments.threads)
        for name in ("default", "tuned")
    }
    compile_cold(model, entrants["default"].model)
    compile_cold(model, entrants["tuned"].model, options)
    results = race(entrants, feeds, arguments.rounds)
    gain = results["tuned"].speed_over(results["default"])
    changed = [kernel["speedup"] for kernel in report["kernels"] if kernel["schedule"]]
    return [
        row.name,
        duration(results["default"].seconds.median),
        str(report["trials"]),
        f"{len(changed)} of {len(report['kernels'])}",
        f"{max(changed, default=1):.2f}x",
        f"{report['speedup']['median']:.2f}x",
        f"{gain.median:.2f}x",
        f"{gain.spread:.0%}",
        f"{results['tuned'].error_against(results['default']):.0e}",
    ]


def main() -> None:
    arguments, lines = _parse(), []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines.append(_measure(row, arguments, Path(folder)))
        print(*lines[-1], sep="  ", file=sys.stderr)
    print(table([[*HEADS, "spread", "error"], *lines], "<>>>>>>>>"))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
