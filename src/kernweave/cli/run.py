"""The command `kernweave run`, which runs a model once."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.contract.items import tensors_in
from kernweave.reports.display import counted, duration, say, table, to_json
from kernweave.support.output_files import atomic_write
from kernweave.workload.array_files import write_arrays

_SHOWN_VALUES = 4


def _describe(name: str, array: np.ndarray) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}


def _summaries(arrays: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [
        _describe(name, x) | {"first_values": x.flat[:_SHOWN_VALUES].tolist()}
        for name, x in arrays.items()
    ]


def _first_values(array: np.ndarray) -> str:
    values = array.flat[:_SHOWN_VALUES].tolist()
    shown = [f"{x:.5g}" if isinstance(x, float | complex) else str(x) for x in values]
    return " ".join(shown) + (" ..." if array.size > _SHOWN_VALUES else "")


def _is_hollow(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def run(
    model: options.ModelArgument,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz file.")
    ] = None,
    fixed: options.Fixed = False,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    tuning: options.TuningTable = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, on inputs from files or on random ones."""
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    if output:
        check_destination(output, model)
    compiled = options.open_model(
        workload,
        threads=threads,
        target=target,
        table=tuning,
        precision=precision,
        keep_float=keep_float,
    )
    given = workload.model_feeds(compiled)
    start = time.perf_counter()
    results = compiled.run(given)
    seconds = time.perf_counter() - start
    feeds, outputs = tensors_in(given), tensors_in(results)
    # Those that hold no tensor, with the reason.
    hollow = {n: "absent" if x is None else "empty" for n, x in results.items() if _is_hollow(x)}
    updated = {name: feeds[name] for name in compiled.updated}
    if output:
        with atomic_write(output) as file:
            write_arrays(file, outputs | updated)
    if as_json:
        report = {
            "target": compiled.target,
            "threads": compiled.threads,
            "seconds": seconds,
            "inputs": [
                _describe(n, x) | {"random": workload.is_random(n)} for n, x in feeds.items()
            ],
            "outputs": _summaries(outputs),
            "updated": _summaries(updated),
            "outputs_without_tensors": hollow,
        }
        say(to_json(report))
        return
    lines = [("input", n, x, "random" if workload.is_random(n) else "") for n, x in feeds.items()]
    lines += [("output", name, x, _first_values(x)) for name, x in outputs.items()]
    lines += [("updated", name, x, _first_values(x)) for name, x in updated.items()]
    rows = [(role, name, f"{x.dtype.name}{list(x.shape)}", note) for role, name, x, note in lines]
    rows += [("output", name, reason, "") for name, reason in hollow.items()]
    say(table(rows, "<<<<"))
    say(
        f"first call: {duration(seconds)} on {compiled.target}, "
        f"{counted(compiled.threads, 'thread')}" + (f"; wrote {output}" if output else "")
    )
