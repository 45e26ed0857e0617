"""Plans a graph for a mesh.

The planner makes a job of each fused group, searches for the jobs' grids, places their buffers in
memory, and counts what each exchange moves.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby

from kernweave.fusion.fuser import fuse
from kernweave.ir.graph import Graph
from kernweave.mesh.attention import AttentionJob
from kernweave.mesh.holding import Holding
from kernweave.mesh.job import Choice, Job
from kernweave.mesh.machine import Mesh
from kernweave.mesh.placing import Placement, place
from kernweave.mesh.plan import Buffer, MeshPlan, MeshStep, Phase, Tensor
from kernweave.mesh.preparing import prepared_forms
from kernweave.mesh.product import ProductJob
from kernweave.mesh.rows import RowsJob
from kernweave.mesh.search import Search
from kernweave.mesh.traffic import account
from kernweave.support.errors import UnsupportedError

Pins = Mapping[tuple[int, ...], tuple[int, ...]]  # a matmul's (M, N, K): the parts to cut each into

_Form = tuple[Graph, list[Job]]


@dataclass(frozen=True)
class _Draft:
    """A plan with its grids chosen and its memory placed, but with its traffic still uncounted."""

    graph: Graph
    jobs: Sequence[Job]
    choices: list[Choice]
    estimated_cycles: float
    phases: list[Phase]
    placement: Placement


def _jobs(graph: Graph, mesh: Mesh, precision: str, pins: Pins) -> list[Job]:
    holding = Holding(graph, mesh, precision)
    jobs: list[Job] = []
    for group in fuse(graph):
        job: Job
        if group.anchor is None:
            job = RowsJob(group, mesh, holding)
        elif group.anchor.op == "attention":
            job = AttentionJob(group, mesh, holding)
        else:
            job = ProductJob(group, mesh, holding)
            job.pin = pins.get(job.extents[1:])
        jobs.append(job)
    return jobs


def _least_bytes(jobs: Sequence[Job], cores: int) -> tuple[int, int]:
    """Returns a core's even share of the constants, and of the largest result.

    No plan needs less memory than the sum of the two.
    """
    constants: dict[Tensor, int] = {}
    for access in (x for job in jobs for x in job.reads if x.tensor.is_constant):
        # Of a constant that is sliced, only the part that is read has to be kept.
        tensor, read = access.tensor, min(math.prod(access.extents), access.tensor.size)
        constants[tensor] = max(constants.get(tensor, 0), read * tensor.dtype.itemsize)
    results = (x.tensor.size * x.tensor.dtype.itemsize for job in jobs for x in job.stored)
    return sum(constants.values()) // cores, max(results, default=0) // cores


def _phases(jobs: Sequence[Job], choices: Sequence[Choice]) -> list[Phase]:
    phases = []
    for number, (job, choice) in enumerate(zip(jobs, choices, strict=True)):
        for phase in job.phases(choice):
            phase.step = number
            phases.append(phase)
    return phases


def _draft(graph: Graph, jobs: Sequence[Job], mesh: Mesh) -> _Draft:
    """Returns the fastest draft that fits or, if none fits, the smallest that was tried."""
    search, limit, tried = Search(jobs, mesh), float(mesh.core_bytes), []
    for attempt in count():
        candidate = search.fastest_within(limit)
        phases = _phases(jobs, choices := search.choices(candidate))
        memory = place(graph, phases, mesh.cores)
        tried.append(_Draft(graph, jobs, choices, candidate.cycles, phases, memory))
        excess = memory.max_core_bytes - mesh.core_bytes
        if excess <= 0 or candidate.least_bytes > limit:
            break
        # The search underestimated the memory, so lower its limit, by more on each attempt.
        limit = candidate.least_bytes - max(
            min(excess, candidate.least_bytes / 8), mesh.core_bytes * 2.0 ** (attempt - 9)
        )
    return min(tried, key=lambda draft: draft.placement.max_core_bytes)


def _likeness(draft: _Draft) -> dict[Buffer, Hashable]:
    """Gives each buffer a key, which is equal for corresponding buffers of equal steps."""
    kinds: dict[Hashable, int] = {}
    likeness: dict[Buffer, Hashable] = {}
    for step, phases in groupby(draft.phases, lambda phase: phase.step):
        kind = kinds.setdefault((draft.jobs[step].signature, draft.choices[step]), len(kinds))
        buffers = (buffer for phase in phases for buffer in (*phase.fetched, *phase.results))
        likeness |= {buffer: (kind, position) for position, buffer in enumerate(buffers)}
    return likeness


def _check_pins(pins: Pins, jobs: Sequence[Job]) -> None:
    sizes = {job.extents[1:] for job in jobs if job.kind == "matmul"}
    if unused := [pin for pin in pins if pin not in sizes]:
        wrong, *known = ("x".join(map(str, x)) for x in (unused[0], *sorted(sizes)))
        raise UnsupportedError(
            f"no matmul is {wrong} (MxNxK); the model has {', '.join(known) or 'none'}"
        )


def _forms(graph: Graph, mesh: Mesh, precision: str, pins: Pins) -> list[_Form]:
    """Returns the forms of the graph in which every pin applies, each with its jobs."""
    graphs = prepared_forms(graph, narrows_operands=precision == "fp8")
    forms = [(form, _jobs(form, mesh, precision, pins)) for form in graphs]
    _check_pins(pins, forms[0][1])  # the first form has every matmul, including attention's two
    pinned = [sum(bool(job.pin) for job in jobs) for _, jobs in forms]
    return [form for form, number in zip(forms, pinned, strict=True) if number >= pinned[0]]


def _best_draft(forms: Sequence[_Form], mesh: Mesh, precision: str) -> _Draft:
    """Returns the fastest draft that fits, or raises an error that says how much is missing."""
    # The search's time and memory grow with the tensors, so skip the forms that cannot fit.
    bounds = [_least_bytes(jobs, mesh.cores) for _, jobs in forms]
    drafts = [
        _draft(*form, mesh)
        for form, bound in zip(forms, bounds, strict=True)
        if sum(bound) <= mesh.core_bytes
    ]
    misfit = f"the model does not fit {mesh.name} in {precision}"
    if not drafts:
        constants, result = min(bounds, key=sum)
        raise UnsupportedError(
            f"{misfit}: it is at least {constants + result - mesh.core_bytes:,} bytes a tile "
            f"short. Spread evenly, its constants take {constants:,} and its largest result "
            f"{result:,}, and a tile has {mesh.core_bytes:,}"
        )

    def excess(draft: _Draft) -> int:
        return max(draft.placement.max_core_bytes - mesh.core_bytes, 0)

    best = min(drafts, key=lambda draft: (excess(draft), draft.estimated_cycles))
    if excess(best):
        memory = best.placement
        raise UnsupportedError(
            f"{misfit}: it is {excess(best):,} bytes a tile short. The smallest plan found needs "
            f"{memory.max_core_bytes:,}, of which {memory.resident_bytes:,} are constants, and a "
            f"tile has {mesh.core_bytes:,}"
        )
    return best


def plan_mesh(
    graph: Graph, mesh: Mesh, precision: str | None = None, pins: Pins | None = None
) -> MeshPlan:
    """Plans a graph whose sizes are all fixed. Every weight stays on the cores between calls."""
    precision, pins = precision or "f32", pins or {}
    mesh.format_named(precision)
    best = _best_draft(_forms(graph, mesh, precision, pins), mesh, precision)
    memory = best.placement
    account(best.phases, memory.homes, _likeness(best), mesh)
    steps = [
        MeshStep(
            job.group,
            job.sources,
            job.kind,
            job.extents,
            job.schedule(choice),
            bool(job.pin),
            job.flops,
        )
        for job, choice in zip(best.jobs, best.choices, strict=True)
    ]
    return MeshPlan(mesh, precision, best.graph, steps, best.phases, **vars(memory))
