"""Compiles planned programs, and writes them as an artifact or as PTX files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from kernweave.backend.codegen import Modules, compile_functions
from kernweave.backend.entry_points import entry_points
from kernweave.backend.launches import with_launches
from kernweave.contract.container import write_artifact
from kernweave.contract.symbolic import to_json
from kernweave.machine.target import Target
from kernweave.plan.program import Planned, Program, Step, StoredWeight
from kernweave.plan.sharing import WeightStore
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
    return {"name": target.name, "architecture": target.architecture, "features": target.features}


def compile_program(
    program: Program, report: Report | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the program's manifest and its object code."""
    target = program.target
    manifest = {
        "target": _describe_target(target),
        "signature": program.signature.to_json(),
        "steps": [_describe(step) for step in program.steps],
        "table_notes": program.table_notes,
    }
    if target.is_gpu:
        modules = Modules(target)
        return with_launches(manifest, program, modules), modules.compile(report)
    return manifest, compile_functions(entry_points(program), target, report)


class _Parts:
    """Collects the code and weights of several programs, and stores what is equal only once."""

    def __init__(self, progress: Progress) -> None:
        self.objects: dict[bytes, int] = {}
        self.weights, self._progress = WeightStore(), progress

    def _program(self, program: Program, report: Report | None) -> dict[str, Any]:
        program, extent = self.weights.add(program)
        manifest, objects = compile_program(program, report)
        numbers = [self.objects.setdefault(code, len(self.objects)) for code in objects]
        return manifest | {"own_objects": numbers, "weights": extent}

    def add(self, planned: Planned) -> dict[str, Any]:
        """Compiles a model's plan for one target, and returns its manifest."""
        manifest = self._planned(planned)
        return manifest | {"general": self.add(planned.general)} if planned.general else manifest

    def _planned(self, planned: Planned) -> dict[str, Any]:
        if isinstance(planned, Program):
            return self._program(planned, partial(self._progress, "Compiling kernels"))
        parts = []
        for program in planned.segments:
            parts.append(self._program(program, None))
            self._progress("Compiling segments", len(parts), len(planned.segments))
        common = {"target": _describe_target(planned.target), "table_notes": planned.table_notes}
        return planned.manifest | common | {"segments": parts}


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def write_programs(
    builds: Sequence[Planned], file: BinaryIO, progress: Progress = no_progress
) -> None:
    """Writes the artifact of one model, built for one target or for several.

    A load takes the first build that the machine can run.
    """
    parts = _Parts(progress)
    manifests = list(map(parts.add, builds))
    manifest = manifests[0] if len(builds) == 1 else {"builds": manifests}
    objects, placed = list(parts.objects), parts.weights.placed

    def weights() -> Iterator[tuple[int, np.ndarray]]:
        arrays = in_order(StoredWeight.array, (x for x, _ in placed), lambda weight: weight.size)
        for done, ((_, offset), array) in enumerate(zip(placed, arrays, strict=True), 1):
            yield offset, array
            progress("Packing weights", done, len(placed))

    write_artifact(file, manifest, objects, weights())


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
