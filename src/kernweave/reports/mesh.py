"""Reports on a plan for a mesh, and compares its simulation with the interpreter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from kernweave.ir.graph import Graph
from kernweave.ir.interpreter import interpret
from kernweave.mesh.checking import Checker, Fault
from kernweave.mesh.holding import rounded_graph
from kernweave.mesh.plan import MeshPlan
from kernweave.mesh.simulator import Simulator
from kernweave.reports.verify import results_of
from kernweave.support.difference import agree, cosine, relative_error
from kernweave.support.errors import InputError

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 2e-3


def describe_mesh_plan(plan: MeshPlan) -> dict[str, Any]:
    """Returns the report that `plan --json` prints."""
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
        "target": plan.mesh.name,
        "precision": plan.precision,
        "tiles": plan.mesh.cores,
        "phases": len(plan.phases),
        "exchanges": sum(phase.exchange_cycles > 0 for phase in plan.phases),
        "max_tile_bytes": plan.max_core_bytes,
        "constant_tile_bytes": plan.resident_bytes,
        "budget_tile_bytes": plan.mesh.core_bytes,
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


@dataclass(frozen=True)
class Simulation:
    """The result of simulating a plan and checking it."""

    outputs: list[SimulatedOutput]
    first_fault: Fault | None
    misprepared: list[str]  # outputs that the passes before the planner have changed

    @property
    def agrees(self) -> bool:
        return all(x.agrees for x in self.outputs) and not (self.first_fault or self.misprepared)

    def to_dict(self) -> dict[str, Any]:
        """Returns the simulation's part of the report that `verify --json` prints."""
        report = asdict(self)
        if fault := report["first_fault"]:
            report["first_fault"] = {"tile" if key == "core" else key: fault[key] for key in fault}
        return report


def _compared(
    name: str,
    found: np.ndarray,
    wanted: np.ndarray,
    exact: np.ndarray,
    allowed: float | None,
    least: float,
) -> SimulatedOutput:
    """Compares one output with the rounding interpreter's (`wanted`) and float32's (`exact`).

    If no error is `allowed` explicitly, the tolerance follows from the format, and is at least
    `least`.
    """
    if allowed is None:
        # Partial sums round too, and a value that differs in its last bit may then round the
        # other way. In a deep model, that grows to the size of the format's own error.
        format_error = relative_error(wanted, exact)
        allowed = max(least, 2 * format_error if math.isfinite(format_error) else 0)
    # An overflow on the cores also happens in the rounding interpreter, so check against float32.
    float32_error = relative_error(found, exact)
    agrees = agree(found, wanted, allowed) and math.isfinite(float32_error)
    error = relative_error(found, wanted)
    return SimulatedOutput(name, error, allowed, agrees, float32_error, cosine(found, exact))


def check_simulated(
    plan: MeshPlan, source: Graph, feeds: Mapping[str, np.ndarray], tolerance: float | None
) -> Simulation:
    """Simulates a plan, and checks each phase and the outputs.

    `tolerance` applies only to the outputs; the check of each phase needs none.
    """

    def interpreted(graph: Graph) -> dict[str, np.ndarray]:
        return results_of(source, feeds, partial(interpret, graph))

    exact = interpreted(source)
    expected, least, misprepared = exact, _FLOAT32_TOLERANCE, []
    if plan.precision != "f32":
        # The rounding interpreter runs the planner's graph, so that graph is checked first.
        prepared, allowed = interpreted(plan.graph), max(least, tolerance or 0)
        misprepared = [name for name in exact if not agree(prepared[name], exact[name], allowed)]
        expected, least = interpreted(rounded_graph(plan)), _NARROW_TOLERANCE
    simulator = Simulator(plan)
    checker = Checker(plan, simulator, feeds)
    try:
        found = results_of(source, feeds, partial(simulator.run, after_phase=checker.after_phase))
    except InputError:
        if checker.fault is None:
            raise
        found = {}  # the faulty value was later used as an index, and was out of range
    outputs = [_compared(x, found[x], expected[x], exact[x], tolerance, least) for x in found]
    return Simulation(outputs, checker.fault, misprepared)
