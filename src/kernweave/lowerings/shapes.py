"""Axis numbers that may count from the end, flattening, and repetition along axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kernweave.contract.symbolic import Dim
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.support.errors import check


def flat(b: Builder, x: Node) -> Node:
    return b.reshape(x, (x.size,))


def axis_in(axis: int, rank: int) -> int:
    """Checks an axis that may be negative, and returns it counted from the start."""
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    """Applies `axis_in` to each axis, and checks that none appears twice."""
    result = [axis_in(axis, rank) for axis in axes]
    check(len(set(result)) == len(result), f"the axes {result} name one twice")
    return result


def repeat(b: Builder, x: Node, repeats: Sequence[Dim]) -> Node:
    """Repeats the whole tensor along each axis, as `np.tile` does."""
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = b.broadcast(spaced, [n for pair in pairs for n in pair])
    return b.reshape(repeated, [times * size for times, size in pairs])
