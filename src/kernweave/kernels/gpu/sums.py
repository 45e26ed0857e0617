"""A warp's part of a product, in the registers and the layout that the tensor cores give it.

Of each 16x8 piece, thread `4g + t` holds rows `g` and `g + 8` and columns `2t` and `2t + 1`.
Operands of 32 bits are multiplied by plain instructions, into the same layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from kernweave.contract.symbolic import Dim, Shape
from kernweave.ir.graph import FLOAT32, FLOAT64, DType, Node
from kernweave.kernels import elementwise
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.staging import SharedTile
from kernweave.kernels.long_sums import Carry
from kernweave.loopir.function import F32, F64, Value, Variable
from kernweave.loopir.grid import WARP
from kernweave.loopir.math import fma

SIDE = 16  # of a fragment, the square of an operand that a warp loads at once
_PADDING = 8  # elements after each row of results, which put neighbouring rows on different banks


def _result_bytes(rows: int, columns: int) -> int:
    """Returns the shared memory that a tile of results passes through."""
    return 4 * rows * (columns + _PADDING)


def private_array(e: GridEmitter, dtype: DType, tile: Dim, shape: Shape) -> Value:
    """Returns the address of a thread's own array in global memory.

    The array's elements lie `e.threads` apart. `shape` holds the number of copies (0 or 1), of
    tiles, and of elements for each thread. Long sums keep their totals there, since the registers
    that those would take would slow short sums too.
    """
    tensor = Node("totals", (), {}, dtype, (*shape, e.threads), (), False)
    first = e.indices.value(tile * shape[-1] * e.threads + e.thread)
    return e.argument(tensor).at(first, elementwise.memory_type(dtype))


class Sums:
    """A thread's sums, for a warp that has `rows` by `columns` of a tile from `corner` on."""

    def __init__(
        self, e: GridEmitter, dtype: DType, corner: tuple[Dim, Dim], rows: int, columns: int
    ) -> None:
        self._e, self._dtype, (self._top, self._left) = e, dtype, corner
        self._type, lane = elementwise.register_type(dtype), e.thread % WARP
        # The thread's own rows, and the first of each of its pairs of columns, within the tile.
        self.rows = [self._top + row + lane // 4 for row in range(0, rows, 8)]
        self.pairs = [self._left + column + lane % 4 * 2 for column in range(0, columns, 8)]
        self.cells = [
            [e.f.variable(0, self._type) for _ in range(2 * len(self.pairs))] for _ in self.rows
        ]

    def _piece(self, row: int, pair: int) -> list[Variable]:
        """Returns the thread's four sums in one 16x8 piece, in the order that `mma` takes them."""
        return [x for cells in self.cells[2 * row :][:2] for x in cells[2 * pair :][:2]]

    def add_fragments(
        self, lefts: Sequence[Sequence[Value]], right: SharedTile, stage: Dim, depth: int
    ) -> None:
        """Adds 16 terms to each sum on the tensor cores, given the left operand's fragments."""
        for square in range(len(self.pairs) // 2):
            quarters = right.fragment(stage, self._left + SIDE * square, depth)
            for half in range(2):
                for row, left in enumerate(lefts):
                    cells = self._piece(row, 2 * square + half)
                    sums = (cell.get() for cell in cells)
                    found = self._e.f.mma(right.dtype, *left, *quarters[half::2], *sums)
                    for cell, value in zip(cells, found, strict=True):
                        cell.set(value)

    def add_product(self, left: SharedTile, left_stage: Dim, right: SharedTile, stage: Dim) -> None:
        """Adds the product of one stage of each operand. 16-bit operands use the tensor cores."""
        if left.dtype.itemsize == 2:
            tops = [self._top + SIDE * row for row in range(len(self.rows) // 2)]
            for depth in range(0, left.depth, SIDE):
                lefts = [left.fragment(left_stage, top, depth) for top in tops]
                self.add_fragments(lefts, right, stage, depth)
            return
        self._add_without_tensor_cores(left, left_stage, right, stage)

    def _add_without_tensor_cores(
        self, left: SharedTile, left_stage: Dim, right: SharedTile, stage: Dim
    ) -> None:
        """Loops over the depth, adding four terms to each sum in a turn."""
        with self._e.indices.repeat(left.depth // 4) as step:
            factors = [left.values(left_stage, row, 1, 4 * step)[0] for row in self.rows]
            for pair, first in enumerate(self.pairs):
                for place, column in enumerate(right.values(stage, first, 2, 4 * step), 2 * pair):
                    for cells, row in zip(self.cells, factors, strict=True):
                        total = cells[place].get()
                        for a, b in zip(row, column, strict=True):
                            total = fma(a, b, total) if self._type.kind == "f" else a * b + total
                        cells[place].set(total)

    def carry(self, carry: Carry, copies: Dim, tile: Dim, tiles: Dim) -> None:
        """Carries the sums into their float64 totals.

        The sums go through memory and a loop, since converting all at once would take registers.
        """
        e, f, cells = self._e, self._e.f, [cell for row in self.cells for cell in row]
        shape = (copies, tiles, len(cells))
        sums, totals = (private_array(e, dtype, tile, shape) for dtype in (FLOAT32, FLOAT64))
        for n, cell in enumerate(cells):
            f.store(sums.at(n * e.threads), cell.get())
        with f.loop(0, len(cells) * e.threads, e.threads) as place:
            carry.move(sums.at(place), totals.at(place, F64), 1)
        for n, cell in enumerate(cells):
            cell.set(f.load(sums.at(n * e.threads), F32))

    def put(self, address: Callable[[Dim, Dim], Value]) -> None:
        """Stores each pair of sums at `address(row, first column)`."""
        f = self._e.f
        for row, cells in zip(self.rows, self.cells, strict=True):
            for pair, first in enumerate(self.pairs):
                f.store(address(row, first), f.vector([x.get() for x in cells[2 * pair :][:2]]))

    def by_rows(self, rows: int, columns: int) -> Iterator[tuple[Dim, Dim, Value]]:
        """Shares out the block's whole tile as vectors along its rows.

        It yields a row, the vector's number in the row, and the vector. Going through shared memory
        coalesces the stores, and leaves one copy of the epilogue. It overwrites the staged
        operands.
        """
        e, f, lanes = self._e, self._e.f, self._e.indices.lanes
        e.shared_top = 0
        tile = e.shared(_result_bytes(rows, columns))

        def address(row: Dim, column: Dim, count: int = 2) -> Value:
            offset = row * (columns + _PADDING) + column
            return f.aligned(tile.at(e.indices.value(offset)), 4 * count)

        self.put(address)
        f.barrier()
        for place in e.each(rows * columns // lanes):
            row, number = e.indices.split(place, (rows, columns // lanes))
            yield row, number, f.load(address(row, number * lanes, lanes), self._type.of(lanes))
        f.barrier()
