"""Decides where the new value of an updated input goes: over the old one, wherever that is safe."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import ravel
from kernweave.fusion.groups import Group
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import base_of, generic_index, resolve
from kernweave.ir.registry import is_elementwise, op_of


def _overwrites_only_what_is_done(group: Group, old: Node, new: Node) -> bool:
    """Tells whether the group reads each old element only at the point that replaces it."""
    place = ravel(group.members[new], new.shape)
    for node, operand in group.reads():
        if base_of(operand) is not old:
            continue
        pointwise = node in group.members and (is_elementwise(node) or node.op == "reduce")
        # A later pass computes its operands afresh, and would find the new values.
        if not pointwise or new in group.per_row or group.pass_of(new) < group.passes - 1:
            return False
        index = generic_index(group.domain) if node.op == "reduce" else group.members[node]
        if ravel(resolve(operand, index)[1], old.shape) != place:
            return False
    return True


def place_updates(graph: Graph, groups: Sequence[Group]) -> tuple[dict[Node, Node], list[Group]]:
    """Returns the input that each new value is stored in, and the copies that must end the call."""
    homes: dict[Node, Node] = {}
    copies: list[Group] = []
    for name, new in graph.updates.items():
        old = graph.inputs[name]
        if op_of(new).writes_in_place:
            homes[new] = old
            continue
        producer, *later = groups[
            next(n for n, group in enumerate(groups) if new in group.members) :
        ]
        read_later = any(base_of(x) is old for group in later for _, x in group.reads())
        # A call that fails on a bad index must leave the caller's arrays as they were.
        to_come = (x for group in (producer, *later) for x in (*group.members, *group.inlined))
        may_fail = any(op_of(x).checks_indices for x in to_come)
        if read_later or may_fail or not _overwrites_only_what_is_done(producer, old, new):
            builder = Builder()
            builder.origins = new.origins
            new = builder.emit("copy", new)
            copies.append(Group.starting_with(new))
            copies[-1].stored.append(new)
        homes[new] = old
    return homes, copies
