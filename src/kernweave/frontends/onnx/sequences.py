"""The operators on sequences. A short sequence of known length stays a list of tensors."""

from __future__ import annotations

from itertools import accumulate

from kernweave.contract.symbolic import Dim, at_least, ceil_div, total
from kernweave.frontends.onnx import packing
from kernweave.frontends.onnx.branches import for_each_option, for_each_rank
from kernweave.frontends.onnx.loops import Ending, loop_node
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.subgraphs import Subgraph
from kernweave.frontends.onnx.values import Choice, Items, Packed, Value
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.shapes import axis_in, flat
from kernweave.lowerings.terms import Term
from kernweave.support.errors import ModelError, check

LONGEST_LIST = 64  # A split or a loop that makes more items than this packs them.
_UNEVEN = "the parts must add up to the axis"


def sequence(value: Value) -> Items:
    """Checks that the value is a sequence, and returns it."""
    if not isinstance(value, list | Packed):
        raise ModelError("it takes a sequence")
    return value


def singleton(scope: Scope, value: Value) -> Items:
    """Returns the sequence whose only item is this tensor, of whichever rank."""
    return sequence(for_each_rank(scope, value, lambda b, x: [x]))


def _length(items: Items) -> Dim:
    return len(items) if isinstance(items, list) else items.count


def _position(s: Site, number: int, items: Items, spare: int = 0) -> Dim:
    """Returns the position that input `number` gives, or by default the last.

    `spare` is 1 where the position just past the end is allowed too.
    """
    length = _length(items)
    s.b.require(length + spare, ">=", 1, "the sequence is empty")
    if not s.optional(number):
        return length - 1 + spare
    (place,) = s.sizes(number)
    reason = f"position {place} is outside a sequence of {length}"
    s.b.require(length - 1 + spare, ">=", place, reason)
    s.b.require(place, ">=", -length, reason)
    return place + length * at_least(-1, place)


def _insert(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, items = s.b, sequence(operands[0])
    place = _position(s, 2, items, 1)
    return [
        packing.chained(
            b, packing.before(b, items, place), [s[1]], packing.onwards(b, items, place)
        )
    ]


def _erase(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, items = s.b, sequence(operands[0])
    place = _position(s, 1, items)
    return [
        packing.chained(b, packing.before(b, items, place), packing.onwards(b, items, place + 1))
    ]


def _stacked(b: Builder, items: list[Node], axis: int) -> Node:
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items], axis)


def _item(b: Builder, items: Items, place: Dim) -> Value:
    if isinstance(items, list) and isinstance(place, int):
        return items[place]
    return packing.item_at(b, packing.as_packed(b, items), place)


def _at(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, items = s.b, sequence(operands[0])
    if not s[1].static and isinstance(items, list) and len({x.shape for x in items}) == 1:
        return [b.emit("gather", _stacked(b, items, 0), b.reshape(s[1], ()), axis=0)]
    return [_item(b, items, _position(s, 1, items))]


def concatenated(scope: Scope, items: Items, axis: int, is_new: bool) -> Value:
    """Joins a sequence's items along an axis, or stacks them along a new one."""

    def join(b: Builder, value: Value) -> Node:
        x = sequence(value)
        place = axis_in(axis, (x[0].rank if isinstance(x, list) else len(x.outlines[0])) + is_new)
        if isinstance(x, Packed):
            return packing.concatenated(b, x, place, is_new)
        return _stacked(b, x, place) if is_new else b.concat(x, place)

    b = scope.b
    if isinstance(items, list) or len(items.outlines) == 1:
        return join(b, items)
    packing.check_ranks(items)
    # No items at all count as items of the lowest rank.
    lowest, ranks = len(items.outlines[0]), packing.ranks_in(b, items.table)
    least, rank = b.measured(b.apply("max", b.concat(packing.extremes(b, ranks), 0), lowest))
    b.require(least, "==", rank, "the items differ in rank")
    options = {
        len(x): Packed(items.data, b.narrow(items.table, 1, 0, len(x)), items.starts, (x,))
        for x in items.outlines
    }
    return for_each_option(scope, Choice(rank, options), join)


def _concatenate(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    items = sequence(operands[0])
    s.b.require(_length(items), ">=", 1, "the sequence is empty")
    return [concatenated(scope, items, s.attr("axis"), bool(s.attr("new_axis", 0)))]


def _listed_parts(b: Builder, x: Node, axis: int, sizes: list[Dim]) -> list[Node]:
    for size in sizes:
        b.require(size, ">=", 0, "a part cannot be negative")
    b.require(total(sizes), "==", x.shape[axis], _UNEVEN)
    starts = accumulate(sizes, initial=0)
    return [b.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _equal_parts(b: Builder, x: Node, axis: int, count: Dim, kept: tuple[Dim, ...]) -> Packed:
    """Cuts an axis into `count` parts. `kept` is their length, or nothing if they lose the axis."""
    x = b.reshape(x, (*x.shape[:axis], count, *kept, *x.shape[axis + 1 :]))
    return packing.unstacked(b, b.transpose(x, [axis, *(a for a in range(x.rank) if a != axis)]))


def _split_by_lengths(s: Site, axis: int) -> Items:
    b, x, lengths = s.b, s[0], flat(s.b, s.b.cast(s[1], INT64))
    is_short = isinstance(lengths.size, int) and lengths.size <= LONGEST_LIST
    if is_short or lengths.op == "constant":  # The file itself lists the parts.
        return _listed_parts(b, x, axis, s.sizes(1))
    if (step := scalar_of(lengths)) is not None and step >= 0:
        b.require(lengths.size * int(step), "==", x.shape[axis], _UNEVEN)
        return _equal_parts(b, x, axis, lengths.size, (int(step),))
    facts = [packing.extremes(b, lengths)[0], b.reduce("sum", lengths, [0])]
    least, whole = b.measured(b.concat(facts, 0), signed=True)
    b.require(least, ">=", 0, "a part cannot be negative")
    b.require(whole, "==", x.shape[axis], _UNEVEN)
    return packing.split(b, x, axis, lengths, whole)


def _split(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, x, keeps = s.b, s[0], s.attr("keepdims", 1)
    axis = axis_in(s.attr("axis", 0), x.rank)
    if s.optional(1) and s[1].rank:
        return [_split_by_lengths(s, axis)]
    (step,) = s.sizes(1) if s.optional(1) else [1]
    b.require(step, ">=", 1, "the parts' size must be positive")
    # The standard ignores keepdims if a size is given, but PyTorch exports `unbind` with a size of
    # 1 and counts on the axis being dropped, as it is in ONNX Runtime.
    keeps = keeps or step != 1
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, kept = ceil_div(length, step), (step,) if keeps else ()
    if isinstance(length, int) and isinstance(step, int) and length <= LONGEST_LIST * step:
        parts = _listed_parts(b, x, axis, [min(step, length - n) for n in range(0, length, step)])
        return [parts if keeps else [b.reshape(y, (*outer, *inner)) for y in parts]]
    if count * step == length:
        return [_equal_parts(b, x, axis, count, kept)]
    rest = b.sizes(length) - Term(b, b.iota((count,), 0)) * b.sizes(step)
    return [packing.split(b, x, axis, rest.apply("min", b.sizes(step)).node, length)]


def _mapped(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, body = s.b, s.attr("body")
    sequences = [sequence(operands[0]), *(x for x in operands if isinstance(x, list | Packed))]
    length = b.agree(list(map(_length, sequences)), "its sequences must be equally long")

    def mapped(within: Scope, given: list[Value], place: Dim) -> list[Items]:
        items = [_item(within.b, x, place) if isinstance(x, list | Packed) else x for x in given]
        return [singleton(within, x) for x in within.call(body, items)]

    def turn(inner: Subgraph, number: Node, going: Node, state: list[Value]) -> Ending:
        given = list(map(inner.brought_in, operands))
        return Ending(going, [], mapped(inner.scope, given, *inner.b.measured(number)))

    if not isinstance(length, int) or (length > LONGEST_LIST and isinstance(operands[0], Packed)):
        return loop_node(scope, b.sizes(length), b.constant(True), [], turn)
    turns = [mapped(scope, operands, place) for place in range(length)]
    return [packing.chained(b, *(x[number] for x in turns)) for number in range(len(body.output))]


def _empty(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    s.attr("dtype", None)
    check(not operands, "it takes no inputs")
    return [[]]


STRUCTURES: dict[str, Structure] = {
    "SequenceEmpty": _empty,
    "SequenceConstruct": lambda scope, s, operands: [s.operands],
    "SequenceLength": lambda scope, s, operands: [s.b.sizes(_length(sequence(operands[0])))],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceMap": _mapped,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
}
