"""A plan for a tile machine in figures, and its check against the interpreter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernweave.difference import agree, cosine, relative_error
from kernweave.ir.graph import Graph
from kernweave.ir.interpreter import interpret
from kernweave.tiles.holding import rounded_graph
from kernweave.tiles.plan import TilePlan
from kernweave.tiles.simulator import Simulator
from kernweave.tools.verify import results_of


def describe_tile_plan(plan: TilePlan) -> dict[str, Any]:
    steps = [
        {
            "kind": step.kind,
            "sources": step.sources,
            "extents": step.extents,
            "schedule": step.schedule,
            "pinned": step.pinned,
            "flops": step.flops,
            "phases": len(phases),
            "predicted_exchange_cycles": sum(phase.exchange_cycles for phase in phases),
            "predicted_compute_cycles": sum(phase.compute_cycles for phase in phases),
        }
        for step, phases in zip(plan.steps, plan.phases_by_step(), strict=True)
    ]
    return {
        "target": plan.machine.name,
        "precision": plan.precision,
        "tiles": plan.machine.tiles,
        "phases": len(plan.phases),
        "exchanges": sum(phase.exchange_cycles > 0 for phase in plan.phases),
        "max_tile_bytes": plan.max_tile_bytes,
        "constant_tile_bytes": plan.resident_bytes,
        "budget_tile_bytes": plan.machine.tile_bytes,
        "predicted_cycles": plan.predicted_cycles,
        "predicted_exchange_cycles": sum(phase.exchange_cycles for phase in plan.phases),
        "flops": sum(step.flops for step in plan.steps),
        "steps": steps,
    }


@dataclass(frozen=True)
class SimulatedOutput:
    tensor: str
    error: float  # against the interpreter at the plan's precision
    tolerance: float
    agrees: bool
    float32_error: float  # against the source model
    float32_cosine: float


def check_simulated(
    plan: TilePlan, source: Graph, feeds: Mapping[str, np.ndarray], tolerance: float | None
) -> list[SimulatedOutput]:
    exact = results_of(source, feeds, partial(interpret, source))
    expected = exact  # in float32 nothing rounds, so the passes before the planner are checked too
    if plan.precision != "f32":
        expected = results_of(source, feeds, partial(interpret, rounded_graph(plan)))
    outputs = []
    for name, found in results_of(source, feeds, Simulator(plan).run).items():
        wanted, allowed = expected[name], tolerance
        if allowed is None:
            # Partial sums round too, and a value that differs in its last bit may then round the
            # other way. In a deep model, that grows to the size of the format's own error.
            own = relative_error(wanted, exact[name])
            least = 1e-4 if plan.precision == "f32" else 2e-3
            allowed = max(least, 2 * own if math.isfinite(own) else 0)
        # What overflows on the tiles does so in the rounding interpreter too, and proves nothing.
        float32_error = relative_error(found, exact[name])
        outputs.append(
            SimulatedOutput(
                name,
                relative_error(found, wanted),
                allowed,
                agree(found, wanted, allowed) and math.isfinite(float32_error),
                float32_error,
                cosine(found, exact[name]),
            )
        )
    return outputs
