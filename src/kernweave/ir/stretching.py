"""Stretches open sizes of 1, for the operators that broadcast.

The builder itself broadcasts only a size that is the constant 1, and requires open sizes to be
equal. An operator that lets an open size of 1 grow passes its operands through here first. In a
conversion that does not stretch, they come back as they are.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import Dim, Shape, maximum, minimum
from kernweave.ir.broadcasting import may_stretch
from kernweave.ir.builder import Builder
from kernweave.ir.control import live_nodes
from kernweave.ir.graph import Graph, Node

_REASON = "unless it is 1"  # ends the reason of each requirement that is made here


def common_shape(b: Builder, *shapes: Shape) -> Shape:
    """Returns the shape that these broadcast to. `grown` checks that one of them does."""
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if b.broadcasting.stretches:
        return tuple(map(b.broadcasting.joint, columns))
    if any(may_stretch(m, n) for sizes in columns for m in sizes for n in sizes):
        b.broadcasting.assumed_equal = True
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def grown(b: Builder, shape: Shape, wanted: Sequence[Dim | None]) -> Shape:
    """Returns `shape` with each open size that may be 1 replaced by the wanted one.

    The two are aligned at their last axes, and None keeps an axis as it is. A size that is replaced
    is required to be 1 or the wanted size.
    """
    sizes = list(shape)
    for axis in range(-min(len(shape), len(wanted)), 0):
        have, want = shape[axis], wanted[axis]
        if want is None or not may_stretch(have, want):
            continue
        if b.broadcasting.stretches:
            # As an equation, this would make a frontend merge the axes that it mentions.
            gaps = (maximum(have - size, size - have) for size in (1, want))
            old, new = map(b.broadcasting.shown, (have, want))
            reason = f"on axis {axis}, cannot broadcast {old} to {new} {_REASON}"
            b.require(0, ">=", minimum(*gaps), reason)
            sizes[axis] = want
        else:
            b.broadcasting.assumed_equal = True
    return tuple(sizes)


def stretch_view(b: Builder, x: Node, shape: Shape) -> Node:
    """Stretches `x` to a shape. The caller has to see that each size is 1 or the new one."""
    if shape == x.shape:
        return x
    if x.op == "stretch":
        return stretch_view(b, x.inputs[0], shape)
    if x.op == "broadcast":  # The passes look for a broadcast as the outermost view.
        sizes = zip(x.inputs[0].shape, shape, strict=True)
        small = stretch_view(
            b, x.inputs[0], tuple(1 if have == 1 else want for have, want in sizes)
        )
        return b.broadcast(small, shape)
    return b.emit("stretch", x, shape=shape)


def stretched(b: Builder, x: Node, wanted: Sequence[Dim | None]) -> Node:
    """Returns a view of `x` in the shape that `grown` gives."""
    return stretch_view(b, x, grown(b, x.shape, wanted))


def stretched_together(b: Builder, operands: Sequence[Node], kept: int = 0) -> list[Node]:
    """Stretches operands to their common shape, on all axes but the last `kept`."""
    shape = common_shape(b, *(x.shape[: max(x.rank - kept, 0)] for x in operands))
    return [stretched(b, x, (*shape, *[None] * kept)) for x in operands]


def lets_sizes_stretch(graph: Graph) -> bool:
    """Tells whether a size of 1 may grow anywhere in a graph, or in its branches and loops."""
    inner = (x for node in live_nodes(graph)[0] for x in node.attrs.get("graphs", ()))
    is_here = any(rule.reason.endswith(_REASON) for rule in graph.requirements)
    return is_here or any(map(lets_sizes_stretch, inner))
