"""Plans the arena, the one piece of memory that holds a call's intermediate tensors.

Tensors that are never live at the same time share space. Their blocks are stacked using estimated
sizes, and only which block lies above which is kept. The plan is therefore valid for any real
sizes: a block starts where the highest block beneath it ends.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from kernweave.contract.arena import Level, level_offsets
from kernweave.contract.symbolic import Dim, estimate, evaluate

# Stacking costs the cube of the blocks that are live at once. Any more get places of their own.
_MOST_RIVALS = 384


@dataclass(frozen=True)
class Block:
    size: Dim
    first: int  # the steps in which it is live, inclusive
    last: int


@dataclass(frozen=True)
class Arena:
    """A plan of the arena. Its offsets are levels, which are formulas over the open sizes."""

    levels: list[Level]
    starts: list[int]  # each block's level
    top: int
    blocks: Sequence[Block]

    def offsets(self, sizes: Mapping[str, int]) -> tuple[list[int], int]:
        """Returns each block's offset and the arena's size, for these values of the symbols."""
        heights = level_offsets(self.levels, sizes)
        return [heights[level] for level in self.starts], heights[self.top]


def lower_bound(blocks: Sequence[Block], sizes: Mapping[str, int]) -> int:
    """Returns the most bytes that are live at one step. No plan can need less."""
    changes: dict[int, int] = defaultdict(int)
    for block in blocks:
        size = evaluate(block.size, sizes.__getitem__)
        changes[block.first] += size
        changes[block.last + 1] -= size
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def _stack(blocks: Sequence[Block]) -> tuple[list[int], list[set[int]]]:
    """Puts each block, largest first, in the lowest gap that fits it.

    Returns the offsets and each block's rivals, which are the blocks that are live when it is.
    """
    sizes = [max(estimate(block.size), 1) for block in blocks]
    offsets, rivals = [0] * len(blocks), [set[int]() for _ in blocks]
    live: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(blocks)), key=lambda n: -sizes[n]):
        for step in range(blocks[number].first, blocks[number].last + 1):
            rivals[number].update(live[step])
            live[step].append(number)
        for other in sorted(rivals[number], key=offsets.__getitem__):
            rivals[other].add(number)
            if offsets[other] < offsets[number] + sizes[number]:
                offsets[number] = max(offsets[number], offsets[other] + sizes[other])
    return offsets, rivals


def _shared_arena(blocks: Sequence[Block]) -> Arena:
    """Stacks the blocks, and turns their offsets into levels."""
    offsets, rivals = _stack(blocks)
    numbers: dict[Level, int] = {(): 0}
    starts = [0] * len(blocks)

    def level_above(beneath: set[int]) -> int:
        ends: dict[tuple[int, Dim], None] = {}
        covered: set[int] = set()
        for other in sorted(beneath, key=lambda n: (-offsets[n], n)):
            if other not in covered:
                ends[starts[other], blocks[other].size] = None
                covered |= {n for n in rivals[other] if offsets[n] < offsets[other]}
        return numbers.setdefault(tuple(ends), len(numbers))

    for number in sorted(range(len(blocks)), key=offsets.__getitem__):
        starts[number] = level_above({n for n in rivals[number] if offsets[n] < offsets[number]})
    top = level_above(set(range(len(blocks))))
    return Arena(list(numbers), starts, top, blocks)


def _crowded_out(blocks: Sequence[Block]) -> set[int]:
    """Picks blocks to leave out of the stacking: the longest-lived, wherever too many are live."""
    live: list[tuple[int, int]] = []  # sorted by their last steps
    out = set()
    for number in sorted(range(len(blocks)), key=lambda n: blocks[n].first):
        del live[: bisect_left(live, (blocks[number].first, 0))]
        insort(live, (blocks[number].last, number))
        if len(live) > _MOST_RIVALS:
            out.add(live.pop()[1])
    return out


def plan_arena(blocks: Sequence[Block]) -> Arena:
    apart = _crowded_out(blocks)
    sharing = [number for number in range(len(blocks)) if number not in apart]
    shared = _shared_arena([blocks[number] for number in sharing])
    levels, starts, top = shared.levels, dict(zip(sharing, shared.starts, strict=True)), shared.top
    for number in sorted(apart):
        levels.append(((top, blocks[number].size),))
        starts[number], top = top, len(levels) - 1
    return Arena(levels, [starts[number] for number in range(len(blocks))], top, blocks)
