"""Splits a large pool into one pool for each axis, which visits far fewer taps."""

from __future__ import annotations

import math
from typing import TypeVar

from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.graph import Graph, Node
from kernweave.ir.ops.windows import Window

T = TypeVar("T")

_PASS_TAPS = 7  # One more pass over a tensor costs about as much as so many taps.
_FAR = 4  # Channels first, a wider stride along the rows is costly, so it should meet few rows.


def _along(window: Window, axis: int) -> Window:
    def only(values: tuple[T, ...], others: int) -> tuple[T | int, ...]:
        return tuple(value if n == axis else others for n, value in enumerate(values))

    sizes, dilations, strides = (only(values, 1) for values in window.numbers)
    return Window(sizes, strides, dilations, only(window.before, 0), only(window.after, 0))


def _gains_from_splitting(node: Node) -> bool:
    if node.op != "pool" or node.static:
        return False
    sizes, _, strides = node.attrs["window"].numbers
    if len(sizes) == 1 or 1 in sizes:
        return False
    split = sum((size + _PASS_TAPS) * math.prod(strides[n + 1 :]) for n, size in enumerate(sizes))
    is_far = strides[-1] > _FAR and node.shape[-2] != 1
    return bool(split < math.prod(sizes) or is_far)


def separate_pools(graph: Graph) -> Graph:
    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if not _gains_from_splitting(node):
            return None
        x = new[node.inputs[0]]
        for axis in range(node.rank - 2):
            x = b.emit(
                "pool", x, kind=node.attrs["kind"], window=_along(node.attrs["window"], axis)
            )
        return x

    return rewrite(graph, rule) if any(map(_gains_from_splitting, graph.nodes)) else graph
