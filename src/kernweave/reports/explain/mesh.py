"""Builds the report on a plan for a mesh. Every time in it is a prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernweave.mesh import plan as planned
from kernweave.reports.display import counted
from kernweave.reports.explain.fusion import Member, describe_fusion, origins_by_label, source_ops
from kernweave.reports.explain.memory import describe_memory
from kernweave.reports.explain.report import (
    Kernel,
    Listing,
    Phase,
    Report,
    Schedule,
    Setting,
    Stage,
    Timing,
    input_types,
    tensor_type,
)
from kernweave.workload.workload import Workload


def _spread(values: np.ndarray, unit: str) -> str:
    """Says how many cores have a value above 0, and what range those values have."""
    active = values[values > 0]
    if not active.size:
        return "no tile"
    extremes = " to ".join(f"{x:,}" for x in dict.fromkeys([active.min(), active.max()]))
    return f"{counted(active.size, 'tile')}, {extremes} {unit} each"


def _listing(phases: Sequence[planned.Phase]) -> str:
    """Lists a step's phases. They are counted from its first, so equal steps have equal text."""
    lines = []
    for number, phase in enumerate(phases):
        lines.append(f"phase +{number}")
        if phase.exchange_cycles:
            lines += [
                f"  exchange: {phase.exchange_cycles:,} predicted cycles",
                f"    send     {_spread(phase.sent, 'bytes')}",
                f"    receive  {_spread(phase.received, 'bytes')}",
            ]
        lines.append(f"  compute: {phase.compute_cycles:,} predicted cycles")
        width = max((len(run.name) for run in phase.kernels), default=0)
        lines += [
            f"    call {run.name:{width}}  {_spread(run.cycles, 'predicted cycles')}"
            for run in phase.kernels
        ]
    return "\n".join(lines) + "\n"


def _schedule(step: planned.MeshStep) -> Schedule:
    space = "x".join(map(str, step.extents))
    return Schedule(
        "pinned" if step.pinned else "searched",
        [Setting(name, value) for name, value in step.schedule.items()],
        [f"The grid cuts up a space of {space}: batch, rows, columns and depth."],
    )


def _kernels(plan: planned.MeshPlan) -> tuple[list[Kernel], list[Listing]]:
    held = {tensor.node: tensor.dtype for tensor in plan.homes}
    fusions = describe_fusion(
        [Member(step.group, step.sources) for step in plan.steps],
        lambda node: tensor_type(held.get(node, node.dtype), node.shape, {}),
    )
    kernels: list[Kernel] = []
    places: dict[Listing, int] = {}
    first_alike: dict[tuple[int, int], int] = {}
    for step, fusion, phases in zip(plan.steps, fusions, plan.phases_by_step(), strict=True):
        place = places.setdefault(Listing(step.kind, _listing(phases)), len(places))
        cycles = sum(phase.exchange_cycles + phase.compute_cycles for phase in phases)
        busy = sum((x.core_cycles for x in phases), np.zeros(plan.mesh.cores, np.int64))
        kernels.append(
            Kernel(
                kind=step.kind,
                fusion=fusion,
                schedule=_schedule(step),
                flops=step.flops,
                bytes=sum(int(phase.received.sum()) for phase in phases),
                tasks=int(np.count_nonzero(busy)),
                first_alike=first_alike.setdefault((place, step.flops), len(kernels)),
                code=[place],
                time=cycles,
                idle=cycles - float(busy.mean()),
            )
        )
    return kernels, list(places)


def _phases(plan: planned.MeshPlan) -> tuple[list[Phase], list[tuple[int, ...]]]:
    """Returns the phases, and the distinct lists of loads that their stages refer to."""
    loads: dict[tuple[int, ...], int] = {}

    def place_of(values: np.ndarray) -> int:
        return loads.setdefault(tuple(values.tolist()), len(loads))

    phases = []
    for phase in plan.phases:
        stages = []
        if cycles := phase.exchange_cycles:
            moved = np.maximum(phase.received, phase.sent)
            stages.append(Stage("exchange", "exchange", cycles, place_of(moved), int(moved.max())))
        if cycles := phase.compute_cycles:
            label = ", ".join(dict.fromkeys(run.name for run in phase.kernels))
            stages.append(Stage("compute", label, cycles, place_of(phase.core_cycles), cycles))
        phases.append(Phase(phase.step, stages))
    return phases, list(loads)


def explain_on_mesh(workload: Workload, plan: planned.MeshPlan, code: bool) -> Report:
    mesh, model = plan.mesh, workload.model_file
    (kernels, listings), (phases, loads) = _kernels(plan), _phases(plan)
    imported = model.convert(workload.compile_shapes())
    return Report(
        model=workload.source.label,
        target=mesh.name,
        precision=plan.precision,
        worker="tile",
        workers=mesh.cores,
        inputs=input_types(plan.graph.signature.inputs, {}),
        sizes={},
        source_ops=source_ops(model, imported),
        origins=origins_by_label(imported),
        timing=Timing(
            "predicted",
            f"All cycles are predicted by a cost model. Nothing has run on {mesh.name}.",
            plan.predicted_cycles,
            mesh.cores * mesh.formats[plan.precision].flops_per_cycle,
            mesh.cores * mesh.exchange_bytes_per_cycle,
        ),
        kernels=kernels if code else [replace(kernel, code=[]) for kernel in kernels],
        phases=phases,
        loads=loads,
        memory=describe_memory(
            plan.arena, plan.block_names, {}, plan.resident_bytes, mesh.core_bytes
        ),
        listings=listings if code else [],
    )
