"""Lets the many slices of one tensor share a kernel, such as those of a long Split.

A slice's start is written into the code that reads it, so each slice would need a kernel of its
own. A gather loads its indices from memory.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from kernweave.contract.symbolic import product
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.graph import INT64, Graph, Node
from kernweave.ir.op import Kind
from kernweave.ir.registry import is_view, op_of

_MANY = 64  # slices of one tensor along one axis
_LONGEST_GATHERED = 64  # neighbouring elements that may be read one by one


def _cut_axis(node: Node) -> int | None:
    """Returns the axis of a slice that takes a fixed run of one axis, and all of the others."""
    if node.op != "slice" or node.static or set(node.attrs["steps"]) != {1}:
        return None
    (x,), starts = node.inputs, node.attrs["starts"]
    axes = [a for a in range(x.rank) if (starts[a], node.shape[a]) != (0, x.shape[a])]
    if len(axes) != 1 or node.size == 0:
        return None
    (axis,) = axes
    numbers = starts[axis], node.shape[axis], x.shape[axis]
    return axis if all(isinstance(n, int) for n in numbers) else None


def _is_read_in_one_pass(graph: Graph, node: Node) -> bool:
    """Tells whether a gather in the node's place would cost no copy."""
    user, *others = graph.users[node]
    if others or user is None:
        return not others
    if is_view(user):
        return user.op in ("reshape", "transpose") and _is_read_in_one_pass(graph, user)
    return op_of(user).kind is Kind.ELEMENTWISE


def _gathered(b: Builder, x: Node, axis: int, start: int, size: int) -> Node | None:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if start % size == 0 and x.shape[axis] % size == 0:
        pieces = b.reshape(x, (*before, x.shape[axis] // size, size, *after))
        number = np.array(start // size, INT64).tobytes()
        index = b.emit("constant", data=number, dtype=INT64, shape=(), loaded=True)
        return b.emit("gather", pieces, index, axis=axis)
    if size > 1 and (size <= _LONGEST_GATHERED or product(after) != 1):
        return b.emit("gather", x, b.constant(np.arange(start, start + size), INT64), axis=axis)
    return None


def share_slices(graph: Graph) -> Graph:
    axes = {x: axis for x in graph.nodes if (axis := _cut_axis(x)) is not None}
    axes = {x: axis for x, axis in axes.items() if _is_read_in_one_pass(graph, x)}
    counts = Counter((x.inputs[0], axis) for x, axis in axes.items())

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if (axis := axes.get(node)) is None or counts[node.inputs[0], axis] < _MANY:
            return None
        start, size = node.attrs["starts"][axis], node.shape[axis]
        assert isinstance(size, int)
        return _gathered(b, new[node.inputs[0]], axis, start, size)

    return rewrite(graph, rule) if max(counts.values(), default=0) >= _MANY else graph
