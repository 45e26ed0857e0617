"""The blocked product on a matrix engine.

It has the loop nest, the tasks and the stored weights of `blocked`, and packs on the way:

    for each block of depth:
        pack this block of the task's rows, unless an earlier kernel has packed them all
        for each panel:
            pack this block of the panel, unless the engine can read it as it is stored
            for each tile of rows:
                sums[panel, tile] += rows @ block, while prefetching the next block

Float32 weights are thus split once for each task that reads them. Stored as three parts they would
take half as many bytes again, and the vectors could no longer read them.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.contract.symbolic import Dim, estimate, product, unravel
from kernweave.ir.graph import FLOAT32, Node
from kernweave.kernels.cpu.engine.multiplier import Multiplier, RowPacker
from kernweave.kernels.cpu.engine.operands import LeftBlock
from kernweave.kernels.cpu.product.blocked import Place, TaskGenerator, fill_row_table
from kernweave.kernels.cpu.product.blocking import Blocking, DepthBlock, Task, first_row
from kernweave.kernels.cpu.product.prefetching import Fetch
from kernweave.kernels.cpu.product.schedule import ProductSchedule, engine_schedule
from kernweave.kernels.cpu.product.views import ProductView
from kernweave.kernels.cpu.register_tile import TileCall
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.cpu.widening import widen_block
from kernweave.kernels.emitter import Kernel
from kernweave.loopir.function import I64, POINTER, U8, Value
from kernweave.machine.micro_kernels import MatrixKernel


class EngineBlocking(Blocking):
    """Cuts a product at the multiples of a matrix micro-kernel's shape."""

    def __init__(self, view: ProductView, engine: MatrixKernel) -> None:
        self.engine, self.row_grain, self.step_grain = engine, engine.side, engine.chunk
        # Many tasks read each row of a wide product, so a kernel of its own packs the rows.
        is_wide = estimate(product(view.rows)) < 2 * estimate(view.columns)
        self.packs_rows_first = view.e.context.knobs.switch("matrix_pack_first", is_wide)
        super().__init__(view)
        self.block_bytes = LeftBlock(engine).bytes_for(self.most_block_steps)

    def _chooses_staging(self) -> bool:
        return self.view.right.static and self.view.packing(self.engine.columns).group > 0

    def _schedule(self) -> ProductSchedule:
        e, extents = self.e, (self.rows, self.depth, self.view.columns)
        knobs = e.context.knobs
        return engine_schedule(e.target, knobs, extents, self.engine, self.packs_rows_first)

    def row_tensor(self) -> Node:
        """Returns a tensor, outside the graph, with room for all the packed rows."""
        blocks = product(self.view.batch) * self.depth_blocks * self.tiles
        return Node("rows", (), {}, FLOAT32, (blocks, self.block_bytes // 4), (), False)

    def packed_rows(self, tensor: Node, matrix: Dim, block: Value, tile: Value) -> Value:
        """Returns where the tensor holds one block of one tile."""
        value = self.e.indices.value
        number = (value(matrix * self.depth_blocks) + block) * value(self.tiles) + tile
        return self.e.argument(tensor).at(number * value(self.block_bytes), U8)


def _rows_of(block: DepthBlock, table: Value, pitch: Value | int) -> TileCall:
    """Describes the left operand of a tile whose rows begin at this entry of a row table."""
    a = table.at(block.first_run * pitch, POINTER)
    return TileCall(a, a, a, block.length, 0, block.runs, pitch, block.skip)


def row_packing_kernel(blocking: EngineBlocking, tensor: Node) -> Kernel:
    """Returns the kernel that packs the whole left operand into the tensor."""
    e, view, engine = blocking.e, blocking.view, blocking.engine
    indices, extents = e.indices, (product(view.batch), blocking.tiles, blocking.depth_blocks)
    work = 16 * engine.parts * product(view.batch) * blocking.rows * blocking.depth
    tasks = task_count(None, product(extents), work)
    view.prepare()
    packer = RowPacker(e, engine, blocking.most_block_steps)
    table = e.scratch(8 * view.runs * engine.rows)
    with indices.share(product(extents), e.task, tasks) as unit:
        matrix, tile, number = unravel(unit, extents)
        block, index = blocking.depth_block(indices.value(number)), indices.value(tile)
        top, bottom = (
            first_row(indices, index + n, blocking.rows, blocking.tiles, engine.side)
            for n in (0, 1)
        )
        runs, batch = (block.first_run, block.first_run + block.runs), unravel(matrix, view.batch)
        fill_row_table(view, table, engine.rows, batch, (top, bottom), runs)
        into = blocking.packed_rows(tensor, matrix, block.number, index)
        packer.pack(into, bottom - top, _rows_of(block, table, engine.rows))
    return e.finish("pack", tasks, 0)


class EngineTaskGenerator(TaskGenerator):
    """Generates the work of one task. `tensor` holds the rows if an earlier kernel packs them."""

    blocking: EngineBlocking

    def __init__(self, blocking: EngineBlocking, task: Task, tensor: Node | None) -> None:
        super().__init__(blocking, task)
        e, engine, steps = self.e, blocking.engine, blocking.most_block_steps
        stored = replace(blocking.right.packing, groups=1)
        source = stored.widened if blocking.may_stage else stored
        self.multiplier = Multiplier(e, engine, self.view.kernel, source, self.width)
        right, self.tensor = self.multiplier.right, tensor
        is_ready = right.is_like_source and self.view.run_length % engine.chunk == 0
        self.packed_panel = None if is_ready else e.scratch(right.bytes_for(steps))
        if tensor is None:
            self.packer = RowPacker(e, engine, steps)
            self.own_rows = e.scratch(self.most_tiles * blocking.block_bytes)
        self.stayed_on_engine = e.scratch(8 * self.most_tiles * blocking.plan.panels)

    def generate(self) -> None:
        with self.multiplier.configured():
            super().generate()

    def _packed_rows(self, block: Value, tile: Value) -> Value:
        if self.tensor:
            return self.blocking.packed_rows(self.tensor, self.task.matrix, block, tile)
        size = self.indices.value(self.blocking.block_bytes)
        return self.own_rows.at((tile - self.task.first_tile) * size, U8)

    def _start_block(self, number: Value) -> None:
        f, task = self.f, self.task
        if self.tensor is None:
            block = self.blocking.depth_block(number)
            with f.when(self.multiplier.is_granted), f.loop(task.first_tile, task.end_tile) as tile:
                top, bottom = task.first_row(tile), task.first_row(tile + 1)
                rows = _rows_of(block, self.row_table.at(top - self.top, POINTER), self.table_pitch)
                self.packer.pack(self._packed_rows(number, tile), bottom - top, rows)

    def _prepare_weights(self, block: DepthBlock, panel: Value) -> tuple[Value, Fetch]:
        right, steps, weights = self.blocking.right, block.steps(), self.staging
        if right.are_ready:
            weights = right.address(self.task.matrix, panel, block.start)
            fetch = self.prefetcher.first_share(*self.prefetcher.next_weights(block, panel))
        else:
            right.pack(weights, self.task.batch, panel, block.start, steps)
            fetch = Fetch(weights, self.f.value(0, I64))
        if self.blocking.may_stage:
            widen_block(right.packing, self.e.target, weights, self.staging, steps)
            weights = self.staging
        if self.packed_panel is not None:
            self.multiplier.pack_panel(self.packed_panel, weights, steps)
        return weights, fetch

    def _compute(self, block: DepthBlock, place: Place, call: TileCall, fetch: Fetch) -> None:
        f = self.f
        self._fetch_results(block, place)
        is_allowed = f.variable(1)
        with f.when(block.number > 0):
            is_allowed.set(self.stayed_on_engine.word(place.slot))
        blocks = self._packed_rows(block.number, place.tile), self.packed_panel
        was_used = self.multiplier.multiply(
            call,
            place.bottom - place.top,
            blocks,
            is_allowed.get().ne(0),
            (fetch.start, fetch.size),
        )
        self.stayed_on_engine.set_word(place.slot, was_used.to(I64))
