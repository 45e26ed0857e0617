"""General fusion: which nodes are computed together, and which reach memory."""

from __future__ import annotations

from collections import defaultdict

from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import base_of, view_chain, view_nesting
from kernweave.ir.ops import STRUCTURED
from kernweave.passes.groups import MAX_NESTING, MAX_NODES, Group, is_free
from kernweave.symbolic import nesting, product

# How many groups back a partner is looked for. It bounds compile time, and tensors' lifetimes.
_REACH = 48


def _grow(graph: Graph) -> list[Group]:
    """Each node joins the group of its latest producer, which can never make a cycle."""
    position: dict[Group, int] = {}
    home: dict[Node, Group] = {}
    for node in graph.nodes:
        if node.static or node.op == "input" or is_free(node):
            continue
        producers = [home[base] for base in map(base_of, node.inputs) if base in home]
        group = max(producers, key=position.__getitem__, default=None)
        if group is None or not group.join(node):
            group = Group.starting_with(node)
            position[group] = len(position)
        home[node] = group
    return list(position)


def _united(first: Group, second: Group) -> Group | None:
    if first.anchor or second.anchor or len(first) + len(second) > MAX_NODES:
        return None
    if product(first.domain) != product(second.domain):
        return None
    nodes = sorted([*first.members, *second.members], key=lambda node: node.serial)
    for domain in dict.fromkeys([first.domain, second.domain]):
        group = Group(domain)
        if all(map(group.join, nodes)):
            return group
    return None


class _Merger:
    """Unites groups that walk over the same tensors, so that they make one pass over memory."""

    def __init__(self) -> None:
        self.groups: list[Group] = []  # in an order in which they can run
        self._read: dict[Group, set[Node]] = {}

    def add(self, group: Group) -> None:
        self._read[group] = {base_of(operand) for _, operand in group.reads()}
        self.groups.append(group)
        place: int | None = len(self.groups) - 1
        while place is not None:
            place = self._merge_backward(place)

    def _merge_backward(self, place: int) -> int | None:
        """Unite a group with an earlier one. Returns the place of the result, if there is one."""
        group = self.groups[place]
        read, size = self._read[group], product(group.domain)
        needed: list[Group] = []  # the groups passed so far that this one depends on
        needed_reads: set[Node] = set()
        for earlier in range(place - 1, max(place - _REACH, 0) - 1, -1):
            other = self.groups[earlier]
            direct = not read.isdisjoint(other.members)
            indirect = not needed_reads.isdisjoint(other.members)
            shares = direct or any(x.size == size for x in read & self._read[other])
            if shares and not indirect and (united := _united(other, group)):
                self._read[united] = (read | self._read[other]) - set(united.members)
                rest = [x for x in self.groups[earlier + 1 : place] if x not in needed]
                self.groups[earlier : place + 1] = [*reversed(needed), united, *rest]
                return earlier + len(needed)
            if direct or indirect:
                needed.append(other)
                needed_reads |= self._read[other]
        return None


def _read_once(consumer: Node, operand: Node) -> bool:
    """Whether the consumer asks for each element of the operand's base at most once."""
    repeats = any(view.op == "broadcast" for view in view_chain(operand)[1])
    return not repeats and consumer.op not in STRUCTURED | {"gather", "hadamard"}


def _inline(graph: Graph, groups: list[Group]) -> list[Group]:
    """Settle what each group stores. One that a single consumer reads, once, moves there."""
    outside: dict[Node, list[tuple[Group, Node, Node]]] = defaultdict(list)
    for group in groups:
        for node, operand in group.reads():
            outside[base_of(operand)].append((group, node, operand))
    kept = []
    inlined_nesting: dict[Group, int] = defaultdict(int)
    for group in groups:
        group.stored = [x for x in group.members if outside[x] or None in graph.users[x]]
        uses = [use for node in group.stored for use in outside[node]]
        has_home = any(x.op in ("copy", "overlay") for x in group.stored)
        plain = not (group.anchor or group.axes or has_home)
        if plain and len(uses) == 1 and _read_once(*uses[0][1:]):
            consumer, _, operand = uses[0]
            own = nesting(i for index in group.members.values() for i in index)
            deep = view_nesting(operand) + own + inlined_nesting[group]
            if len(consumer) + len(group) <= MAX_NODES and deep <= MAX_NESTING:
                inlined_nesting[consumer] = max(inlined_nesting[consumer], deep)
                consumer.inlined |= {*group.members, *group.inlined}
                continue
        kept.append(group)
    return kept


def fuse(graph: Graph) -> list[Group]:
    """The groups, in an order in which they can run."""
    merger = _Merger()
    for group in _grow(graph):
        merger.add(group)
    return _inline(graph, merger.groups)
