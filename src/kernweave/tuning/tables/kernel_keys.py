"""A table's keys for a fused kernel or a layer, in the form that AKG gives its own."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.tuning.tables.keys import Keys, compute_key, run_key


def _op_name(node: Node) -> str:
    return f"reduce_{node.attrs['kind']}" if node.op == "reduce" else node.op


def _shape(node: Node) -> str:
    return "_".join(str(size) if isinstance(size, int) else "?" for size in node.shape)


def _keys(compute: str, ports: Sequence[Node]) -> Keys:
    shapes, dtypes = [_shape(x) for x in ports], [x.dtype.name for x in ports]
    return Keys(compute, run_key(shapes), run_key(dtypes))


def kernel_keys(group: Group) -> Keys:
    nodes = group.nodes
    operands = {node: [base_of(x) for x in node.inputs] for node in nodes}
    inputs = list(dict.fromkeys(x for xs in operands.values() for x in xs if not group.computes(x)))
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}
    ops = [
        (_op_name(node), [numbers[node] - numbers[x] for x in operands[node] if x in numbers], "")
        for node in nodes
    ]
    compute = compute_key(len(inputs), ops, [numbers[node] for node in group.stored])
    return _keys(compute, [*inputs, *group.stored])


def layer_keys(node: Node) -> Keys:
    """Returns the keys for the choices that passes make about a node."""
    count = len(node.inputs)
    compute = compute_key(count, [(_op_name(node), range(1, count + 1), "")], [count])
    return _keys(compute, [*node.inputs, node])
