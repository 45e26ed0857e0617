"""The command `kernweave compile`, which writes an artifact."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.machine.target import target_names
from kernweave.reports.display import duration, progress_bar, say, to_json


def build(
    model: options.SourceArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The artifact to write.")
    ] = None,
    ptx: Annotated[
        Path | None,
        typer.Option("--emit-ptx", metavar="DIR", help="Write a GPU's kernels here, as PTX."),
    ] = None,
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
    target: Annotated[
        str, typer.Option(help="Processor to compile for, or several: x86-64-v3,x86-64-v4,aarch64.")
    ] = "cpu",
    tuning: options.TuningTable = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model to an artifact, which loads without the compiler."""
    from kernweave.driver.compiling import build_artifact
    from kernweave.runtime.targets import chosen_target

    machines = list(map(chosen_target, target_names(target)))
    machine_names = ",".join(machine.name for machine in machines)
    if ptx and not machines[0].is_gpu:
        raise typer.BadParameter("it needs --target cuda", param_hint="--emit-ptx")
    if not output and not ptx:
        raise typer.BadParameter("name the artifact to write", param_hint="--output")
    workload = options.workload_of(model, shapes, fixed=True)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("compile")
    if output:
        check_destination(output, model)
    if ptx:
        ptx.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with progress_bar() as progress:
        chosen = options.compile_options(
            workload,
            threads=threads,
            target=target,
            table=tuning,
            precision=precision,
            keep_float=keep_float,
        )
        notes = build_artifact(workload.source, output, chosen, progress, ptx)
    options.print_table_notes(notes)
    seconds, size = time.perf_counter() - start, output and output.stat().st_size
    if as_json:
        report = {"artifact": output and str(output), "target": machine_names, "bytes": size}
        say(to_json(report | {"seconds": seconds} | ({"ptx": str(ptx)} if ptx else {})))
        return
    if output:
        say(
            f"wrote {output} for {machine_names}: {(size or 0) / 1e6:.2f} MB in {duration(seconds)}"
        )
    if ptx:
        say(f"wrote the kernels for {machine_names} to {ptx}")
