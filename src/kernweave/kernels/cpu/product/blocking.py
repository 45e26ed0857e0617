"""Cuts a product into row tiles, panels of columns and blocks of depth, and those into tasks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    unravel,
)
from kernweave.kernels.cpu.even_splits import even_sizes, even_start
from kernweave.kernels.cpu.product.panels import Panels
from kernweave.kernels.cpu.product.schedule import (
    ProductSchedule,
    panels_per_task,
    product_schedule,
    row_blocks,
    row_shares,
)
from kernweave.kernels.cpu.product.views import ProductView, RoutedView
from kernweave.kernels.cpu.register_tile import UNROLL
from kernweave.kernels.cpu.widening import is_costly
from kernweave.loopir.function import Value
from kernweave.loopir.indices import Indices


@dataclass(frozen=True, eq=False)
class DepthBlock:
    """A stretch of the depth: either several whole runs, or a part of one run."""

    number: Value
    first_run: Value
    runs: Value
    skip: Value  # steps of the run that lie before the block
    length: Value  # steps that the block takes from each of its runs
    start: Value  # its first step, counted through the whole depth

    def steps(self) -> Value:
        return self.runs * self.length


def first_row(indices: Indices, tile: Value, rows: Dim, tiles: Dim, grain: int) -> Value:
    """Returns the row at which a tile begins. Tiles share the rows evenly, `grain` at a time."""
    parts = indices.f.max(indices.value(tiles), 1)
    start = even_start(tile, indices.value(ceil_div(rows, grain)), parts)
    return start if grain == 1 else indices.f.min(start * grain, indices.value(rows))


@dataclass(frozen=True, eq=False)
class Task:
    """One task's share: a range of row tiles by a range of panels, in one product of the batch."""

    indices: Indices
    batch: Shape
    matrix: Dim  # which of the right operand's matrices the product reads
    product_rows: Dim  # in this whole product; the products of a routed matmul differ
    product_tiles: Dim
    row_block: Dim
    row_blocks: Dim
    first_tile: Value
    end_tile: Value
    first_panel: Value
    end_panel: Value
    row_grain: int

    def first_row(self, tile: Value) -> Value:
        return first_row(self.indices, tile, self.product_rows, self.product_tiles, self.row_grain)


class Blocking:
    """The sizes and choices that a product's loop nest follows."""

    row_grain, step_grain = 1, 1  # Tiles and blocks of depth begin at multiples of these.

    def __init__(self, view: ProductView, width: int | None = None) -> None:
        """`width` is that of the panels, if the schedule is not free to choose it."""
        self.view, self.e, self._given_width = view, view.e, width
        self.rows, self.depth = product(view.rows), view.depth
        self.work = view.node.size * self.depth
        self.is_routed = isinstance(view, RoutedView)
        self.may_stage = self._chooses_staging()

        self.plan = self._schedule()
        self.width = self.plan.tile.vectors * view.e.indices.lanes  # columns in a panel
        self.panels = ceil_div(view.columns, self.width)
        self.tiles = ceil_div(self.rows, self.plan.tile.rows)
        self.panel_tensor = Panels.tensor_for(view, self.width) if self._packs_first() else None
        self.right = Panels(view, self.width, self.panel_tensor)
        self.most_task_tiles: Dim = max(self.plan.block_rows // self.plan.tile.rows, 1)
        if self.is_routed:  # each task has to search for its rows, so tasks are few and large
            self.most_task_tiles = self.tiles
            self.plan = replace(self.plan, panels=estimate(self.panels))

        # A long run is cut into several blocks of depth, and short runs share one.
        self._blocks_per_run = maximum(ceil_div(view.run_length, self.plan.depth), 1)
        self._runs_per_block = 1
        if isinstance(view.run_length, int) and 0 < view.run_length <= self.plan.depth:
            self._runs_per_block = max(even_sizes(view.runs, self.plan.depth // view.run_length))
        self.depth_blocks = -(-view.runs // self._runs_per_block) * self._blocks_per_run

        self._task_grid = self._count_tasks()
        self.task_count = product(self._task_grid)

    def _schedule(self) -> ProductSchedule:
        e, view = self.e, self.view
        sizes, is_packed = (self.rows, self.depth, view.columns), view.right.static
        operands = (view.kernel, view.headroom, self.may_stage, is_packed)
        return product_schedule(e.target, e.context.knobs, sizes, *operands, self._given_width)

    @property
    def _full_length(self) -> Dim:
        """The steps that a block takes from a long run."""
        # A block begins where a group of quantised weights does, or an unrolled iteration.
        grain = math.lcm(self.right.packing.group or UNROLL, self.step_grain)
        return ceil_div(self.view.run_length, self._blocks_per_run * grain) * grain

    @property
    def most_block_steps(self) -> Dim:
        return self._runs_per_block * minimum(self._full_length, self.view.run_length)

    def _chooses_staging(self) -> bool:
        """Tells whether narrow weights are widened into scratch, once for all of a task's tiles."""
        e = self.e
        stored = replace(self.view.packing(e.indices.lanes), groups=1, fit=None)
        is_narrow = self.view.right.static and stored != stored.widened
        return is_narrow and e.context.knobs.switch("stage", is_costly(stored, e.target))

    def _packs_first(self) -> bool:
        """Tells whether a kernel of its own packs a right operand that is computed at run time."""
        e, view = self.e, self.view
        is_large = 4 * estimate(self.depth * view.columns) > e.target.l2_bytes // 4
        is_reused = estimate(self.rows) > self.plan.block_rows
        default = is_large and is_reused
        return not view.right.static and e.context.knobs.switch("pack_first", default)

    def _count_tasks(self) -> tuple[Dim, Dim, Dim]:
        """Returns the numbers of products in the batch, blocks of rows and blocks of columns."""
        products = product(self.view.batch)
        tiles, most = (1, 1) if self.is_routed else (self.tiles, self.most_task_tiles)
        # Each block of rows packs its panels afresh, unless they are ready, so those go first.
        row_tasks = (
            row_shares(products * tiles)
            if self.right.are_ready
            else products * ceil_div(tiles, most)
        )
        task_panels = panels_per_task(self.plan, self.panels, row_tasks)
        column_blocks = ceil_div(self.panels, task_panels)
        # With few rows the time goes into reading the weights, not into multiplying.
        effort = self.work + 8 * products * self.depth * self.view.columns
        blocks = row_blocks(self.plan, tiles, most, products * column_blocks, effort)
        return products, blocks, column_blocks

    def start_task(self) -> Task:
        """Emits the code that finds the running task's share, and returns if it has no rows."""
        f, indices = self.e.f, self.e.indices
        _, blocks, column_blocks = self._task_grid
        task = indices.bind(self.e.task, self.task_count)
        number, row_block, column_block = unravel(task, self._task_grid)
        matrix, rows = self.view.matrix_and_rows(number)
        tiles = ceil_div(rows, self.plan.tile.rows)
        first_tile, end_tile = (indices.value((row_block + i) * tiles // blocks) for i in (0, 1))
        with f.when(first_tile.eq(end_tile)):
            f.effect("return")
        first_panel, end_panel = (
            indices.value((column_block + i) * self.panels // column_blocks) for i in (0, 1)
        )
        return Task(
            indices=indices,
            batch=unravel(number, self.view.batch),
            matrix=matrix,
            product_rows=rows,
            product_tiles=tiles,
            row_block=row_block,
            row_blocks=blocks,
            first_tile=first_tile,
            end_tile=end_tile,
            first_panel=first_panel,
            end_panel=end_panel,
            row_grain=self.row_grain,
        )

    def depth_block(self, number: Value) -> DepthBlock:
        """Emits the code that finds where a block of depth lies."""
        f, indices, view = self.e.f, self.e.indices, self.view
        per_run, run_length = indices.value(self._blocks_per_run), indices.value(view.run_length)
        full_length = indices.value(self._full_length)
        first_run = number / per_run * self._runs_per_block
        skip = f.min(number % per_run * full_length, run_length)
        runs = f.min(view.runs - first_run, self._runs_per_block)
        length = f.min(run_length - skip, full_length)
        return DepthBlock(number, first_run, runs, skip, length, first_run * run_length + skip)
