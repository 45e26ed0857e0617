"""What a name in an ONNX graph can stand for while it is converted.

A tensor is a `Node`, and an absent optional is None. A sequence is a list if its length is known,
and otherwise `Packed`. A `Choice` is a value whose rank or presence only a call settles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from kernweave.contract.symbolic import Dim, Shape, at_least, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.shapes import flat
from kernweave.support.errors import check

MOST_RANKS = 8  # that a loop's state or a sequence's items can have, if they are compiled ahead
MOST_COMBINATIONS = 64  # of the ranks of one node's inputs

# A shape with None for each size that is not known, or that differs from case to case.
Outline: TypeAlias = tuple[Dim | None, ...]


def shared_outline(first: Outline, second: Outline) -> Outline:
    return tuple(m if m == n else None for m, n in zip(first, second, strict=True))


def outlines_by_rank(outlines: Iterable[Outline]) -> tuple[Outline, ...]:
    """Returns what the outlines of each rank have in common, the lowest rank first."""
    found: dict[int, Outline] = {}
    for outline in outlines:
        found[len(outline)] = shared_outline(found.get(len(outline), outline), outline)
    return tuple(found[rank] for rank in sorted(found))


def filled(outline: Outline, sizes: Iterable[Dim]) -> Shape:
    """Returns the outline with each gap filled by the size at the same axis."""
    return tuple(n if known is None else known for known, n in zip(outline, sizes, strict=False))


def complete(outline: Outline) -> Shape | None:
    """Returns the outline as a shape, if it has no gaps."""
    return None if None in outline else tuple(n for n in outline if n is not None)


def equals(left: Dim, right: Dim) -> Dim:
    """Returns an expression that is 1 where two sizes are equal, and otherwise 0."""
    return at_least(left, right) * at_least(right, left)


@dataclass(frozen=True, eq=False)
class Packed:
    """A sequence of any length, held in tensors. packing.py makes them and takes them apart."""

    data: Node  # the elements of all items, end to end
    table: Node  # a row for each item with its shape, and -1 for the axes that it lacks
    starts: Node  # where each item starts in `data`, and then where the last one ends
    outlines: tuple[Outline, ...]  # for each rank that items may have, what they have in common

    @property
    def count(self) -> Dim:
        return self.table.shape[0]


@dataclass(frozen=True, eq=False)
class Reshaped:
    """One option of a `Choice`: the elements of `node`, which fill `shape` if it is chosen."""

    node: Node
    shape: Shape
    is_exact: bool = False  # whether the node then has that very shape, or [1] for a scalar

    def opened(self, b: Builder) -> Node:
        """Returns the tensor. It may be computed only in calls that choose this option."""
        if not self.is_exact:
            # What rules the other options out may be checked only after this has been read.
            b.require(self.node.size, ">=", product(self.shape), f"{self.node} is too small")
            return b.emit("reshape", self.node, shape=self.shape)
        return b.reshape(b.conform(self.node, self.shape or (1,)), self.shape)

    def guarded(self, b: Builder, is_chosen: Dim) -> Node:
        """Returns a tensor that any call can compute. If chosen, it is this one, or [1] of it."""
        if self.is_exact or self.node.shape == self.shape:
            return self.node
        first, *others = self.shape or (1,)
        shape = (first * is_chosen, *(n if isinstance(n, int) else n * is_chosen for n in others))
        return b.reshape(b.narrow(flat(b, self.node), 0, 0, product(shape)), shape)


Items: TypeAlias = list[Node] | Packed
Option: TypeAlias = Reshaped | Items | None


@dataclass(frozen=True, eq=False)
class Choice:
    """One of several values of different kinds: the option whose number is `which`."""

    which: Dim
    options: Mapping[int, Option]

    def opened(self, b: Builder, number: int) -> Value:
        option = self.options[number]
        return option.opened(b) if isinstance(option, Reshaped) else option

    def without(self, b: Builder, number: int) -> Value:
        """Returns what remains, once a requirement has ruled one option out."""
        return choice_of(b, self.which, {n: x for n, x in self.options.items() if n != number})


Value: TypeAlias = Node | Items | Choice | None


def choice_of(b: Builder, which: Dim, options: Mapping[int, Option]) -> Value:
    """Returns a `Choice` or, if only one option is possible, its value."""
    choice = Choice(which, options)
    if len(options) == 1:
        return choice.opened(b, *options)
    return choice.opened(b, which) if isinstance(which, int) and which in options else choice


def rule_out(b: Builder, which: Dim, number: int, reason: str) -> None:
    """Makes any call fail in which `which` is this number."""
    b.require(0, ">=", equals(which, number), reason)


def with_tensors(value: Value, change: Callable[[Node], Node]) -> Value:
    """Returns the value with each of the tensors that hold it changed."""

    def changed(x: Option) -> Option:
        if isinstance(x, Reshaped):
            return replace(x, node=change(x.node))
        return None if x is None else changed_items(x)

    def changed_items(x: Items) -> Items:
        if isinstance(x, list):
            return list(map(change, x))
        return Packed(change(x.data), change(x.table), change(x.starts), x.outlines)

    if isinstance(value, Choice):
        return Choice(value.which, {n: changed(x) for n, x in value.options.items()})
    if isinstance(value, Node):
        return change(value)
    return None if value is None else changed_items(value)


def tensors(values: Iterable[Value]) -> list[Node]:
    """Checks that the values are all tensors, and returns them."""
    given = list(values)
    found = [x for x in given if isinstance(x, Node)]
    check(len(found) == len(given), "expected tensors, not sequences or absent values")
    return found
