"""`kernweave compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from kernweave.cli import options
from kernweave.target import resolve_target
from kernweave.tools.destination import check_destination
from kernweave.tools.display import duration, progress_bar, to_json


def build(
    model: options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The artifact to write.")],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="NAME=Nx128", help="A number fixes a size; a name opens it."
        ),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="Picks among a table's entries; an artifact runs on any."),
    ] = None,
    target: options.Target = "cpu",
    tuning: options.TuningTable = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model to an artifact, which loads without the compiler."""
    from kernweave.compiler import build_artifact
    from kernweave.passes.precision import Precision

    narrow = Precision.of(precision, keep_float)
    target_name = resolve_target(target).name
    workload = options.workload_of(model, shapes, fixed=True)
    workload = options.completed(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("compile")
    check_destination(output, model)
    start = time.perf_counter()
    with progress_bar() as progress:
        sizes = workload.compile_shapes()
        notes = build_artifact(
            workload.source, output, sizes, target, progress, tuning, threads, narrow
        )
    options.print_table_notes(notes)
    seconds, size = time.perf_counter() - start, output.stat().st_size
    if as_json:
        report = {"artifact": str(output), "target": target_name, "bytes": size, "seconds": seconds}
        print(to_json(report))
    else:
        print(f"wrote {output} for {target_name}: {size / 1e6:.2f} MB in {duration(seconds)}")
