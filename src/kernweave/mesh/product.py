"""A matmul on a grid of batch x rows x columns x depth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32
from kernweave.ir.indexing import generic_index
from kernweave.mesh.formula import Formula, Local
from kernweave.mesh.grid import COLUMNS, DEPTH, ROWS
from kernweave.mesh.holding import Holding
from kernweave.mesh.job import Choice, Options, Sides, kernel, rounded_up
from kernweave.mesh.machine import Format, Mesh
from kernweave.mesh.plan import Access, KernelRun
from kernweave.mesh.preparing import is_dense
from kernweave.mesh.split_job import SplitJob
from kernweave.support.errors import UnsupportedError
from kernweave.support.splitting import even_blocks, useful_grids


def gemm_kernels(
    mesh: Mesh, format: Format, sides: Sides, heights: Sequence[int]
) -> list[KernelRun]:
    """Returns a kernel for each shape of block, named as the ipu-stack compiler names it.

    `sides` are the batch, the length that streams, the length in panels, and the depth. `heights`
    are the streamed lengths that occur; each kernel is built for the smallest and the largest.
    """
    batch, rows, columns, depth = sides
    small, large = min(heights), max(heights)
    rows, columns = np.where(rows > small, large, small), rounded_up(columns, mesh.panel_columns)
    deepest = rounded_up(int(depth.max()), format.panel_depth)
    cycles, kernels = batch * mesh.gemm_cycles(format, rows, columns, deepest), []
    for block_rows, block_columns in np.unique([rows[batch > 0], columns[batch > 0]], axis=1).T:
        height = "small" if block_rows == small else "large"
        shape = f"k{deepest}_c{block_columns}_r{small}_r{large}"
        name = f"gemm_{format.label}_init_{height}_rows_interleaved_{shape}"
        kernels.append(kernel(name, cycles * (rows == block_rows) * (columns == block_columns)))
    return kernels


class ProductJob(SplitJob):
    """A matmul with the ops that are fused after it.

    Normally the rows stream past panels of the right operand. A swapped choice computes the
    transposed product, in which the columns stream past panels of the left operand.
    """

    kind, merge_name = "matmul", "reduce_sum"

    def __init__(self, group: Group, mesh: Mesh, holding: Holding) -> None:
        assert group.anchor is not None
        (left, right), index = group.anchor.inputs, generic_index(group.domain)
        batch, last = right.rank - 2, len(index) - 1
        axes = [range(batch), range(batch, last), [last]]
        super().__init__(group, axes, mesh, holding)
        self.extents = (*self.finish.extents[:DEPTH], estimate(left.shape[-1]))
        self.flops = 2 * math.prod(self.extents)
        self._format = holding.dense if is_dense(group.anchor) else holding.other
        # Each operand has its own formula, and so its own buffers, even if both are one tensor.
        formulas = [Formula(group, axes, holding) for _ in range(2)]
        first, second = (formula.along(DEPTH, left.shape[-1]) for formula in formulas)
        self._left = formulas[0].read(left, (*index[:-1], first))
        self._right = formulas[1].read(right, (*index[:batch], second, index[-1]))
        self._by_side = [formula.accesses for formula in formulas]
        self.operands = self._by_side[0] + self._by_side[1]

    def _grains(self, is_swapped: bool, depth: int | None = None) -> tuple[int, ...]:
        rows_and_columns = (self._format.row_multiple, self.mesh.panel_columns)
        return (
            1,
            *(rows_and_columns[::-1] if is_swapped else rows_and_columns),
            depth or self._format.panel_depth,
        )

    def _pinned(self, pin: tuple[int, ...]) -> Options:
        """Returns the options for the user's grid, with as many copies for the batch as fit."""
        grains, cores = self._grains(False), self.mesh.cores
        most = [-(-n // grain) for n, grain in zip(self.extents, grains, strict=True)][1:]
        grid, sizes = ("x".join(map(str, x)) for x in (pin, self.extents[1:]))
        if math.prod(pin) > cores:
            raise UnsupportedError(f"the grid {grid} needs more than the machine's {cores} tiles")
        if any(parts > limit for parts, limit in zip(pin, most, strict=True)):
            finest = "x".join(map(str, most))
            raise UnsupportedError(
                f"the grid {grid} is too fine for {sizes}; {finest} is the finest"
            )
        parts = np.array([[min(self.extents[0], cores // math.prod(pin)), *pin]])
        return self._estimated(parts, grains, False)

    def options(self) -> Options:
        if self.pin:
            return self._pinned(self.pin)
        found = []
        for is_swapped in (False, True):
            # With whole columns, the depth may be cut as an earlier product has cut its columns.
            for depth in dict.fromkeys([self._format.panel_depth, *self._grains(False)[1:DEPTH]]):
                grains = self._grains(is_swapped, depth)
                parts = useful_grids(self.extents, grains, self.mesh.cores)
                if depth != self._format.panel_depth:
                    parts = parts[parts[:, COLUMNS] == 1]
                found.append(self._estimated(parts, grains, is_swapped))
        return Options.joined(found)

    def _oriented(self, sides: Sides, is_swapped: bool) -> Sides:
        """Returns the batch, the length that streams, the length in panels, and the depth."""
        batch, rows, columns, depth = sides
        return (batch, columns, rows, depth) if is_swapped else sides

    def _in_panels(self, is_swapped: bool) -> list[Access]:
        return self._by_side[not is_swapped]

    def _padded(self, sides: Sides, is_swapped: bool) -> dict[Access, Any]:
        batch, rows, columns, depth = self._oriented(sides, is_swapped)
        depth = batch * rounded_up(depth, self._format.panel_depth)
        streamed = depth * rounded_up(rows, self._format.row_multiple)
        panels = depth * rounded_up(columns, self.mesh.panel_columns)
        return {x: panels if x in self._in_panels(is_swapped) else streamed for x in self.operands}

    def _spare_bytes(self, sides: Sides) -> Any:
        return math.prod(sides[:DEPTH]) * self.holding.other.dtype.itemsize

    def _main_cycles(self, sides: Sides, is_swapped: bool) -> Any:
        batch, rows, columns, depth = self._oriented(sides, is_swapped)
        rows = rounded_up(rows, self._format.row_multiple)
        transposing = self.mesh.copy_cycles(self._spare_bytes(sides) * is_swapped)
        return batch * self.mesh.gemm_cycles(self._format, rows, columns, depth) + transposing

    def _main_kernels(self, sides: Sides, choice: Choice) -> list[KernelRun]:
        axis, mesh = COLUMNS if choice.is_swapped else ROWS, self.mesh
        blocks = even_blocks(self.extents[axis], choice.parts[axis], choice.grains[axis])
        oriented = self._oriented(sides, choice.is_swapped)
        kernels = gemm_kernels(mesh, self._format, oriented, [size for size, _ in blocks])
        transposing = mesh.copy_cycles(self._spare_bytes(sides))
        name = f"rearrange_transposed_to_row_major_{self.holding.other.label}"
        return kernels + [kernel(name, transposing)] * choice.is_swapped

    def _partial(self, local: Local) -> list[np.ndarray]:
        batch, rows, columns, depth = (x.size for x in local.points)
        left = np.broadcast_to(self._left(local), (batch, rows, 1, depth))[:, :, 0]
        right = np.broadcast_to(self._right(local), (batch, 1, columns, depth))[:, 0]
        sums = np.matmul(left, right.swapaxes(1, 2), dtype=FLOAT32)
        return [sums.astype(self.holding.other.dtype)[..., None]]

    def _merged(self, partials: Sequence[np.ndarray]) -> np.ndarray:
        return np.asarray(partials[0].sum(DEPTH, FLOAT32, keepdims=True))
