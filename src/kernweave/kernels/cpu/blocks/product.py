"""The product of rounded rows and packed blocks, with one matrix or with a mixture of experts.

    for each batch of rows (a block of them, or those that pick one expert) and each panel:
        unpack the panel, if its codes need that and there are enough rows to repay it
        for each tile of a few rows: multiply, and run the epilogue

The rows of a single tile run at the speed of memory. Several tiles prefetch the next panel between
them, so that memory is read during all of their arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.panels import UNIT, PanelLayout
from kernweave.kernels.cpu.blocks.reading import UnpackedReader
from kernweave.kernels.cpu.blocks.tile import BlockTile, tile_function, unpacking_function
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import Part, each_case, even_parts, even_start
from kernweave.kernels.cpu.routing import Routing
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I64, POINTER, U8, Value
from kernweave.loopir.indices import THREADS
from kernweave.passes.precision.block_arithmetic import WeightBytes, byte_kernel

_BATCH_ROWS = 128
_MOST_PACKED_TILES = 2  # that read a panel without unpacking it
_STREAMS = 4  # packed panels that are read side by side
_STREAMED_WORK = 1 << 23  # A task with less work has streams too short for the prefetcher.


class _Way(NamedTuple):
    """How the weights are read by batches that have at least so many tiles."""

    fewest_tiles: int
    is_unpacked: bool


class _Batch(NamedTuple):
    matrix: Value
    first: Value  # row, unless the rows are routed
    rows: Value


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
        self.most_rows = self.rows if isinstance(self.rows, int) else 1 << 62
        self.ways = [_Way(1, False), _Way(2, False)]
        self.table = e.scratch(8 * most_rows)
        # The totals lie on the stack, next to what a tile spills. Elsewhere, the two could be a
        # multiple of 4 KB apart, and the processor would make loads of one wait for the other.
        vectors = _STREAMS * self.height * self.layout.width // e.indices.lanes
        self.totals = e.f.local(F32.of(e.indices.lanes), vectors)
        unit_bytes = 0
        if self.layout.bits < 8 or WeightBytes.of(self.layout, byte_kernel(e.target)).flips:
            self.ways.append(_Way(_MOST_PACKED_TILES + 1, True))
            unit_bytes = UnpackedReader(self.layout, e.target, self.totals).unit_bytes
        self.unpacked = e.scratch(self.units * unit_bytes)

    def _index(self, first: Value, row: Value) -> Shape:
        """Returns the index, in the op's own tensors, of one row of the current batch."""
        if self.routing:
            return self.routing.index(row)
        return unravel(self.indices.bind(first + row, self.rows), self.node.shape[:-1])

    def _start_batch(self, number: Dim, batches: Dim) -> _Batch:
        """Lists the addresses of a batch's rows in the table."""
        f, value = self.f, self.indices.value
        if self.routing:
            (matrix, count), first = map(value, self.routing.matrix_and_rows(number)), value(0)
        else:
            sizes = value(self.rows), value(batches)
            matrix, first = value(0), even_start(value(number), *sizes)
            count = even_start(value(number) + 1, *sizes) - first
        with f.loop(0, count) as row:
            address = self.e.address(self.left, (*self._index(first, row), 0))
            f.store(self.table.at(row, POINTER), address)
        return _Batch(matrix, first, count)

    def _fetch_for_epilogue(self, batch: _Batch, tile: Part, panel: Value) -> None:
        """Claims a tile's results. Other cores hold their lines, from reading an earlier tensor."""
        with self.f.loop(0, tile.size) as row:
            column = self.indices.bind(panel * self.layout.width, self.columns)
            point = (*self._index(batch.first, tile.start + row), column)
            self.e.fetch_for_epilogue(point, claims=True)

    def _finish(self, totals: Value, batch: _Batch, tile: Part, panel: Value) -> None:
        f, indices, width = self.f, self.indices, self.layout.width
        vectors, vector_type = width // indices.lanes, F32.of(indices.lanes)
        with f.loop(0, tile.size) as row:
            index = self._index(batch.first, tile.start + row)
            for vector in f.interleaved(vectors):
                sums = f.load(totals.at(row * width + vector * indices.lanes), vector_type)
                number = panel * vectors + vector
                is_inside = number * indices.lanes < self.columns if self.columns % width else None
                with indices.only_where(is_inside), indices.vector(number, self.columns) as column:
                    self.e.epilogue((*index, column), sums)

    def _run_tile(self, tile: Part, way: _Way, panel: Value, count: Value, pitch: Value) -> None:
        rows, fewest = self.table.at(tile.start, POINTER), way.fewest_tiles
        lines = -(-self.panel_bytes // (self.units * fewest * CACHE_LINE)) if fewest > 1 else 0
        # An even split of many rows gives only the greatest heights.
        lowest = ((fewest - 1) * self.height + 1) // fewest
        for height in each_case(tile.size, range(lowest, min(self.most_rows, self.height) + 1)):
            kind = BlockTile(self.layout, height, way.is_unpacked, lines)
            function = tile_function(self.e.context, kind)
            self.f.call(function, rows, panel, self.units, self.totals, count, pitch)

    def _each_way(self, rows: Value) -> Iterator[_Way]:
        """Yields each way that can occur, inside a branch that runs for its numbers of rows."""
        starts = [(way.fewest_tiles - 1) * self.height for way in self.ways]
        for way, start, end in zip(self.ways, starts, [*starts[1:], 1 << 62], strict=True):
            if start < self.most_rows:
                with self.f.when((rows > start) & (rows <= end)):
                    yield way

    def _multiply(self, batch: _Batch, start: Value, end: Value) -> None:
        """Multiplies a batch's rows by a range of panels."""
        f, layout = self.f, self.layout
        streams = f.select(batch.rows > self.height, 1, _STREAMS)
        length = (end - start + streams - 1) / streams  # of a stream, in panels
        with f.loop(start, start + length) as panel:
            offset = (batch.matrix * self.panels + panel) * self.panel_bytes
            weights = self.e.argument(self.weights).at(offset, U8)
            panels = (end - panel + length - 1) / length
            for way in self._each_way(batch.rows):
                if way.is_unpacked:
                    unpack = unpacking_function(self.e.context, layout)
                    f.call(unpack, weights, self.units, self.unpacked)
            with even_parts(batch.rows, self.height) as tile:
                with f.when(tile.count > 1):
                    self._fetch_for_epilogue(batch, tile, panel)
                for way in self._each_way(batch.rows):
                    if way.fewest_tiles == 1:
                        self._run_tile(tile, way, weights, panels, length * self.panel_bytes)
                        continue
                    # The tiles fetch the next panel between them.
                    share = -(-self.panel_bytes // self.units) / tile.count
                    ahead = weights.at(self.panel_bytes + tile.number * share * self.units, U8)
                    read = self.unpacked if way.is_unpacked else weights
                    self._run_tile(tile, way, read, share, ahead.to(I64) - read.to(I64))
                with f.loop(0, panels) as n:
                    totals = self.totals.at(n * tile.size * layout.width)
                    self._finish(totals, batch, tile, panel + n * length)

    def generate(self) -> Kernel:
        e, f, indices = self.e, self.f, self.indices
        batches = self.routing.batches if self.routing else ceil_div(self.rows, _BATCH_ROWS)
        work = self.rows * self.columns * self.units * UNIT
        tasks = task_count(e.context.knobs, batches * self.panels, work)
        tasks = minimum(tasks, THREADS.expr * (work // _STREAMED_WORK + 1))
        flush_denormals(e)
        total, parts = indices.value(batches * self.panels), f.max(indices.value(tasks), 1)
        start, end = total * e.task / parts, total * (e.task + 1) / parts
        with indices.loop(batches, start / self.panels, (end - 1) / self.panels + 1) as number:
            batch, before = self._start_batch(number, batches), indices.value(number) * self.panels
            with f.when(batch.rows > 0):
                self._multiply(batch, f.max(start - before, 0), f.min(end - before, self.panels))
        return e.finish("matmul", tasks, 2 * work)


def generate_block_product(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    return _Generator(Emitter(group, context), group.anchor).generate()
