"""The pipeline from end to end."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from kernweave.backend.emit import Progress, write_programs, write_ptx
from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.specialising import SpecialisingModel
from kernweave.frontends.formats import ModelFile, open_model_file
from kernweave.frontends.imported import Imported, NeedsCall
from kernweave.frontends.sources import locate
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import Graph
from kernweave.ir.segments import split
from kernweave.machine.target import (
    Target,
    resolve_target,
    target_names,
)
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.narrowing import check_kept_layers, is_layer
from kernweave.passes.precision.rounding import FULL, Precision
from kernweave.passes.sensitivity import OutputUses, uses_across_segments
from kernweave.plan.program import Planned, Program, SegmentedProgram, plan_program
from kernweave.runtime.copies import keep_copy, open_artifact
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.runtime.loading import model_of
from kernweave.runtime.model import Model
from kernweave.runtime.store import compiled_once, content_digest, uncached
from kernweave.runtime.targets import chosen_target, processor_for, runnable_target
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import ModelError, TableError, UnsupportedError, memory_to
from kernweave.support.output_files import atomic_write
from kernweave.support.printable import printable
from kernweave.tuning.tables.schedules import TableSchedules
from kernweave.tuning.tables.table import Table

Shapes = Mapping[str, Any] | None
AKG_TABLE_VARIABLE = "MS_GRAPH_KERNEL_TILING"


def _silent(stage: str, done: int, total: int) -> None:
    pass


def _plan(
    graph: Graph,
    target: Target,
    precision: Precision,
    schedules: TableSchedules | None,
    progress: Progress,
    uses: OutputUses | None = None,
) -> Program:
    progress("Optimising", 0, 2)
    graph = optimise(graph, target, precision, uses)
    progress("Optimising", 1, 2)
    program = plan_program(graph, target, schedules)
    progress("Optimising", 2, 2)
    return program


def _plan_all(
    graph: Graph,
    target: Target,
    precision: Precision,
    schedules: TableSchedules | None,
    progress: Progress,
) -> Planned:
    if not is_segmented(graph):
        return _plan(graph, target, precision, schedules, progress)
    manifest, segments = split(graph)
    check_kept_layers([x for part in segments for x in part.nodes if is_layer(x)], precision)
    programs: list[Program] = []
    for part, uses in zip(
        segments, uses_across_segments(manifest["script"], segments), strict=True
    ):
        progress("Optimising", len(programs), len(segments))
        kept = {x for node in part.nodes if is_layer(node) for x in precision.patterns_for(node)}
        own = replace(precision, keep_float=tuple(sorted(kept)))
        programs.append(_plan(part, target, own, schedules, _silent, uses))
    return SegmentedProgram(target, manifest, programs)


def read_table(table: Any, model: ModelFile) -> Table | None:
    """The table at a path or, for a kernel description, the one that the environment names."""
    if table is None and model.description:
        table = os.environ.get(AKG_TABLE_VARIABLE) or None
    if table is None or isinstance(table, Table):
        return table
    if not isinstance(table, str | os.PathLike):
        raise TableError(f"a table is given by its path, not as {type(table).__name__}")
    return Table.read(table)


def _schedules(
    table: Table | None, model: ModelFile, target: str, threads: int
) -> TableSchedules | None:
    if table is None:
        return None
    name = chosen_target(target).name
    where = name, processor_for(name), threads, target != "cpu"
    return TableSchedules(table, model.description, *where)


def check_language_target(name: str) -> None:
    if resolve_target(target_names(name)[0]).is_gpu:
        raise UnsupportedError(f"language models run only on CPUs, not on {name}")


class Compilation:
    """A model with its options. A caller that wants the plan too passes it back, to plan once."""

    def __init__(
        self,
        model: ModelFile,
        shapes: Shapes,
        threads: int | None,
        target: str,
        progress: Progress | None,
        table: Any,
        precision: Precision,
    ) -> None:
        self.threads, self._asked_threads = thread_count(threads), threads
        table = read_table(table, model)
        self._builds = [
            (chosen_target(name), _schedules(table, model, name, self.threads))
            for name in target_names(target)
        ]
        self.schedules = self._builds[0][1]
        if shapes is not None and not isinstance(shapes, Mapping):
            raise ModelError(f"shapes maps input names to shapes; it cannot be {shapes!r}")
        if model.decoder:
            check_language_target(target)
        self._model, self._shapes, self._target_name = model, shapes, target
        self._precision, self.progress = precision, progress or _silent

    @property
    def target(self) -> Target:
        """For callers that take only one."""
        is_one = len(self._builds) == 1
        return self._builds[0][0] if is_one else resolve_target(self._target_name)

    def convert(self) -> Imported:
        return self._model.convert(self._shapes)

    def plan(self, graph: Graph) -> Program:
        return _plan(graph, self.target, self._precision, self.schedules, self.progress)

    def plan_all(self) -> Planned:
        how = self.target, self._precision, self.schedules, self.progress
        return _plan_all(self.convert().graph, *how)

    def plan_builds(self) -> list[Planned]:
        """One for each target."""
        graph = self.convert().graph
        return [
            _plan_all(graph, target, self._precision, schedules, self.progress)
            for target, schedules in self._builds
        ]

    @memory_to("compile the model", UnsupportedError)
    def load(self, program: Program | None = None) -> Model:
        """From the cache, which is filled first if need be."""

        contents = content_digest(self._model.contents())

        def write(file: BinaryIO) -> None:
            write_programs([program] if program else self.plan_builds(), file, self.progress)
            # Files are checked as they are read, but another thread may have written to an array.
            if content_digest(self._model.contents()) != contents:
                raise ModelError("the model's weights changed while it was compiled; try again")

        options = repr((self._shapes, [target for target, _ in self._builds], self._precision))
        if self.schedules:
            where = self._target_name, self.threads, self.schedules.processor
            options += repr((*where, content_digest([self.schedules.table.to_bytes()])))
        with no_lost_interrupts():
            model = model_of(compiled_once(contents, options, write), self._asked_threads)
        for note in model._artifact.manifest["table_notes"]:
            logging.getLogger("kernweave").info("table: %s", printable(note))
        return model


@memory_to("compile the model", UnsupportedError)
def compile_graph(
    graph: Graph, threads: int | None = None, target: str = "cpu", precision: Precision = FULL
) -> Model:
    program = _plan_all(graph, runnable_target(target), precision, None, _silent)
    return model_of(uncached(partial(write_programs, [program], progress=_silent)), threads)


def compile_source(
    source: Any,
    shapes: Shapes = None,
    threads: int | None = None,
    target: str = "cpu",
    progress: Progress | None = None,
    table: Any = None,
    precision: Precision = FULL,
) -> Model:
    thread_count(threads)  # refused before any download
    found = locate(source)
    if is_artifact(found.read(len(MAGIC))):
        found.need_no_options("an artifact")
        if shapes or target != "cpu" or table is not None or precision != FULL:
            raise UnsupportedError(
                f"{found.label} is already compiled; no option but threads applies"
            )
        if isinstance(found.content, Path):
            return model_of(open_artifact(found.content, found.label), threads)
        return model_of(uncached(lambda file: file.writelines([found.read()])), threads)
    return compile_file(open_model_file(found), shapes, threads, target, progress, table, precision)


def _copied(shapes: Shapes) -> Shapes:
    return {name: copy(x) for name, x in shapes.items()} if isinstance(shapes, Mapping) else shapes


def compile_file(
    model: ModelFile,
    shapes: Shapes,
    threads: int | None,
    target: str,
    progress: Progress | None,
    table: Any,
    precision: Precision,
) -> Model:
    # A model that is compiled at its calls must not see later changes to these.
    table, shapes = read_table(table, model), _copied(shapes)

    def load(file: ModelFile) -> Model:
        return Compilation(file, shapes, threads, target, progress, table, precision).load()

    name = runnable_target(target).name
    try:
        return load(model)
    except NeedsCall as need:
        keep_copy(model.contents())
        return SpecialisingModel(model, need, load, name, thread_count(threads))


def build_artifact(
    source: Any,
    path: str | os.PathLike[str] | None,
    shapes: Shapes = None,
    target: str = "cpu",
    progress: Progress | None = None,
    table: Any = None,
    threads: int | None = None,
    precision: Precision = FULL,
    ptx_folder: Path | None = None,
) -> Sequence[str]:
    """Compile straight to a file, for this machine or another. Returns the notes on the table."""
    found = locate(source)
    if is_artifact(found.read(len(MAGIC))):
        raise UnsupportedError(f"{found.label} is already compiled")
    model = open_model_file(found)
    compilation = Compilation(model, shapes, threads, target, progress, table, precision)
    builds = compilation.plan_builds()
    if ptx_folder:
        (whole,) = builds
        segments = [whole] if isinstance(whole, Program) else whole.segments
        write_ptx(segments, ptx_folder, compilation.progress)
    if path:
        with atomic_write(Path(path)) as file:
            write_programs(builds, file, compilation.progress)
    return list(dict.fromkeys(note for build in builds for note in build.table_notes))
