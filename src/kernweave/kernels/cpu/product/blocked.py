"""The cache-blocked product: matmul, and convolution as an implicit matmul.

The left operand's rows are cut into tiles, the right operand's columns into panels that are one
register tile wide, and the depth into blocks. The right operand is called the weights here,
whether or not it is a constant. A task takes some tiles and some panels:

    write the address of each of the task's rows into a table
    for each block of depth:
        pack this block of the task's panels into scratch if need be
        for each panel:
            widen this block of the panel into scratch if need be
            for each tile of rows:
                sums[panel, tile] += rows @ block, while prefetching the next block
                after the last block of depth, run the epilogue on the sums

A block of a panel stays in cache while all the tiles read it. The left operand is never packed:
the register tile reads it in place through the table, which is also how a convolution finds its
input pixels. The epilogue runs while a tile's sums are still in the L1 cache.

`views` describes each op as a product, `blocking` cuts it up, `panels` supplies the weights,
`prefetching` decides what to fetch ahead and `epilogue` finishes the sums. `narrow`, `shallow` and
`on_engine` replace the register tile for few columns, a small depth and a matrix engine.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernweave.contract.symbolic import Dim, Shape, minimum, product, unravel
from kernweave.kernels.cpu.even_splits import each_case, even_sizes
from kernweave.kernels.cpu.product.blocking import Blocking, DepthBlock, Task
from kernweave.kernels.cpu.product.epilogue import Epilogue
from kernweave.kernels.cpu.product.outliers import add_outliers
from kernweave.kernels.cpu.product.prefetching import Fetch, Prefetcher
from kernweave.kernels.cpu.product.spills import add_spills
from kernweave.kernels.cpu.product.views import ProductView
from kernweave.kernels.cpu.register_tile import Tile, TileCall, run_tile
from kernweave.kernels.cpu.widening import widen_block
from kernweave.kernels.long_sums import Carries
from kernweave.loopir.function import F32, F64, I64, POINTER, Operand, Value, sum_type

# Up to this many tiles each widen a block for themselves, which costs less than staging it.
_FEW_TILES = 2


@dataclass(frozen=True, eq=False)
class Place:
    """One tile of the result, and where its sums are kept."""

    tile: Value
    top: Value  # its first row
    bottom: Value  # the row after its last
    panel: Value
    slot: Value  # its number among the task's tiles of the result
    sums: Value


def fill_row_table(
    view: ProductView,
    table: Value,
    pitch: Operand,
    batch: Shape,
    rows: tuple[Value, Value],
    runs: tuple[Operand, Operand | None] = (0, None),
) -> None:
    """Writes the addresses of a range of rows into a table, for a range of runs or for all."""
    f, indices = view.e.f, view.e.indices
    with f.loop(*rows) as number, indices.loop(view.runs, *runs) as run:
        row = unravel(indices.bind(number, product(view.rows)), view.rows)
        address = view.row_address(batch, row, run)
        f.store(table.at(indices.value(run) * pitch + number - rows[0], POINTER), address)


class TaskGenerator:
    """Generates the work of one task. The constructor emits what precedes the loop nest."""

    def __init__(self, blocking: Blocking, task: Task) -> None:
        self.blocking, self.task, self.view = blocking, task, blocking.view
        self.e = e = blocking.e
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.shape, self.width = blocking.plan.tile, blocking.width
        plan = blocking.plan

        self.top = task.first_row(task.first_tile)
        most_rows = minimum(blocking.most_task_tiles * self.shape.rows, blocking.rows)
        self.table_pitch = e.indices.value(most_rows)
        self.row_table = self._fill_row_table(task.first_row(task.end_tile))

        # With one block of depth a tile is finished at once, so all the tiles share one slot.
        self.tile_floats = self.shape.rows * self.width
        self.most_tiles = minimum(blocking.most_task_tiles, blocking.tiles)
        slots = 1 if blocking.depth_blocks == 1 else self.most_tiles * plan.panels
        kernel = self.view.kernel
        self.sums = e.scratch(slots * self.tile_floats * kernel.word_bytes)
        terms = 0 if sum_type(kernel) != F32 else blocking.depth * kernel.dot
        self.carries = Carries(terms, plan.depth * kernel.dot)
        copies = self.carries.copies(blocking.depth_blocks)
        self.totals = e.scratch(copies * slots * self.tile_floats * 8)

        self.staging = e.scratch(self._staged_steps() * self.width * kernel.word_bytes)
        self.has_many_tiles = e.indices.value(task.product_tiles) > _FEW_TILES

        self.last_block = e.indices.value(blocking.depth_blocks - 1)
        self.tile_count = task.end_tile - task.first_tile
        self.prefetcher = Prefetcher(blocking, task, self.last_block, self.tile_count)
        self.epilogue = Epilogue(blocking, task.batch)

    def _staged_steps(self) -> Dim:
        """Returns the steps of one panel's width that the task packs or widens into scratch."""
        blocking, plan = self.blocking, self.blocking.plan
        if blocking.right.are_ready:
            return blocking.may_stage * (2 * plan.depth + blocking.right.packing.group)
        return minimum(plan.panels, blocking.panels) * blocking.most_block_steps

    def _fill_row_table(self, bottom: Value) -> Value:
        """Returns a table, [run, row], of the addresses of the task's rows of the left operand."""
        blocking, view = self.blocking, self.view
        table = self.e.scratch(view.runs * blocking.most_task_tiles * self.shape.rows * 8 + 8)
        fill_row_table(view, table, self.table_pitch, self.task.batch, (self.top, bottom))
        return table

    def generate(self) -> None:
        f, task = self.f, self.task
        with f.loop(0, self.last_block + 1) as number:
            self._start_block(number)
            with f.loop(task.first_panel, task.end_panel) as panel:
                block = self.blocking.depth_block(number)
                weights, first_fetch = self._prepare_weights(block, panel)
                with f.loop(task.first_tile, task.end_tile) as tile:
                    place = self._place(tile, panel)
                    call = self._describe_call(block, place, weights)
                    self._compute(block, place, call, first_fetch.shifted(tile - task.first_tile))
                    self._carry(block, place)
                    with f.when(number.eq(self.last_block)):
                        self._add_excess(place)
                        self.epilogue.finish_tile(place.sums, place.top, place.bottom, panel)

    def _start_block(self, number: Value) -> None:
        """Prepares one block of depth, by packing the task's panels unless they are ready."""
        right, task = self.blocking.right, self.task
        if not right.are_ready:
            block, panels = self.blocking.depth_block(number), (task.first_panel, task.end_panel)
            right.pack_span(self.staging, task.batch, panels, block.start, block.steps())

    def _weights_at(self, block: DepthBlock, panel: Value) -> Value:
        """Returns the address of one block of a panel."""
        if self.blocking.right.are_ready:
            return self.blocking.right.address(self.task.matrix, panel, block.start)
        before = (panel - self.task.first_panel) * block.steps() * self.width
        return self.staging.at(before, self.view.word)

    def _fetch_results(self, block: DepthBlock, place: Place) -> None:
        if self.blocking.plan.fetches_results:
            with self.f.when(block.number.eq(self.last_block)):
                self.prefetcher.fetch_results(place.top, place.bottom, place.panel)

    def _prepare_weights(self, block: DepthBlock, panel: Value) -> tuple[Value, Fetch]:
        """Returns the address of one block of a panel, and what the first tile should prefetch."""
        right, steps, weights = self.blocking.right, block.steps(), self._weights_at(block, panel)
        if not right.are_ready:
            return weights, self.prefetcher.first_share(block, weights)
        next_block, next_weights = self.prefetcher.next_weights(block, panel)
        if self.blocking.may_stage:
            with self.f.when(self.has_many_tiles):
                widen_block(right.packing, self.e.target, weights, self.staging, steps)
        return weights, self.prefetcher.first_share(next_block, next_weights)

    def _place(self, tile: Value, panel: Value) -> Place:
        task = self.task
        top, bottom = task.first_row(tile), task.first_row(tile + 1)
        slot = (panel - task.first_panel) * self.tile_count + tile - task.first_tile
        has_one_slot = self.blocking.depth_blocks == 1
        sums = self.sums if has_one_slot else self.sums.at(slot * self.tile_floats, self.view.word)
        return Place(tile, top, bottom, panel, slot, sums)

    def _describe_call(self, block: DepthBlock, place: Place, weights: Value) -> TileCall:
        first_entry = block.first_run * self.table_pitch + place.top - self.top
        return TileCall(
            a=self.row_table.at(first_entry, POINTER),
            b=weights,
            c=place.sums,
            depth=block.length,
            accumulate=block.number,
            runs=block.runs,
            table_pitch=self.table_pitch,
            skip=block.skip,
        )

    def _compute(self, block: DepthBlock, place: Place, call: TileCall, fetch: Fetch) -> None:
        """Adds one block of depth to a tile's sums, from the staged weights if there are any."""
        f, prefetcher, tiles = self.f, self.prefetcher, self.task.product_tiles
        if prefetcher.streams_rows:
            fetch = prefetcher.next_rows_or(fetch, call, place.panel, place.top, place.bottom)
        self._fetch_results(block, place)

        height = place.bottom - place.top
        if not self.blocking.may_stage or (isinstance(tiles, int) and tiles <= _FEW_TILES):
            self._multiply(call, height, place.panel, fetch, staged=False)
            return
        with f.when(self.has_many_tiles):
            self._multiply(replace(call, b=self.staging), height, place.panel, fetch, staged=True)
        if not isinstance(tiles, int):
            with f.otherwise():
                self._multiply(call, height, place.panel, fetch, staged=False)

    def _multiply(
        self, call: TileCall, height: Value, panel: Value, fetch: Fetch, staged: bool
    ) -> None:
        """Calls the register tile that has the right width, prefetch rate and height."""
        blocking, stored = self.blocking, self.blocking.right.packing
        full_tile = Tile(
            self.shape.rows,
            self.shape.vectors,
            self.width,
            packing=stored.widened if staged else replace(stored, groups=1, fit=None),
            kernel=self.view.kernel,
            headroom=self.view.headroom,
        )
        rates = self.prefetcher.rates()
        if blocking.may_stage and not staged:  # the tiles are few, so they have to fetch fast
            rates = rates[-1:]
        vectors, widths = self._panel_width(panel)
        rate = self.prefetcher.choose_rate(rates)
        call = self.prefetcher.add_to(call, fetch, rate)
        for width in each_case(self.f.value(vectors, I64), widths):
            for prefetches in each_case(rate, rates):
                for rows in each_case(height, self._heights(-(-rates[-1] // prefetches))):
                    tile = replace(full_tile, rows=rows, vectors=width, prefetches=prefetches)
                    run_tile(self.f, self.e.context, tile, call)

    def _panel_width(self, panel: Value) -> tuple[Value | int, list[int]]:
        """Returns how many of a panel's vectors to compute, and the values that this can take."""
        full, columns = self.shape.vectors, self.view.columns
        if not isinstance(columns, int):
            return full, [full]
        needed = -(-columns // self.lanes)
        return self.f.min(needed - panel * full, full), [min(needed, full), needed % full]

    def _heights(self, fewest_tiles: int) -> list[int]:
        """Returns the heights that tiles can have where there are at least `fewest_tiles`.

        Many tiles are all nearly of full height, so a slow prefetch rate needs few variants.
        """
        lowest = ((fewest_tiles - 1) * self.shape.rows + 1) // fewest_tiles
        return [n for n in even_sizes(self.task.product_rows, self.shape.rows) if n >= lowest]

    def _carry(self, block: DepthBlock, place: Place) -> None:
        """Moves the float32 sums of a very deep product into float64 totals, every few blocks."""
        for carry in self.carries.after(block.number, self.last_block + 1):
            with self.f.loop(0, (place.bottom - place.top) * self.width, self.lanes) as n:
                sums = place.sums.at(n)
                carry.move(sums, self.totals.at(place.slot * self.tile_floats + n, F64), self.lanes)

    def _add_excess(self, place: Place) -> None:
        """Adds the products that were kept out of a tile's 16-bit sums, lest those saturate."""
        if fit := self.blocking.right.packing.fit:
            rows = self.row_table.at(place.top - self.top, POINTER), place.bottom - place.top
            if fit.spills:
                add_spills(self.blocking, rows, self.table_pitch, place.panel, place.sums)
            if fit.outliers:
                add_outliers(self.blocking, rows, place.panel, place.sums)
