"""The command `kernweave tune`, which searches for faster schedules."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.machine.target import resolve_target
from kernweave.reports.display import counted, duration, progress_bar, say, table, to_json
from kernweave.runtime.threads import thread_count
from kernweave.timing.race import Estimate
from kernweave.tuning.tables.table import editing

if TYPE_CHECKING:
    from kernweave.ir.graph import Graph
    from kernweave.tuning.tuner.search import Search
    from kernweave.workload.workload import Feeds

INTERRUPTED = 130  # the usual exit status after Ctrl-C
_UNITS = {"ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def _parse_budget(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{0,9}\.?[0-9]{1,9})\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise typer.BadParameter(f"{text!r} should look like 60s, 5m or 1h", param_hint="--budget")
    return float(match[1]) * _UNITS[match[2]]


def _kernel_report(search: Search) -> dict[str, Any]:
    return {
        "kind": search.kind,
        "kernel": search.digest,
        "sources": search.sources,
        "share": search.share,
        "trials": len(search.trials),
        "wrong": sum(not trial.speedup for trial in search.trials),
        "schedule": search.winner,
        "speedup": search.speedup,
    }


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        [
            kernel["kind"],
            f"{kernel['share']:.1%}",
            str(kernel["trials"]),
            f"{kernel['speedup']:.2f}x" if kernel["schedule"] else "",
            " ".join(f"{name}={value}" for name, value in kernel["schedule"].items()) or "default",
            kernel["sources"][0] if kernel["sources"] else "",
        ]
        for kernel in report["kernels"]
    ]
    say(f"{report['cpu']}, {report['target']}, {counted(report['threads'], 'thread')}")
    say(table([["kernel", "share", "trials", "gain", "schedule", "from"], *rows], "<>>><<"))
    if wrong := sum(kernel["wrong"] for kernel in report["kernels"]):
        say(f"{counted(wrong, 'candidate')} changed the results, and will never be used")
    gain = report["speedup"]
    verdict = (
        f"the model runs at {gain['median']:.2f}x its default speed (spread {gain['spread']:.0%})"
    )
    say(verdict if report["rounds"] else "nothing beat the defaults beyond noise")
    earlier = report["earlier_trials"]
    resumed = f", after {earlier} from earlier runs" if earlier else ""
    trials = counted(report["trials"], "trial")
    say(f"wrote {report['table']}: {trials} in {duration(report['seconds'])}{resumed}")


def tune(
    model: options.SourceArgument,
    path: Annotated[
        Path, typer.Option("--table", metavar="FILE", help="The table to add to, or to create.")
    ],
    budget: Annotated[str, typer.Option(help="How long to take, such as 60s or 5m.")] = "60s",
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    fixed: options.Fixed = False,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    as_json: options.Json = False,
) -> None:
    """Search for faster schedules on this machine, and keep them in a table."""
    start, seconds = time.monotonic(), _parse_budget(budget)
    from kernweave.frontends.akg.file import description_of
    from kernweave.passes.precision.request import Precision
    from kernweave.runtime.targets import processor_for, runnable_target
    from kernweave.tuning.tuner.stages import tune_model
    from kernweave.tuning.tuner.workbench import Workbench

    narrow = Precision.of(precision, keep_float)
    resolve_target(target)  # a schedule is for one target, so this refuses a list
    machine, threads = runnable_target(target), thread_count(threads)
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("tune")
    check_destination(path, model)
    imported = workload.model_file.convert(workload.compile_shapes())
    with progress_bar() as progress:

        def set_up(graph: Graph, feeds: Feeds) -> Workbench:
            with editing(path):
                pass  # a table that cannot be read or written is reported before any slow work
            progress("Compiling", 0, 1)
            return Workbench(graph, feeds, machine, threads, narrow)

        bench = workload.on_graph(imported, set_up)
        description = description_of(workload.model_file)
        outcome = tune_model(bench, description, path, start + seconds, progress)
    trials = sum(len(search.trials) for search in outcome.searches) - outcome.earlier_trials
    if outcome.interrupted:
        saved = f"{counted(trials, 'trial')} saved in {path}"
        say(f"kernweave: interrupted with {saved}; the same command resumes", file=sys.stderr)
        raise typer.Exit(INTERRUPTED)
    report = {
        "table": str(path),
        "cpu": processor_for(machine.name),
        "target": machine.name,
        "threads": threads,
        "seconds": time.monotonic() - start,
        "trials": trials,
        "earlier_trials": outcome.earlier_trials,
        "speedup": asdict(Estimate.of(outcome.ratios or [1.0])),
        "rounds": len(outcome.ratios),
        "kernels": [_kernel_report(search) for search in outcome.searches],
    }
    if as_json:
        say(to_json(report))
    else:
        _print_report(report)
