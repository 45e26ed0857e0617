"""The pipeline from end to end."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from kernweave.artifact.cache import cache_key, cached, uncached
from kernweave.artifact.container import MAGIC, atomic_write, is_artifact, open_artifact
from kernweave.backend.emit import Progress, write_program
from kernweave.errors import ModelError, TableError, UnsupportedError
from kernweave.frontends.formats import ModelFile, open_model_file
from kernweave.frontends.sources import locate
from kernweave.ir.graph import Graph
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision import FULL, Precision
from kernweave.plan.program import plan_program
from kernweave.runtime.model import Model
from kernweave.runtime.threads import thread_count
from kernweave.tables.schedules import TableSchedules
from kernweave.tables.table import Table
from kernweave.target import Target, host_processor, missing_features, resolve_target

Shapes = Mapping[str, Any] | None
AKG_TABLE_VARIABLE = "MS_GRAPH_KERNEL_TILING"


def _silent(stage: str, done: int, total: int) -> None:
    pass


def _write_graph(
    graph: Graph,
    target: Target,
    precision: Precision,
    schedules: TableSchedules | None,
    progress: Progress,
    file: BinaryIO,
) -> Sequence[str]:
    progress("Optimising", 0, 2)
    graph = optimise(graph, target, precision)
    progress("Optimising", 1, 2)
    program = plan_program(graph, target, schedules)
    progress("Optimising", 2, 2)
    write_program(program, file, progress)
    return program.table_notes


def _writer(
    model: ModelFile,
    shapes: Shapes,
    target: Target,
    precision: Precision,
    schedules: TableSchedules | None,
    progress: Progress | None,
) -> Callable[[BinaryIO], Sequence[str]]:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise ModelError(f"shapes maps input names to shapes; it cannot be {shapes!r}")
    return lambda file: _write_graph(
        model.convert(shapes).graph, target, precision, schedules, progress or _silent, file
    )


def _schedules(table: Any, model: ModelFile, target: str, threads: int) -> TableSchedules | None:
    if table is None and model.description:
        table = os.environ.get(AKG_TABLE_VARIABLE) or None
    if table is None:
        return None
    if not isinstance(table, str | os.PathLike):
        raise TableError(f"a table is given by its path, not as {type(table).__name__}")
    name = resolve_target(target).name
    return TableSchedules(Table.read(table), model.description, name, threads, target != "cpu")


def runnable_target(name: str) -> Target:
    target = resolve_target(name)
    if missing := missing_features(target.architecture, target.features):
        raise UnsupportedError(
            f"this machine lacks {', '.join(missing)} and cannot run {name} code; "
            "`kernweave compile --target` writes an artifact for another machine"
        )
    return target


def compile_graph(
    graph: Graph, threads: int | None = None, target: str = "cpu", precision: Precision = FULL
) -> Model:
    write = partial(_write_graph, graph, runnable_target(target), precision, None, _silent)
    return Model(uncached(write), threads)


def compile_source(
    source: Any,
    shapes: Shapes = None,
    threads: int | None = None,
    target: str = "cpu",
    progress: Progress | None = None,
    table: Any = None,
    precision: Precision = FULL,
) -> Model:
    threads, found = thread_count(threads), locate(source)
    if is_artifact(found.read(len(MAGIC))):
        found.need_no_options("an artifact")
        if shapes or target != "cpu" or table is not None or precision != FULL:
            raise UnsupportedError(
                f"{found.label} is already compiled; no option but threads applies"
            )
        if isinstance(found.content, Path):
            return Model(open_artifact(found.content), threads)
        return Model(uncached(lambda file: file.writelines([found.read()])), threads)
    return compile_file(open_model_file(found), shapes, threads, target, progress, table, precision)


def compile_file(
    model: ModelFile,
    shapes: Shapes,
    threads: int | None,
    target: str,
    progress: Progress | None,
    table: Any,
    precision: Precision,
) -> Model:
    threads, machine = thread_count(threads), runnable_target(target)
    schedules = _schedules(table, model, target, threads)
    contents, options = model.contents(), repr((shapes, machine, precision))
    if schedules:
        contents.append(schedules.table.to_bytes())
        options += repr((target, threads, host_processor()))
    write = _writer(model, shapes, machine, precision, schedules, progress)
    artifact = cached(cache_key(contents, options), write)
    for note in artifact.manifest["table_notes"]:
        logging.getLogger("kernweave").info("table: %s", note)
    return Model(artifact, threads)


def build_artifact(
    source: Any,
    path: str | os.PathLike[str],
    shapes: Shapes = None,
    target: str = "cpu",
    progress: Progress | None = None,
    table: Any = None,
    threads: int | None = None,
    precision: Precision = FULL,
) -> Sequence[str]:
    """Compile straight to a file, for this machine or another. Returns the notes on the table."""
    found = locate(source)
    if is_artifact(found.read(len(MAGIC))):
        raise UnsupportedError(f"{found.label} is already compiled")
    model = open_model_file(found)
    schedules = _schedules(table, model, target, thread_count(threads))
    write = _writer(model, shapes, resolve_target(target), precision, schedules, progress)
    with atomic_write(Path(path)) as file:
        return write(file)
