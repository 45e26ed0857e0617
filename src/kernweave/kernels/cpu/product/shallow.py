"""The blocked product for a depth so small that calling a register tile would take a large share.

The kernel holds the tile's loop itself, and runs the epilogue on the sums while they are still in
registers. All the weights stay in cache, so it prefetches none, and takes each tile of rows through
all the task's panels. That writes the results in their order in memory.
"""

from __future__ import annotations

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
    if not (isinstance(depth, int) and isinstance(view.columns, int) and view.is_plain_float32):
        return False
    # A tile repeats its last row to fill its height, which would update that row twice.
    is_legal = blocking.depth_blocks == 1 and e.context.overwriting.isdisjoint(e.group.stored)
    stays_in_cache = 4 * depth * view.columns <= e.target.l2_bytes // 4
    if not (is_legal and stays_in_cache and view.columns):
        return False
    has_few_weights = depth * view.columns <= _FEW_WEIGHTS
    tiles = estimate(blocking.tiles) if has_few_weights else evaluate(blocking.tiles, lambda _: 1)
    is_tall = tiles >= _MANY_TILES and not blocking.is_routed
    pays = depth <= _DEEPEST and is_tall and is_cheap(e.group)
    return e.context.knobs.switch("inline", pays)


class ShallowTaskGenerator(TaskGenerator):
    def generate(self) -> None:
        f, task, first = self.f, self.task, self.indices.value(0)
        self._start_block(first)
        block = self.blocking.depth_block(first)
        whole, rest = divmod(estimate(self.view.columns), self.width)
        with f.loop(task.first_tile, task.end_tile) as tile:
            top, last = task.first_row(tile), task.first_row(tile + 1) - 1
            rows = [f.min(top + n, last) for n in range(self.shape.rows)]
            with f.loop(task.first_panel, task.end_panel) as panel:
                for is_whole in either_way(panel < whole if whole and rest else not rest):
                    columns = self.width if is_whole else rest
                    self._finish_tile(rows, panel, self._weights_at(block, panel), columns)

    def _finish_tile(self, rows: list[Value], panel: Value, weights: Value, columns: int) -> None:
        """Computes and stores the first `columns` of a panel, for these rows."""
        f, indices, view, vector = self.f, self.indices, self.view, F32.of(self.lanes)
        offsets, length = range(0, columns, self.lanes), indices.value(view.run_length)
        sums = [[f.variable(0.0, vector) for _ in offsets] for _ in rows]
        with f.loop(0, view.runs) as run:
            table = self.row_table.at(run * self.table_pitch - self.top, POINTER)
            starts = [f.load(table.at(row, POINTER), POINTER) for row in rows]
            with f.loop(0, length) as k:
                step = weights.at((run * length + k) * self.width)
                factors = [f.load(step.at(offset), vector) for offset in offsets]
                for start, totals in zip(starts, sums, strict=True):
                    number = f.value(f.load(start.at(k), F32), vector)
                    for total, factor in zip(totals, factors, strict=True):
                        total.set(fma(number, factor, total.get()))
        for row, totals in zip(rows, sums, strict=True):
            for n, total in enumerate(totals):
                is_last = (n + 1) * self.lanes > columns
                self.epilogue.finish(row, panel * self.shape.vectors + n, total.get(), is_last)
