"""The census of a compiled program. An operation is one group of fused source ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.machine.target import GPUS
from kernweave.reports.census.file import Census, Line
from kernweave.reports.census.summary import kind_of
from kernweave.runtime.base import RuntimeModel

if TYPE_CHECKING:
    from kernweave.mesh.plan import MeshPlan

# Where the CPU's name for a kernel does not tell its kind.
_CPU_NAMES = {"pack": "rearrange_to_panels", "matmul": "gemm", "conv": "gemm_conv"}


def census_of_plan(plan: MeshPlan) -> Census:
    """A record is one call on one core."""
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
    """A record is a task, or a GPU's block. All workers that could have one count as busy."""
    gpu, lines = GPUS.get(model.target), []
    workers = gpu.multiprocessors if gpu else model.threads
    for number, step in enumerate(model.profile(feeds)):
        name = f"operation.{number} {_CPU_NAMES.get(step.name, step.name)}"
        counts = {name: step.tasks} if step.tasks else {}
        lines.append(Line((0, number), counts, min(step.tasks, workers)))
    return Census(lines, workers, "multiprocessor" if gpu else "thread")
