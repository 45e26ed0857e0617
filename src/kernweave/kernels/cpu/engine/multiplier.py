"""Packs and multiplies blocks on a matrix engine, or on vectors where the engine must not be used.

A generator describes each tile as it would to the register tile. That is what runs if the system
refuses the engine, or if the guard on split float32 numbers does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernweave.contract.symbolic import Dim
from kernweave.kernels.cpu.engine.matrix_tile import MatrixTile
from kernweave.kernels.cpu.engine.operands import HEADER, LeftBlock, RightBlock
from kernweave.kernels.cpu.engine.splitting import may_meet
from kernweave.kernels.cpu.even_splits import each_case, even_parts
from kernweave.kernels.cpu.register_tile import Tile, TileCall, run_tile
from kernweave.kernels.cpu.schedule import tile_of_width
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import BIT, I64, POINTER, Function, Operand, Value
from kernweave.loopir.matrices import Matrices
from kernweave.machine.micro_kernels import MatrixKernel, MicroKernel


def _shared(e: Emitter, key: Hashable, build: Callable[[], Function]) -> Function:
    if key not in e.context.helpers:
        e.context.helpers[key] = build()
    return e.context.helpers[key]


class RowPacker:
    """Packs tiles of the left operand, whose blocks have at most `steps` steps."""

    def __init__(self, e: Emitter, kernel: MatrixKernel, steps: Dim) -> None:
        self._e, self._block = e, LeftBlock(kernel)
        self._line = e.scratch(4 * (steps + kernel.chunk + e.target.lanes))

    def pack(self, into: Value, rows: Value, call: TileCall) -> None:
        """Packs the rows that the register tile would read in this call."""
        e, block = self._e, self._block
        packer = _shared(e, block, lambda: block.packer(e.target))
        table = (call.a, call.table_pitch, call.skip, call.runs, call.depth)
        e.f.call(packer, into, self._line, rows, *table)


class Multiplier:
    """Runs one kernel's matrix tiles. `source` is the layout of B, and `pitch` that of C."""

    def __init__(
        self, e: Emitter, kernel: MatrixKernel, vectors: MicroKernel, source: Packing, pitch: int
    ) -> None:
        self._e, self._f, self._kernel, self._pitch = e, e.f, kernel, pitch
        self.right, self._vectors = RightBlock(kernel, source), vectors
        self._engine = Matrices(e.f, kernel)
        self.is_granted = self._engine.are_granted()

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Surrounds a task's tiles, between which the kernel must not return."""
        with self._f.when(self.is_granted):
            self._engine.begin()
        yield
        with self._f.when(self.is_granted):
            self._engine.end()

    def pack_panel(self, into: Value, source: Value, steps: Operand) -> None:
        packer = _shared(self._e, self.right, lambda: self.right.packer(self._e.target))
        with self._f.when(self.is_granted):
            self._f.call(packer, into, source, steps)

    def multiply(
        self,
        call: TileCall,
        rows: Value,
        blocks: tuple[Value, Value | None],
        is_allowed: Value | None = None,
        fetch: tuple[Value, Value] | None = None,
    ) -> Value:
        """Computes one tile, and returns whether the engine did.

        `blocks` are the packed operands. The right one is None if the engine can read `call.b`.
        `fetch` is the start and the size of some memory that a later tile will read.

        The engine flushes denormal sums. So once vectors have added to some sums, `is_allowed` has
        to keep the later blocks of those sums off the engine.
        """
        f, kernel, (left, right) = self._f, self._kernel, blocks
        uses_engine = f.variable(self.is_granted, BIT)
        if kernel.parts > 1:
            assert right is not None
            with f.when(self.is_granted):
                is_safe = may_meet(left, right)
                uses_engine.set(is_safe if is_allowed is None else is_safe & is_allowed)
        with f.when(uses_engine.get()):
            chunks = (f.value(call.depth, I64) * call.runs + (kernel.chunk - 1)) / kernel.chunk
            operands = (left.at(HEADER), call.b if right is None else right.at(HEADER), call.c)
            registers = (rows + (kernel.side - 1)) / kernel.side
            for down in each_case(registers, range(kernel.grid[0] + 1)):
                tile = MatrixTile(self.right, down, self._pitch)
                function = _shared(self._e, tile, tile.function)
                f.call(function, *operands, chunks, call.accumulate, *(fetch or (left, 0)))
        if kernel.has_own_registers or kernel.parts > 1:
            with f.otherwise():
                self._multiply_with_vectors(call, rows)
        return uses_engine.get()

    def _multiply_with_vectors(self, call: TileCall, rows: Value) -> None:
        target, packing = self._e.target, self.right.source
        vectors = self._kernel.columns // target.lanes
        most = tile_of_width(target, vectors).rows
        with even_parts(rows, most) as part:
            table, sums = call.a.at(part.start, POINTER), call.c.at(part.start * self._pitch)
            for height in each_case(part.size, range(most + 1)):
                tile = Tile(height, vectors, self._pitch, packing=packing, kernel=self._vectors)
                run_tile(self._f, self._e.context, tile, replace(call, a=table, c=sums))
