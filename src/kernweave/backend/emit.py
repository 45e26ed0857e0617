"""A planned program as an artifact."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from kernweave.artifact.container import atomic_write, write_artifact
from kernweave.backend.codegen import Modules, compile_functions
from kernweave.backend.dispatch import entry_points
from kernweave.backend.launches import with_launches
from kernweave.backend.pool import pool_functions
from kernweave.kernels.emitter import aligned
from kernweave.plan.program import Program, SegmentedProgram, Step, StoredWeight
from kernweave.streaming import in_order
from kernweave.symbolic import estimate, to_json
from kernweave.target import TARGETS, Target

Progress: TypeAlias = Callable[[str, int, int], None]  # stage, done, total


@cache
def _pool_objects(architecture: str) -> list[bytes]:
    """Built for the baseline, since the first artifact loaded lends its pool to all others."""
    baseline = [target for target in TARGETS.values() if target.architecture == architecture][-1]
    return compile_functions(pool_functions(), baseline)


def _describe(step: Step) -> dict[str, Any]:
    kernel = step.kernel
    return {
        "name": kernel.kind,
        "sources": step.sources,
        "checks": [[", ".join(node.sources), to_json(limit)] for node, limit in kernel.checks],
        "flops": to_json(kernel.flops),
        "bytes": to_json(step.bytes_touched),
    }


def _describe_target(target: Target) -> dict[str, Any]:
    return {"name": target.name, "architecture": target.architecture, "features": target.features}


def compile_program(
    program: Program, report: Callable[[int, int], None] | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """The manifest and the object code."""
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
    pool = _pool_objects(target.architecture)
    code = compile_functions(entry_points(program), target, report)
    return manifest | {"pool_objects": len(pool)}, [*pool, *code]


def _joined(
    whole: SegmentedProgram, report: Callable[[int, int], None]
) -> tuple[dict[str, Any], list[bytes], list[tuple[StoredWeight, int]]]:
    """Equal objects are stored once."""
    numbers: dict[bytes, int] = {}
    parts, weights, start = [], [], 0
    for done, program in enumerate(whole.segments, 1):
        manifest, objects = compile_program(program)
        weights += [(weight, start + offset) for weight, offset in program.weights.items()]
        end = max([start, *(offset + estimate(aligned(x.size)) for x, offset in weights[-1:])])
        own = [numbers.setdefault(code, len(numbers)) for code in objects]
        parts.append(manifest | {"own_objects": own, "weights": [start, end]})
        start = end
        report(done, len(whole.segments))
    common = {"target": _describe_target(whole.target), "table_notes": whole.table_notes}
    return whole.manifest | common | {"segments": parts}, list(numbers), weights


def write_program(program: Program | SegmentedProgram, file: BinaryIO, progress: Progress) -> None:
    if isinstance(program, Program):
        manifest, objects = compile_program(program, partial(progress, "Compiling kernels"))
        placed = list(program.weights.items())
    else:
        manifest, objects, placed = _joined(program, partial(progress, "Compiling segments"))

    def weights() -> Iterator[tuple[int, np.ndarray]]:
        arrays = in_order(StoredWeight.array, (x for x, _ in placed), lambda weight: weight.size)
        for done, ((_, offset), array) in enumerate(zip(placed, arrays, strict=True), 1):
            yield offset, array
            progress("Packing weights", done, len(placed))

    write_artifact(file, manifest, objects, weights())


def write_ptx(programs: Sequence[Program], folder: Path, progress: Progress) -> None:
    """A file for each distinct kernel, named after the first step that runs it."""
    names: dict[bytes, str] = {}
    numbers = itertools.count()
    for program in programs:
        manifest, objects = compile_program(program, partial(progress, "Compiling kernels"))
        for step, number in zip(manifest["steps"], numbers, strict=False):
            names.setdefault(objects[step["launch"]["module"]], f"{number:04}_{step['name']}.ptx")
    for code, name in names.items():
        with atomic_write(folder / name) as file:
            file.write(code)
