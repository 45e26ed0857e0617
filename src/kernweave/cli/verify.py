"""`kernweave verify`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from kernweave.cli import options
from kernweave.tools.display import counted, progress_bar, table, to_json

DIFFERS = 3  # 1 and 2 mean that no comparison was made


def verify(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model file or hf://owner/repo/file.")
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    ranges: options.Ranges = None,
    seed: options.Seed = 0,
    tolerance: Annotated[float, typer.Option(min=0, help="Largest relative L2 error.")] = 1e-4,
    fixed: options.Fixed = False,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    as_json: options.Json = False,
) -> None:
    """Compare with the interpreter; name the first node that differs."""
    from kernweave.tools.verify import verify as compare

    workload = options.workload_of(model, shapes, inputs, ranges, seed, fixed)
    workload.need_source_model("verify")
    imported = workload.model_file.convert(workload.compile_shapes())
    feeds = workload.feeds([port.spec() for port in imported.graph.signature.inputs])
    with progress_bar() as progress:
        verdict = compare(imported, feeds, tolerance, threads, target, progress)
    if as_json:
        print(to_json({"agrees": verdict.agrees, "tolerance": tolerance, **asdict(verdict)}))
    else:
        rows = [
            (x.tensor, f"{x.error:.1e}", "" if x.agrees else "DIFFERS") for x in verdict.outputs
        ]
        print(table([("output", "error", ""), *rows], "<><"))
        print(
            f"{'agrees with' if verdict.agrees else 'differs from'} the interpreter on "
            f"{verdict.target}, {counted(verdict.threads, 'thread')} (tolerance {tolerance:g})"
        )
        if culprit := verdict.first_difference:
            print(f"first at {culprit.node}: {culprit.tensor!r} has error {culprit.error:.1e}")
    if not verdict.agrees:
        raise typer.Exit(DIFFERS)
