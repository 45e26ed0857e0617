"""Chooses how a reduction is vectorised, and cut into blocks, pieces and parts.

`kernweave.kernels.cpu.loops.reduction` explains these words.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, estimate, maximum, product
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.schedule import TASK_WORK, element_work, vector_lanes
from kernweave.kernels.emitter import Context
from kernweave.kernels.knobs import doublings
from kernweave.kernels.nest import Loop, Nest

_PIECE = 8192  # elements of a row that are summed apart, which also keeps rounding errors small
_STRIP = 2048  # columns whose running results stay in the L1 cache
_UNITS = 64  # enough for many threads; fixed, so that results do not depend on their number
_SHORTEST_PART = 128


@dataclass(frozen=True)
class ReductionPlan:
    nest: Nest
    vectorised: Loop
    lanes: int
    outer: list[Loop]  # kept loops, whose every index has blocks of its own
    blocked: Loop  # the kept loop that blocks are cut from
    block: int  # items in a block
    inner: list[Loop]  # reduced loops other than the vectorised one; never empty
    depth: Dim  # steps of the last inner loop in one piece
    parts: int  # that each row is split into
    run: int = 1  # vectors along a row in one piece
    chains: int = 1  # running results, to hide the latency of the combining instruction


class _Planner:
    def __init__(self, group: Group, context: Context) -> None:
        self.group, self.target, self.knobs = group, context.target, context.knobs
        self.nest = nest = Nest(group, context)
        self.vectorised = nest.choose_vectorised(self.knobs)
        self.lanes = vector_lanes(context, group, nest, self.vectorised)
        self.vectors = -(-self.vectorised.length // self.lanes)
        others = [x for x in nest.loops if x is not self.vectorised]
        self.kept = [x for x in others if not x.reduced]
        self.inner = [x for x in others if x.reduced] or [Loop()]

        self.row_length = estimate(product(x.length for x in nest.loops if x.reduced))
        self.rows = estimate(product(x.length for x in nest.loops if not x.reduced))
        self.tasks = min(self.row_length * self.rows * element_work(group) // TASK_WORK, _UNITS)
        # A second pass needs the whole row's result, which a part of the row cannot give.
        self.most_parts = max(self.row_length // _SHORTEST_PART, 1) if group.passes == 1 else 1

    def along_rows(self) -> ReductionPlan:
        """Plans for lanes that lie along a row."""
        knobs, lanes, vectorised = self.knobs, self.lanes, self.vectorised
        *outer, blocked = self.kept or [Loop()]
        # Short rows go through each pass together, so that their latencies overlap.
        block = min(max(1024 // self.row_length, 1), blocked.length)
        block = block // self.target.lanes * self.target.lanes or block  # whole squares
        block = knobs.choose("rows", block, doublings(1, min(blocked.length, 256)))
        chains = max(min(4 * self.target.lanes // lanes, self.vectors // 4), 1)
        chains = knobs.choose("chains", chains, doublings(1, min(self.vectors, 8)))
        likely_depth = max(_PIECE // vectorised.length, 1)
        parts = self._parts(blocked, block, likely_depth * min(vectorised.length, _PIECE))
        depth: Dim = likely_depth
        if self.inner[-1].extent != 1:  # the size at run time, not its estimate, bounds a piece
            depth = maximum(_PIECE // maximum(vectorised.extent, 1), 1)
        return ReductionPlan(
            self.nest,
            vectorised,
            lanes,
            outer=outer,
            blocked=blocked,
            block=block,
            inner=self.inner,
            depth=depth,
            parts=parts,
            run=_PIECE // lanes,
            chains=chains,
        )

    def across_rows(self) -> ReductionPlan:
        """Plans for a row in each lane, which suits rows that are columns in memory."""
        knobs, lanes, vectorised = self.knobs, self.lanes, self.vectorised
        # A later pass reads the block's rows again, so they should stay in the L2 cache.
        for_cache = self.target.l2_bytes // (16 * self.row_length)
        for_cache = _STRIP if self.group.passes == 1 else min(for_cache, _STRIP)
        for_threads = max(self.rows * self.most_parts // max(self.tasks, 1), 128)
        block = max(min(for_cache, for_threads) // lanes, -(-16 // lanes))
        options = doublings(lanes, min(self.vectors * lanes, 4 * _STRIP))
        block = knobs.choose("run", min(block, self.vectors) * lanes, options) // lanes
        deepest = self.inner[-1].length
        depth = min(8 if block > 4 else 32, deepest)
        depth = knobs.choose("depth", depth, doublings(1, min(deepest, 128)))
        parts = self._parts(vectorised, block * lanes, depth)
        return ReductionPlan(
            self.nest,
            vectorised,
            lanes,
            outer=self.kept,
            blocked=vectorised,
            block=block,
            inner=self.inner,
            depth=depth,
            parts=parts,
        )

    def _parts(self, blocked: Loop, block_rows: int, piece_length: int) -> int:
        """Returns how many ways to split each row. That pays only where blocks are few."""
        blocks = self.rows // blocked.length * -(-blocked.length // block_rows)
        blocks = min(blocks, max(self.group.likely_rows, 1))
        most = min(self.most_parts, max(self.row_length // piece_length, 1), _UNITS)
        parts = min(max(self.tasks // blocks, 1), most) if blocks < _UNITS // 4 else 1
        return self.knobs.choose("parts", parts, doublings(1, most))


def plan_reduction(group: Group, context: Context) -> ReductionPlan:
    planner = _Planner(group, context)
    return planner.along_rows() if planner.vectorised.reduced else planner.across_rows()
