"""Element-wise work and reductions. Cores that share a row exchange its partial results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.mesh.formula import Local, reduced
from kernweave.mesh.grid import COLUMNS, DEPTH, Grid, Points
from kernweave.mesh.holding import Holding
from kernweave.mesh.job import Choice, Job, Options, block_bytes, kernel, largest_sides
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import Access, Buffer, Phase, Tensor
from kernweave.support.splitting import useful_grids

_GRAINS = (1, 1, 1, 1)


class RowsJob(Job):
    """A group without an anchor. Its columns are the reduced axes, or else the last axis.

    If the grid cuts the columns, each stage of reductions takes a phase of its own.
    """

    def __init__(self, group: Group, mesh: Mesh, holding: Holding) -> None:
        long_axes = [axis for axis, size in enumerate(group.domain) if size != 1]
        columns = list(group.axes) or long_axes[-1:]
        kept = [axis for axis in long_axes if axis not in columns]
        super().__init__(group, [kept[:-1], kept[-1:], columns], mesh, holding)
        self.kind, self.extents = "reduce" if group.axes else "map", self.finish.extents
        self._reductions = {
            x: self.finish.read(x, index) for x, index in group.members.items() if x.op == "reduce"
        }
        self._stages = sorted({group.stage[node] for node in self._reductions})
        self.operands, self.flops = self.finish.accesses, math.prod(self.extents) * len(group)

    def options(self) -> Options:
        mesh, parts = self.mesh, useful_grids(self.extents, _GRAINS, self.mesh.cores)
        sides = largest_sides(self.extents, parts, _GRAINS)
        cycles = sum(self._finishing(math.prod(sides)).values())
        statistics_bytes = (
            sum(node.dtype.itemsize for node in self._reductions) * sides[0] * sides[1]
        )
        partial_bytes = statistics_bytes * parts[:, COLUMNS] * (parts[:, COLUMNS] > 1)
        round_cycles = len(self._stages) * (mesh.barrier_cycles + 3 * mesh.call_cycles)
        cycles = (
            cycles
            + (partial_bytes > 0) * round_cycles
            + partial_bytes / mesh.exchange_bytes_per_cycle
        )
        work = partial_bytes + sum(block_bytes(x, sides, [DEPTH]) for x in self.stored)
        fetched = {x: block_bytes(x, sides, [DEPTH]) for x in self.operands}
        return self._options((parts, _GRAINS, False), cycles, (work, 0), fetched)

    def grids(self, choice: Choice) -> tuple[Grid, Grid]:
        grid = Grid.even(self.extents, choice.parts, choice.grains, self.mesh.cores)
        return grid, grid

    def _run(
        self,
        partials: Mapping[Node, Access],
        wanted: list[Node],
        points: Points,
        blocks: Mapping[Access, np.ndarray],
    ) -> list[np.ndarray]:
        """Returns the core's part of each `wanted` reduction or, if none is wanted, its results."""
        local = Local(points, blocks)
        for node, access in partials.items():
            if access in blocks:
                local.known[node] = reduced(node, blocks[access], DEPTH)
        return [self._reductions[node](local) for node in wanted] or self._results(local)

    def phases(self, choice: Choice) -> list[Phase]:
        grid, parts = self.grids(choice)[0], choice.parts[COLUMNS]
        stages, extents = self._stages if parts > 1 else [], (*self.extents[:COLUMNS], 1, parts)
        partials = {
            node: Access.dense(Tensor("partial results", math.prod(extents), node.dtype), extents)
            for node in self._reductions
        }
        # The cost model assumes that the phases share the work evenly.
        share = self._finishing(grid.sizes(self.extents) / (len(stages) + 1))
        fetched, phases = self._buffers(self.operands, grid, choice), []
        kept: list[Buffer] = []
        for stage in [*stages, None]:
            wanted = [node for node in self._reductions if self.group.stage[node] == stage]
            results = [Buffer(partials[node], grid.by_part(COLUMNS)) for node in wanted]
            results = results or [Buffer(access, grid) for access in self.stored]
            kernels = [kernel(name, cycles) for name, cycles in share.items()]
            program = partial(self._run, partials, wanted)
            phases.append(Phase(grid, self.extents, fetched, results, program, kernels, kept))
            kept, fetched = kept + fetched, [Buffer(partials[node], grid) for node in wanted]
        return phases
