"""The matrix tile: the register tile's counterpart on a matrix engine.

It keeps a grid of registers of sums for a whole block of the depth: 2 by 2 on AMX, and 3 by 8 on
Arm. Each register of an operand is loaded just before its first use, and serves a whole row or
column of the grid.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from kernweave.kernels.cpu.engine.operands import LeftBlock, RightBlock
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.loopir.function import I64, POINTER, U8, Function, Value
from kernweave.loopir.matrices import Matrices


@dataclass(frozen=True)
class MatrixTile:
    """What is fixed in the code of C (+)= A @ B, for packed blocks A and B."""

    right: RightBlock
    down: int  # registers of sums, one above the other
    pitch: int  # words between rows of C

    def function(self) -> Function:
        """Builds `tile(A, B, C, chunks, accumulate, memory to fetch, its size)`."""
        f = Function("tile", [POINTER, POINTER, POINTER, I64, I64, POINTER, I64])
        a, b, c, chunks, accumulate, fetched, size = f.parameters
        kernel = self.right.kernel
        engine, side, left = Matrices(f, kernel), kernel.side, LeftBlock(kernel)
        grid = [(row, column) for column in range(kernel.grid[1]) for row in range(self.down)]
        places = [c.at((row * self.pitch + column) * side) for row, column in grid]
        with f.when(accumulate.ne(0)):
            for sums, place in enumerate(places):
                engine.load(sums, place, 4 * self.pitch)
        with f.otherwise():
            for sums in range(len(grid)):
                engine.zero(sums)

        # Two tiles together can fetch a block that is as large as this one's source.
        source = replace(self.right.source, width=kernel.columns)
        fetches = max(kernel.chunk * source.step_bytes // (2 * CACHE_LINE), 1)
        hop = f.min(size / f.max(chunks * fetches, 1) + 1, CACHE_LINE)
        products = list(itertools.product(kernel.pairs(self.right.parts), enumerate(grid)))
        ahead = f.variable(fetched)
        with f.loop(0, chunks) as chunk:
            rows, panel = a.at(chunk * left.chunk_words), b.at(chunk * self.right.chunk_words)
            held: dict[int, int] = {}  # the part that each operand's register has
            for number, ((left_part, right_part), (sums, (row, column))) in enumerate(products):
                first, second = len(grid) + row, len(grid) + self.down + column
                if held.get(first) != left_part:
                    start = rows.at(left_part * left.part_words + row * side * side)
                    engine.load(first, start, 4 * side, is_read_once=True)
                if held.get(second) != right_part:
                    engine.load(second, *self._square(panel, right_part, column))
                held |= {first: left_part, second: right_part}
                engine.dot(sums, first, second)
                for _ in range(*(n * fetches // len(products) for n in (number, number + 1))):
                    f.prefetch(ahead.get(), level=2)
                    ahead.set(ahead.get().at(hop, U8))
        for sums, place in enumerate(places):
            engine.store(sums, place, 4 * self.pitch)
        return f

    def _square(self, chunk: Value, part: int, column: int) -> tuple[Value, int]:
        """Returns the address and the stride of one register of the right operand."""
        kernel = self.right.kernel
        if kernel.right_by_columns:
            return chunk.at(column * kernel.side**2), 4 * kernel.side
        return chunk.at(part * self.right.part_words + column * kernel.side), 4 * kernel.columns
