"""The blocked product for so few columns that they would leave most of a vector's lanes empty.

The depth lies along the lanes instead. Each block of weights is turned so that its columns are
dense, and a tile takes the dot products of its rows with those.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.contract.symbolic import estimate, product
from kernweave.kernels.cpu.product.blocked import Place, TaskGenerator
from kernweave.kernels.cpu.product.blocking import Blocking, DepthBlock, Task
from kernweave.kernels.cpu.product.prefetching import Fetch
from kernweave.kernels.cpu.product.schedule import ProductSchedule
from kernweave.kernels.cpu.product.views import ProductView
from kernweave.kernels.cpu.register_tile import TileCall
from kernweave.kernels.cpu.row_products import add_dots, lane_totals, lookahead
from kernweave.kernels.cpu.schedule import TileShape
from kernweave.loopir.function import F32, I64, POINTER, Value

_FEWEST_ROWS = 16  # that repay turning the weights
_ADDING_LANES = 8  # Adding up a vector's lanes takes as long as so many multiply-adds.


def is_narrow(view: ProductView) -> bool:
    """Tells whether dot products along the depth take less time than the register tile."""
    lanes, columns = view.e.indices.lanes, view.columns
    if not (isinstance(columns, int) and 0 < columns <= lanes // 2 and view.is_plain_float32):
        return False
    vectors = view.runs * -(-estimate(view.run_length) // lanes)
    pays = columns * (vectors + _ADDING_LANES) < 0.7 * estimate(view.depth)
    has_rows = estimate(product(view.rows)) >= _FEWEST_ROWS
    return view.e.context.knobs.switch("dots", pays and has_rows)


class NarrowBlocking(Blocking):
    def __init__(self, view: ProductView) -> None:
        super().__init__(view, view.e.indices.lanes)

    def _schedule(self) -> ProductSchedule:
        columns = estimate(self.view.columns)
        rows = min((self.e.target.registers - columns - 1) // columns, 8)
        plan = super()._schedule()
        # Each task turns the weights afresh, so tasks are high.
        return replace(plan, tile=TileShape(rows, 1), block_rows=4 * plan.block_rows)


class NarrowTaskGenerator(TaskGenerator):
    def __init__(self, blocking: Blocking, task: Task) -> None:
        super().__init__(blocking, task)
        self._count = estimate(self.view.columns)
        self._pitch = self.indices.value(blocking.most_block_steps)
        self._columns = self.e.scratch(4 * self._count * blocking.most_block_steps)

    def _prepare_weights(self, block: DepthBlock, panel: Value) -> tuple[Value, Fetch]:
        weights, fetch = super()._prepare_weights(block, panel)
        with self.f.loop(0, block.steps()) as step:
            for column in range(self._count):
                number = self.f.load(weights.at(step * self.width + column), F32)
                self.f.store(self._columns.at(step + column * self._pitch), number)
        return self._columns, fetch

    def _compute(self, block: DepthBlock, place: Place, call: TileCall, fetch: Fetch) -> None:
        f, vector, columns = self.f, F32.of(self.lanes), range(self._count)
        last, rows = place.bottom - place.top - 1, range(self.shape.rows)
        size = self.indices.value(self.view.left.size)
        totals = [[f.variable(0.0, vector) for _ in columns] for _ in rows]
        with f.loop(0, block.runs) as run:
            table = call.a.at(run * self.table_pitch, POINTER)
            lines = [
                f.load(table.at(f.min(last, n), POINTER), POINTER).at(block.skip) for n in rows
            ]
            weights = [call.b.at(run * block.length + n * self._pitch) for n in columns]
            pitch = (lines[1].to(I64) - lines[0].to(I64)) >> 2
            # The rows of a convolution come again for each tap, and so are mostly in cache.
            ahead = lookahead(pitch, size) if self.view.runs == 1 else None
            add_dots(totals, lines, weights, block.length, ahead)
        for row, partial_sums in enumerate(totals):
            sums = place.sums.at(row * self.width)
            earlier = f.select(block.number.ne(0), f.load(sums, vector), 0.0)
            f.store(sums, earlier + lane_totals([x.get() for x in partial_sums]))
