"""Compiles planned programs, and writes them as an artifact or as PTX files."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from kernweave.backend.codegen import Compiler, Modules
from kernweave.backend.entry_points import entry_points
from kernweave.backend.launches import with_launches
from kernweave.contract.container import Link, end_to_end, links_after, write_artifact
from kernweave.contract.formula_json import to_json
from kernweave.machine.target import Target, platform_of
from kernweave.plan.program import (
    Planned,
    Program,
    SegmentedProgram,
    Step,
    StoredWeight,
    is_scripted,
)
from kernweave.plan.sharing import WeightStore, recipe
from kernweave.runtime.shared_weights import Shelf
from kernweave.support.output_files import atomic_write
from kernweave.support.streaming import in_order

Progress: TypeAlias = Callable[[str, int, int], None]  # stage, done, total
Report: TypeAlias = Callable[[int, int], None]  # done, total


def _describe(step: Step) -> dict[str, Any]:
    kernel = step.kernel
    return {
        "name": kernel.kind,
        "sources": step.sources,
        "checks": [[node.where, to_json(limit)] for node, limit in kernel.checks],
        "flops": to_json(kernel.flops),
        "bytes": to_json(step.bytes_touched),
    }


def _describe_target(target: Target) -> dict[str, Any]:
    described = {"name": target.name, "architecture": target.architecture}
    platform = {} if target.is_gpu else platform_of(target.architecture)._asdict()
    return {**described, "features": target.features, **platform}


def _describe_model(planned: Planned) -> dict[str, Any]:
    manifest = {
        "target": _describe_target(planned.target),
        "signature": planned.signature.to_json(),
        "table_notes": planned.table_notes,
    }
    if isinstance(planned, Program):
        return manifest | {"steps": [_describe(step) for step in planned.steps]}
    return manifest | {"layout": planned.split.layout, "input_layout": planned.split.input_layout}


def _describe_segments(plan: SegmentedProgram) -> dict[str, Any]:
    counts = (len(segment.steps) for segment in plan.segments)
    return {
        "steps": [_describe(step) for segment in plan.segments for step in segment.steps],
        "segment_starts": list(itertools.accumulate(counts, initial=0)),
        "symbols": list(plan.split.origins),
        "is_random": plan.split.is_random,
    }


def _printed(planned: Planned, compiler: Compiler) -> tuple[dict[str, Any], Modules]:
    target, manifest = planned.target, _describe_model(planned)
    modules = Modules(target, compiler)
    if target.is_gpu:
        assert isinstance(planned, Program)
        return with_launches(manifest, planned, modules), modules
    sizes, others, faults = entry_points(planned)
    manifest |= {"faults": faults.listed, "frame_words": faults.frame_words}
    if isinstance(planned, SegmentedProgram):
        manifest |= _describe_segments(planned)
    for function in (sizes, *others):
        modules.add(function)
    return manifest, modules


def compile_program(
    planned: Planned, report: Report | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the manifest and the object code of a CPU's model, or of a GPU's segment."""
    with Compiler() as compiler:
        manifest, modules = _printed(planned, compiler)
        return manifest, modules.compile(report)


def with_weights_in(store: WeightStore, planned: Planned) -> tuple[Planned, list[int]]:
    """Adds a plan's weights to the store. Returns the plan that reads them, and their range."""
    if isinstance(planned, Program):
        return store.add(planned)
    added = [store.add(segment) for segment in planned.segments]
    end = max((extent[1] for _, extent in added), default=0)
    return replace(planned, segments=[segment for segment, _ in added]), [0, end]


def packed_weights(store: WeightStore, report: Report) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the weights' bytes with their offsets, in rising order. A large one comes in runs."""
    plans = [(offset, weight.size, weight.pieces()) for weight, offset in store.placed]
    jobs = ((make, size // len(pieces)) for _, size, pieces in plans for make in pieces)
    with closing(in_order(lambda job: job[0](), jobs, itemgetter(1))) as arrays:
        for done, (offset, _, pieces) in enumerate(plans, 1):
            yield from end_to_end(itertools.islice(arrays, len(pieces)), offset)
            report(done, len(plans))


class _Parts:
    """Collects the code and weights of several programs, and stores what is equal only once."""

    def __init__(self, compiler: Compiler, progress: Progress, weights: WeightStore) -> None:
        self._compiler = compiler
        self.objects: dict[bytes, int] = {}
        self.weights, self._progress = weights, progress

    def _compiled(self, planned: Planned, report: Report | None) -> dict[str, Any]:
        planned, extent = with_weights_in(self.weights, planned)
        manifest, modules = _printed(planned, self._compiler)
        objects = modules.compile(report)
        manifest["own_objects"] = [self.objects.setdefault(x, len(self.objects)) for x in objects]
        return manifest | {"weights": extent}

    def _with_script(self, plan: SegmentedProgram) -> dict[str, Any]:
        """Compiles each segment as a model of its own, for Python to join."""
        parts = []
        for program in plan.segments:
            parts.append(self._compiled(program, None))
            self._progress("Compiling segments", len(parts), len(plan.segments))
        manifest = _describe_model(plan)
        layouts = {key: manifest.pop(key) for key in ("layout", "input_layout")}
        return manifest | {"script": plan.split.routine.script() | layouts, "segments": parts}

    def add(self, planned: Planned) -> dict[str, Any]:
        """Compiles a model's plan for one target, and returns its manifest."""
        if isinstance(planned, SegmentedProgram) and is_scripted(planned.split, planned.target):
            manifest = self._with_script(planned)
        else:
            manifest = self._compiled(planned, partial(self._progress, "Compiling kernels"))
        manifest |= {"state": planned.state} if planned.state else {}
        if planned.edges:
            manifest["edges"] = planned.edges
        return manifest | {"general": self.add(planned.general)} if planned.general else manifest


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def _shelved(store: WeightStore, shelf: Shelf, report: Report) -> list[Link]:
    """Packs those of the linked weights that the shelf lacks, and returns the links to all."""

    def shelve(weight: StoredWeight) -> tuple[str, int]:
        key = shelf.add(recipe(weight), lambda: (make() for make in weight.pieces()))
        return key, weight.size

    files = []
    for file in in_order(shelve, store.linked.values(), lambda weight: weight.size):
        files.append(file)
        report(len(files), len(store.linked))
    return links_after(store.size, dict(zip(store.linked, files, strict=True)))


def write_programs(
    builds: Sequence[Planned],
    file: BinaryIO,
    progress: Progress = no_progress,
    shelf: Shelf | None = None,
    described: Mapping[str, Any] | None = None,
    compiler: Compiler | None = None,
    shared_parts: frozenset[str] = frozenset(),
) -> None:
    """Writes the artifact of one model, built for one target or for several.

    A load takes the first build that the machine can run. Large weights go on the `shelf` if there
    is one, and the artifact then only links to them. `described` is added to each build's
    manifest. The `compiler` may have begun on the kernels. If there are `shared_parts`, only their
    weights go on the shelf.
    """
    with compiler or Compiler() as compiler:
        parts = _Parts(compiler, progress, WeightStore(shelf is not None, shared_parts))
        manifests = [parts.add(x) | dict(described or {}) for x in builds]
    manifest: dict[str, Any] = manifests[0] if len(builds) == 1 else {"builds": manifests}
    report = partial(progress, "Packing weights")
    weights: Iterable[tuple[int, np.ndarray]] = packed_weights(parts.weights, report)
    if shelf and (links := _shelved(parts.weights, shelf, report)):
        manifest["links"] = links
        weights = heapq.merge(weights, (x.stored for x in links), key=itemgetter(0))
    write_artifact(file, manifest, list(parts.objects), weights)


def write_ptx(programs: Sequence[Program], folder: Path, progress: Progress) -> None:
    """Writes a file for each distinct kernel, named after the first step that runs it."""
    names: dict[bytes, str] = {}
    numbers = itertools.count()
    for program in programs:
        manifest, objects = compile_program(program, partial(progress, "Compiling kernels"))
        for step, number in zip(manifest["steps"], numbers, strict=False):
            names.setdefault(objects[step["launch"]["module"]], f"{number:04}_{step['name']}.ptx")
    for code, name in names.items():
        with atomic_write(folder / name) as file:
            file.write(code)
