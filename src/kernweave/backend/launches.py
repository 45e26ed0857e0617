"""A GPU program's dispatch is data: the runtime builds a CUDA graph from it."""

from __future__ import annotations

from typing import Any

from kernweave.backend.codegen import Modules
from kernweave.contract.symbolic import to_json
from kernweave.loopir.grid import GridFunction
from kernweave.plan.program import Program, Region


def with_launches(manifest: dict[str, Any], program: Program, modules: Modules) -> dict[str, Any]:
    """Each kernel is added to the modules."""
    arena, steps = program.arena, []
    numbers: dict[str, int] = {}
    for described, step in zip(manifest["steps"], program.steps, strict=True):
        launch, function = step.kernel.launch, step.kernel.function
        assert launch is not None and isinstance(function, GridFunction)
        entry = modules.add(function)
        own = {
            "module": numbers.setdefault(entry, len(numbers)),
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
            own["table_start"] = function.table_start
        steps.append(described | {"launch": own})
    levels = [[[below, to_json(size)] for below, size in level] for level in arena.levels]
    return manifest | {"steps": steps, "arena": {"levels": levels, "top": arena.top}}
