"""Grids, which share out a space of four axes (batch, rows, columns and depth) among cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from kernweave.support.splitting import even_edges

BATCH, ROWS, COLUMNS, DEPTH = range(4)
# A length for each axis. Along an axis of length 1, every block has the same element.
Extents: TypeAlias = tuple[int, ...]
Points: TypeAlias = Sequence[np.ndarray]  # a coordinate for each axis; they broadcast
Box: TypeAlias = tuple[slice, ...]
UNCUT = np.array([0, 1 << 60])  # the edges of an axis that each core has whole, however long


def points_in(box: Box) -> Points:
    return np.ix_(*(np.arange(side.start, side.stop) for side in box))


def all_points(extents: Extents) -> Points:
    return points_in(tuple(slice(0, extent) for extent in extents))


@dataclass(frozen=True, eq=False)
class Grid:
    """Cuts a space into blocks, and gives each block to one core."""

    edges: tuple[np.ndarray, ...]  # for each axis, where the blocks start and the last one ends
    cores: np.ndarray  # the core of each block
    count: int  # the number of cores in the mesh, of which some may have no block

    @staticmethod
    def even(extents: Extents, parts: Sequence[int], grains: Sequence[int], count: int) -> Grid:
        """Cuts each axis into `parts` blocks, as nearly equal as whole `grains` allow."""
        cuts = zip(extents, map(int, parts), map(int, grains), strict=True)
        edges = tuple(even_edges(*cut) if cut[1] > 1 else UNCUT for cut in cuts)
        return Grid(edges, np.arange(np.prod(parts)).reshape(parts), count)

    def by_part(self, axis: int) -> Grid:
        """Returns the grid of the partial results of work that is split along `axis`.

        Their depth axis has one position for each block along `axis`.
        """
        edges = [*self.edges[:DEPTH], np.arange(self.cores.shape[axis] + 1)]
        if axis == DEPTH:
            return Grid(tuple(edges), self.cores, self.count)
        edges[axis] = UNCUT
        return Grid(tuple(edges), self.cores.swapaxes(axis, DEPTH), self.count)

    def shared_out(self, axis: int, extent: int) -> Grid:
        """Returns a grid in which the cores that split a block's depth split its `axis` instead."""
        ends, parts = np.minimum(self.edges[axis], extent), self.cores.shape[DEPTH]
        starts = ends[:-1, None] + (np.diff(ends)[:, None] * np.arange(parts) + parts - 1) // parts
        edges, shape = [*self.edges[:DEPTH], UNCUT], [*self.cores.shape[:DEPTH], 1]
        edges[axis], shape[axis] = np.append(starts, extent), -1
        return Grid(
            tuple(edges), np.moveaxis(self.cores, DEPTH, axis + 1).reshape(shape), self.count
        )

    def _by_core(self, values: np.ndarray) -> np.ndarray:
        result = np.zeros(self.count, np.int64)
        result[self.cores] = values
        return result

    @cached_property
    def is_busy(self) -> np.ndarray:
        """For each core, whether it has a block that is not empty."""
        sides = np.ix_(*(np.sign(np.diff(edges)) for edges in self.edges))
        return self._by_core(sides[0] & sides[1] & sides[2] & sides[3]) > 0

    def sides(self, extents: Extents) -> list[np.ndarray]:
        """Returns, for each axis, the length of each core's block."""
        lengths = (
            np.diff(np.minimum(edges, extent)) if extent != 1 else np.ones(len(edges) - 1, int)
            for edges, extent in zip(self.edges, extents, strict=True)
        )
        return [self._by_core(side) * self.is_busy for side in np.ix_(*lengths)]

    def sizes(self, extents: Extents) -> np.ndarray:
        """Returns the number of points in each core's block."""
        return np.asarray(np.prod(self.sides(extents), 0))

    def blocks_at(self, points: Points) -> list[np.ndarray]:
        """Returns, for each axis, the number of the block that holds each point."""
        return [e.searchsorted(p, "right") - 1 for e, p in zip(self.edges, points, strict=True)]

    def core_at(self, points: Points) -> np.ndarray:
        return np.asarray(self.cores[tuple(self.blocks_at(points))])

    def boxes(self, extents: Extents) -> Iterator[tuple[int, Box]]:
        """Yields each busy core with its block."""
        along = [
            [slice(a, min(b, n)) if n != 1 else slice(0, 1) for a, b in zip(e, e[1:], strict=False)]
            for e, n in zip((edges.tolist() for edges in self.edges), extents, strict=True)
        ]
        for block, core in np.ndenumerate(self.cores):
            if self.is_busy[core]:
                yield int(core), tuple(sides[n] for sides, n in zip(along, block, strict=True))
