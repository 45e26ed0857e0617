"""Decides which nodes are computed together, and which results reach memory.

Fusion has three steps. `_grow` lets each node join the group of its latest producer. `_Merger`
unites groups that walk over the same tensors. `_inline` moves a group that is read only once into
its reader.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from kernweave.contract.symbolic import nesting, product
from kernweave.fusion.groups import MAX_NODES, Group, Stop, is_free, starts_a_group
from kernweave.ir.dtypes import INT8, INT16, UINT8
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import MAX_NESTING, base_of, view_chain, view_nesting
from kernweave.ir.ops.windows import is_stencil
from kernweave.ir.registry import op_of

# How many groups back a partner is looked for. It bounds compile time, and tensors' lifetimes.
_REACH = 48
_MOST_WIDENING_STEPS = 3  # from codes to values: less the zero point, to a float, times the scale


def _grow(graph: Graph) -> list[Group]:
    """Lets each node join the group of its latest producer. That can never make a cycle."""
    position: dict[Group, int] = {}
    home: dict[Node, Group] = {}
    for node in graph.nodes:
        if node.static or node.op == "input" or is_free(node):
            continue
        producers = {base: home[base] for base in map(base_of, node.inputs) if base in home}
        group = latest = max(producers.values(), key=position.__getitem__, default=None)
        stop = None if latest is None else latest.admit(node)
        if group is None or stop:
            group = Group.starting_with(node)
            position[group] = len(position)
        home[node] = group
        for base, producer in producers.items():
            why = stop if producer is latest else starts_a_group(node) or Stop.LATER_PRODUCER
            if why:
                group.not_joined[node, base] = why
    return list(position)


def _united(first: Group, second: Group) -> Group | Stop:
    """Returns one group with the members of both, or the reason why there is none."""
    if first.anchor or second.anchor:
        return Stop.ANCHORED
    if product(first.domain) != product(second.domain):
        return Stop.OTHER_SIZE
    if len(first) + len(second) > MAX_NODES:
        return Stop.TOO_MANY_NODES
    nodes = sorted([*first.members, *second.members], key=lambda node: node.serial)
    stops = []
    for domain in dict.fromkeys([first.domain, second.domain]):
        group = Group(domain)
        stop = next(filter(None, map(group.admit, nodes)), None)
        if stop is None:
            group.inherit_stops(first)
            group.inherit_stops(second)
            return group
        stops.append(stop)
    return stops[0]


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
        """Unites a group with an earlier one, and returns the place of the result, if any."""
        group = self.groups[place]
        read, size = self._read[group], product(group.domain)
        needed: list[Group] = []  # the groups passed so far that this one depends on
        needed_reads: set[Node] = set()
        for earlier in range(place - 1, max(place - _REACH, 0) - 1, -1):
            other = self.groups[earlier]
            direct = not read.isdisjoint(other.members)
            indirect = not needed_reads.isdisjoint(other.members)
            shares = direct or any(x.size == size for x in read & self._read[other])
            if shares:
                united = Stop.KERNEL_BETWEEN if indirect else _united(other, group)
                if isinstance(united, Group):
                    self._read[united] = (read | self._read[other]) - set(united.members)
                    rest = [x for x in self.groups[earlier + 1 : place] if x not in needed]
                    self.groups[earlier : place + 1] = [*reversed(needed), united, *rest]
                    return earlier + len(needed)
                if direct:
                    group.not_united |= dict.fromkeys(read.intersection(other.members), united)
            if direct or indirect:
                needed.append(other)
                needed_reads |= self._read[other]
        return None


def _widened_from(node: Node) -> list[Node]:
    """Returns the node and the ever narrower codes from which it is made by a few cheap steps."""
    chain = [node]
    while len(chain) <= _MOST_WIDENING_STEPS and chain[-1].op in ("cast", "centre", "mul"):
        source, *others = chain[-1].inputs
        if source.dtype.itemsize > chain[-1].dtype.itemsize or not all(x.static for x in others):
            break
        chain.append(source)
    while chain and chain[-1].dtype not in (INT8, UINT8, INT16):
        chain.pop()
    return chain


def _widen_on_demand(groups: list[Group]) -> None:
    """Lets each kernel dequantise for itself, so that a quantised tensor is stored as its codes."""
    home = {node: group for group in groups for node in group.members}
    reads = [(group, node, base_of(x)) for group in groups for node, x in group.reads()]
    addressed = {x for _, node, x in reads if not _may_compute_operands(node)}
    for group, _, x in reads:
        if x in addressed or x not in home or len(group) + _MOST_WIDENING_STEPS > MAX_NODES:
            continue
        chain = list(takewhile(lambda y: home.get(y, home[x]) is home[x], _widened_from(x)))  # noqa: B023
        # Codes that are in memory anyway serve as well as the narrowest.
        stored = next((n for n, y in enumerate(chain) if y in addressed), len(chain) - 1)
        if chain and chain[stored].dtype.itemsize < x.dtype.itemsize:
            group.inlined |= dict.fromkeys(reversed(chain[:stored]))


def _may_compute_operands(node: Node) -> bool:
    """Tells whether a kernel asks for the node's operands by element, and not by address."""
    by_element = ("to_tiles", "conv_planes", "pool_planes")
    return op_of(node).reads_once or is_stencil(node) or node.op in by_element


def _read_once(consumer: Node, operand: Node) -> bool:
    """Tells whether the consumer asks for each element of the operand's base at most once."""
    repeats = any(view.op in ("broadcast", "stretch") for view in view_chain(operand)[1])
    is_padded = "margin" in consumer.attrs  # Only the edges are read again.
    return not repeats and (op_of(consumer).reads_once or is_padded)


def _stays(group: Group, uses: list[tuple[Group, Node, Node]]) -> Stop | None:
    """Returns the reason why a group with these readers cannot be computed on demand, if any."""
    if group.anchor or group.axes:
        return Stop.NOT_ELEMENTWISE
    if any(x.op == "copy" for x in group.stored):
        return Stop.NEEDED_IN_MEMORY
    if len(uses) != 1:
        return Stop.SEVERAL_READERS
    consumer, node, operand = uses[0]
    if not _read_once(node, operand):
        return Stop.READ_REPEATEDLY
    return Stop.TOO_MANY_NODES if len(consumer) + len(group) > MAX_NODES else None


def _inline(graph: Graph, groups: list[Group]) -> list[Group]:
    """Settles what each group stores. A group that one consumer reads, once, moves into it."""
    outside: dict[Node, list[tuple[Group, Node, Node]]] = defaultdict(list)
    for group in groups:
        for node, operand in group.reads():
            outside[base_of(operand)].append((group, node, operand))
    kept = []
    inlined_nesting: dict[Group, int] = defaultdict(int)
    for group in groups:
        group.stored = [x for x in group.members if outside[x] or None in graph.users[x]]
        if not group.stored:  # All its readers widen the codes for themselves.
            continue
        uses = [use for node in group.stored for use in outside[node]]
        group.not_inlined = _stays(group, uses)
        if group.not_inlined is None:
            consumer, _, operand = uses[0]
            group_nesting = nesting(i for index in group.members.values() for i in index)
            depth = view_nesting(operand) + group_nesting + inlined_nesting[group]
            if depth <= MAX_NESTING:
                inlined_nesting[consumer] = max(inlined_nesting[consumer], depth)
                consumer.inlined |= dict.fromkeys(group.nodes)
                consumer.inherit_stops(group)
                continue
            group.not_inlined = Stop.TOO_DEEP
        kept.append(group)
    return kept


def fuse(graph: Graph) -> list[Group]:
    """Returns the groups, in an order in which they can run."""
    merger = _Merger()
    for group in _grow(graph):
        merger.add(group)
    _widen_on_demand(merger.groups)
    return _inline(graph, merger.groups)


class Refusals(NamedTuple):
    joining: Stop  # why the reader is not a member of the producer's group
    uniting: Stop  # why the two groups are not one
    inlining: Stop  # why the producer's group is not computed where it is read


def why_apart(producer: Group, tensor: Node, consumer: Group, reader: Node) -> Refusals | None:
    """Returns what each of the three steps last said about a tensor that passes through memory.

    The result is None if the reader was added after fusion.
    """
    joining = consumer.not_joined.get((reader, tensor))
    if joining is None or producer.not_inlined is None:
        return None
    uniting = consumer.not_united.get(tensor, Stop.OUT_OF_REACH)
    return Refusals(joining, uniting, producer.not_inlined)
