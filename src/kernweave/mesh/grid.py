"""Which core has which block of a space of four axes: batch, rows, columns and depth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from kernweave.support.splitting import even_edges

BATCH, ROWS, COLUMNS, DEPTH = range(4)
Extents: TypeAlias = tuple[int, ...]  # 1 along an axis means the same for all of its blocks
Points: TypeAlias = Sequence[np.ndarray]  # a coordinate for each axis; they broadcast
Box: TypeAlias = tuple[slice, ...]
UNCUT = np.array([0, 1 << 60])  # the edges of an axis that each core has whole, however long


def points_in(box: Box) -> Points:
    return np.ix_(*(np.arange(side.start, side.stop) for side in box))


def all_points(extents: Extents) -> Points:
    return points_in(tuple(slice(0, extent) for extent in extents))


@dataclass(frozen=True, eq=False)
class Grid:
    edges: tuple[np.ndarray, ...]
    cores: np.ndarray  # of each block
    count: int  # the machine's cores

    @staticmethod
    def even(extents: Extents, parts: Sequence[int], grains: Sequence[int], count: int) -> Grid:
        cuts = zip(extents, map(int, parts), map(int, grains), strict=True)
        edges = tuple(even_edges(*cut) if cut[1] > 1 else UNCUT for cut in cuts)
        return Grid(edges, np.arange(np.prod(parts)).reshape(parts), count)

    def by_part(self, axis: int) -> Grid:
        """For partial results: the blocks along an axis are now one place of depth each."""
        edges = [*self.edges[:DEPTH], np.arange(self.cores.shape[axis] + 1)]
        if axis == DEPTH:
            return Grid(tuple(edges), self.cores, self.count)
        edges[axis] = UNCUT
        return Grid(tuple(edges), self.cores.swapaxes(axis, DEPTH), self.count)

    def shared_out(self, axis: int, extent: int) -> Grid:
        """The cores that split a block's depth split it along another axis instead."""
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
        """For each axis, its length in each core's block."""
        lengths = (
            np.diff(np.minimum(edges, extent)) if extent != 1 else np.ones(len(edges) - 1, int)
            for edges, extent in zip(self.edges, extents, strict=True)
        )
        return [self._by_core(side) * self.is_busy for side in np.ix_(*lengths)]

    def sizes(self, extents: Extents) -> np.ndarray:
        return np.asarray(np.prod(self.sides(extents), 0))

    def blocks_at(self, points: Points) -> list[np.ndarray]:
        return [e.searchsorted(p, "right") - 1 for e, p in zip(self.edges, points, strict=True)]

    def core_at(self, points: Points) -> np.ndarray:
        return np.asarray(self.cores[tuple(self.blocks_at(points))])

    def boxes(self, extents: Extents) -> Iterator[tuple[int, Box]]:
        """Each busy core's block."""
        along = [
            [slice(a, min(b, n)) if n != 1 else slice(0, 1) for a, b in zip(e, e[1:], strict=False)]
            for e, n in zip((edges.tolist() for edges in self.edges), extents, strict=True)
        ]
        for block, core in np.ndenumerate(self.cores):
            if self.is_busy[core]:
                yield int(core), tuple(sides[n] for sides, n in zip(along, block, strict=True))
