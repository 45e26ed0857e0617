"""Work whose depth may be split over cores: they then share out the merging of partial results."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernweave.mesh.formula import Local
from kernweave.mesh.grid import COLUMNS, DEPTH, ROWS, Grid, Points
from kernweave.mesh.job import Choice, Job, Options, Sides, block_bytes, kernel, largest_sides
from kernweave.mesh.plan import Access, Buffer, KernelRun, Phase, Tensor


class SplitJob(Job):
    merge_name: str
    whole_axes: Sequence[int] = ()  # along which operands have extents of their own
    row_statistics = 0  # float32 values that go with each row of a partial result

    @abstractmethod
    def _padded(self, sides: Sides, is_swapped: bool) -> dict[Access, Any]:
        """The elements in the operands that the matrix unit reads, in whole panels."""

    @abstractmethod
    def _in_panels(self, is_swapped: bool) -> list[Access]: ...

    @abstractmethod
    def _main_cycles(self, sides: Sides, is_swapped: bool) -> Any: ...

    @abstractmethod
    def _main_kernels(self, sides: Sides, choice: Choice) -> list[KernelRun]: ...

    @abstractmethod
    def _spare_bytes(self, sides: Sides) -> Any: ...

    @abstractmethod
    def _partial(self, local: Local) -> list[np.ndarray]:
        """The core's sums over its own depth, then each of their rows' statistics."""

    @abstractmethod
    def _merged(self, partials: Sequence[np.ndarray]) -> np.ndarray: ...

    def _merge_cycles(self, values: Any) -> Any:
        each = self.holding.other.dtype.itemsize / self.mesh.copy_bytes_per_cycle
        return self.mesh.call_of(values * each * (1 + self.row_statistics / 2))

    def _shares_by_rows(self, sides: Sides, parts: Any) -> Any:
        rows, columns = sides[ROWS], sides[COLUMNS]
        return -(-rows // parts) * columns <= rows * -(-columns // parts)

    def _estimated(self, parts: np.ndarray, grains: Sequence[int], is_swapped: bool) -> Options:
        mesh, sides = self.mesh, largest_sides(self.extents, parts, grains)
        split, held = parts[:, DEPTH], self.holding.other.dtype.itemsize
        by_rows, own = self._shares_by_rows(sides, split), list(sides)
        own[ROWS] = np.where(by_rows, -(-sides[ROWS] // split), sides[ROWS])
        own[COLUMNS] = np.where(by_rows, sides[COLUMNS], -(-sides[COLUMNS] // split))
        values = math.prod(own[:DEPTH])
        part = (values * held + own[0] * own[ROWS] * 4 * self.row_statistics) * (split > 1)
        cycles = self._main_cycles(sides, is_swapped) + sum(self._finishing(values).values())
        cycles = cycles + mesh.exchange_cycles(part * (split - 1)) + mesh.copy_cycles(part)
        cycles = cycles + self._merge_cycles(values * split * (split > 1))
        first = {x: block_bytes(x, sides, self.whole_axes) for x in self.operands}
        results = sum(block_bytes(x, own, [DEPTH]) for x in self.stored)
        work = self._spare_bytes(sides) + results * (split == 1)
        for access, size in self._padded(sides, is_swapped).items():
            padding = size * access.tensor.dtype.itemsize - first[access]
            work, cycles = work + padding, cycles + mesh.copy_cycles(padding)
        for tensor in (x.tensor for x in self._in_panels(is_swapped) if not x.tensor.is_constant):
            cycles = cycles + mesh.copy_cycles(tensor.size * tensor.dtype.itemsize / mesh.cores)
        later = [(x, block_bytes(x, own, [DEPTH])) for x in self.finish.accesses]
        first |= {x: size * (split == 1) for x, size in later}
        later = [(x, size * (split > 1)) for x, size in later]
        both = work, 2 * part * split + results  # partial results are both sent and received
        return self._options((parts, grains, is_swapped), cycles, both, first, later)

    def grids(self, choice: Choice) -> tuple[Grid, Grid]:
        grid = Grid.even(self.extents, choice.parts, choice.grains, self.mesh.cores)
        sides = largest_sides(self.extents, np.array(choice.parts), choice.grains)
        axis = ROWS if self._shares_by_rows(sides, choice.parts[DEPTH]) else COLUMNS
        return grid, grid.shared_out(axis, self.extents[axis])

    def phases(self, choice: Choice) -> list[Phase]:
        (grid, final), parts = self.grids(choice), choice.parts[DEPTH]
        sides, values = grid.sides(self.extents), final.sizes(self.finish.extents)
        operands = self._buffers(self.operands, grid, choice)
        padded, kernels = self._padded(sides, choice.is_swapped), self._main_kernels(sides, choice)
        for buffer in operands:
            buffer.padded = padded.get(buffer.access)
            buffer.is_panels = buffer.access in self._in_panels(choice.is_swapped)
        others = self._buffers(self.finish.accesses, final, choice)
        results = [Buffer(access, final) for access in self.stored]
        last = [kernel(name, cycles) for name, cycles in self._finishing(values).items()]
        spare = int(self._spare_bytes(sides).max())

        def finished(local: Local, partials: Sequence[np.ndarray]) -> list[np.ndarray]:
            local.known[self.group.anchor] = self._merged(partials)
            return self._results(local)

        def at_once(points: Points, blocks: Mapping[Access, np.ndarray]) -> list[np.ndarray]:
            local = Local(points, blocks)
            return finished(local, self._partial(local))

        if parts == 1:
            fetched = operands + others
            return [Phase(grid, self.extents, fetched, results, at_once, kernels + last, [], spare)]
        batch, rows, columns, _ = self.extents
        shapes = [((batch, rows, columns, parts), self.holding.other.dtype)]
        shapes += [((batch, rows, 1, parts), np.dtype(np.float32))] * self.row_statistics
        partials = [Access.dense(Tensor("partial results", math.prod(x), t), x) for x, t in shapes]
        begun = [Buffer(access, grid.by_part(DEPTH)) for access in partials]
        spare = max(spare - int(begun[0].sizes.max()), 0)
        merge = f"{self.merge_name}_{self.holding.other.label}"
        return [
            Phase(
                grid,
                self.extents,
                operands,
                begun,
                lambda *x: self._partial(Local(*x)),
                kernels,
                [],
                spare,
            ),
            Phase(
                final,
                self.finish.extents,
                [Buffer(access, final) for access in partials] + others,
                results,
                lambda points, blocks: finished(
                    Local(points, blocks), [blocks[x] for x in partials]
                ),
                [kernel(merge, self._merge_cycles(values * parts)), *last],
            ),
        ]
