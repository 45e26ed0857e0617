"""The product of rounded rows and packed blocks, with one matrix or with a mixture of experts.

    for each batch of rows (a block of them, or those that pick one expert) and each panel:
        unpack the panel, if there are enough rows to repay that
        for each tile of a few rows: multiply, and run the epilogue

A few rows read the packed panel itself, and so run at the speed of memory.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.panels import UNIT, PanelLayout
from kernweave.kernels.cpu.blocks.reading import UnpackedReader
from kernweave.kernels.cpu.blocks.tile import BlockTile, tile_function, unpacking_function
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import each_case, even_parts, even_start
from kernweave.kernels.cpu.routing import Routing
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, POINTER, U8, Value

_BATCH_ROWS = 256
_MOST_PACKED_TILES = 3  # that read a panel without unpacking it


class _Generator:
    def __init__(self, e: Emitter, node: Node) -> None:
        self.e, self.f, self.indices, self.node = e, e.f, e.indices, node
        self.left, self.weights, *picks = node.inputs
        self.layout: PanelLayout = node.attrs["layout"]
        self.rows, self.columns = product(node.shape[:-1]), node.attrs["columns"]
        self.panels = -(-self.columns // self.layout.width)
        self.panel_bytes = estimate(self.weights.shape[1])
        self.units = self.layout.depth(self.panel_bytes) // UNIT
        matrices = estimate(self.weights.shape[0]) // self.panels
        self.routing = Routing(e, picks[0], matrices) if picks else None
        self.height = e.context.knobs.choose(
            "tile_rows", 6 if e.target.registers >= 32 else 5, (3, 4, 5, 6)
        )
        most_rows = self.rows if picks else minimum(self.rows, _BATCH_ROWS)
        self.table = e.scratch(8 * (most_rows + self.height))
        self.totals = e.scratch(4 * self.height * self.layout.width)
        unit_bytes = UnpackedReader(self.layout, e.target, self.totals).unit_bytes
        self.unpacked = e.scratch(self.units * unit_bytes)

    def _index(self, first: Value, row: Value) -> Shape:
        """Returns the index, in the op's own tensors, of one row of the current batch."""
        if self.routing:
            return self.routing.index(row)
        return unravel(self.indices.bind(first + row, self.rows), self.node.shape[:-1])

    def _start_batch(self, number: Dim, batches: Dim) -> tuple[Value, Value, Value]:
        """Lists a batch's rows in the table. Returns its matrix, first row and number of rows."""
        f, value = self.f, self.indices.value
        if self.routing:
            (matrix, count), first = map(value, self.routing.matrix_and_rows(number)), value(0)
        else:
            sizes = value(self.rows), value(batches)
            matrix, first = value(0), even_start(value(number), *sizes)
            count = even_start(value(number) + 1, *sizes) - first
        with f.when(count > 0), f.loop(0, count + self.height) as row:
            address = self.e.address(self.left, (*self._index(first, f.min(row, count - 1)), 0))
            f.store(self.table.at(row, POINTER), address)
        return matrix, first, count

    def _finish(self, first: Value, top: Value, height: Value, panel: Value) -> None:
        f, indices, width = self.f, self.indices, self.layout.width
        vectors = width // indices.lanes
        with f.loop(0, height) as row:
            index = self._index(first, top + row)
            for vector in f.interleaved(vectors):
                sums = f.load(
                    self.totals.at(row * width + vector * indices.lanes), F32.of(indices.lanes)
                )
                number = panel * vectors + vector
                is_inside = number * indices.lanes < self.columns if self.columns % width else None
                with indices.only_where(is_inside), indices.vector(number, self.columns) as column:
                    self.e.epilogue((*index, column), sums)

    def _multiply(self, weights: Value, first: Value, count: Value, panel: Value) -> None:
        f, context, layout = self.f, self.e.context, self.layout
        most_packed = _MOST_PACKED_TILES * self.height
        most = self.rows if isinstance(self.rows, int) else most_packed + 1
        unpacks = count > most_packed
        if most > most_packed:
            with f.when(unpacks):
                f.call(unpacking_function(context, layout), weights, self.units, self.unpacked)
        with even_parts(count, self.height) as tile:
            rows, stretch = self.table.at(tile.start, POINTER), self.units * CACHE_LINE
            # The first tiles fetch the next panel between them.
            ahead = f.min(tile.number * stretch, self.panel_bytes - stretch) + self.panel_bytes
            rest = (self.units, self.totals, weights.at(ahead, U8))
            with f.when(unpacks):
                heights = (self.height - 1, self.height) if most > most_packed else ()
                for height in each_case(f.max(tile.size, self.height - 1), heights):
                    unpacked = tile_function(context, BlockTile(layout, height, True))
                    f.call(unpacked, rows, self.unpacked, *rest)
            with f.otherwise():
                for height in each_case(tile.size, range(1, min(most, self.height) + 1)):
                    packed = tile_function(context, BlockTile(layout, height, False))
                    f.call(packed, rows, weights, *rest)
            self._finish(first, tile.start, tile.size, panel)

    def generate(self) -> Kernel:
        e, f, indices = self.e, self.f, self.indices
        batches = self.routing.batches if self.routing else ceil_div(self.rows, _BATCH_ROWS)
        work = self.rows * self.columns * self.units * UNIT
        tasks = task_count(e.context.knobs, batches * self.panels, work)
        flush_denormals(e)
        total, parts = indices.value(batches * self.panels), f.max(indices.value(tasks), 1)
        start, end = total * e.task / parts, total * (e.task + 1) / parts
        with indices.loop(batches, start / self.panels, (end - 1) / self.panels + 1) as number:
            matrix, first, count = self._start_batch(number, batches)
            before = indices.value(number) * self.panels
            last = f.select(count > 0, f.min(end - before, self.panels), 0)
            with f.loop(f.max(start - before, 0), last) as panel:
                offset = (matrix * self.panels + panel) * self.panel_bytes
                self._multiply(e.argument(self.weights).at(offset, U8), first, count, panel)
        return e.finish("matmul", tasks, 2 * work)


def generate_block_product(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    return _Generator(Emitter(group, context), group.anchor).generate()
