"""The command `kernweave compile`, which writes an artifact."""

from __future__ import annotations

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.machine.target import target_names
from kernweave.reports.display import duration, progress_bar, say, table, to_json
from kernweave.support.errors import KernweaveError

if TYPE_CHECKING:
    from kernweave.budget.choice import PrecisionChoice


def _check_destinations(
    model: str, inputs: list[str], output: Path | None, choice_file: Path | None
) -> None:
    samples = {Path(x).resolve() for given in inputs for x in (given, given.partition("=")[2])}
    for path in filter(None, (output, choice_file)):
        check_destination(path, model)
        if path.resolve() in samples:
            raise KernweaveError(f"cannot write {path}: it holds the samples")
    if output and choice_file and output.resolve() == choice_file.resolve():
        raise typer.BadParameter("it names the same file as --output", param_hint="--save-choice")


def _print_choice(choice: PrecisionChoice, choice_file: Path | None, output: Path | None) -> None:
    if len(set(choice.layers.values())) > 1:
        say(table([("layer", "format"), *choice.layers.items()], "<<"), "")
    say(str(choice))
    if choice_file:
        say(f"wrote the choice to {choice_file}; reuse it with --precision {choice_file}")
    elif not output:
        say("the model is in the cache; --output writes it, and --save-choice its formats")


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
        typer.Option(min=1, help="For timing formats and picking a table's entries."),
    ] = None,
    target: Annotated[
        str, typer.Option(help="Processor to compile for, or several: x86-64-v3,x86-64-v4,aarch64.")
    ] = "cpu",
    tuning: options.TuningTable = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="Pick the fastest formats within this relative error, as 1e-3."
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="[NAME=]FILE", help="Samples for --max-error, int8 or int4."
        ),
    ] = None,
    choice_file: Annotated[
        Path | None,
        typer.Option("--save-choice", metavar="FILE", help="Store the formats, for --precision."),
    ] = None,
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
    if max_error is None:
        if choice_file:
            raise typer.BadParameter("it needs --max-error", param_hint="--save-choice")
        if inputs and not precision:
            raise typer.BadParameter("it needs --max-error or --precision", param_hint="--input")
        if not output and not ptx:
            raise typer.BadParameter("name the artifact to write", param_hint="--output")
    elif not inputs:
        raise typer.BadParameter(
            "it needs samples of real inputs, from --input", param_hint="--max-error"
        )
    workload = options.workload_of(model, shapes, fixed=True)
    asked = precision if max_error is None else "f32"
    workload = options.with_weights(workload, weights, random_weights, parameters, asked)
    workload.need_source_model("compile")
    _check_destinations(model, inputs or [], output, choice_file)
    start, choice = time.perf_counter(), None
    chosen = options.compile_options(
        workload,
        threads=threads,
        target=target,
        table=tuning,
        precision=asked,
        keep_float=keep_float if max_error is None else None,
    )
    with progress_bar() as progress:
        if max_error is None:
            narrow = options.with_sample_files(chosen.precision, inputs, workload)
            chosen = replace(chosen, precision=narrow)
            if ptx:
                ptx.mkdir(parents=True, exist_ok=True)
            notes = build_artifact(workload.source, output, chosen, progress, ptx)
        else:
            from kernweave.budget.choosing import compile_chosen
            from kernweave.budget.request import Request

            request = Request.of(max_error, inputs, precision, keep_float)
            compiled, choice = compile_chosen(workload.source, chosen, request, progress)
            notes = compiled.table_notes
            if choice_file:
                choice.save(choice_file)
            if output:
                compiled.save(output)
    options.print_table_notes(notes)
    seconds, size = time.perf_counter() - start, output and output.stat().st_size
    if as_json:
        report = {"artifact": output and str(output), "target": machine_names, "bytes": size}
        more = {"ptx": ptx and str(ptx), "choice": choice and asdict(choice)}
        say(to_json(report | {"seconds": seconds} | {k: x for k, x in more.items() if x}))
        return
    if choice:
        _print_choice(choice, choice_file, output)
    if output:
        say(
            f"wrote {output} for {machine_names}: {(size or 0) / 1e6:.2f} MB in {duration(seconds)}"
        )
    if ptx:
        say(f"wrote the kernels for {machine_names} to {ptx}")
