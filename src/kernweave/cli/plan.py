"""The command `kernweave plan`, which reports a model's costs without compiling it to code."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.machine.target import names_mesh
from kernweave.reports.display import counted, duration, say, table, to_json
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.output_files import atomic_write
from kernweave.workload.workload import Workload


def _plan_for_processor(
    workload: Workload, target: str, precision: str | None, keep_float: list[str] | None
) -> dict[str, Any]:
    from kernweave.driver.pipeline import Build, plan_graph
    from kernweave.ir.control import is_segmented
    from kernweave.passes.precision.request import Precision
    from kernweave.reports.plan import describe_plan
    from kernweave.runtime.targets import chosen_target

    build = Build(chosen_target(target), Precision.of(precision, keep_float))
    imported = workload.fixed_model("a plan")
    graph, has_values = imported.graph, bool(workload.files or workload.ranges)
    if is_segmented(graph) or has_values:
        return workload.on_graph(
            imported, lambda x, feeds: describe_plan(plan_graph(x, build), feeds)
        )
    if symbols := graph.value_symbols:
        raise ModelError(
            f"sizes depend on the values of input {symbols[0].input!r}; "
            "give them with --input or --range"
        )
    return describe_plan(plan_graph(graph, build), None)


def _print_segments(segments: list[dict[str, Any]]) -> None:
    def sizes(segment: dict[str, Any]) -> str:
        spans = {n: "..".join(map(str, dict.fromkeys(x))) for n, x in segment["sizes"].items()}
        return " ".join(f"{name}={span}" for name, span in spans.items())

    rows = [
        [
            *(f"{x[key]:,}" for key in ("number", "steps", "runs")),
            f"{x['flops'] / 1e9:,.3f}",
            sizes(x) if x["runs"] else "did not run",
            ", in ".join(reversed(x["within"])),
        ]
        for x in segments
    ]
    say(table([["segment", "ops", "runs", "GFLOP", "sizes", "in"], *rows], ">>>><<"))
    say("runs and sizes are those of one interpreted call; --input and --range set its data", "")


def _print_costs(report: dict[str, Any]) -> None:
    segments = report.get("segments", ())
    if any(x["number"] or x["within"] for x in segments):
        _print_segments(segments)
    rows = [
        [
            name,
            str(cost["count"]),
            f"{cost['flops'] / 1e9:,.3f}" if cost["runnable"] else "unknown",
            f"{cost['constant_bytes']:,}",
            f"{cost['activation_bytes']:,}",
        ]
        for name, cost in report["op_types"].items()
    ]
    say(table([["type", "ops", "GFLOP", "constant bytes", "activation bytes"], *rows], "<>>>>"))
    say(
        f"{counted(report['ops'], 'op')}, {report['flops'] / 1e9:,.3f} GFLOP, "
        f"{report['constant_bytes']:,} bytes of constants"
    )
    if unknown := [name for name, cost in report["op_types"].items() if not cost["runnable"]]:
        say(f"Kernweave can plan but not run {', '.join(unknown)}")
    stated = report.get("stated_scratch_bytes")
    say(
        f"scratch: {report['scratch_bytes']:,} bytes; lower bound {report['lower_bound_bytes']:,}"
        + ("" if stated is None else f"; the file states {stated:,}")
    )
    say(f"planned in {duration(report['seconds'])}")


def _print_mesh(report: dict[str, Any]) -> None:
    """Prints a tile machine's plan, with one row for all the steps that are alike."""
    alike: Counter[tuple[str, ...]] = Counter()
    for step in report["steps"]:
        schedule = dict(step["schedule"])
        grid, cores = schedule.pop("grid"), schedule.pop("tiles")
        notes = ["pinned"] * step["pinned"] + [f"{name} {x}" for name, x in schedule.items()]
        cycles = (f"{step[f'predicted_{part}_cycles']:,}" for part in ("exchange", "compute"))
        sizes = "x".join(map(str, step["extents"]))
        alike[step["kind"], sizes, grid, f"{cores:,}", *cycles, ", ".join(notes)] += 1
    heading = ["steps", "kind", "sizes", "grid", "tiles", "exchange", "compute", ""]
    say(table([heading, *([str(count), *row] for row, count in alike.items())], "><<<>>><"))
    say("sizes and grids are batch x rows x columns x depth; cycles are predicted, for each step")
    cycles = report["predicted_cycles"]
    say(
        f"{counted(report['phases'], 'phase')} on {report['target']} in {report['precision']}: "
        f"{cycles:,} predicted cycles, {report['predicted_exchange_cycles'] / max(cycles, 1):.0%} "
        "of them in exchanges"
    )
    say(
        f"the fullest tile holds {report['max_tile_bytes']:,} of {report['budget_tile_bytes']:,} "
        f"bytes; {report['constant_tile_bytes']:,} are constants"
    )
    say(f"planned in {duration(report['seconds'])}")


def plan(
    model: options.SourceArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the replanned graph here.")
    ] = None,
    shapes: options.FixedShapes = None,
    inputs: options.Inputs = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    target: options.AnyTarget = "cpu",
    grids: options.Grids = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Without compiling a model, report its FLOPs and bytes, and plan its memory or its tiles."""
    from kernweave.frontends.dynamic_dispatch.metadata import read_metadata
    from kernweave.reports.plan import replan_dispatch

    start = time.perf_counter()
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed=True)
    workload.need_source_model("plan")
    if output:
        check_destination(output, model)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    metadata = None if names_mesh(target) else read_metadata(workload.source)
    if metadata:
        if shapes or inputs or ranges or precision or keep_float or grids or target != "cpu":
            raise UnsupportedError(
                f"{model}: a DynamicDispatch graph is planned as its file declares it; "
                "--input, --range, --shape, --target and --precision do not apply"
            )
        report = replan_dispatch(metadata)
    elif output:
        raise UnsupportedError(f"{model}: only a DynamicDispatch graph has a plan to write")
    elif mesh_plan := options.mesh_plan(workload, target, precision, grids, keep_float):
        from kernweave.reports.mesh import describe_mesh_plan

        report = describe_mesh_plan(mesh_plan)
    else:
        report = _plan_for_processor(workload, target, precision, keep_float)
    report["seconds"] = time.perf_counter() - start
    if output and metadata:
        with atomic_write(output) as file:
            file.write(metadata.to_bytes())
    if as_json:
        say(to_json(report))
        return
    if "tiles" in report:
        _print_mesh(report)
    else:
        _print_costs(report)
    if output:
        say(f"wrote {output}")
