"""Keeps a transposition out of the epilogue of a layer that does little work for each result.

Such an epilogue would store its vectors one lane at a time, often into rows that collide in the
cache. A kernel of its own transposes whole squares in registers instead.
"""

from __future__ import annotations

from kernweave.contract.symbolic import coefficient, estimate, ravel
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import (
    base_of,
    element_steps,
    follow_forward,
    generic_index,
    index_symbols,
)
from kernweave.ir.registry import is_elementwise, is_view, op_of

_DEEP = 1024  # With so many terms in each result, the stores hide behind the multiplications.
_SMALL = 1 << 14  # So few elements do not repay another kernel.


def _is_shallow(node: Node) -> bool:
    if op_of(node).is_product:
        return estimate(node.inputs[1].shape[-2]) < _DEEP
    return node.op in ("pool", "from_tiles", "conv_planes", "pool_planes")


def _scatters(view: Node) -> bool:
    """Tells whether the view parts the neighbours along its base's last axis."""
    base = base_of(view)
    if not is_view(view) or estimate(base.size) < _SMALL or base.shape[-1] == 1:
        return False
    index = follow_forward(view, generic_index(base.shape))
    along = index_symbols(base.shape)[-1]
    if index is None:
        return False
    offset = ravel(index, view.shape)
    return coefficient(offset, along) != 1 and element_steps(view)[-1] != 1


def keep_transposes_apart(graph: Graph) -> Graph:
    """Marks as `apart` the element-wise nodes that would make an epilogue scatter its stores."""
    in_epilogue, apart = set[Node](), set[Node]()
    for node in graph.nodes:
        fused = [x for x in node.inputs if is_elementwise(node) and base_of(x) in in_epilogue]
        if any(map(_scatters, fused)):
            apart.add(node)
        elif fused or (not node.static and _is_shallow(node)):
            in_epilogue.add(node)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in apart:
            return None
        return b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs | {"apart": 1})

    return rewrite(graph, rule) if apart else graph
