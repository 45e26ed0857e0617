"""The command `kernweave export`, which writes a model for C or for DynamicDispatch."""

from __future__ import annotations

import enum
import time
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.contract.edges import refuse_edges
from kernweave.machine.target import resolve_target
from kernweave.reports.display import duration, progress_bar, say, to_json
from kernweave.support.errors import UnsupportedError
from kernweave.support.output_files import atomic_write
from kernweave.workload.workload import Workload

Report: TypeAlias = tuple[dict[str, Any], str]  # what was written, as JSON and as a line of text


class Format(enum.StrEnum):
    C = "c"
    DISPATCH = "dispatch"


def export(
    model: options.SourceArgument,
    format: Annotated[Format, typer.Option(help="What to write.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The object file, or the graph's JSON file.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="NAME=Nx128", help="A number fixes a size; for C, a name opens it."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT", help="f32, f16, bf16 or bfp16; for C any format or a stored choice."
        ),
    ] = None,
    keep_float: options.KeepFloat = None,
    target: options.Target = "cpu",
    tuning: options.TuningTable = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="Picks among a table's entries; an object runs on any."),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Begins each name in C; by default, the output's name."),
    ] = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    parameters: options.Parameters = None,
    no_constants: Annotated[
        bool, typer.Option("--no-constants", help="Write a DynamicDispatch file back as it is.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model for a C program to link, or as a DynamicDispatch graph."""
    for option, is_given, its_format in (
        ("--keep-float", bool(keep_float), Format.C),
        ("--target", target != "cpu", Format.C),
        ("--table", tuning is not None, Format.C),
        ("--threads", threads is not None, Format.C),
        ("--prefix", prefix is not None, Format.C),
        ("--no-constants", no_constants, Format.DISPATCH),
    ):
        if is_given and format != its_format:
            raise typer.BadParameter(f"it needs --format {its_format}", param_hint=option)
    workload = options.workload_of(model, shapes, fixed=True)
    if format == Format.C and (workload.path / "config.json").is_file():
        raise _language_model_error(model)
    workload = options.with_weights(workload, weights, random_weights, parameters, precision)
    workload.need_source_model("export")
    if format == Format.C:
        fields, line = _to_c(
            workload, output, prefix, target, precision, keep_float, tuning, threads
        )
    else:
        for source in (model, weights or model):
            check_destination(output, source)
        if no_constants:
            has_options = bool(shapes or precision or weights or random_weights or parameters)
            _copy_graph(workload, output, has_options)
        data = None if no_constants else _to_dispatch(workload, model, output, precision)
        fields, line = _dispatch_report(output, data)
    say(to_json({"format": format, **fields}) if as_json else line)


def _language_model_error(label: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot export {label} to C: it is a language model, whose caches and sampling are run "
        "from Python; use `kernweave generate` or `Decoder`"
    )


def _to_c(
    workload: Workload,
    output: Path,
    prefix: str | None,
    target: str,
    precision: str | None,
    keep_float: list[str] | None,
    table: Path | None,
    threads: int | None,
) -> Report:
    from kernweave.driver.pipeline import Compilation
    from kernweave.export.c.files import (
        Files,
        check_target,
        chosen_prefix,
        plan_export,
        write_export,
    )
    from kernweave.support.pinned_file import PinnedFile

    start, files = time.perf_counter(), Files.named(output)
    prefix = chosen_prefix(prefix, files)
    check_target(resolve_target(target))
    model, label = workload.model_file, workload.source.label
    if model.is_language_model:
        raise _language_model_error(label)
    # A model's external data may well be called NAME.weights.
    sources = [x.path for x in model.contents() if isinstance(x, PinnedFile)]
    sources += [table] if table else []
    for path in files:
        for source in (workload.path, *sources):
            check_destination(path, str(source))
    with progress_bar() as progress:
        chosen = options.compile_options(
            workload,
            threads=threads,
            target=target,
            table=table,
            precision=precision,
            keep_float=keep_float,
        )
        compilation = Compilation(model, chosen, progress)
        program = plan_export(compilation, label)
        write_export(program, files, prefix, compilation.progress)
    options.print_table_notes(program.table_notes)
    seconds, size = time.perf_counter() - start, sum(path.stat().st_size for path in files)
    fields: dict[str, Any] = {kind: str(path) for kind, path in files._asdict().items()}
    fields |= {"prefix": prefix, "target": program.target.name, "bytes": size, "seconds": seconds}
    return fields, (
        f"wrote {files.object}, {files.header} and {files.weights} for {program.target.name}: "
        f"{size / 1e6:.2f} MB in {duration(seconds)}"
    )


def _copy_graph(workload: Workload, output: Path, has_options: bool) -> None:
    from kernweave.frontends.dynamic_dispatch.metadata import read_metadata

    metadata = read_metadata(workload.source)
    if not metadata or has_options:
        raise UnsupportedError("--no-constants takes a DynamicDispatch file, and no other option")
    with atomic_write(output) as file:
        file.write(metadata.to_bytes())


def _to_dispatch(
    workload: Workload, model: str, output: Path, precision: str | None
) -> Path | None:
    """Writes a DynamicDispatch graph, and returns the path of its constants, if it has any."""
    from kernweave.export.dynamic_dispatch.writer import export_dispatch, export_graph
    from kernweave.frontends.dynamic_dispatch.file import DispatchFile

    with progress_bar() as progress:
        if isinstance(file := workload.model_file, DispatchFile):
            return export_dispatch(file.model, output, precision, progress)
        refuse_edges((graph := workload.fixed_graph("an export")).edges)
        return export_graph(graph, model, output, precision, progress)


def _dispatch_report(graph: Path, data: Path | None) -> Report:
    size = data.stat().st_size if data else 0
    fields = {"graph": str(graph), "constants": data and str(data), "constant_bytes": size}
    rest = f" and {data}; AMD's NPU runtime cannot load them" if data else ""
    return fields, f"wrote {graph}{rest}"
