"""The command `kernweave verify`, which compares with the interpreter or replays a cache trace."""

from __future__ import annotations

import math
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernweave.cli import options
from kernweave.reports.display import counted, progress_bar, say, table, to_json

if TYPE_CHECKING:
    from kernweave.frontends.sources import Source
    from kernweave.generation.qsa_replay import Replay
    from kernweave.ir.graph import Graph
    from kernweave.mesh.plan import MeshPlan
    from kernweave.reports.mesh import Simulation
    from kernweave.reports.precision import LayerError, OutputError, PrecisionReport
    from kernweave.reports.verify import Verdict
    from kernweave.workload.workload import Feeds

DIFFERS = 3  # an exit status; 1 and 2 mean that no comparison was made


def _print_verdict(verdict: Verdict, tolerance: float) -> None:
    rows = [(x.tensor, f"{x.error:.1e}", "" if x.agrees else "DIFFERS") for x in verdict.outputs]
    say(table([("output", "error", ""), *rows], "<><"))
    say(
        f"{'agrees with' if verdict.agrees else 'differs from'} the interpreter on "
        f"{verdict.target}, {counted(verdict.threads, 'thread')} (tolerance {tolerance:g})"
    )
    if verdict.by_segments:
        say("the model draws random numbers, so each segment was compared on equal operands")
    if culprit := verdict.first_difference:
        place = "".join(f", in {part}" for part in reversed(culprit.within))
        place += f", on run {culprit.run}" * (culprit.run > 1)
        say(f"first at {culprit.node}{place}: {culprit.tensor!r} has error {culprit.error:.1e}")


def _output_table(errors: list[OutputError]) -> str:
    outputs = [(x.tensor, f"{x.error:.1e}", f"{x.cosine:.5f}") for x in errors]
    return table([("output", "error", "cosine"), *outputs], "<>>")


def _own_error(layer: LayerError) -> str:
    if not layer.narrowed:
        return "kept"
    return f"{layer.error:.1e}" if layer.has_run else "did not run"


def _print_precision(report: PrecisionReport, name: str, agrees: bool) -> None:
    layers = [
        (x.name, x.kind, "x".join(map(str, x.weights)), _own_error(x))
        for x in sorted(report.layers, key=lambda layer: -layer.error)
    ]
    say(table([("layer", "kind", "weights", "own error"), *layers], "<<>>"), "")
    say(_output_table(report.outputs))
    narrowed = sum(layer.narrowed for layer in report.layers)
    say(
        f"{narrowed} of {counted(len(layers), 'layer')} in {name} on {report.target}"
        + ("" if agrees else "; the error is beyond the tolerance")
        + "; --keep-float NAME leaves a layer as it is"
    )


def _print_simulated(simulation: Simulation, plan: MeshPlan) -> None:
    outputs, agrees = simulation.outputs, simulation.agrees
    rows = [
        [x.tensor, *(f"{e:.1e}" for e in (x.error, x.tolerance, x.float32_error))]
        + [f"{x.float32_cosine:.5f}"]
        for x in outputs
    ]
    say(table([("output", "error", "allowed", "against float32", "cosine"), *rows], "<>>>>"))
    for name in simulation.misprepared:
        say(f"{name!r} already differs in float32, in the graph that was prepared for the tiles")
    if fault := simulation.first_fault:
        core = "" if fault.core is None else f", tile {fault.core}"
        where = f"phase {fault.phase}{core}, tensor {fault.tensor!r}"
        say(f"first fault in {where}: {fault.problem}")
    overflowed = [x for x in outputs if x.error <= x.tolerance and math.isinf(x.float32_error)]
    if overflowed and not fault:
        say(
            f"{overflowed[0].tensor!r} has infinities or NaNs unlike float32's: the model's values "
            f"are beyond the range of {plan.precision}, so try --precision f32"
        )
        return
    say(
        f"the simulated {plan.mesh.name} {'agrees with' if agrees else 'differs from'} "
        f"the interpreter in {plan.precision}"
    )


def _print_replay(replay: Replay) -> None:
    rows = [
        (name, str(x.agreeing), str(x.compared), "" if x.agreeing == x.compared else "DIFFERS")
        for name, x in replay.fields.items()
    ]
    say(table([("field", "agree", "of", ""), *rows], "<>><"))
    for x in replay.first_differences:
        say(f"line {x.line}: {x.field} ({x.meaning}): recorded {x.recorded}, replayed {x.replayed}")
    traces = counted(replay.traces, "trace")
    verdict = "agrees with" if replay.agrees else f"differs from {len(replay.differing_lines)} of"
    say(f"the cache {verdict} {traces} ({counted(replay.actions, 'action')})")


def _replay(context: typer.Context, source: Source, as_json: bool) -> None:
    from kernweave.generation.qsa_replay import replay_traces
    from kernweave.generation.qsa_trace import read_traces

    for option in context.command.params:
        origin = context.get_parameter_source(option.name or "")
        if option.name not in ("model", "as_json") and origin and origin.name == "COMMANDLINE":
            raise typer.BadParameter(
                "it does not apply to a cache trace", param_hint=option.opts[0]
            )
    with progress_bar() as progress:
        replay = replay_traces(read_traces(source), progress)
    if as_json:
        say(to_json({"agrees": replay.agrees, **asdict(replay)}))
    else:
        _print_replay(replay)
    if not replay.agrees:
        raise typer.Exit(DIFFERS)


def verify(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model file, hf://owner/repo/file or an MTPLX cache trace."
        ),
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Largest relative L2 error: 1e-4, or any with --precision."),
    ] = None,
    fixed: options.Fixed = False,
    threads: options.Threads = None,
    target: options.AnyTarget = "cpu",
    grids: options.Grids = None,
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]FILE", help="Other inputs, which guide int8 or int4."),
    ] = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Compare with the interpreter; name the first node that differs, or each layer's error."""
    from kernweave.driver.options import CompileOptions
    from kernweave.frontends.dynamic_dispatch.file import DispatchFile
    from kernweave.frontends.imported import Imported
    from kernweave.generation.qsa_trace import is_trace
    from kernweave.passes.precision.request import FULL, Precision
    from kernweave.reports.precision import declared_type_errors, report_precision
    from kernweave.reports.verify import default_tolerance
    from kernweave.reports.verify import verify as compare

    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    if is_trace(workload.source):
        return _replay(context, workload.source, as_json)
    workload = options.with_weights(
        workload, weights, random_weights, parameters, precision or "f32"
    )
    workload.need_source_model("verify")
    plan = options.mesh_plan(workload, target, precision, grids, keep_float, threads)
    narrow = options.with_sample_files(Precision.of(precision, keep_float), samples, workload)
    imported = workload.model_file.convert(workload.compile_shapes())
    graph = imported.graph
    details: dict[str, Any]
    if plan:  # Simulate a tile machine.
        from kernweave.reports.mesh import check_simulated

        simulation = check_simulated(plan, graph, workload.graph_feeds(graph), tolerance)
        agrees = simulation.agrees
        details = {"target": plan.mesh.name, "precision": plan.precision, **simulation.to_dict()}
        if not as_json:
            _print_simulated(simulation, plan)
    elif narrow == FULL:  # Compare with the interpreter, node by node.
        chosen = CompileOptions(threads=threads, target=target)
        tolerance = limit = default_tolerance(graph, target) if tolerance is None else tolerance
        with progress_bar() as progress:

            def check(build: Graph, feeds: Feeds) -> Verdict:
                named = imported if build is graph else Imported(build, [])
                return compare(named, feeds, limit, chosen, progress)

            verdict = workload.on_graph(imported, check)
        agrees, details = verdict.agrees, asdict(verdict)
        if not as_json:
            _print_verdict(verdict, tolerance)
        if precision is None and isinstance(workload.model_file, DispatchFile):
            with progress_bar() as progress:
                feeds = workload.graph_feeds(graph)
                errors = declared_type_errors(workload.source, feeds, chosen, progress)
            details["declared_types"] = [asdict(x) for x in errors]
            if not as_json:
                say("", "the declared types against float32:", _output_table(errors))
    else:  # Measure the error that the narrower precision adds, layer by layer.
        chosen = CompileOptions(threads=threads, target=target, precision=narrow)
        with progress_bar() as progress:
            report = workload.on_graph(
                imported, partial(report_precision, options=chosen, progress=progress)
            )
        limit = sys.float_info.max if tolerance is None else tolerance
        agrees = all(output.error <= limit for output in report.outputs)
        details = {"precision": narrow.name, **asdict(report)}
        if not as_json:
            _print_precision(report, narrow.name, agrees)
    if as_json:
        say(to_json({"agrees": agrees, "tolerance": tolerance, **details}))
    if not agrees:
        raise typer.Exit(DIFFERS)
