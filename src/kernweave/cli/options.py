"""The options that commands share, and their parsing."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

import kernweave
from kernweave.frontends.hub import HUB
from kernweave.frontends.sources import RANDOM_WEIGHTS, locate
from kernweave.machine.target import names_mesh
from kernweave.reports.display import say
from kernweave.runtime.base import RuntimeModel
from kernweave.workload.workload import Workload

if TYPE_CHECKING:
    from kernweave.driver.options import CompileOptions
    from kernweave.mesh.plan import MeshPlan
    from kernweave.passes.precision.request import Precision

T = TypeVar("T")

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model file, hf://owner/repo/file or an artifact.")
]
SourceArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model file or hf://owner/repo/file.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="[NAME=]FILE", help="Inputs from a .npy or .npz file."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="Sizes of a random input, or of a symbol."),
]
FixedShapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="Sizes of an input, or of a symbol."),
]
Ranges = Annotated[
    list[str] | None,
    typer.Option("--range", metavar="NAME=LOW:HIGH", help="Bounds of a random input, inclusive."),
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the random inputs.")]
Fixed = Annotated[bool, typer.Option("--fixed", help="Compile for these inputs' sizes alone.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Threads to run on; by default, all that are available.")
]
Target = Annotated[str, typer.Option(help="Processor to compile for, such as x86-64-v3.")]
AnyTarget = Annotated[
    str, typer.Option(help="A processor, the tile machine ipu21, or a TOML file of another.")
]
Grids = Annotated[
    list[str] | None,
    typer.Option("--grid", metavar="MxNxK=RxCxK", help="Pin how tiles split matmuls of this size."),
]
TuningTable = Annotated[
    Path | None, typer.Option("--table", metavar="FILE", help="Take schedules from this table.")
]
PrecisionName = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="FORMAT",
        help="f32, f16, bf16, int16, fp8, bfp16, int8, int4, or the file of a stored choice.",
    ),
]
KeepFloat = Annotated[
    list[str] | None,
    typer.Option("--keep-float", metavar="NAME", help="A layer to leave as it is; * matches any."),
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A safetensors checkpoint for a DynamicDispatch graph."),
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Give a DynamicDispatch graph seeded weights.")
]
Parameters = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A parameter of DynamicDispatch ops."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _parse_shape(text: str) -> tuple[int | str, ...]:
    if not text:
        return ()
    # Commas allow names that hold an x, and shapes pasted from Python.
    bare = text.strip("()[]")
    parts = bare.removesuffix(",").split(",") if "," in bare else re.split("[xX×]", bare)
    sizes = [part.strip() for part in parts]
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise ValueError
    return tuple(int(size) if size.isdecimal() else size for size in sizes)


def _parse_range(text: str) -> tuple[float, float]:
    low, high = (int(x) if x.lstrip("-").isdecimal() else float(x) for x in text.split(":"))
    if not -math.inf < low <= high < math.inf:
        raise ValueError
    return low, high


def _three_sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(size for size in _parse_shape(text) if isinstance(size, int) and size > 0)
    if not len(sizes) == len(_parse_shape(text)) == 3:
        raise ValueError
    return sizes


def _pinned_grids(grids: list[str] | None) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Parses --grid, and returns the grid of cores for each size of matmul."""
    example, pins = "729x4304x1152=9x27x6", {}
    for sizes, parts in _by_name("--grid", example, _three_sizes, grids).items():
        try:
            pins[_three_sizes(sizes)] = parts
        except ValueError:
            message = f"{sizes!r} should be a matmul's MxNxK, as in {example}"
            raise typer.BadParameter(message, param_hint="--grid") from None
    return pins


def _by_name(
    option: str, example: str, parse: Callable[[str], T], arguments: list[str] | None
) -> dict[str, T]:
    """Parses the NAME=VALUE arguments of an option. `parse` raises ValueError for a bad value."""
    parsed: dict[str, T] = {}
    for argument in arguments or ():
        name, _, text = argument.rpartition("=")
        if name in parsed:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=option)
        try:
            if not name:
                raise ValueError
            parsed[name] = parse(text)
        except ValueError:
            message = f"{argument!r} should look like {example}"
            raise typer.BadParameter(message, param_hint=option) from None
    return parsed


def workload_of(
    model: str,
    shapes: list[str] | None,
    inputs: list[str] | None = None,
    ranges: list[str] | None = None,
    seed: int = 0,
    fixed: bool = False,
) -> Workload:
    """Returns the workload that the MODEL argument and the options for inputs describe."""
    sizes = _by_name("--shape", "input_ids=1x128 or batch=1", _parse_shape, shapes)
    bounds = _by_name("--range", "input_ids=0:30000", _parse_range, ranges)
    return Workload(locate(model), sizes, inputs or (), bounds, seed, fixed)


def with_weights(
    workload: Workload,
    weights: str | None,
    random_weights: bool,
    parameters: list[str] | None,
    precision: str | None,
) -> Workload:
    """Returns the workload with the weights and parameters that a DynamicDispatch graph needs."""
    if weights is not None and random_weights:
        raise typer.BadParameter("it excludes --random-weights", param_hint="--weights")
    given = weights if weights is None or weights.startswith(HUB) else Path(weights)
    settings = _by_name("--set", "head_size=64", str, parameters)
    source = workload.source.completed(
        RANDOM_WEIGHTS if random_weights else given, settings, precision
    )
    if workload.is_artifact:
        source.need_no_options("an artifact")
    return replace(workload, source=source)


def mesh_plan(
    workload: Workload,
    target: str,
    precision: str | None,
    grids: list[str] | None,
    keep_float: list[str] | None = None,
    threads: int | None = None,
    table: Path | None = None,
) -> MeshPlan | None:
    """Plans the model for a tile machine, or returns None if the target is not one.

    `keep_float`, `threads` and `table` are passed only so that a tile machine can refuse them.
    """
    if not names_mesh(target):
        if grids:
            raise typer.BadParameter("it needs a tile machine as --target", param_hint="--grid")
        return None
    from kernweave.mesh.machine import find_mesh
    from kernweave.mesh.planner import plan_mesh

    for option, value in {
        "--keep-float": keep_float,
        "--threads": threads,
        "--table": table,
    }.items():
        if value:
            raise typer.BadParameter("it does not apply to a tile machine", param_hint=option)
    mesh, pins = find_mesh(target), _pinned_grids(grids)
    workload.need_source_model("a tile machine")
    # Cores hold tensors in the mesh's types, whichever a DynamicDispatch graph declares.
    given = workload.source.options
    workload.source = workload.source.completed(given.weights, given.parameters, "f32")
    workload.fixed = True
    return plan_mesh(workload.fixed_graph("a tile machine"), mesh, precision, pins)


def print_table_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"table: {note}", file=sys.stderr)


def compile_options(
    workload: Workload,
    *,
    threads: int | None,
    target: str,
    table: Path | None,
    precision: str | None,
    keep_float: list[str] | None,
) -> CompileOptions:
    """Gathers a command's options for the compiler."""
    from kernweave.driver.options import CompileOptions, read_table
    from kernweave.passes.precision.request import Precision

    return CompileOptions(
        precision=Precision.of(precision, keep_float),
        shapes=workload.compile_shapes(),
        threads=threads,
        target=target,
        table=read_table(table),
    )


def with_sample_files(
    precision: Precision, files: list[str] | None, workload: Workload
) -> Precision:
    from kernweave.workload.samples import with_samples

    return with_samples(precision, files or None, lambda: [*workload.model_file.axis_names()])


def open_model(
    workload: Workload,
    *,
    threads: int | None,
    target: str,
    table: Path | None,
    precision: str | None,
    keep_float: list[str] | None,
) -> RuntimeModel:
    """Compiles the workload's model, or loads it without the compiler if it is an artifact."""
    if workload.fixed:
        workload.need_source_model("compiling for fixed sizes")
    if target != "cpu":
        workload.need_source_model("--target")
    if table:
        workload.need_source_model("--table")
    if precision or keep_float:
        workload.need_source_model("--precision")
    if workload.is_artifact:
        return RuntimeModel.of(kernweave.load(workload.path, threads=threads))
    from kernweave.driver.opening import compile_source

    chosen = compile_options(
        workload,
        threads=threads,
        target=target,
        table=table,
        precision=precision,
        keep_float=keep_float,
    )
    model = compile_source(workload.source, chosen)
    print_table_notes(model.table_notes)
    return model
