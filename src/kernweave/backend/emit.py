"""A planned program as an artifact."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from kernweave.artifact.container import atomic_write, write_artifact
from kernweave.backend.codegen import Modules, compile_functions
from kernweave.backend.dispatch import entry_points
from kernweave.backend.launches import with_launches
from kernweave.backend.pool import pool_functions
from kernweave.plan.program import Program, Step, StoredWeight
from kernweave.streaming import in_order
from kernweave.symbolic import to_json
from kernweave.target import TARGETS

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


def compile_program(
    program: Program, report: Callable[[int, int], None] | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """The manifest and the object code."""
    target = program.target
    manifest = {
        "target": {
            "name": target.name,
            "architecture": target.architecture,
            "features": target.features,
        },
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


def write_program(program: Program, file: BinaryIO, progress: Progress) -> None:
    manifest, objects = compile_program(program, partial(progress, "Compiling kernels"))

    def weights() -> Iterator[tuple[int, np.ndarray]]:
        arrays = in_order(StoredWeight.array, program.weights, lambda weight: weight.size)
        for done, (offset, array) in enumerate(
            zip(program.weights.values(), arrays, strict=True), 1
        ):
            yield offset, array
            progress("Packing weights", done, len(program.weights))

    write_artifact(file, manifest, objects, weights())


def write_ptx(program: Program, folder: Path, progress: Progress) -> None:
    """A file for each distinct kernel, named after the first step that runs it."""
    manifest, objects = compile_program(program, partial(progress, "Compiling kernels"))
    firsts = {x["launch"]["module"]: n for n, x in reversed(list(enumerate(manifest["steps"])))}
    for module, number in firsts.items():
        with atomic_write(folder / f"{number:04}_{program.steps[number].kernel.kind}.ptx") as file:
            file.write(objects[module])
