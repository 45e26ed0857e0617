"""Cutting the axes of a loop nest into even blocks, for registers, threads or a mesh's cores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def even_blocks(extent: int, parts: int, grain: int = 1) -> list[tuple[int, int]]:
    """The sizes of blocks in whole grains that differ by one at most, each with its count.

    The larger come first, and together they cover the extent.
    """
    small, larger = divmod(-(-extent // grain), parts)
    blocks = [((small + 1) * grain, larger), (small * grain, parts - larger)]
    return [(size, count) for size, count in blocks if count]


def even_edges(extent: int, parts: int, grain: int = 1) -> np.ndarray:
    """Where those blocks begin and end."""
    sizes, counts = zip(*even_blocks(extent, parts, grain), strict=True)
    return np.asarray(np.minimum(np.cumsum([0, *np.repeat(sizes, counts)]), extent))


def useful_grids(extents: Sequence[int], grains: Sequence[int], most: int) -> np.ndarray:
    """Each way to cut the axes into `most` blocks or fewer, as a row of the parts along each.

    A cut is left out if fewer parts would give a largest block of the same size.
    """
    grids = np.ones((1, 0), np.int64)
    for extent, grain in zip(extents, grains, strict=True):
        units = max(-(-extent // grain), 1)
        parts = np.unique(-(-units // -(-units // np.arange(1, min(units, most) + 1))))
        old, new = np.nonzero(np.outer(grids.prod(1), parts) <= most)
        grids = np.column_stack([grids[old], parts[new]])
    return grids
