"""Pads the rows of intermediate tensors, so that they do not collide in the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from kernweave.contract.symbolic import Shape, dense_strides
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.registry import is_view

# In float32 elements. Rows a multiple of the first apart compete for a few cache sets.
_CONFLICTING, _LINE = 128, 16


def choose_strides(graph: Graph, groups: Sequence[Group]) -> dict[Node, Shape]:
    """Adds a cache line to rows that would collide, if every reader keeps its access pattern."""
    views: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not is_view(node):
            for operand in node.inputs:
                if is_view(operand):
                    views[base_of(operand)].append(operand)
    chosen = {}
    for node in (node for group in groups for node in group.stored):
        row = node.shape[-1] if node.rank > 1 else None
        if node.dtype != FLOAT32 or None in graph.users[node] or not isinstance(row, int):
            continue
        if row % _CONFLICTING == 0 and row > _CONFLICTING and node.size != row:
            strides = dense_strides((*node.shape[:-1], row + _LINE))
            pairs = (
                pair
                for view in views[node]
                for pair in zip(element_steps(view), element_steps(view, strides), strict=True)
            )
            if all(type(a) is type(b) and (a == 1) == (b == 1) for a, b in pairs):
                chosen[node] = strides
    return chosen
