"""Takes the census of a plan or of a compiled model. An operation is one group of fused ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.machine.target import GPUS
from kernweave.reports.census.file import Census, Line
from kernweave.reports.census.summary import kind_of
from kernweave.runtime.base import RuntimeModel
from kernweave.timing.step_totals import step_totals, steps_not_run

if TYPE_CHECKING:
    from kernweave.mesh.plan import MeshPlan

# New names for the CPU's kernels, where `kind_of` would not recognise their own.
_CPU_NAMES = {"pack": "rearrange_to_panels", "matmul": "gemm", "conv": "gemm_conv"}


def census_of_plan(plan: MeshPlan) -> Census:
    """Returns the census of a plan for a mesh. A record is one call on one core."""
    lines = []
    for number, phase in enumerate(plan.phases):
        counts: Counter[str] = Counter()
        for run in phase.kernels:
            counts[f"operation.{phase.step} {run.name}"] += int(np.count_nonzero(run.cycles))
        computing = [run.cycles for run in phase.kernels if kind_of(run.name) != "movement"]
        busy = np.any(computing or [phase.core_cycles], 0).sum()
        lines.append(Line((0, number), dict(sorted((+counts).items())), int(busy)))
    return Census(lines, plan.mesh.cores)


def census_of_call(model: RuntimeModel, feeds: Mapping[str, Any]) -> Census:
    """Runs the model once, and returns its census.

    A record is a task, or a GPU's block. A step's busy workers are estimated as one for each task,
    up to the number of workers. Each segment is an epoch, and a loop's turns are summed.
    """
    gpu, call = GPUS.get(model.target), model.profile(feeds)
    workers = gpu.multiprocessors if gpu else model.threads
    lines = [Line((x, number), {}, 0, runs=0) for number, x in steps_not_run(model, [call]).items()]
    is_routine = "segment_starts" in model.artifact.manifest
    for place, (step,) in enumerate(step_totals([call])):
        number = step.first.number if is_routine else place
        name = f"operation.{number} {_CPU_NAMES.get(step.first.name, step.first.name)}"
        counts, busy = {name: step.tasks} if step.tasks else {}, min(step.most_tasks, workers)
        lines.append(Line((step.first.segment, number), counts, busy, step.runs))
    lines.sort(key=lambda line: line.key or ())
    return Census(lines, workers, "multiprocessor" if gpu else "thread")
