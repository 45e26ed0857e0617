"""The blocked product for a depth so small that calling a register tile would take a large share.

The kernel holds the tile's loop itself, and runs the epilogue on the sums while they are still in
registers. All the weights stay in cache, so it prefetches none, and takes each tile of rows through
all the task's panels. That writes the results in their order in memory.
"""

from __future__ import annotations

from itertools import chain

from kernweave.contract.symbolic import estimate, evaluate
from kernweave.kernels.cpu.product.blocked import TaskGenerator
from kernweave.kernels.cpu.product.blocking import Blocking
from kernweave.kernels.cpu.product.epilogue import is_cheap
from kernweave.kernels.cpu.row_products import either_way
from kernweave.loopir.function import F32, POINTER, Value
from kernweave.loopir.math import fma

_DEEPEST = 64  # Beyond this depth a call of the register tile costs too little to avoid.
# Every tile is computed at full height. That wastes little if tiles are many, or weights few.
_MANY_TILES, _FEW_WEIGHTS = 8, 1 << 13


def is_shallow(blocking: Blocking) -> bool:
    e, view, depth = blocking.e, blocking.view, blocking.depth
    if not (isinstance(depth, int) and view.is_plain_float32):
        return False
    # A tile repeats its last row to fill its height, which would update that row twice.
    is_legal = blocking.depth_blocks == 1 and e.context.overwriting.isdisjoint(e.group.stored)
    weights = depth * estimate(view.columns)
    if not (is_legal and 0 < 4 * weights <= e.target.l2_bytes // 4):
        return False
    has_few_weights = weights <= _FEW_WEIGHTS
    tiles = estimate(blocking.tiles) if has_few_weights else evaluate(blocking.tiles, lambda _: 1)
    is_tall = tiles >= _MANY_TILES and not blocking.is_routed
    pays = depth <= _DEEPEST and is_tall and is_cheap(e.group)
    return e.context.knobs.switch("inline", pays)


class ShallowTaskGenerator(TaskGenerator):
    def generate(self) -> None:
        f, task, first = self.f, self.task, self.indices.value(0)
        self._start_block(first)
        block, columns = self.blocking.depth_block(first), self.view.columns
        rest = columns % self.width if isinstance(columns, int) else None
        with f.loop(task.first_tile, task.end_tile) as tile:
            top, bottom = task.first_row(tile), task.first_row(tile + 1)
            rows = [f.min(top + n, bottom - 1) for n in range(self.shape.rows)]
            with f.loop(task.first_panel, task.end_panel) as panel:
                weights = self._weights_at(block, panel)
                for is_whole in either_way(self.epilogue.is_whole(panel)):
                    width = self.width if is_whole else rest
                    sums = self._sums_of(rows, weights, -(-(width or self.width) // self.lanes))
                    if width:
                        self._finish(rows, panel, sums, width)
                    else:  # Only a call knows the last panel's width, so a loop finishes it.
                        for n, total in enumerate(chain.from_iterable(sums)):
                            f.store(self.sums.at(n * self.lanes), total)
                        self.epilogue.finish_ragged(self.sums, top, bottom, panel)

    def _sums_of(self, rows: list[Value], weights: Value, vectors: int) -> list[list[Value]]:
        """Returns each row's products with the first vectors of a panel."""
        f, view, vector = self.f, self.view, F32.of(self.lanes)
        sums = [[f.variable(0.0, vector) for _ in range(vectors)] for _ in rows]
        length = self.indices.value(view.run_length)
        with f.loop(0, view.runs) as run:
            table = self.row_table.at(run * self.table_pitch - self.top, POINTER)
            starts = [f.load(table.at(row, POINTER), POINTER) for row in rows]
            with f.loop(0, length) as k:
                step = weights.at((run * length + k) * self.width)
                factors = [f.load(step.at(n * self.lanes), vector) for n in range(vectors)]
                for start, totals in zip(starts, sums, strict=True):
                    number = f.value(f.load(start.at(k), F32), vector)
                    for total, factor in zip(totals, factors, strict=True):
                        total.set(fma(number, factor, total.get()))
        return [[total.get() for total in totals] for totals in sums]

    def _finish(self, rows: list[Value], panel: Value, sums: list[list[Value]], width: int) -> None:
        """Runs the epilogue on the first `width` columns of a panel."""
        for row, totals in zip(rows, sums, strict=True):
            for n, total in enumerate(totals):
                is_last = (n + 1) * self.lanes > width
                self.epilogue.finish(row, panel * self.shape.vectors + n, total, is_last)
