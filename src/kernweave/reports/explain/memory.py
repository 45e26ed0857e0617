"""Describes an arena's blocks, at the sizes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernweave.contract.symbolic import evaluate
from kernweave.plan.arena import Arena, lower_bound
from kernweave.reports.explain.report import Block, Memory


def describe_memory(
    arena: Arena,
    names: Sequence[str],
    sizes: Mapping[str, int],
    constant_bytes: int,
    limit_bytes: int | None = None,
) -> Memory:
    offsets, top = arena.offsets(sizes)
    blocks = [
        Block(name, offset, evaluate(block.size, sizes.__getitem__), block.first, block.last)
        for name, offset, block in zip(names, offsets, arena.blocks, strict=True)
    ]
    return Memory(top, lower_bound(arena.blocks, sizes), constant_bytes, blocks, limit_bytes)
