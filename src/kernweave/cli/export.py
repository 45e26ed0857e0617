"""`kernweave export`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from kernweave.artifact.container import atomic_write
from kernweave.cli import options
from kernweave.errors import UnsupportedError
from kernweave.frontends.dispatch.metadata import read_metadata
from kernweave.tools.destination import check_destination
from kernweave.tools.display import progress_bar, to_json


class Format(enum.StrEnum):
    DISPATCH = "dispatch"


def export(
    model: options.SourceArgument,
    format: Annotated[Format, typer.Option(help="What to write.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The graph's JSON file.")],
    shapes: options.FixedShapes = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Of the weights: f32, f16, bf16 or bfp16."),
    ] = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    no_constants: Annotated[
        bool, typer.Option("--no-constants", help="Write a DynamicDispatch file back as it is.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as a DynamicDispatch graph. Kernweave loads it back; AMD's NPU does not."""
    from kernweave.export.dispatch import export_dispatch, export_graph

    workload = options.workload_of(model, shapes, fixed=True)
    workload = options.completed(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("export")
    for source in (model, weights or model):
        check_destination(output, source)
    data = None
    if no_constants:
        metadata = read_metadata(workload.source)
        if not metadata or shapes or precision or weights or random_weights or parameters:
            raise UnsupportedError(
                "--no-constants takes a DynamicDispatch file, and no other option"
            )
        with atomic_write(output) as file:
            file.write(metadata.to_bytes())
    else:
        with progress_bar() as progress:
            if dispatch := workload.model_file.dispatch:
                data = export_dispatch(dispatch, output, precision, progress)
            else:
                graph = workload.fixed_graph("an export")
                data = export_graph(graph, model, output, precision, progress)
    if as_json:
        size = data.stat().st_size if data else 0
        report = {"graph": str(output), "constants": data and str(data), "constant_bytes": size}
        print(to_json({"format": format, **report}))
    else:
        print(
            f"wrote {output}" + (f" and {data}; AMD's NPU runtime cannot load them" if data else "")
        )
