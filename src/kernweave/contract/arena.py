"""The offsets in an arena, as formulas that the planner writes and a call evaluates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from kernweave.contract.symbolic import Dim, evaluate

# A level is an offset: the greatest of several `earlier level + size`. Level 0 is the start.
Level: TypeAlias = Sequence[tuple[int, Dim]]


def level_offsets(levels: Iterable[Level], sizes: Mapping[str, int]) -> list[int]:
    """Returns each level's offset, for these values of the symbols."""
    offsets: list[int] = []
    for level in levels:
        ends = (offsets[below] + evaluate(size, sizes.__getitem__) for below, size in level)
        offsets.append(max(ends, default=0))
    return offsets
