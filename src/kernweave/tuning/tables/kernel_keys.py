"""A table's keys for a fused kernel from any frontend, in the form that AKG gives its own."""

from __future__ import annotations

from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.tuning.tables.keys import Keys, compute_key, run_key


def _op_name(node: Node) -> str:
    return f"reduce_{node.attrs['kind']}" if node.op == "reduce" else node.op


def _shape(node: Node) -> str:
    return "_".join(str(size) if isinstance(size, int) else "?" for size in node.shape)


def kernel_keys(group: Group) -> Keys:
    nodes = group.nodes
    operands = {node: [base_of(x) for x in node.inputs] for node in nodes}
    inputs = list(dict.fromkeys(x for xs in operands.values() for x in xs if not group.computes(x)))
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}
    ops = [
        (_op_name(node), [numbers[node] - numbers[x] for x in operands[node] if x in numbers], "")
        for node in nodes
    ]
    ports = [*inputs, *group.stored]
    return Keys(
        compute_key(len(inputs), ops, [numbers[node] for node in group.stored]),
        run_key([_shape(node) for node in ports]),
        run_key([node.dtype.name for node in ports]),
    )
