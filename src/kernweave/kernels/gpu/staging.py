"""Tiles of a product's operands in shared memory, and the pipeline that fetches them ahead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, Symbol, coefficient, symbols_of
from kernweave.ir.graph import DType, Node
from kernweave.ir.indexing import offset_of, resolve
from kernweave.kernels import elementwise
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.loopir.function import U8, Value
from kernweave.loopir.grid import WARP, WIDEST_ACCESS

_UNROLLED_COPIES = 8


class Element(NamedTuple):
    """One element of an operand, as a place in a node."""

    node: Node
    place: Shape
    limits: Shape = ()  # where any of these is negative, the element is padding and reads as zero


@dataclass(frozen=True)
class Matrix:
    """An operand of a product. The result keeps its `outer` axis, and sums over its `depth`."""

    outer: Dim
    depth: Dim
    at: Callable[[Dim, Dim], Element]


def tile_bytes(outer: int, depth: int, itemsize: int) -> int:
    """Returns enough bytes for one stage of a `SharedTile`, in either orientation."""
    return outer * depth * itemsize + max(outer, depth) * WIDEST_ACCESS


class SharedTile:
    """Several stages of an operand's tile in shared memory.

    If `by_depth`, neighbours in memory are neighbours along the depth. Each row is padded to an odd
    number of vectors, which spreads the rows over the banks.
    """

    def __init__(
        self, e: GridEmitter, dtype: DType, outer: int, depth: int, stages: int, by_depth: bool
    ) -> None:
        self.e, self.dtype, self.outer, self.depth, self.by_depth = e, dtype, outer, depth, by_depth
        self._rows, self._columns = (outer, depth) if by_depth else (depth, outer)
        self._pitch = self._columns * dtype.itemsize + WIDEST_ACCESS
        self._start = e.shared(stages * self._rows * self._pitch)

    def address(self, stage: Dim, outer: Dim, depth: Dim, count: int = 1) -> Value:
        """Returns the address of a run of `count` elements, which is aligned to its length."""
        row, column = (outer, depth) if self.by_depth else (depth, outer)
        offset = (stage * self._rows + row) * self._pitch + column * self.dtype.itemsize
        address = self._start.at(self.e.indices.value(offset), U8)
        return self.e.f.aligned(address, count * self.dtype.itemsize)

    def fragment(self, stage: Dim, outer: Dim, depth: Dim) -> list[Value]:
        """Loads a 16x16 square as `mma` takes it: four 8x8 quarters, along the outer axis first."""
        lane = self.e.thread % WARP
        row, outer, depth = lane % 8, outer + lane // 8 % 2 * 8, depth + lane // 16 * 8
        place = (outer + row, depth) if self.by_depth else (outer, depth + row)
        return self.e.f.load_matrices(self.address(stage, *place, 8), not self.by_depth)

    def values(self, stage: Dim, outer: Dim, count: int, depth: Dim) -> list[list[Value]]:
        """Loads four elements along the depth, for each of `count` neighbours on the outer axis."""
        f, type = self.e.f, elementwise.register_type(self.dtype)

        def run(outer: Dim, depth: Dim, length: int) -> list[Value]:
            return f.scalars(f.load(self.address(stage, outer, depth, length), type.of(length)))

        if self.by_depth:
            return [run(outer + n, depth, 4) for n in range(count)]
        return [
            list(x) for x in zip(*(run(outer, depth + n, count) for n in range(4)), strict=True)
        ]


def _run_length(e: GridEmitter, matrix: Matrix, by_depth: bool, most: int) -> int:
    """Returns how many elements along one axis always make an aligned run in memory.

    It returns 0 if the axis is strided.
    """
    extent, other = (matrix.depth, matrix.outer) if by_depth else (matrix.outer, matrix.depth)
    for length in (n for n in (8, 4, 2, 1) if n <= most and extent % n == 0):
        run, step = Symbol("run", extent // length), Symbol("step", length)
        moving, fixed = run.expr * length + step.expr * (length > 1), Symbol("other", other).expr
        node, place, limits = matrix.at(*((fixed, moving) if by_depth else (moving, fixed)))
        base, index = resolve(node, place)
        offset = offset_of(index, e.context.strides_of(base))
        if length == 1:
            return int(coefficient(offset, run) in (1, None))
        is_run = coefficient(offset, step) == 1 and (offset - step.expr) % length == 0
        if is_run and not any(step in symbols_of(limit) for limit in limits):
            return length
    return 0


class StagedMatrix(SharedTile):
    """A `SharedTile` that is filled from a tensor.

    It has the same orientation as the tensor, so that no copy has to transpose. If an element has
    to be computed or converted, the threads read and store it instead of copying it.
    """

    def __init__(
        self,
        e: GridEmitter,
        matrix: Matrix,
        dtype: DType,
        sides: tuple[int, int],
        stages: int,
        access_bytes: int,
    ) -> None:
        most = max(access_bytes // dtype.itemsize, 1)
        along, across = (_run_length(e, matrix, by_depth, most) for by_depth in (True, False))
        super().__init__(e, dtype, *sides, stages, along >= across)
        base = resolve(*matrix.at(0, 0)[:2])[0]
        self._run = max(along, across, 1)
        is_plain = base.dtype == dtype and not e.group.computes(base)
        self._is_copied = is_plain and self._run * dtype.itemsize >= 4
        self._run = self._run if self._is_copied else 1

    def fetch(self, matrix: Matrix, stage: Dim, top: Dim, first: Dim) -> None:
        """Starts to fill a stage with the tile at the outer index `top` and the depth `first`.

        Where the tile reaches beyond the matrix, it holds zeros.
        """
        e, f, indices, runs = self.e, self.e.f, self.e.indices, self._columns // self._run
        for number in e.each(self._rows * runs, _UNROLLED_COPIES if self._is_copied else 1):
            row, column = number // runs, indices.within(number % runs, runs) * self._run
            outer, depth = (row, column) if self.by_depth else (column, row)
            node, place, limits = matrix.at(top + outer, first + depth)
            wanted = indices.holds(
                *limits, matrix.outer - 1 - top - outer, matrix.depth - 1 - first - depth
            )
            address = self.address(stage, outer, depth, self._run)
            if self._is_copied:
                size = self._run * self.dtype.itemsize
                f.start_copy(address, e.address(node, place), size, wanted)
                continue
            value = f.variable(0, elementwise.register_type(self.dtype))
            with indices.only_where(wanted):
                value.set(e.read(node, place).to(value.type))
            f.store(address, elementwise.to_memory(value.get(), self.dtype, e.target))


def pipeline(
    e: GridEmitter,
    steps: Dim,
    stages: int,
    fetch: Callable[[Dim, Dim], None],
    compute: Callable[[Dim, Dim], None],
) -> None:
    """Runs `compute(stage, step)` for each step, and `fetch(stage, step)` `stages - 1` steps ahead.

    One barrier in each turn both publishes the stage that has arrived and frees the one last used.
    """
    f, indices, ahead = e.f, e.indices, stages - 1
    with indices.stride(0, steps + ahead) as turn:
        f.await_copies(ahead - 1)
        f.barrier()
        for lag, work in ((0, fetch), (ahead, compute)):
            with indices.only_where(indices.holds(turn - lag, steps - 1 - turn + lag)):
                step = indices.within(turn - lag, steps)
                work(step % stages, step)
            if work is fetch:
                f.group_copies()
    f.await_copies(0)
    f.barrier()
