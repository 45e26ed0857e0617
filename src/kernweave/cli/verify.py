"""`kernweave verify`."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kernweave.cli import options
from kernweave.tools.display import counted, progress_bar, table, to_json

if TYPE_CHECKING:
    from kernweave.tools.precision_report import PrecisionReport
    from kernweave.tools.verify import Verdict

DIFFERS = 3  # 1 and 2 mean that no comparison was made
_TOLERANCE = 1e-4


def _print_verdict(verdict: Verdict, tolerance: float) -> None:
    rows = [(x.tensor, f"{x.error:.1e}", "" if x.agrees else "DIFFERS") for x in verdict.outputs]
    print(table([("output", "error", ""), *rows], "<><"))
    print(
        f"{'agrees with' if verdict.agrees else 'differs from'} the interpreter on "
        f"{verdict.target}, {counted(verdict.threads, 'thread')} (tolerance {tolerance:g})"
    )
    if culprit := verdict.first_difference:
        print(f"first at {culprit.node}: {culprit.tensor!r} has error {culprit.error:.1e}")


def _print_precision(report: PrecisionReport, name: str, agrees: bool) -> None:
    layers = [
        (x.name, x.kind, "x".join(map(str, x.weights)), f"{x.error:.1e}" if x.narrowed else "kept")
        for x in sorted(report.layers, key=lambda layer: -layer.error)
    ]
    outputs = [(x.tensor, f"{x.error:.1e}", f"{x.cosine:.5f}") for x in report.outputs]
    print(table([("layer", "kind", "weights", "own error"), *layers], "<<>>"), end="\n\n")
    print(table([("output", "error", "cosine"), *outputs], "<>>"))
    narrowed = sum(layer.narrowed for layer in report.layers)
    print(
        f"{narrowed} of {counted(len(layers), 'layer')} in {name} on {report.target}"
        + ("" if agrees else "; the error is beyond the tolerance")
        + "; --keep-float NAME leaves a layer as it is"
    )


def verify(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model file or hf://owner/repo/file.")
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
    target: options.Target = "cpu",
    precision: options.PrecisionName = None,
    keep_float: options.KeepFloat = None,
    as_json: options.Json = False,
) -> None:
    """Compare with the interpreter; name the first node that differs, or each layer's error."""
    from kernweave.passes.precision import FULL, Precision
    from kernweave.tools.precision_report import report_precision
    from kernweave.tools.verify import verify as compare

    narrow = Precision.of(precision, keep_float)
    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload.need_source_model("verify")
    imported = workload.model_file.convert(workload.compile_shapes())
    feeds = workload.feeds([port.spec() for port in imported.graph.signature.inputs])
    if narrow == FULL:
        tolerance = _TOLERANCE if tolerance is None else tolerance
        with progress_bar() as progress:
            verdict = compare(imported, feeds, tolerance, threads, target, progress)
        agrees, details = verdict.agrees, asdict(verdict)
        if not as_json:
            _print_verdict(verdict, tolerance)
    else:
        with progress_bar() as progress:
            report = report_precision(imported.graph, feeds, narrow, threads, target, progress)
        limit = sys.float_info.max if tolerance is None else tolerance
        agrees = all(output.error <= limit for output in report.outputs)
        details = {"precision": narrow.name, **asdict(report)}
        if not as_json:
            _print_precision(report, narrow.name, agrees)
    if as_json:
        print(to_json({"agrees": agrees, "tolerance": tolerance, **details}))
    if not agrees:
        raise typer.Exit(DIFFERS)
