"""A group is the set of nodes that one kernel computes. This module has the rule for joining one.

A group loops over one shape, its domain. Each member has an index that says which of its elements
is computed at each point of the domain. A node may join only if it reads the group's results at the
very point being computed. An Add after a MatMul qualifies. A Softmax after it does not, because it
reads a whole row.

Views belong to no group. They fold into the addresses of loads, or into the indices of members and
so into the addresses of stores.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernweave.contract.symbolic import Dim, Shape, estimate, evaluate, nesting, product, ravel
from kernweave.ir.graph import Node
from kernweave.ir.indexing import (
    MAX_NESTING,
    base_of,
    follow_forward,
    generic_index,
    reshape_index,
    resolve,
)
from kernweave.ir.op import Kind
from kernweave.ir.registry import is_structured, op_of

# Bounds the size of one kernel's code, and so keeps compile time linear in the graph.
MAX_NODES = 64
# A reduction is worth sharing among threads from this length and this many elements in all.
_LONG, _LARGE = 1 << 11, 1 << 16
_ENOUGH_ROWS = 16


class Stop(enum.Enum):
    """Why a rule of fusion refused."""

    # A node does not join a group. These also keep two groups from uniting.
    STRUCTURED_OP = "A structured op, such as a matmul, starts a kernel of its own"
    MOVING_OP = "An op that moves elements about, such as a concat, starts a kernel of its own"
    LATER_PRODUCER = "The reader also needs a later kernel's result, and can join only that one"
    REDUCTION_IN_EPILOGUE = "An epilogue sees one element at a time, so it cannot reduce"
    SCATTERED_STORES = "An epilogue would have to store a transposed result one element at a time"
    AFTER_SCATTER = "No element of a scatter's result is final until all its updates are written"
    OTHER_AXES = "A reduction runs over other axes than the kernel's"
    OTHER_SHAPE = "An op walks over another shape than the kernel's"
    SLICE_OR_BROADCAST = "An op of another shape reads a slice or a broadcast of a result"
    OTHER_ELEMENTS = "An op needs other elements than the one being computed"
    LONG_ROWS = "The rows are split among threads, so their results come too late for a second pass"
    TOO_MANY_NODES = f"The kernel would hold more than {MAX_NODES} ops"
    TOO_DEEP = f"An address would nest more than {MAX_NESTING} divisions"
    # Two groups are not united.
    ANCHORED = "A kernel around a structured op takes in no other loop nest"
    OTHER_SIZE = "The two loop nests differ in size"
    KERNEL_BETWEEN = "A third kernel has to run between the two"
    OUT_OF_REACH = "The two kernels lie too far apart"
    # A group is not inlined where it is read.
    NOT_ELEMENTWISE = "A structured op or a reduction is never computed on demand"
    NEEDED_IN_MEMORY = "A result has to be in memory: an output or a laid-out operand"
    SEVERAL_READERS = "Its results have several readers, and each would compute them again"
    READ_REPEATEDLY = "The reader may ask for an element many times"


def is_free(node: Node) -> bool:
    """Tells whether any kernel can produce the node's elements without reading memory."""
    if node.static:
        return node.op == "broadcast" or (node.size == 1 and not node.attrs.get("loaded"))
    return op_of(node).kind in (Kind.VIEW, Kind.GENERATED)


def starts_a_group(node: Node) -> Stop | None:
    """Returns the reason why the node can join no group at all, or None if it may."""
    if op_of(node).kind in (Kind.ELEMENTWISE, Kind.REDUCTION):
        return None
    return Stop.STRUCTURED_OP if is_structured(node) else Stop.MOVING_OP


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass(eq=False)
class Group:
    """The nodes that one kernel computes, and how each lies on the loops over the domain."""

    domain: Shape
    anchor: Node | None = None  # a structured op; the other members are then its epilogue
    axes: tuple[int, ...] = ()  # the axes of the domain that its reductions run over
    members: dict[Node, Shape] = field(default_factory=dict)  # each one's index, producers first
    # The number of reductions, one after another, that each member waits for.
    stage: dict[Node, int] = field(default_factory=dict)
    per_row: set[Node] = field(default_factory=set)  # members that do not vary along `axes`
    # The nodes that are computed on demand, at any index. As keys, they keep their order.
    inlined: dict[Node, None] = field(default_factory=dict)
    stored: list[Node] = field(default_factory=list)
    # Why each of the fuser's three rules left a tensor in memory.
    not_joined: dict[tuple[Node, Node], Stop] = field(default_factory=dict)  # by reader and tensor
    not_united: dict[Node, Stop] = field(default_factory=dict)  # by the tensor that is read
    not_inlined: Stop | None = None

    @staticmethod
    def starting_with(node: Node) -> Group:
        members = {node: generic_index(node.shape)}
        if node.op == "reduce":
            return Group(node.inputs[0].shape, None, node.attrs["axes"], members, {node: 1}, {node})
        return Group(node.shape, node if is_structured(node) else None, (), members, {node: 0})

    def __len__(self) -> int:
        return len(self.members) + len(self.inlined)

    @property
    def nodes(self) -> list[Node]:
        """The members and the inlined nodes, producers first."""
        return sorted([*self.members, *self.inlined], key=lambda node: node.serial)

    @property
    def kind_and_flops(self) -> tuple[str, Dim]:
        """The name and the operation count of an element-wise group."""
        if all(
            x.op == "copy" or op_of(x).kind is Kind.MOVE for x in (*self.members, *self.inlined)
        ):
            return "copy", 0
        return "map", product(self.domain) * len(self)

    def computes(self, node: Node) -> bool:
        return node in self.members or node in self.inlined or is_free(node)

    def reads(self) -> Iterator[tuple[Node, Node]]:
        """Yields each use of a tensor from outside, as the reader and its operand, maybe a view."""
        for node in (*self.members, *self.inlined):
            yield from ((node, x) for x in node.inputs if not self.computes(base_of(x)))

    def inherit_stops(self, part: Group) -> None:
        self.not_joined |= part.not_joined
        self.not_united |= part.not_united

    def pass_of(self, member: Node) -> int:
        """Returns the pass over the domain, counted from 0, in which a member reads its inputs."""
        return self.stage[member] - (member.op == "reduce")

    @property
    def passes(self) -> int:
        walking = (x for x in self.members if x.op == "reduce" or x not in self.per_row)
        return max(map(self.pass_of, walking)) + 1

    @property
    def likely_rows(self) -> int:
        """Estimates a reduction's rows. An open number of them is taken as few if each is large."""
        length = product(self.domain[axis] for axis in self.axes)
        rows = product(size for axis, size in enumerate(self.domain) if axis not in self.axes)
        is_large = isinstance(length, int) and length >= _LARGE
        return evaluate(rows, lambda _: 1) if is_large else estimate(rows)

    def _has_long_rows(self) -> bool:
        """Tells whether rows have to be split to keep the threads busy.

        A row's result then comes too late for a second pass in the same kernel.
        """
        length = estimate(product(self.domain[axis] for axis in self.axes))
        rows = self.likely_rows
        across = any(size != 1 for size in self.domain[self.axes[-1] + 1 :])
        return length >= _LONG and length * rows >= _LARGE and (rows < _ENOUGH_ROWS or across)

    def _reads_in_place(self, node: Node, index: Shape) -> bool:
        """Tells whether the node, at `index`, reads only members' elements of the same point."""
        for operand in node.inputs:
            base, where = resolve(operand, index)
            computed = self.members.get(base)
            if computed is not None and ravel(computed, base.shape) != ravel(where, base.shape):
                return False
        return True

    def _places(self, node: Node) -> Iterator[tuple[Shape, bool] | Stop]:
        """Yields each index that an element-wise node could have, or the reason that rules one out.

        An index comes with whether the node would then be computed once for each row.
        """
        inside = [x for x in node.inputs if base_of(x) in self.members]
        for x in inside:
            index, per_row = follow_forward(x, self.members[base_of(x)]), base_of(x) in self.per_row
            if index is None:
                yield Stop.SLICE_OR_BROADCAST
            elif not per_row or all(base_of(other) in self.per_row for other in inside):
                yield (index, per_row) if nesting(index) <= MAX_NESTING else Stop.TOO_DEEP
        if _without_ones(node.shape) == _without_ones(self.domain):
            yield reshape_index(generic_index(self.domain), self.domain, node.shape), False

    def _admit_reduction(self, node: Node, stage: int, too_late: bool) -> Stop | None:
        if self.anchor:
            return Stop.REDUCTION_IN_EPILOGUE
        if node.inputs[0].shape != self.domain:
            return Stop.OTHER_SHAPE
        if self.axes not in ((), node.attrs["axes"]):
            return Stop.OTHER_AXES
        if too_late:
            return Stop.LONG_ROWS
        if not self._reads_in_place(node, generic_index(self.domain)):
            return Stop.OTHER_ELEMENTS
        self.axes = node.attrs["axes"]
        self.members[node], self.stage[node] = generic_index(node.shape), stage + 1
        self.per_row.add(node)
        return None

    def _admit_elementwise(self, node: Node, stage: int, too_late: bool) -> Stop | None:
        stop = Stop.OTHER_SHAPE
        for place in self._places(node):
            if isinstance(place, Stop):
                stop = place
                continue
            index, per_row = place
            if too_late and not per_row:
                stop = Stop.LONG_ROWS
            elif not self._reads_in_place(node, index):
                stop = Stop.OTHER_ELEMENTS
            else:
                self.members[node], self.stage[node] = index, stage
                self.per_row.update([node] * per_row)
                return None
        return stop

    def admit(self, node: Node) -> Stop | None:
        """Makes the node a member, or returns the reason why it cannot be one."""
        if op_of(node).is_second_result and node.inputs[0] is self.anchor:
            self.members[node], self.stage[node] = generic_index(node.shape), 0
            return None
        if stop := starts_a_group(node):
            return stop
        is_plain_copy = node.op == "copy" and node.inputs[0] is self.anchor
        if self.anchor and not op_of(self.anchor).takes_epilogue and not is_plain_copy:
            return Stop.AFTER_SCATTER
        if self.anchor and node.attrs.get("for_reduction"):
            return Stop.REDUCTION_IN_EPILOGUE
        if self.anchor and node.attrs.get("apart"):
            return Stop.SCATTERED_STORES
        if len(self) >= MAX_NODES:
            return Stop.TOO_MANY_NODES
        stage = max((self.stage.get(base_of(x), 0) for x in node.inputs), default=0)
        admit = self._admit_reduction if node.op == "reduce" else self._admit_elementwise
        return admit(node, stage, stage > 0 and self._has_long_rows())
