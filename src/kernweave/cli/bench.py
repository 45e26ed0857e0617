"""The command `kernweave bench`, which times a model, alone or against other engines."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.contract.items import tensors_in
from kernweave.reports.display import counted, duration, progress_bar, say, table, to_json
from kernweave.runtime.base import RuntimeModel
from kernweave.support.errors import UnsupportedError
from kernweave.support.output_files import atomic_write
from kernweave.support.printable import lines
from kernweave.timing.kernel_report import chrome_trace, report_kernels, typical_call
from kernweave.timing.race import Entrant, check_peers, race
from kernweave.timing.step_totals import Call, steps_not_run
from kernweave.workload.workload import Feeds, Workload, first_that_fits


def _race(
    workload: Workload,
    model: RuntimeModel,
    feeds: Feeds,
    peers: list[str],
    rounds: int,
) -> dict[str, Any]:
    """Races the model against the peers, and returns each engine's part of the JSON report."""
    # If Kernweave compiles for fixed sizes, the peers get them too.
    shapes = {name: array.shape for name, array in tensors_in(feeds).items()}
    sizes = workload.named_sizes(shapes) if workload.fixed else {}
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder, progress_bar() as progress:
        artifact = workload.path
        if not workload.is_artifact:
            artifact = Path(folder, "model.kw")
            model.save(artifact)
        entrants = {"kernweave": Entrant("kernweave", artifact, model.threads)}
        entrants |= {peer: Entrant(peer, workload.path, model.threads, sizes) for peer in peers}
        results = race(entrants, feeds, rounds, progress)
    ours = results["kernweave"]
    engines = {}
    for name, result in results.items():
        engines[name] = {
            "seconds": asdict(result.seconds),
            "round_seconds": result.rounds,
            "load_seconds": result.load_seconds,
            "peak_bytes": result.peak_bytes,
        }
        if result is not ours:
            engines[name] |= {
                "version": result.version,
                "speedup": asdict(ours.speed_over(result)),
                "error": ours.error_against(result),
            }
    return engines


def _engine_table(engines: dict[str, Any]) -> str:
    rows = [["engine", "median", "spread", "load", "peak memory", "our speed", "spread", "error"]]
    for name, engine in engines.items():
        speedup = engine.get("speedup")
        rows.append(
            [
                f"{name} {engine.get('version', '')}",
                duration(engine["seconds"]["median"]),
                f"{engine['seconds']['spread']:.0%}",
                duration(engine["load_seconds"]),
                f"{engine['peak_bytes'] / 1e6:.0f} MB",
                f"{speedup['median']:.2f}x" if speedup else "",
                f"{speedup['spread']:.0%}" if speedup else "",
                f"{engine['error']:.1e}" if speedup else "",
            ]
        )
    columns = 8 if len(engines) > 1 else 5
    return table([row[:columns] for row in rows], "<>>>>>>>"[:columns])


def _profile_report(calls: Sequence[Call], model: RuntimeModel) -> dict[str, Any]:
    from kernweave.timing.roofs import roofs_of, workers_of

    (flops, bandwidth), threads = roofs_of(model), workers_of(model)
    return {
        "peak_flops_per_second": flops,
        "peak_bytes_per_second": bandwidth,
        "kernels": [asdict(kernel) for kernel in report_kernels(calls, threads, flops, bandwidth)],
        "steps_not_run": len(steps_not_run(model, calls)),
    }


def _source_summary(labels: tuple[str, ...]) -> str:
    shown = labels if len(labels) <= 2 else (labels[0], f"{len(labels) - 2} more", labels[-1])
    return ", ".join(shown)


def _kernel_table(profile: dict[str, Any]) -> str:
    kernels = profile["kernels"]
    titles = "kernel steps tasks time share GFLOP/s GB/s roofline bound barrier sources"
    rows = [
        [
            kernel["name"],
            str(kernel["count"]),
            str(kernel["tasks"]),
            duration(kernel["seconds"]),
            f"{kernel['share']:.1%}",
            f"{kernel['flops_per_second'] / 1e9:.1f}",
            f"{kernel['bytes_per_second'] / 1e9:.1f}",
            f"{kernel['roofline_share']:.0%}",
            kernel["bound"],
            duration(kernel["barrier_seconds"]),
            _source_summary(kernel["sources"][0]),
        ]
        for kernel in kernels
    ]
    headings, align, skipped = titles.split(), "<>>>>>>><><", profile["steps_not_run"]
    if any(kernel["segment"] or kernel["runs"] > 1 for kernel in kernels):
        headings, align = ["segment", "runs", *headings], f">>{align}"
        rows = [[str(x["segment"]), str(x["runs"]), *r] for x, r in zip(kernels, rows, strict=True)]
    return lines(
        table([headings, *rows], align),
        *([f"{counted(skipped, 'other step')} did not run"] if skipped else []),
        f"{counted(sum(kernel['count'] for kernel in kernels), 'step')} in "
        f"{duration(sum(kernel['seconds'] for kernel in kernels))}, "
        f"{duration(sum(kernel['barrier_seconds'] for kernel in kernels))} lost at barriers; "
        f"peaks: {profile['peak_flops_per_second'] / 1e9:.0f} GFLOP/s, "
        f"{profile['peak_bytes_per_second'] / 1e9:.0f} GB/s",
    )


def bench(
    model: options.ModelArgument,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    against: Annotated[
        str, typer.Option(metavar="ENGINES", help="Also time these: onnxruntime,openvino.")
    ] = "",
    rounds: Annotated[int, typer.Option(min=1, help="Rounds to time, and calls to profile.")] = 15,
    profile: Annotated[bool, typer.Option("--profile", help="Report each kernel.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace of one call.")] = None,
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
    """Time a model, alone or against other engines."""
    peers = list(dict.fromkeys(against.lower().replace(",", " ").split()))
    check_peers(peers)
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    if peers:
        workload.need_source_model("--against")
        from kernweave.frontends.onnx.file import OnnxModelFile

        if not isinstance(workload.model_file, OnnxModelFile):
            raise UnsupportedError(f"{model}: the other engines read only ONNX models")
    if trace:
        check_destination(trace, model)
    compiled = options.open_model(
        workload,
        threads=threads,
        target=target,
        table=tuning,
        precision=precision,
        keep_float=keep_float,
    )
    feeds = workload.model_feeds(compiled)
    compiled.run(feeds)  # bad inputs are reported from here, not from a child process
    report: dict[str, Any] = {
        "target": compiled.target,
        "threads": compiled.threads,
        "rounds": rounds,
        "engines": _race(workload, compiled, feeds, peers, rounds),
    }
    if profile or trace:
        compiled.run(feeds)  # the race has emptied the caches
        build, calls = first_that_fits(
            compiled,
            compiled.general,
            lambda x: (x, [x.profile(feeds) for _ in range(rounds)]),
            compiled.refusal,
        )
        if profile:
            report["profile"] = _profile_report(calls, build)
        if trace:
            with atomic_write(trace) as file:
                file.write(json.dumps(chrome_trace(typical_call(calls))).encode())
    if as_json:
        say(to_json(report))
        return
    say(f"{compiled.target}, {counted(compiled.threads, 'thread')}, {counted(rounds, 'round')}")
    say(_engine_table(report["engines"]))
    if profile:
        say("", _kernel_table(report["profile"]))
    if trace:
        say(f"wrote {trace}")
