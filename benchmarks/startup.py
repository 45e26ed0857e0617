"""Time whole processes that open an ONNX file and run it once.

With a warm cache, each way into Kernweave races ONNX Runtime. With `--cold`, every process starts
with an empty cache, and may race another checkout of Kernweave. The entrants take turns, and a
speed is the median of the rounds' ratios. Above 1, this checkout is faster.
"""

from __future__ import annotations

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

import kernweave
from benchmarks.arguments import BY_NAME, named_rows, positive
from benchmarks.measure import onnx_file
from benchmarks.models import ROWS, Row
from kernweave.reports.display import duration, table
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Estimate

WARM_ROWS = [BY_NAME[name] for name in ("tiny", "minilm-128", "resnet50", "bert")]
COLD_ROWS = list({row.model: row for row in (*ROWS, BY_NAME["piper"])}.values())
PEER, OTHER = "ONNX Runtime", "other"

# Each program takes the model, the file of its first output, and then a file for each input.
_PROGRAM = """
import os, sys, numpy
model, output, *inputs = sys.argv[1:]
feeds = {{os.path.basename(x)[:-4]: numpy.load(x) for x in inputs}}
{}
numpy.save(output, results[0])
"""
_SESSION = """
import {} as ort
session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
feeds = {{x.name: feeds[x.name] for x in session.get_inputs()}}
results = session.run([x.name for x in session.get_outputs()], feeds)
"""
_COMPILE = """
import kernweave
results = list(kernweave.compile(model).run(feeds).values())
"""


class Entrant(NamedTuple):
    command: list[str]
    source: Path  # the folder that holds its package `kernweave`


def _python(body: str) -> list[str]:
    return [sys.executable, "-P", "-c", _PROGRAM.format(body)]


def _warm_entrants(source: Path) -> dict[str, Entrant]:
    theirs = _python(_SESSION.format("onnxruntime"))
    commands = {
        PEER: theirs,
        "compile": _python(_COMPILE),
        "session": _python(_SESSION.format("kernweave")),
        "exec": [sys.executable, "-P", "-m", "kernweave", "exec", "--", *theirs],
    }
    return {name: Entrant(command, source) for name, command in commands.items()}


def _installed(source: Path, folder: Path, has_bytecode: bool) -> Path:
    """Copies a package as pip would install it, and returns the folder to put on the path."""
    if not (source / "kernweave").is_dir():
        raise KernweaveError(f"{source} has no folder `kernweave`; name a checkout's `src`")
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source / "kernweave", folder / "kernweave", ignore=skipped)
    if has_bytecode:
        compileall.compile_dir(folder, quiet=1)
    return folder


def _seconds(entrant: Entrant, arguments: list[Path], cache: Path) -> float:
    settings = {"PYTHONPATH": str(entrant.source), "KERNWEAVE_CACHE_DIR": str(cache)}
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = [*entrant.command, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise KernweaveError(done.stderr.strip() or f"a process died with {done.returncode}")
    return seconds


def _race(
    row: Row, entrants: Mapping[str, Entrant], rounds: int, is_cold: bool, folder: Path
) -> tuple[dict[str, list[float]], float]:
    """Returns each entrant's times, and the largest error against the first entrant."""
    model, cache = onnx_file(row, "torchscript", folder), folder / "cache"
    (folder / "inputs").mkdir()
    for name, array in row.feeds().items():
        np.save(folder / "inputs" / f"{name}.npy", array)
    inputs, order = list((folder / "inputs").iterdir()), list(entrants)

    def run(name: str) -> float:
        if is_cold:
            shutil.rmtree(cache, ignore_errors=True)
        return _seconds(entrants[name], [model, folder / f"{name}.npy", *inputs], cache)

    if is_cold:
        model.read_bytes()  # Whoever came first would pay for the disk.
    else:
        for name in order:
            run(name)
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name in order:
            times[name].append(run(name))
        order.append(order.pop(0))  # No entrant is always first.
    first, *others = (np.load(folder / f"{name}.npy") for name in entrants)
    return times, max((relative_error(x, first) for x in others), default=0.0)


def _speed(ours: list[float], theirs: list[float]) -> Estimate:
    return Estimate.of([b / a for a, b in zip(ours, theirs, strict=True)])


def _line(row: Row, times: dict[str, list[float]], error: float) -> list[str]:
    first, *others = times.values()
    line = [row.name, duration(Estimate.of(first).median)]
    for ours in others:
        speed = _speed(ours, first)
        line += [duration(Estimate.of(ours).median), f"{speed.median:.2f}x", f"{speed.spread:.0%}"]
    return line + [f"{error:.0e}"] * bool(others)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    add = parser.add_argument
    add("--cold", action="store_true", help="start every process with an empty cache")
    add("--against-source", type=Path, metavar="PATH", help="another checkout's src, with --cold")
    add("--rows", type=named_rows, help="(default: four rows, or eight models with --cold)")
    add("--rounds", type=positive, help="(default: 11, or 3 with --cold)")
    add("--no-bytecode", action="store_true", help="have Python compile Kernweave's every import")
    arguments = parser.parse_args()
    if arguments.against_source and not arguments.cold:
        parser.error("--against-source needs --cold")
    return arguments


def main() -> None:
    arguments, lines, speeds = _parse(), [], []
    is_cold, has_bytecode = arguments.cold, not arguments.no_bytecode
    rounds = arguments.rounds or (3 if is_cold else 11)
    with tempfile.TemporaryDirectory(prefix="kernweave-") as scratch:
        own = _installed(Path(kernweave.__file__).parents[1], Path(scratch, "own"), has_bytecode)
        entrants = {"compile": Entrant(_python(_COMPILE), own)} if is_cold else _warm_entrants(own)
        if arguments.against_source:
            other = _installed(arguments.against_source, Path(scratch, OTHER), has_bytecode)
            entrants = {OTHER: Entrant(_python(_COMPILE), other), **entrants}
        for row in arguments.rows or (COLD_ROWS if is_cold else WARM_ROWS):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                times, error = _race(row, entrants, rounds, is_cold, Path(folder))
            lines.append(_line(row, times, error))
            print(*lines[-1], sep="  ", file=sys.stderr)
            if OTHER in times:
                speeds.append(_speed(times["compile"], times[OTHER]).median)
    first, *others = entrants
    heads = ["row", first, *(x for name in others for x in (name, "speed", "spread"))]
    heads += ["error"] * bool(others)
    print(table([heads, *lines], "<" + ">" * (len(heads) - 1)))
    if speeds:
        print(f"geometric mean: {geometric_mean(speeds):.2f}x")


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
