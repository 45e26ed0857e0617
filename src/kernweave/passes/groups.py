"""A group: the nodes that one kernel computes, and the rule for joining one.

A group has one iteration domain. Each member is tied to it by an index, and may join only if all
it reads from the group lies at the very point being computed. Views belong to no group: they fold
into the addresses of loads, or into the indices of members and so into stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from kernweave.ir.elementwise import ELEMENTWISE
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of, follow_forward, generic_index, reshape_index, resolve
from kernweave.ir.ops import STRUCTURED, VIEWS
from kernweave.symbolic import Shape, estimate, nesting, product, ravel

# Bounds the size of one kernel's code, and so keeps compile time linear in the graph.
MAX_NODES = 64
# Bounds the size of one address, which a chain of reshapes and transposes makes exponential.
MAX_NESTING = 4
# A reduction is worth sharing among threads from this length and this many elements in all.
_LONG, _LARGE = 1 << 11, 1 << 16
_ENOUGH_ROWS = 16


def is_free(node: Node) -> bool:
    """Whether any kernel can produce the node's elements without reading memory."""
    if node.static:
        return node.op == "broadcast" or node.size == 1
    return node.op in VIEWS or node.op in ("iota", "sizes")


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass(eq=False)
class Group:
    domain: Shape
    anchor: Node | None = None  # a structured op; the other members are then its epilogue
    axes: tuple[int, ...] = ()  # the axes of the domain that its reductions run over
    members: dict[Node, Shape] = field(default_factory=dict)  # each one's index, producers first
    # The number of reductions, one after another, that each member waits for.
    stage: dict[Node, int] = field(default_factory=dict)
    per_row: set[Node] = field(default_factory=set)  # members that do not vary along `axes`
    inlined: set[Node] = field(default_factory=set)  # computed on demand, at any index
    stored: list[Node] = field(default_factory=list)

    @staticmethod
    def starting_with(node: Node) -> Group:
        members = {node: generic_index(node.shape)}
        if node.op == "overlay":  # only its new elements are visited
            domain = node.inputs[0].shape
            index = zip(generic_index(domain), node.attrs["starts"], strict=True)
            return Group(domain, None, (), {node: tuple(i + at for i, at in index)}, {node: 0})
        if node.op == "reduce":
            return Group(node.inputs[0].shape, None, node.attrs["axes"], members, {node: 1}, {node})
        return Group(node.shape, node if node.op in STRUCTURED else None, (), members, {node: 0})

    def __len__(self) -> int:
        return len(self.members) + len(self.inlined)

    def computes(self, node: Node) -> bool:
        return node in self.members or node in self.inlined or is_free(node)

    def reads(self) -> Iterator[tuple[Node, Node]]:
        """Each use of a tensor from outside: the node, and its operand, which may be a view."""
        for node in (*self.members, *self.inlined):
            yield from ((node, x) for x in node.inputs if not self.computes(base_of(x)))

    def pass_of(self, member: Node) -> int:
        """The walk over the domain, counted from 0, in which a member reads its operands."""
        return self.stage[member] - (member.op == "reduce")

    @property
    def passes(self) -> int:
        walking = (x for x in self.members if x.op == "reduce" or x not in self.per_row)
        return max(map(self.pass_of, walking)) + 1

    def _has_long_rows(self) -> bool:
        """Whether rows have to be split to keep threads busy. Their results then come too late
        for a second pass."""
        length = estimate(product(self.domain[axis] for axis in self.axes))
        rows = estimate(product(self.domain)) // max(length, 1)
        across = any(size != 1 for size in self.domain[self.axes[-1] + 1 :])
        return length >= _LONG and length * rows >= _LARGE and (rows < _ENOUGH_ROWS or across)

    def _reads_in_place(self, node: Node, index: Shape) -> bool:
        for operand in node.inputs:
            base, where = resolve(operand, index)
            own = self.members.get(base)
            if own is not None and ravel(own, base.shape) != ravel(where, base.shape):
                return False
        return True

    def _places(self, node: Node) -> Iterator[tuple[Shape, bool]]:
        """The indices that an element-wise node could have, and whether it would be per row."""
        inside = [x for x in node.inputs if base_of(x) in self.members]
        for x in inside:
            index, per_row = follow_forward(x, self.members[base_of(x)]), base_of(x) in self.per_row
            mixed = per_row and any(base_of(other) not in self.per_row for other in inside)
            if index is not None and not mixed and nesting(index) <= MAX_NESTING:
                yield index, per_row
        if _without_ones(node.shape) == _without_ones(self.domain):
            yield reshape_index(generic_index(self.domain), self.domain, node.shape), False

    def join(self, node: Node) -> bool:
        """Make the node a member, if it can be one."""
        if len(self) >= MAX_NODES:
            return False
        stage = max((self.stage.get(base_of(x), 0) for x in node.inputs), default=0)
        too_late = stage > 0 and self._has_long_rows()
        if node.op == "reduce":
            fits = node.inputs[0].shape == self.domain and self.axes in ((), node.attrs["axes"])
            if self.anchor or too_late or not fits:
                return False
            if not self._reads_in_place(node, generic_index(self.domain)):
                return False
            self.axes = node.attrs["axes"]
            self.members[node], self.stage[node] = generic_index(node.shape), stage + 1
            self.per_row.add(node)
            return True
        for index, per_row in self._places(node) if node.op in ELEMENTWISE else ():
            if (per_row or not too_late) and self._reads_in_place(node, index):
                self.members[node], self.stage[node] = index, stage
                self.per_row.update([node] * per_row)
                return True
        return False
