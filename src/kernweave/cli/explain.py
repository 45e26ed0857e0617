"""The command `kernweave explain`, which writes a page about a compile."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.machine.target import names_mesh
from kernweave.reports.display import counted, duration, progress_bar, say, to_json
from kernweave.support.output_files import atomic_write

if TYPE_CHECKING:
    from kernweave.reports.explain.report import Report


def _summary(report: Report) -> str:
    total = report.timing.total or 0
    time = {
        "measured": f"{duration(total)} measured",
        "predicted": f"{total:,.0f} predicted cycles",
        "none": "no times measured",
    }[report.timing.basis]
    return f"{counted(len(report.kernels), 'kernel')} for {report.target}, {time}"


def explain(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model file, hf://owner/repo/file, or a language model's folder or hub name.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to write.")
    ] = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    measure: Annotated[bool, typer.Option(help="Run the model, to time its kernels.")] = True,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Calls to time; by default 15, or fewer if slow.")
    ] = None,
    code: Annotated[bool, typer.Option(help="Put the generated code in the page.")] = True,
    fixed: options.Fixed = False,
    threads: options.Threads = None,
    target: options.AnyTarget = "cpu",
    grids: options.Grids = None,
    tuning: options.TuningTable = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Write one page that shows what the compiler did to a model, and where the time goes."""
    from kernweave.driver.options import CompileOptions, read_table
    from kernweave.passes.precision.request import Precision
    from kernweave.reports.explain.cpu import CpuOptions, explain_on_cpu
    from kernweave.reports.explain.language_model import model_file_of
    from kernweave.reports.explain.mesh import explain_on_mesh
    from kernweave.reports.explain.page import render

    if output is None and not as_json:
        raise typer.BadParameter("name the page to write, or ask for --json", param_hint="--output")
    if rounds and not measure:
        raise typer.BadParameter("it excludes --no-measure", param_hint="--rounds")
    if rounds and names_mesh(target):
        raise typer.BadParameter("it does not apply to a tile machine", param_hint="--rounds")
    model = model_file_of(model)
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("explain")
    if output:
        check_destination(output, model)
    narrow = Precision.of(precision, keep_float)
    code = code and output is not None  # only the page shows code
    if plan := options.mesh_plan(workload, target, precision, grids, keep_float, threads, tuning):
        report = explain_on_mesh(workload, plan, code)
    else:
        with progress_bar() as progress:
            table = read_table(tuning)
            compiling = CompileOptions(
                threads=threads, target=target, precision=narrow, table=table
            )
            chosen = CpuOptions(compiling, measure, rounds, code)
            report = explain_on_cpu(workload, chosen, progress)
    options.print_table_notes(report.table_notes)
    if output:
        with atomic_write(output) as file:
            file.write(render(report))
    if as_json:
        say(to_json(report.to_json()))
    elif output:
        say(f"wrote {output} ({output.stat().st_size / 1e6:.2f} MB): {_summary(report)}")
