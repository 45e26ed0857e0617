"""Describes a GPU program's launches in its manifest. The runtime builds a CUDA graph from them."""

from __future__ import annotations

from typing import Any

from kernweave.backend.codegen import Modules
from kernweave.contract.formula_json import to_json
from kernweave.loopir.grid import GridFunction
from kernweave.plan.program import Program, Region


def with_launches(manifest: dict[str, Any], program: Program, modules: Modules) -> dict[str, Any]:
    """Returns the manifest with each step's launch and the arena. Adds the kernels to `modules`."""
    arena, steps = program.arena, []
    module_numbers: dict[str, int] = {}
    for described, step in zip(manifest["steps"], program.steps, strict=True):
        launch, function = step.kernel.launch, step.kernel.function
        assert launch is not None and isinstance(function, GridFunction)
        entry = modules.add(function)
        launch_record = {
            "module": module_numbers.setdefault(entry, len(module_numbers)),
            "entry": entry,
            "grid": list(map(to_json, launch.grid)),
            "block": launch.block,
            "shared_bytes": launch.shared_bytes,
            "scalars": list(map(to_json, launch.scalars)),
            "places": [
                [int(region), arena.starts[where] if region == Region.ARENA else where]
                for region, where in step.places
            ],
            "elements": list(map(to_json, launch.extents)),
        }
        if function.table_start is not None:
            launch_record["table_start"] = function.table_start
        steps.append(described | {"launch": launch_record})
    levels = [[[below, to_json(size)] for below, size in level] for level in arena.levels]
    return manifest | {"steps": steps, "arena": {"levels": levels, "top": arena.top}}
