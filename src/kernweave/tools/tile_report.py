"""A plan for a tile machine in figures, and its check against the interpreter."""

from __future__ import annotations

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

# Partial sums are rounded too, and a sum that differs in its last bit may round the other way.
TOLERANCES = {"f32": 1e-4, "f16": 5e-3, "fp8": 5e-2}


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
    agrees: bool
    float32_error: float  # against the source model
    float32_cosine: float


def check_simulated(
    plan: TilePlan, source: Graph, feeds: Mapping[str, np.ndarray], tolerance: float
) -> list[SimulatedOutput]:
    exact, rounded = (
        results_of(graph, feeds, partial(interpret, graph))
        for graph in (source, rounded_graph(plan))
    )
    # In float32 nothing rounds, so the passes before the planner are checked as well.
    expected = exact if plan.precision == "f32" else rounded
    return [
        SimulatedOutput(
            name,
            relative_error(found, expected[name]),
            agree(found, expected[name], tolerance),
            relative_error(found, exact[name]),
            cosine(found, exact[name]),
        )
        for name, found in results_of(source, feeds, Simulator(plan).run).items()
    ]
