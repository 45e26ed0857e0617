"""The pipeline from end to end."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from kernweave.artifact.cache import Writer, cache_key, cached, uncached
from kernweave.artifact.container import MAGIC, atomic_write, is_artifact, open_artifact
from kernweave.backend.emit import Progress, write_program
from kernweave.errors import ModelError, UnsupportedError
from kernweave.frontends.formats import ModelFile, open_model_file
from kernweave.frontends.sources import locate
from kernweave.ir.graph import Graph
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import plan_program
from kernweave.runtime.model import Model
from kernweave.runtime.threads import thread_count
from kernweave.target import Target, missing_features, resolve_target

Shapes = Mapping[str, Any] | None


def _silent(stage: str, done: int, total: int) -> None:
    pass


def _write_graph(graph: Graph, target: Target, progress: Progress, file: BinaryIO) -> None:
    progress("Optimising", 0, 2)
    graph = optimise(graph)
    progress("Optimising", 1, 2)
    program = plan_program(graph, target)
    progress("Optimising", 2, 2)
    write_program(program, file, progress)


def _writer(model: ModelFile, shapes: Shapes, target: Target, progress: Progress | None) -> Writer:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise ModelError(f"shapes maps input names to shapes; it cannot be {shapes!r}")
    return lambda file: _write_graph(model.convert(shapes).graph, target, progress or _silent, file)


def _runnable(name: str) -> Target:
    target = resolve_target(name)
    if missing := missing_features(target.architecture, target.features):
        raise UnsupportedError(
            f"this machine lacks {', '.join(missing)} and cannot run {name} code; "
            "`kernweave compile --target` writes an artifact for another machine"
        )
    return target


def compile_graph(graph: Graph, threads: int | None = None, target: str = "cpu") -> Model:
    return Model(uncached(partial(_write_graph, graph, _runnable(target), _silent)), threads)


def compile_source(
    source: Any,
    shapes: Shapes = None,
    threads: int | None = None,
    target: str = "cpu",
    progress: Progress | None = None,
) -> Model:
    threads, machine, found = thread_count(threads), _runnable(target), locate(source)
    if is_artifact(found.read(len(MAGIC))):
        if shapes or target != "cpu":
            raise UnsupportedError(f"{found.label} is already compiled; shapes and target are set")
        if isinstance(found.content, Path):
            return Model(open_artifact(found.content), threads)
        return Model(uncached(lambda file: file.writelines([found.read()])), threads)
    model = open_model_file(found)
    write = _writer(model, shapes, machine, progress)
    return Model(cached(cache_key(model.contents(), repr((shapes, machine))), write), threads)


def build_artifact(
    source: Any,
    path: str | os.PathLike[str],
    shapes: Shapes = None,
    target: str = "cpu",
    progress: Progress | None = None,
) -> None:
    """Compile straight to a file, for this machine or another."""
    found = locate(source)
    if is_artifact(found.read(len(MAGIC))):
        raise UnsupportedError(f"{found.label} is already compiled")
    write = _writer(open_model_file(found), shapes, resolve_target(target), progress)
    with atomic_write(Path(path)) as file:
        write(file)
