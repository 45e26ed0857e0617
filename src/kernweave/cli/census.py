"""The command `kernweave census`, which counts the kernels in each phase of a model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.frontends.sources import locate
from kernweave.reports.census.file import Census, looks_like_census, parse_census
from kernweave.reports.census.summary import changes, kind_of, summarise, totals
from kernweave.reports.census.taking import census_of_call, census_of_plan
from kernweave.reports.display import counted, say, table, to_json
from kernweave.support.output_files import atomic_write
from kernweave.workload.workload import first_that_fits

_DEFAULT_CORES = 1472  # those of the chip that the census format comes from
_SHOWN_KERNELS = 12


def _print_summary(summary: dict[str, Any]) -> None:
    worker, rows = summary["worker"], []
    for phase in summary["by_phase"]:
        work = {name: n for name, n in phase["kernels"].items() if kind_of(name) != "movement"}
        notes = ["only moves data"] * phase["only_moves"]
        notes += [f"most {worker}s idle"] * phase["mostly_idle"]
        notes += [f"ran {phase['runs']:,} times"] * (phase["runs"] > 1)
        notes += ["did not run"] * (phase["runs"] == 0)
        numbers = (phase[key] for key in ("phase", "records", "movement_records", "busy_at_most"))
        main = max(work, key=work.__getitem__, default="")
        rows.append([*(f"{n:,}" for n in numbers), main, "; ".join(notes)])
    heading = ["phase", "records", "movement", f"{worker}s, at most", "main kernel", ""]
    epochs = [str(phase["epoch"]) for phase in summary["by_phase"]]
    if len(set(epochs)) > 1:  # phase numbers may then repeat
        heading, rows = (
            ["epoch", *heading],
            [[x, *row] for x, row in zip(epochs, rows, strict=True)],
        )
    say(table([heading, *rows], "<<".rjust(len(heading), ">")))
    records, moving = summary["records"], summary["movement_records"]
    say(
        f"{counted(summary['phases'], 'phase')}, {records:,} records; "
        f"{moving:,} of them ({moving / max(records, 1):.0%}) only move data"
    )
    say(
        f"phases that only move data: {len(summary['movement_only_phases'])}; that leave most of "
        f"{summary['workers']:,} {worker}s idle: {len(summary['mostly_idle_phases'])}"
    )


def _print_comparison(names: list[str], first: dict[str, Any], second: dict[str, Any]) -> None:
    def row(name: str, before: int, after: int) -> list[str]:
        return [name, f"{before:,}", f"{after:,}", f"{after - before:+,}"]

    after, kernels = totals(second), list(changes(first, second)["kernels"])
    rows = [row(name.replace("_", " "), n, after[name]) for name, n in totals(first).items()]
    rows += [[""] * 4] * bool(kernels)
    for name in kernels[:_SHOWN_KERNELS]:
        rows.append(row(name, *(x["kernels"].get(name, 0) for x in (first, second))))
    say(table([["", *names, "change"], *rows], "<>>>"))
    if rest := len(kernels[_SHOWN_KERNELS:]):
        say(f"--json has the changes to {counted(rest, 'more kernel')}")


def census(
    source: Annotated[
        str, typer.Argument(metavar="FILE", help="A census file, a model or an artifact.")
    ],
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="Another, to compare with it.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the census of FILE here.")
    ] = None,
    cores: Annotated[
        int,
        typer.Option("--tiles", min=1, help="The tiles of the machine that a census file is from."),
    ] = _DEFAULT_CORES,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    threads: options.Threads = None,
    target: options.AnyTarget = "cpu",
    grids: options.Grids = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Count the kernels in each phase, and find the phases that only move data or stand idle."""

    def census_of(name: str) -> Census:
        """Reads a census file, or takes the census of a model."""
        if looks_like_census((file := locate(name)).read(1 << 12)):
            return parse_census(file.read(), file.label, cores)
        workload = options.workload_of(name, shapes, inputs, ranges)
        workload = options.with_weights(workload, weights, random_weights, parameters, precision)
        if plan := options.mesh_plan(workload, target, precision, grids, keep_float, threads):
            return census_of_plan(plan)
        model = options.open_model(
            workload,
            threads=threads,
            target=target,
            table=None,
            precision=precision,
            keep_float=keep_float,
        )
        feeds = workload.model_feeds(model)
        return first_that_fits(
            model, model.general, lambda build: census_of_call(build, feeds), model.refusal
        )

    names = [source] if other is None else [source, other]
    if output:
        for name in names:
            check_destination(output, name)
    censuses = list(map(census_of, names))
    if output:
        with atomic_write(output) as file:
            file.write(censuses[0].to_bytes())
    first, *rest = map(summarise, censuses)
    if as_json:
        compared = {"other": rest[0], "change": changes(first, rest[0])} if rest else {}
        say(to_json(first | compared))
        return
    if rest:
        _print_comparison(names, first, rest[0])
    else:
        _print_summary(first)
    if output:
        say(f"wrote {output}")
