"""The ways into the pipeline: from a parsed file, from a graph, or straight to an artifact."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kernweave.backend.emit import Progress, write_programs, write_ptx
from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.deferring import is_worth_copying
from kernweave.driver.options import DEFAULTS, CompileOptions
from kernweave.driver.pipeline import Build, Compilation, plan_graph
from kernweave.driver.specialising import SpecialisingModel
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.imported import NeedsCall
from kernweave.frontends.model_file import ModelFile, SpecialisableFile
from kernweave.frontends.sources import locate
from kernweave.ir.graph import Graph
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.copies import keep_copy
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.runtime.targets import runnable_target
from kernweave.support.errors import UnsupportedError, memory_to_compile
from kernweave.support.output_files import atomic_write
from kernweave.support.progress import compile_progress


def compile_file(
    model: ModelFile,
    options: CompileOptions = DEFAULTS,
    progress: Progress | None = None,
    may_defer: bool = False,
) -> RuntimeModel:
    """Compiles a parsed model through the cache.

    If the graph depends on what a call brings, the result compiles itself as it is called. With
    `may_defer`, pass the result to `completable`.
    """

    def load(file: ModelFile, may_defer: bool = False) -> RuntimeModel:
        with compile_progress() as shown:
            return Compilation(file, options, progress or shown).load(may_defer=may_defer)

    target = runnable_target(options.target)
    try:
        return load(model, may_defer and is_worth_copying(model.contents()))
    except NeedsCall as need:
        assert isinstance(model, SpecialisableFile)
        keep_copy(model.contents())
        return SpecialisingModel(model, need, load, target.name, options.threads)


@memory_to_compile
def compile_graph(graph: Graph, options: CompileOptions = DEFAULTS) -> RuntimeModel:
    """Compiles a graph for this machine, without the cache, a tuning table or new shapes."""
    assert options.table is None and options.shapes is None
    program = plan_graph(graph, Build(runnable_target(options.target), options.precision))
    write = partial(write_programs, [program])
    return model_of(uncached(write), options.threads)


def build_artifact(
    source: Any,
    path: str | os.PathLike[str] | None,
    options: CompileOptions = DEFAULTS,
    progress: Progress | None = None,
    ptx_folder: Path | None = None,
) -> Sequence[str]:
    """Compiles straight to a file, for this machine or another. Returns the notes on the table."""
    found = locate(source)
    if is_artifact(found.read(len(MAGIC))):
        raise UnsupportedError(f"{found.label} is already compiled")
    compilation = Compilation(open_model_file(found), options, progress)
    builds = compilation.plan_builds() if ptx_folder or not path else None
    if builds and ptx_folder:
        (whole,) = builds
        write_ptx(whole.segments, ptx_folder, compilation.progress)
    if path:
        with atomic_write(Path(path)) as file:
            builds = compilation.write(builds, file)
    assert builds
    return list(dict.fromkeys(note for build in builds for note in build.table_notes))
