"""Sequences and optionals. They exist only while compiling, as lists of tensors and as None."""

from __future__ import annotations

from itertools import accumulate

from kernweave.contract.symbolic import Dim, total
from kernweave.frontends.onnx.scope import Scope, Structure, Value
from kernweave.frontends.onnx.site import NotConstant, Site
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import ModelError, check
from kernweave.support.limits import MOST_PARTS, check_limit


def _sequence(value: Value) -> list[Node]:
    if not isinstance(value, list):
        raise ModelError("it takes a sequence")
    return value


def _position(s: Site, number: int, length: int, spare: int = 0) -> int:
    """Returns the position that input `number` gives, or by default the last.

    `spare` is 1 where the position just past the end is allowed too.
    """
    (place,) = s.integers(number) or [length - 1 + spare]
    check(-length <= place < length + spare, f"position {place} is outside a sequence of {length}")
    return place + length * (place < 0)


def _insert(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    items = _sequence(operands[0])
    place = _position(s, 2, len(items), 1)
    return [[*items[:place], s[1], *items[place:]]]


def _erase(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    items = _sequence(operands[0])
    place = _position(s, 1, len(items))
    return [items[:place] + items[place + 1 :]]


def _stacked(s: Site, items: list[Node], axis: int) -> Node:
    return s.b.concat([s.b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items], axis)


def _at(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    items = _sequence(operands[0])
    if s[1].static or len({x.shape for x in items}) != 1:
        return [items[_position(s, 1, len(items))]]
    return [s.b.emit("gather", _stacked(s, items, 0), s.b.reshape(s[1], ()), axis=0)]


def _concatenated(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    items, is_new = _sequence(operands[0]), s.attr("new_axis", 0)
    check(bool(items), "the sequence is empty")
    axis = axis_in(s.attr("axis"), items[0].rank + is_new)
    return [_stacked(s, items, axis) if is_new else s.b.concat(items, axis)]


def _split(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    b, x, keeps = s.b, s[0], s.attr("keepdims", 1) or s.optional(1)
    axis = axis_in(s.attr("axis", 0), x.rank)
    sizes: list[Dim]
    if s.optional(1) and s[1].rank:
        sizes = s.sizes(1)
    elif isinstance(length := x.shape[axis], int):
        (step,) = s.integers(1) or [1]
        check(step > 0, "the parts' size must be positive")
        check_limit(-(-length // step), MOST_PARTS, "it makes {} parts")
        sizes = [min(step, length - start) for start in range(0, length, step)]
    else:
        raise NotConstant(b.sizes(length), "an open number of parts")
    for size in sizes:
        b.require(size, ">=", 0, "a part cannot be negative")
    b.require(total(sizes), "==", x.shape[axis], "the parts must add up to the axis")
    starts = accumulate(sizes, initial=0)
    parts = [b.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    return [[y if keeps else b.reshape(y, (*y.shape[:axis], *y.shape[axis + 1 :])) for y in parts]]


def _mapped(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    length, body = len(_sequence(operands[0])), s.attr("body")
    lengths = {len(x) for x in operands if isinstance(x, list)}
    check(len(lengths) == 1, f"its sequences have the lengths {sorted(lengths)}")
    turns = [
        tensors(scope.call(body, [x[n] if isinstance(x, list) else x for x in operands]))
        for n in range(length)
    ]
    return [[turn[number] for turn in turns] for number in range(len(body.output))]


def tensors(values: list[Value]) -> list[Node]:
    """Checks that the values are all tensors, and returns them."""
    found = [x for x in values if isinstance(x, Node)]
    check(len(found) == len(values), "expected tensors, not sequences or absent values")
    return found


def _ignoring(attribute: str, value: Value) -> Structure:
    """Returns a converter that gives its input, or `value` if there is none.

    It ignores `attribute`, which only declares a type.
    """

    def convert(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
        s.attr(attribute, None)
        return [operands[0] if operands and operands[0] is not None else value]

    return convert


def _element(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    check(operands[0] is not None, "the optional is empty")
    return operands[:1]


STRUCTURES: dict[str, Structure] = {
    "Identity": lambda scope, s, operands: [operands[0]],
    "SequenceEmpty": _ignoring("dtype", []),
    "SequenceConstruct": lambda scope, s, operands: [s.operands],
    "SequenceLength": lambda scope, s, operands: [s.b.constant(len(_sequence(operands[0])), INT64)],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceMap": _mapped,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenated,
    "Optional": _ignoring("type", None),
    "OptionalHasElement": lambda scope, s, x: [s.b.constant(bool(x) and x[0] is not None)],
    "OptionalGetElement": _element,
}
