"""The product of bytes and 4-bit weights that have a scale for each block of the depth.

    for each block of rows and panel of columns:
        for each tile of a few rows:
            for each block of the depth:
                add up the block's products in integers, and add their scaled sums to the totals

The weights are the micro-kernel's left operand, which is the unsigned one, so a mask and a shift
are all that widens them. They are so small that no 16-bit sum can saturate.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import each_case, even_parts, even_sizes
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I32, U8, Value, Variable
from kernweave.loopir.math import fma

_BLOCK_ROWS = 96  # that take one panel in turn, while it is in the cache
_MOST_UNROLLED = 4  # words of a column
_LOW_NIBBLES = 0x0F0F0F0F
_LOOKAHEAD = 2048  # bytes


class _Multiplier:
    def __init__(self, e: Emitter, node: Node) -> None:
        self.e, self.f, self.node, self.lanes = e, e.f, node, e.indices.lanes
        self.left, self.scales, self.offsets, self.words, self.factors, *self.zeros = node.inputs
        self.panels, self.blocks, self.steps, self.width = map(estimate, self.words.shape)
        self.vectors = range(self.width // self.lanes)
        self.tile_rows = 6 if e.target.registers >= 32 else 2  # each result takes two registers
        self.results = e.scratch(4 * self.tile_rows * self.width)

    def generate(self) -> Kernel:
        e, f, indices, rows = self.e, self.f, self.e.indices, self.left.shape[0]
        grid, work = (
            (ceil_div(rows, _BLOCK_ROWS), self.panels),
            self.left.size * self.node.shape[-1],
        )
        tasks = task_count(e.context.knobs, grid[0] * grid[1], work)
        is_one_block = isinstance(rows, int) and rows <= _BLOCK_ROWS
        heights = even_sizes(rows, self.tile_rows) if is_one_block else range(1, self.tile_rows + 1)
        flush_denormals(e)
        with indices.share(grid[0] * grid[1], e.task, tasks) as unit:
            number, panel = unravel(unit, grid)
            top = indices.value(number * _BLOCK_ROWS)
            with even_parts(f.min(indices.value(rows) - top, _BLOCK_ROWS), self.tile_rows) as tile:
                first = top + tile.start
                for height in each_case(tile.size, heights):
                    self._multiply([indices.bind(first + n, rows) for n in range(height)], panel)
                self._finish(first, tile.size, indices.value(panel))
        return e.finish("matmul", tasks, 2 * work)

    def _header(self, part: Node, panel: Dim, block: Dim) -> list[Value]:
        """Returns the vectors of one block's scales or zero points."""
        e, stored = self.e, elementwise.memory_type(part.dtype)
        start = e.address(part, (panel, block, 0, 0))
        places = (start.at(n * self.lanes, stored) for n in self.vectors)
        loaded = (self.f.load(place, stored.of(self.lanes)) for place in places)
        return [elementwise.from_memory(x, part.dtype, e.target) for x in loaded]

    def _multiply(self, rows: list[Dim], panel: Dim) -> None:
        """Computes one tile of the result into scratch."""
        e, f, lanes = self.e, self.f, self.lanes
        totals = [[f.variable(0.0, F32.of(lanes)) for _ in self.vectors] for _ in rows]
        with e.indices.loop(self.blocks) as block:
            ones = [f.value(1, I32) for _ in self.vectors]
            zeros = self._header(self.zeros[0], panel, block) if self.zeros else ones
            offsets = (f.load(e.address(self.offsets, (row, block)), I32) for row in rows)
            sums = [[f.variable(x * z.to(I32), I32.of(lanes)) for z in zeros] for x in offsets]
            starts = [e.address(self.left, (row, block * self.steps * 8)) for row in rows]
            weights = e.address(self.words, (panel, block, 0, 0))
            unrolled = min(self.steps, _MOST_UNROLLED)
            with f.loop(0, self.steps, unrolled) as first:
                for n in range(unrolled):
                    operands = [start.at((first + n) * 2) for start in starts]
                    self._step(sums, operands, weights.at((first + n) * self.width))
            factors = self._header(self.factors, panel, block)
            for row, row_totals, row_sums in zip(rows, totals, sums, strict=True):
                scale = f.load(e.address(self.scales, (row, block)), F32)
                for total, part, factor in zip(row_totals, row_sums, factors, strict=True):
                    total.set(fma(part.get().to(F32), factor * scale, total.get()))
        for number, total in enumerate(x for row_totals in totals for x in row_totals):
            f.store(self.results.at(number * lanes), total.get())

    def _step(self, sums: list[list[Variable]], rows: list[Value], weights: Value) -> None:
        """Adds the products of one word of each column, and so of two words of each row."""
        f, vector, kernel = self.f, I32.of(self.lanes), self.e.target.byte_kernel
        assert kernel
        for line in range(0, self.width * 4, 64):
            f.prefetch(weights.at(line + _LOOKAHEAD, U8), level=1)
        words = [f.load(weights.at(n * self.lanes), vector) for n in self.vectors]
        halves = [(word & _LOW_NIBBLES, word >> 4 & _LOW_NIBBLES) for word in words]
        for row_sums, row in zip(sums, rows, strict=True):
            early, late = (f.value(f.load(row.at(n), I32), vector) for n in (0, 1))
            for total, (low, high) in zip(row_sums, halves, strict=True):
                if kernel.needs_headroom:
                    total.set(f.dot(total.get(), [low, early, high, late], kernel))
                else:
                    total.set(f.dot(f.dot(total.get(), [low, early], kernel), [high, late], kernel))

    def _finish(self, top: Value, height: Value, panel: Value) -> None:
        f, indices, (*outer, columns) = self.f, self.e.indices, self.node.shape
        first = panel * len(self.vectors)
        end = f.min(first + len(self.vectors), indices.value(ceil_div(columns, self.lanes)))
        with f.loop(0, height) as row, f.loop(first, end) as number:
            index = unravel(indices.bind(top + row, self.left.shape[0]), tuple(outer))
            place = self.results.at(row * self.width + (number - first) * self.lanes)
            with indices.vector(number, columns) as column:
                self.e.epilogue((*index, column), f.load(place, F32.of(self.lanes)))


def generate_nibble_product(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    return _Multiplier(Emitter(group, context), group.anchor).generate()
