"""The cache-blocked product: matmul, and convolution as an implicit matmul.

A task takes a block of rows and a few panels of columns. For each block of depth and each panel it
runs the register tile down the rows, while fetching the weights that it will need next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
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
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.product.panels import Panels
from kernweave.kernels.cpu.product.views import ConvView, MatmulView, ProductView, RoutedView
from kernweave.kernels.cpu.register_tile import (
    UNROLL,
    Tile,
    TileCall,
    even_sizes,
    even_start,
    for_each_case,
    run_tile,
)
from kernweave.kernels.cpu.schedule import panels_per_task, product_schedule, row_blocks
from kernweave.kernels.cpu.widening import is_costly, widen_block
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, F64, I32, I64, POINTER, U8, U64, Operand, Value

_LINE = 64
_FEW_TILES = 2  # that widen a block each for itself, at less cost than staging it


@dataclass(frozen=True, eq=False)
class _DepthBlock:
    """Either several whole segments, or a part of one."""

    first_segment: Value
    segments: Value
    skip: Value
    length: Value
    start: Value  # in the whole depth


def _view(e: Emitter) -> ProductView:
    assert e.group.anchor is not None
    views = {"matmul": MatmulView, "conv": ConvView, "routed_matmul": RoutedView}
    view: Callable[[Emitter, Node], ProductView] = views[e.group.anchor.op]
    return view(e, e.group.anchor)


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.kind = group.anchor.op
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.view = view = _view(e)
        self.rows, self.depth = product(view.rows), view.segments * view.length
        self.headroom = group.anchor.attrs.get("headroom", 0)
        fused = view.dot == 1 or e.target.has_vnni or (view.dot == 4 and not self.headroom)
        unfused = 0 if fused else max(self.headroom, 1)
        # Weights that take work to widen are widened once for all the tiles of a block.
        stored = Packing.of(view.right, self.lanes, 1, self.lanes, view.dot)
        narrow = view.right.static and stored != stored.widened
        self.stages = narrow and context.knobs.switch("stage", is_costly(stored, e.target))
        sizes = (self.rows, self.depth, view.columns)
        self.plan = plan = product_schedule(e.target, context.knobs, sizes, unfused, self.stages)
        self.width = plan.tile.vectors * self.lanes
        self.panels, self.tiles = (
            ceil_div(view.columns, self.width),
            ceil_div(self.rows, plan.tile.rows),
        )
        large = 4 * estimate(self.depth * view.columns) > e.target.l2_bytes // 4
        reused = estimate(self.rows) > plan.block_rows
        first = not view.right.static and context.knobs.switch("pack_first", large and reused)
        self.panel_tensor = Panels.tensor_for(view, self.width) if first else None
        self.right = Panels(view, self.width, self.panel_tensor)
        self.packing = self.right.packing
        self.most_tiles: Dim = max(plan.block_rows // plan.tile.rows, 1)
        self.work = group.anchor.size * self.depth
        self.is_routed = isinstance(view, RoutedView)
        if self.is_routed:  # each task looks for its rows, so tasks are few
            self.most_tiles, self.plan = self.tiles, replace(plan, panels=estimate(self.panels))
        # Within a task: the rows and tiles that its matrix really has.
        self.own_rows, self.own_tiles = self.rows, self.tiles

        self.parts = maximum(ceil_div(view.length, plan.depth), 1)  # of one segment
        self.per_block = 1
        if isinstance(view.length, int) and 0 < view.length <= plan.depth:
            self.per_block = max(even_sizes(view.segments, plan.depth // view.length))
        self.depth_blocks = -(-view.segments // self.per_block) * self.parts

    def _depth_block(self, number: Value) -> _DepthBlock:
        f, view = self.f, self.view
        parts, length = self.indices.value(self.parts), self.indices.value(view.length)
        grain = self.packing.group or UNROLL
        part_length = self.indices.value(ceil_div(view.length, self.parts * grain) * grain)
        segment, skip = number / parts * self.per_block, f.min(number % parts * part_length, length)
        count = f.min(view.segments - segment, self.per_block)
        return _DepthBlock(
            segment, count, skip, f.min(length - skip, part_length), segment * length + skip
        )

    def _streams_rows(self) -> bool:
        """Whether the left operand is the larger, and each of its rows is read in one go."""
        whole_rows = (
            self.depth_blocks == self.view.segments == 1 and self.plan.panels == self.panels
        )
        tall = estimate(self.rows) >= 2 * estimate(self.view.columns)
        return whole_rows and tall and self.right.are_ready and not self.is_routed

    def _first_row(self, tile: Value) -> Value:
        tiles = self.f.max(self.indices.value(self.own_tiles), 1)
        return even_start(tile, self.indices.value(self.own_rows), tiles)

    def generate(self) -> Kernel:
        e, f, indices, view, plan = self.e, self.f, self.indices, self.view, self.plan
        row_tiles = 1 if self.is_routed else self.tiles
        at_once = panels_per_task(plan, self.panels, product(view.batch) * row_tiles)
        column_tasks = ceil_div(self.panels, at_once)
        others = product(view.batch) * column_tasks
        # With few rows the time goes into reading the weights, not into multiplying.
        effort = self.work + 8 * product(view.batch) * self.depth * view.columns
        blocks = row_blocks(
            plan, row_tiles, 1 if self.is_routed else self.most_tiles, others, effort
        )
        tasks = others * blocks
        task = indices.bind(e.task, tasks)
        matrix, block, column_task = unravel(task, (product(view.batch), blocks, column_tasks))
        batch = unravel(matrix, view.batch)
        matrix, self.own_rows = view.choose(matrix)
        self.own_tiles = ceil_div(self.own_rows, plan.tile.rows)
        first_tile, end_tile = (
            indices.value((block + i) * self.own_tiles // blocks) for i in (0, 1)
        )
        with f.when(first_tile.eq(end_tile)):
            f.effect("return")
        first_panel, end_panel = (
            indices.value((column_task + i) * self.panels // column_tasks) for i in (0, 1)
        )

        flush_denormals(e)
        view.prepare()
        top = self._first_row(first_tile)
        pitch = indices.value(minimum(self.most_tiles * plan.tile.rows, self.rows))
        table = self._row_table(batch, top, self._first_row(end_tile), pitch)
        tile_floats = plan.tile.rows * self.width
        held = 1 if self.depth_blocks == 1 else minimum(self.most_tiles, self.tiles) * plan.panels
        sums = e.scratch(held * tile_floats * 4)
        carries = Carries(self.depth if view.dot == 1 else 0, plan.depth)
        totals = e.scratch(carries.copies(self.depth_blocks) * held * tile_floats * 8)
        buffered = self.stages or not self.right.are_ready
        staging = e.scratch(buffered * (2 * plan.depth + self.packing.group) * self.width * 4)
        staged = indices.value(self.own_tiles) > _FEW_TILES
        last_block = indices.value(self.depth_blocks - 1)
        count = end_tile - first_tile

        with f.loop(0, last_block + 1) as number, f.loop(first_panel, end_panel) as panel:
            span = self._depth_block(number)
            steps = span.segments * span.length
            if self.right.are_ready:
                weights = self.right.address(matrix, panel, span.start)
                # What follows: the next panel, the next block of depth, or the next task's first.
                more, deeper = panel + 1 < end_panel, number < last_block
                later = self._depth_block(f.select(more, number, f.select(deeper, number + 1, 0)))
                later_panel = f.select(more | ~deeper, panel + 1, first_panel)
                wraps = later_panel.eq(indices.value(self.panels)) & indices.value(
                    block + 1 - blocks
                ).ne(0)
                ahead = self.right.address(matrix, f.select(wraps, 0, later_panel), later.start)
                if self.stages:
                    with f.when(staged):
                        widen_block(self.packing, e.target, weights, staging, steps)
            else:
                weights = ahead = staging
                self.right.pack(staging, batch, panel, span.start, steps)
                later = span
            ahead_bytes = self.right.bytes_in(later.segments * later.length) / count
            with f.loop(first_tile, end_tile) as tile:
                row, end_row = self._first_row(tile), self._first_row(tile + 1)
                slot = (panel - first_panel) * count + tile - first_tile
                c = sums if self.depth_blocks == 1 else sums.at(slot * tile_floats)
                a = table.at(span.first_segment * pitch + row - top, POINTER)
                call = TileCall(a, weights, c, span.length, number, span.segments, pitch, span.skip)
                target, amount = ahead.at((tile - first_tile) * ahead_bytes, U8), ahead_bytes
                if self._streams_rows():
                    # The weights stay in cache, so the first panel fetches the next tile's rows.
                    this, following = (f.load(a.at(i, POINTER), I64) for i in (0, 1))
                    rows_bytes = (following - this) * (end_row - row)
                    adjacent = (following - this).to(U64) <= (8 * span.length).to(U64)
                    leading = panel.eq(first_panel) & adjacent
                    target = f.select(leading, (this + rows_bytes).to(POINTER), target)
                    amount = f.select(leading, rows_bytes, amount)
                call = replace(call, ahead=target)
                if plan.fetches_results:
                    with f.when(number.eq(last_block)):
                        self._fetch_results(batch, row, end_row, panel)
                shape = (end_row - row, panel, count, amount)
                known = self.own_tiles if isinstance(self.own_tiles, int) else None
                if not self.stages or known in range(_FEW_TILES + 1):
                    self._multiply(call, *shape, staged=False)
                else:
                    with f.when(staged):
                        self._multiply(replace(call, b=staging), *shape, staged=True)
                    if known is None:
                        with f.otherwise():
                            self._multiply(call, *shape, staged=False)
                for carry in carries.after(number, last_block + 1):
                    with f.loop(0, (end_row - row) * self.width, self.lanes) as n:
                        carry.move(c.at(n), totals.at(slot * tile_floats + n, F64), self.lanes)
                with f.when(number.eq(last_block)):
                    self._finish(batch, row, end_row, panel, c)
        return e.finish(self.kind, tasks, 2 * view.dot * self.work)

    def _row_table(self, batch: Shape, top: Value, bottom: Value, pitch: Value) -> Value:
        view, indices = self.view, self.indices
        table = self.e.scratch(view.segments * self.most_tiles * self.plan.tile.rows * 8 + 8)
        with self.f.loop(top, bottom) as row, indices.loop(view.segments) as segment:
            address = view.row_address(
                batch, unravel(indices.bind(row, self.rows), view.rows), segment
            )
            self.f.store(table.at(indices.value(segment) * pitch + row - top, POINTER), address)
        return table

    def _prefetch_rates(self) -> list[int]:
        """Lines for each unrolled step, rising to what a lone tile needs to fetch a whole block."""
        lines = -(-UNROLL * self.packing.step_bytes // _LINE)
        if not self.right.are_ready:
            return [1]
        rates = {max(lines // 6, 1), max(lines // 2, 1)}
        if isinstance(tiles := self.own_tiles, int) and tiles:
            needed = -(-lines // (tiles // -(-tiles // estimate(self.most_tiles))))
            rates = {needed + needed % 2 * (needed > 4)}  # a count that splits into streams
        least = min(-(-self.plan.tile.rows * UNROLL * 4 // _LINE), lines) * self._streams_rows()
        return sorted({lines, *(min(max(rate, least), lines) for rate in rates)})

    def _multiply(
        self, call: TileCall, height: Value, panel: Value, tiles: Value, ahead: Value, staged: bool
    ) -> None:
        f, shape, columns = self.f, self.plan.tile, self.view.columns
        packing = self.packing.widened if staged else replace(self.packing, groups=1)
        left = elementwise.register_type(self.view.left.dtype)
        widths = [shape.vectors]
        vectors: Operand = shape.vectors
        if isinstance(columns, int):
            needed = -(-columns // self.lanes)
            widths = [min(needed, shape.vectors), needed % shape.vectors]
            vectors = f.min(needed - panel * shape.vectors, shape.vectors)
        # The tiles of a task share the fetching of one block, so fewer tiles must fetch faster.
        rates = self._prefetch_rates()[-1 if self.stages and not staged else 0 :]
        rate = f.value(rates[0], I64)
        for slower, faster in itertools.pairwise(rates):
            rate = f.select(tiles * slower < rates[-1], faster, rate)
        slots = f.max(f.value(call.depth, I64) / UNROLL * call.segments * rate, 1)
        call = replace(call, ahead_step=f.min((ahead + slots - 1) / slots, _LINE))

        def with_width(width: int) -> None:
            def with_rate(prefetches: int) -> None:
                def with_height(rows: int) -> None:
                    tile = Tile(
                        rows, width, self.width, None, prefetches, packing, left, self.headroom
                    )
                    run_tile(f, self.e.context, tile, call)

                # A slow rate means many tiles, and those are all nearly of full height.
                fewest = -(-rates[-1] // prefetches)
                lowest = ((fewest - 1) * shape.rows + 1) // fewest
                heights = [n for n in even_sizes(self.own_rows, shape.rows) if n >= lowest]
                for_each_case(height, heights, with_height)

            for_each_case(rate, rates, with_rate)

        for_each_case(f.value(vectors, I64), widths, with_width)

    def _fetch_results(self, batch: Shape, top: Value, bottom: Value, panel: Value) -> None:
        indices, view = self.indices, self.view
        last = indices.value(view.columns - 1)
        with self.f.loop(top, bottom) as row:
            index = unravel(indices.bind(row, self.rows), view.rows)
            for offset in range(0, self.width, _LINE // 4):
                column = indices.bind(self.f.min(panel * self.width + offset, last), view.columns)
                self.e.fetch_for_epilogue(view.result_index(batch, index, column))

    def _finish(self, batch: Shape, top: Value, bottom: Value, panel: Value, sums: Value) -> None:
        f, indices, view, vectors = self.f, self.indices, self.view, self.plan.tile.vectors
        first = panel * vectors

        def body(row: Value, column: Dim, number: Value) -> None:
            value = f.load(
                sums.at((row - top) * self.width + (number - first) * self.lanes),
                (F32 if view.dot == 1 else I32).of(self.lanes),
            )
            index = unravel(indices.bind(row, self.rows), view.rows)
            self.e.epilogue(view.result_index(batch, index, column), value)

        whole = (panel + 1) * self.width <= indices.value(view.columns)
        with f.when(whole), f.loop(top, bottom) as row:
            for j in range(vectors):
                with indices.vector(first + j, view.columns, partial=False) as column:
                    body(row, column, first + j)
        if view.columns % self.width != 0:
            with f.otherwise(), f.loop(top, bottom) as row:
                with f.loop(first, indices.value(ceil_div(view.columns, self.lanes))) as number:
                    with indices.vector(number, view.columns) as column:
                        body(row, column, number)


def generate_product(group: Group, context: Context) -> list[Kernel]:
    main = _Generator(group, context)
    if main.panel_tensor is None:
        return [main.generate()]
    before = Panels(_view(Emitter(group, context)), main.width, main.panel_tensor)
    return [before.packing_kernel(), main.generate()]
