"""The inner loop that multiplies a few rows by a matrix whose own rows may lie anywhere.

It adds in the same order as the register tile, and so gives the same bits. But it reads a cache's
rows in their own dtype, and a tile of few rows can be wide enough to keep the multipliers busy. It
is a function of its own, so that it has all the registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter

from kernweave.kernels.cpu.attention.cached_rows import Ahead, CachedRows, Listed, RowFormat
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I64, POINTER, U8, Function, Operand, Value
from kernweave.loopir.indices import Indices
from kernweave.loopir.math import fma
from kernweave.machine.target import Target

MOST_ROWS = 6
_NEAR_ROWS = 8  # between the row in use and the one on its way to the L1 cache


def most_vectors(target: Target, rows: int) -> int:
    """Returns how many vectors of sums each row can keep in registers."""
    return min((target.registers - 4) // rows, 8)


@dataclass(frozen=True)
class LowTile:
    """What is fixed in the code of C[rows, columns] = A[rows, depth] @ B[depth, columns]."""

    rows: int
    right: RowFormat  # of B, whose features are the columns
    a_pitch: int
    c_pitch: int
    prefetches: bool  # as many other rows as B has, of the same format
    fetches_own: bool = False  # whether it brings B's next rows into the L1 cache

    def run(
        self,
        e: Emitter,
        a: Value,
        b: Listed,
        c: Value,
        depth: tuple[Operand, Operand],
        later: Ahead,
    ) -> None:
        """Takes a range of the depth. Unless that starts at 0, the products are added to C."""
        if self not in e.context.helpers:
            e.context.helpers[self] = self._generate(e.target)
        e.f.call(e.context.helpers[self], a, *b, c, *depth, *later)

    def _generate(self, target: Target) -> Function:
        f = Function("low_tile", [*[POINTER] * 4, I64, I64, POINTER, POINTER, I64])
        a, b_start, b_offsets, c, start, end, *later = f.parameters
        lanes, columns, vector = target.lanes, self.right.features, F32.of(target.lanes)
        indices, vectors = Indices(f, a, (), lanes), -(-columns // lanes)
        reader = CachedRows(indices, target, self.right)
        width = max(n for n in range(1, most_vectors(target, self.rows) + 1) if vectors % n == 0)
        with f.loop(0, strips := vectors // width) as strip:
            sums = {
                (n, row): f.variable(0.0, vector) for n in range(width) for row in range(self.rows)
            }
            # The operand that has fewer values in a step stays in registers for all of it.
            order = sorted(sums, key=itemgetter(0 if self.rows < width else 1))
            corner = c.at(strip * width * lanes)
            with f.when(start > 0):
                for (n, row), total in sums.items():
                    total.set(f.load(corner.at(n * lanes + row * self.c_pitch), vector))
            turn = f.opaque(start * (strips - 1) + strip * (end - start))
            with f.loop(start, end) as k:
                if self.prefetches:
                    reader.prefetch(Ahead(*later), turn + k, 1, strips)
                if self.fetches_own:
                    near = reader.place(
                        Listed(b_start, b_offsets).row(k + _NEAR_ROWS), strip * width
                    )
                    for byte in range(0, width * lanes * self.right.dtype.itemsize, CACHE_LINE):
                        f.prefetch(near.at(byte, U8), level=1)
                line = Listed(b_start, b_offsets).row(k)
                left: dict[int, Value] = {}
                right: dict[int, Value] = {}
                for n, row in order:
                    if row not in left:
                        left[row] = f.load(a.at(row * self.a_pitch + k), F32)
                    if n not in right:
                        with indices.vector(strip * width + n, columns, partial=n == width - 1):
                            right[n] = reader.vector(line, strip * width + n)
                    sums[n, row].set(fma(right[n], left[row], sums[n, row].get()))
            for (n, row), total in sums.items():
                f.store(corner.at(n * lanes + row * self.c_pitch), total.get())
        return f
