"""Cutting the axes of a loop nest into even blocks, for registers, threads or a mesh's cores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def even_blocks(extent: int, parts: int, grain: int = 1) -> list[tuple[int, int]]:
    """Cuts an extent into `parts` blocks of whole grains, which differ by one grain at most.

    Returns each block size with its count, the larger first. Together they cover the extent.
    """
    small, larger = divmod(-(-extent // grain), parts)
    blocks = [((small + 1) * grain, larger), (small * grain, parts - larger)]
    return [(size, count) for size, count in blocks if count]


def even_edges(extent: int, parts: int, grain: int = 1) -> np.ndarray:
    """Returns the positions at which the blocks of `even_blocks` begin and end."""
    sizes, counts = zip(*even_blocks(extent, parts, grain), strict=True)
    return np.asarray(np.minimum(np.cumsum([0, *np.repeat(sizes, counts)]), extent))


def useful_grids(extents: Sequence[int], grains: Sequence[int], most: int) -> np.ndarray:
    """Lists the ways to cut the axes into at most `most` blocks in all.

    Each row has the number of parts along each axis. A cut is left out if fewer parts would give a
    largest block of the same size.
    """
    grids = np.ones((1, 0), np.int64)
    for extent, grain in zip(extents, grains, strict=True):
        units = max(-(-extent // grain), 1)
        parts = np.unique(-(-units // -(-units // np.arange(1, min(units, most) + 1))))
        old, new = np.nonzero(np.outer(grids.prod(1), parts) <= most)
        grids = np.column_stack([grids[old], parts[new]])
    return grids
