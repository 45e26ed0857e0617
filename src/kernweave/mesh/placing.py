"""Lays out each core's memory: an arena with the same offsets on all cores, then constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernweave.ir.graph import Graph
from kernweave.mesh.grid import COLUMNS, UNCUT, Grid
from kernweave.mesh.job import rounded_up
from kernweave.mesh.plan import Access, Buffer, Phase, Tensor
from kernweave.plan.arena import Arena, Block, plan_arena

ALIGNMENT = 8


@dataclass(frozen=True)
class Placement:
    """The fields of a `MeshPlan` that describe its memory."""

    homes: dict[Tensor, Buffer]
    arena: Arena
    block_names: list[str]
    resident_bytes: int
    max_core_bytes: int


def _spread(tensor: Tensor, load: np.ndarray) -> Buffer:
    """Returns the buffer for an input or a constant, in even runs over the least loaded cores."""
    run = rounded_up(-(-tensor.size // len(load)), max(ALIGNMENT // tensor.dtype.itemsize, 1))
    edges, extents = [UNCUT] * 4, (1, 1, tensor.size, 1)
    edges[COLUMNS] = np.append(np.arange(0, tensor.size, run), tensor.size)
    cores = np.sort(load.argsort(kind="stable")[: len(edges[COLUMNS]) - 1]).reshape(1, 1, -1, 1)
    return Buffer(
        Access.dense(tensor, extents), Grid(tuple(edges), cores, len(load)), tensor.is_constant
    )


def place(graph: Graph, phases: Sequence[Phase], cores: int) -> Placement:
    """Gives every buffer its offsets.

    Inputs arrive before the first phase, and the graph's results stay until after the last.
    """
    homes: dict[Tensor, Buffer] = {}
    resident_bytes, resident = np.zeros(cores, np.int64), []
    spans: dict[Buffer, tuple[int, int]] = {}  # the first and last phase of each arena buffer

    def keep(buffer: Buffer) -> None:
        buffer.offsets = resident_bytes.copy()
        resident_bytes[:] += rounded_up(buffer.room, ALIGNMENT)
        resident.append(buffer)

    def use(buffer: Buffer, first: int, last: int) -> None:
        if not buffer.is_resident:
            spans[buffer] = spans.get(buffer, (first, last))[0], last

    for buffer in (x for phase in phases for x in phase.fetched if x.is_resident):
        keep(buffer)
    results = set(graph.results)
    for number, phase in enumerate(phases):
        for tensor in (x.access.tensor for x in phase.fetched if not x.is_resident):
            if tensor not in homes:
                homes[tensor] = _spread(tensor, resident_bytes * tensor.is_constant)
                if tensor.is_constant:
                    keep(homes[tensor])
            use(homes[tensor], 0, number)
        for buffer in (*phase.fetched, *phase.kept):
            use(buffer, number, number)
        for buffer in phase.results:
            homes[buffer.access.tensor] = buffer
            use(buffer, number, len(phases) - 1 if buffer.access.tensor.node in results else number)
    blocks = [Block(rounded_up(int(x.room.max()), ALIGNMENT), *span) for x, span in spans.items()]
    spare = [
        (n, rounded_up(x.spare_bytes, ALIGNMENT)) for n, x in enumerate(phases) if x.spare_bytes
    ]
    arena = plan_arena(blocks + [Block(size, number, number) for number, size in spare])
    offsets, top = arena.offsets({})
    for buffer, offset in zip(spans, offsets, strict=False):
        buffer.offsets = np.broadcast_to(offset, cores)
    for buffer in resident:
        buffer.offsets += top
    names = [x.access.tensor.name for x in spans] + ["working space"] * len(spare)
    return Placement(
        homes, arena, names, int(resident_bytes.max()), top + int(resident_bytes.max())
    )
