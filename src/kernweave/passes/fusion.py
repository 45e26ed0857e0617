"""General fusion: which nodes are computed together, and which reach memory.

A group has one iteration domain. Each member is tied to it by an index, and may join only if all
it reads from the group lies at the very point being computed. Views belong to no group: they fold
into the addresses of loads, or into the indices of members and so into stores.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from kernweave.ir.elementwise import ELEMENTWISE
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import (
    base_of,
    follow_forward,
    generic_index,
    resolve,
    view_chain,
    view_nesting,
)
from kernweave.ir.ops import STRUCTURED, VIEWS
from kernweave.symbolic import Shape, nesting, ravel

# Bounds the size of one kernel's code, and so keeps compile time linear in the graph.
MAX_NODES = 48
# Bounds the size of one address, which a chain of reshapes and transposes makes exponential.
MAX_NESTING = 4


@dataclass(eq=False)
class Group:
    """One kernel's share of the graph."""

    domain: Shape
    anchor: Node | None = None  # a structured op; the other members are then its epilogue
    axes: tuple[int, ...] = ()  # the axes of the domain that its reductions run over
    members: dict[Node, Shape] = field(default_factory=dict)  # each one's index, producers first
    per_row: set[Node] = field(default_factory=set)  # members that do not vary along `axes`
    inlined: set[Node] = field(default_factory=set)  # computed on demand, at any index
    stored: list[Node] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.members) + len(self.inlined)

    def computes(self, node: Node) -> bool:
        return node in self.members or node in self.inlined or is_free(node)


def is_free(node: Node) -> bool:
    """Whether any kernel can produce the node's elements without reading memory."""
    if node.static:
        return node.op == "broadcast" or node.size == 1
    return node.op in VIEWS or node.op in ("iota", "sizes")


def _reads_in_place(group: Group, node: Node, index: Shape) -> bool:
    for operand in node.inputs:
        base, where = resolve(operand, index)
        own = group.members.get(base)
        if own is not None and ravel(own, base.shape) != ravel(where, base.shape):
            return False
    return True


def _join(group: Group, node: Node) -> bool:
    whole = generic_index(group.domain)
    if len(group) >= MAX_NODES:
        return False
    if node.op == "reduce":
        fits = node.inputs[0].shape == group.domain and group.axes in ((), node.attrs["axes"])
        if group.anchor or not fits or not _reads_in_place(group, node, whole):
            return False
        group.axes = node.attrs["axes"]
        group.members[node] = generic_index(node.shape)
        group.per_row.add(node)
        return True
    if node.op not in ELEMENTWISE:
        return False
    inside = [x for x in node.inputs if base_of(x) in group.members]
    candidates = [
        (follow_forward(x, group.members[base_of(x)]), base_of(x) in group.per_row) for x in inside
    ]
    if node.shape == group.domain:
        candidates.append((whole, False))
    for index, per_row in candidates:
        mixed = per_row and any(base_of(x) not in group.per_row for x in inside)
        if index is None or mixed or nesting(index) > MAX_NESTING:
            continue
        if _reads_in_place(group, node, index):
            group.members[node] = index
            group.per_row.update([node] * per_row)
            return True
    return False


def _start(node: Node) -> Group:
    members = {node: generic_index(node.shape)}
    if node.op == "reduce":
        return Group(node.inputs[0].shape, None, node.attrs["axes"], members, {node})
    return Group(node.shape, node if node.op in STRUCTURED else None, members=members)


def _read_once(consumer: Node, operand: Node) -> bool:
    """Whether the consumer asks for each element of the operand's base at most once."""
    repeats = any(view.op == "broadcast" for view in view_chain(operand)[1])
    return not repeats and consumer.op not in STRUCTURED and consumer.op != "gather"


def fuse(graph: Graph) -> list[Group]:
    """The groups, in an order in which they can run."""
    position: dict[Group, int] = {}
    home: dict[Node, Group] = {}
    reads: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
    for node in graph.nodes:
        if node.static or node.op == "input" or is_free(node):
            continue
        for operand in node.inputs:
            reads[base_of(operand)].append((node, operand))
        producers = [home[base] for base in map(base_of, node.inputs) if base in home]
        # Joining the latest producer can never make a cycle.
        group = max(producers, key=position.__getitem__, default=None)
        if group is None or not _join(group, node):
            group = _start(node)
            position[group] = len(position)
        home[node] = group

    groups = []
    inlined_nesting: dict[Group, int] = defaultdict(int)
    for group in position:
        outside = {x: [r for r in reads[x] if home[r[0]] is not group] for x in group.members}
        group.stored = [x for x in group.members if outside[x] or None in graph.users[x]]
        uses = [use for node in group.stored for use in outside[node]]
        plain = not group.anchor and not group.axes and all(x.op != "copy" for x in group.stored)
        if plain and len(uses) == 1 and _read_once(*uses[0]):
            consumer = home[uses[0][0]]
            own = nesting(i for index in group.members.values() for i in index)
            deep = view_nesting(uses[0][1]) + own + inlined_nesting[group]
            if len(consumer) + len(group) <= MAX_NODES and deep <= MAX_NESTING:
                inlined_nesting[consumer] = max(inlined_nesting[consumer], deep)
                consumer.inlined |= {*group.members, *group.inlined}
                continue
        groups.append(group)
    return groups
