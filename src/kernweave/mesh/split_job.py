"""The base class of matmuls and attention, whose depth (the summed axis) may be split."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernweave.mesh.formula import Local
from kernweave.mesh.grid import BATCH, COLUMNS, DEPTH, ROWS, Grid, Points
from kernweave.mesh.job import Choice, Job, Options, Sides, block_bytes, kernel, largest_sides
from kernweave.mesh.plan import Access, Buffer, KernelRun, Phase, Tensor


class SplitJob(Job):
    """A job with an anchor, which each core computes over its own part of the depth.

    If the depth is whole, the job is one phase. Otherwise the first phase leaves partial results.
    In a second phase, the cores that split one block's depth each merge and finish a share of that
    block.
    """

    merge_name: str  # of the kernel that merges partial results
    whole_axes: Sequence[int] = ()  # never cut, so the operands' lengths along them may differ
    row_statistics = 0  # float32 values that go with each row of a partial result

    @abstractmethod
    def _padded(self, sides: Sides, is_swapped: bool) -> dict[Access, Any]:
        """Returns each operand's count of elements, once it is padded for the matrix unit."""

    @abstractmethod
    def _in_panels(self, is_swapped: bool) -> list[Access]:
        """Returns the operands that the matrix unit loads in panels."""

    @abstractmethod
    def _main_cycles(self, sides: Sides, is_swapped: bool) -> Any:
        """Estimates the anchor's cycles for blocks of these sides."""

    @abstractmethod
    def _main_kernels(self, sides: Sides, choice: Choice) -> list[KernelRun]:
        """Returns the kernels that compute the anchor, given the sides of each core's block."""

    @abstractmethod
    def _spare_bytes(self, sides: Sides) -> Any:
        """Returns the working space that the anchor's kernels need."""

    @abstractmethod
    def _partial(self, local: Local) -> list[np.ndarray]:
        """Computes the core's sums over its own depth, followed by any row statistics."""

    @abstractmethod
    def _merged(self, partials: Sequence[np.ndarray]) -> np.ndarray:
        """Computes the anchor from its partial results, which are stacked along the depth."""

    def _merge_cycles(self, values: Any) -> Any:
        per_value = self.holding.other.dtype.itemsize / self.mesh.copy_bytes_per_cycle
        return self.mesh.kernel_cycles(values * per_value * (1 + self.row_statistics / 2))

    def _shares_by_rows(self, sides: Sides, parts: Any) -> Any:
        """Whether cutting a block's rows gives shares no larger than cutting its columns."""
        rows, columns = sides[ROWS], sides[COLUMNS]
        return -(-rows // parts) * columns <= rows * -(-columns // parts)

    def _share_of(self, sides: Sides, depth_parts: np.ndarray) -> Sides:
        """Returns the sides of the share of a block that one core merges and finishes."""
        by_rows, share = self._shares_by_rows(sides, depth_parts), list(sides)
        share[ROWS] = np.where(by_rows, -(-sides[ROWS] // depth_parts), sides[ROWS])
        share[COLUMNS] = np.where(by_rows, sides[COLUMNS], -(-sides[COLUMNS] // depth_parts))
        return share

    def _estimated(self, parts: np.ndarray, grains: Sequence[int], is_swapped: bool) -> Options:
        """Estimates the cycles and memory of each grid, which is a row of `parts`."""
        mesh, sides = self.mesh, largest_sides(self.extents, parts, grains)
        depth_parts = parts[:, DEPTH]
        is_split, share = depth_parts > 1, self._share_of(sides, depth_parts)
        values = math.prod(share[:DEPTH])
        cycles = self._main_cycles(sides, is_swapped) + sum(self._finishing(values).values())

        # To merge its share, a core needs one partial result from each part of the depth.
        statistics_bytes = share[BATCH] * share[ROWS] * 4 * self.row_statistics
        partial_bytes = (values * self.holding.other.dtype.itemsize + statistics_bytes) * is_split
        cycles = cycles + mesh.exchange_cycles(partial_bytes * (depth_parts - 1))
        cycles = cycles + mesh.copy_cycles(partial_bytes)
        cycles = cycles + self._merge_cycles(values * depth_parts * is_split)

        # The matrix unit needs its operands padded, and those in panels rearranged.
        first = {x: block_bytes(x, sides, self.whole_axes) for x in self.operands}
        result_bytes = sum(block_bytes(x, share, [DEPTH]) for x in self.stored)
        first_work = self._spare_bytes(sides) + result_bytes * ~is_split
        for access, size in self._padded(sides, is_swapped).items():
            padding = size * access.tensor.dtype.itemsize - first[access]
            first_work, cycles = first_work + padding, cycles + mesh.copy_cycles(padding)
        for tensor in (x.tensor for x in self._in_panels(is_swapped) if not x.tensor.is_constant):
            cycles = cycles + mesh.copy_cycles(tensor.size * tensor.dtype.itemsize / mesh.cores)

        # What the fused ops read is fetched in the job's last phase.
        finishing = [(x, block_bytes(x, share, [DEPTH])) for x in self.finish.accesses]
        first |= {x: size * ~is_split for x, size in finishing}
        later = [(x, size * is_split) for x, size in finishing]
        later_work = 2 * partial_bytes * depth_parts + result_bytes  # both sent and received
        cut = parts, grains, is_swapped
        return self._options(cut, cycles, (first_work, later_work), first, later)

    def grids(self, choice: Choice) -> tuple[Grid, Grid]:
        grid = Grid.even(self.extents, choice.parts, choice.grains, self.mesh.cores)
        sides = largest_sides(self.extents, np.array(choice.parts), choice.grains)
        axis = ROWS if self._shares_by_rows(sides, choice.parts[DEPTH]) else COLUMNS
        return grid, grid.shared_out(axis, self.extents[axis])

    def _operand_buffers(self, grid: Grid, sides: Sides, choice: Choice) -> list[Buffer]:
        buffers = self._buffers(self.operands, grid, choice)
        padded = self._padded(sides, choice.is_swapped)
        for buffer in buffers:
            buffer.padded = padded.get(buffer.access)
            buffer.is_panels = buffer.access in self._in_panels(choice.is_swapped)
        return buffers

    def _partial_accesses(self, depth_parts: int) -> list[Access]:
        """Returns an access to a new tensor for each array that `_partial` computes."""
        batch, rows, columns, _ = self.extents
        shapes = [((batch, rows, columns, depth_parts), self.holding.other.dtype)]
        shapes += [((batch, rows, 1, depth_parts), np.dtype(np.float32))] * self.row_statistics
        return [Access.dense(Tensor("partial results", math.prod(x), t), x) for x, t in shapes]

    def _finished(self, local: Local, partials: Sequence[np.ndarray]) -> list[np.ndarray]:
        local.known[self.group.anchor] = self._merged(partials)
        return self._results(local)

    def phases(self, choice: Choice) -> list[Phase]:
        (grid, result_grid), depth_parts = self.grids(choice), choice.parts[DEPTH]
        sides, values = grid.sides(self.extents), result_grid.sizes(self.finish.extents)
        operands = self._operand_buffers(grid, sides, choice)
        main_kernels = self._main_kernels(sides, choice)
        finish_operands = self._buffers(self.finish.accesses, result_grid, choice)
        finish_kernels = [kernel(name, cycles) for name, cycles in self._finishing(values).items()]
        results = [Buffer(access, result_grid) for access in self.stored]
        spare_bytes = int(self._spare_bytes(sides).max())

        def at_once(points: Points, blocks: Mapping[Access, np.ndarray]) -> list[np.ndarray]:
            local = Local(points, blocks)
            return self._finished(local, self._partial(local))

        if depth_parts == 1:
            fetched, kernels = operands + finish_operands, main_kernels + finish_kernels
            return [Phase(grid, self.extents, fetched, results, at_once, kernels, [], spare_bytes)]

        partials = self._partial_accesses(depth_parts)
        partial_results = [Buffer(access, grid.by_part(DEPTH)) for access in partials]
        multiplying = Phase(
            grid,
            self.extents,
            fetched=operands,
            results=partial_results,
            program=lambda points, blocks: self._partial(Local(points, blocks)),
            kernels=main_kernels,
            spare_bytes=max(spare_bytes - int(partial_results[0].sizes.max()), 0),
        )
        merge_name = f"{self.merge_name}_{self.holding.other.label}"
        merging = Phase(
            result_grid,
            self.finish.extents,
            fetched=[Buffer(access, result_grid) for access in partials] + finish_operands,
            results=results,
            program=lambda points, blocks: self._finished(
                Local(points, blocks), [blocks[x] for x in partials]
            ),
            kernels=[kernel(merge_name, self._merge_cycles(values * depth_parts)), *finish_kernels],
        )
        return [multiplying, merging]
