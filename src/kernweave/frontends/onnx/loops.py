"""Builds `loop` nodes, whose state and results may be values of any kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx

from kernweave.contract.symbolic import Shape, product
from kernweave.frontends.onnx import packing
from kernweave.frontends.onnx.forms import (
    ChoiceForm,
    Form,
    PackedForm,
    TensorForm,
    form_of,
    from_slots,
    packed_form,
    slots_of,
    to_slots,
    united,
)
from kernweave.frontends.onnx.scope import Scope
from kernweave.frontends.onnx.subgraphs import Subgraph, results_of, scalar
from kernweave.frontends.onnx.values import MOST_RANKS, Packed, Value
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.lowerings.control import keep_running
from kernweave.lowerings.shapes import flat
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_ELEMENTS, check_limit


class Ending(NamedTuple):
    """What one turn gives."""

    again: Node
    state: Sequence[Value]
    collected: Sequence[Value]  # The loop stacks each tensor of these, and chains each sequence.
    declared: Sequence[onnx.ValueInfoProto] = ()  # the body's outputs for the last of `collected`


# Builds a loop's body from its subgraph, the turn's number, the condition and the state.
Turn = Callable[[Subgraph, Node, Node, list[Value]], Ending]


class _Collector:
    """Collects one value from every turn."""

    def __init__(self, inner: Subgraph, value: Value, info: onnx.ValueInfoProto | None) -> None:
        self._declared = (
            [max(x.dim_value, 0) for x in info.type.tensor_type.shape.dim] if info else []
        )
        self.nodes: list[Node] = []  # what each turn gives
        self.slots: list[TensorForm] = []  # what the loop makes of them
        self._is_tensor, self._form = isinstance(value, Node), packed_form(inner.form_of(value))
        b = inner.b
        if isinstance(value, Node):
            outline = (None, *(n if inner.shows(n) else None for n in value.shape))
            self.nodes, self.slots = [value], [TensorForm(value.dtype, outline)]
        elif value:
            assert isinstance(value, list | Packed)
            items = packing.as_packed(b, value)
            self.nodes = [items.data] if self._item_size() else [items.data, flat(b, items.table)]
            self.slots = [TensorForm(x.dtype, (None,)) for x in self.nodes]

    def _item_size(self) -> int:
        """Returns the items' fixed size, which tells their count without a table, or else 0."""
        shape = packing.common_shape(self._form.outlines) if self._form else None
        return size if shape is not None and isinstance(size := product(shape), int) else 0

    def empty_shape(self, slot: TensorForm) -> Shape:
        """Returns a slot's shape after no turns. Declared sizes stand in for unknown ones."""
        sizes = [0, *self._declared]
        if len(sizes) != len(slot.outline) or math.prod(filter(None, sizes)) > MOST_ELEMENTS:
            sizes = [0] * len(slot.outline)
        return tuple(size if n is None else n for n, size in zip(slot.outline, sizes, strict=True))

    def are_joined(self) -> list[bool]:
        return [not self._is_tensor] * len(self.nodes)

    def result(self, b: Builder, results: Iterator[Node]) -> Value:
        if self._form is None:
            return next(results) if self._is_tensor else []
        data, outlines = next(results), self._form.outlines
        if size := self._item_size():
            shape = (data.size // size, *(n or 0 for n in outlines[0]))
            return packing.unstacked(b, b.reshape(data, shape))
        table, width = next(results), len(outlines[-1])
        return packing.packed(b, data, b.reshape(table, (table.size // width, width)), outlines)


def _check_growth(old: Form, new: Form) -> None:
    """Refuses a state that takes on ever more ranks."""
    counts = [
        len(x.options)
        if isinstance(x, ChoiceForm)
        else len(x.outlines)
        if isinstance(x, PackedForm)
        else 1
        for x in (old, new)
    ]
    if counts[0] < counts[1]:
        check_limit(counts[1], MOST_RANKS, "a state of {} ranks or more", UnsupportedError)


def loop_node(
    scope: Scope, most: Node, going: Node, state: Sequence[Value], turn: Turn
) -> list[Value]:
    """Builds a loop of at most `most` turns, which runs while `going` holds.

    Returns the last state, and then what it has collected. Whenever a turn gives a state that does
    not fit its form, the form is widened and the body is built again.
    """
    forms = [form_of(x) for x in state]
    while True:
        inner = Subgraph(scope, {})
        b, slots = inner.b, [x for form in forms for x in slots_of(form)]
        head = [b.input(f"{b.prefix}turn", INT64, ()), b.input(f"{b.prefix}going", BOOL, ())]
        carried = [
            b.arriving("input", name=f"{b.prefix}state{n}", dtype=x.dtype, shape=x.outline)
            for n, x in enumerate(slots)
        ]
        given = iter(carried)
        ending = turn(inner, head[0], head[1], [from_slots(b, given, form) for form in forms])
        check(len(ending.state) == len(state), "its body has too few outputs")
        wider = list(map(united, forms, map(inner.form_of, ending.state)))
        if wider == forms:
            break
        for old, new in zip(forms, wider, strict=True):
            _check_growth(old, new)
        forms = wider

    def carriers(builder: Builder, values: Sequence[Value]) -> list[Node]:
        pairs = zip(values, forms, strict=True)
        return [x for value, form in pairs for x in to_slots(builder, value, form)]

    infos = [*[None] * (len(ending.collected) - len(ending.declared)), *ending.declared]
    collectors = [_Collector(inner, *x) for x in zip(ending.collected, infos, strict=True)]
    stacks = [slot for x in collectors for slot in x.slots]
    outputs = [scalar(b, ending.again, BOOL), *carriers(b, ending.state)]
    initial = carriers(scope.b, state)
    if has_requirements := bool(b.requirements):  # The number of the last turn is the witness.
        slots.append(TensorForm(INT64, ()))
        initial.append(scope.b.constant(0, INT64))
        carried.append(b.input(f"{b.prefix}last_turn", INT64, ()))
        outputs.append(head[0])
    outputs += [node for x in collectors for node in x.nodes]
    outer = inner.needs(outputs)
    are_joined = (flag for x in collectors for flag in x.are_joined())
    loop = scope.b.emit(
        "loop",
        *(most, going, *initial, *outer),
        graphs=(inner.finish([*head, *carried], outer, outputs),),
        carried=len(slots),
        empties=tuple((slot.dtype, x.empty_shape(slot)) for x in collectors for slot in x.slots),
        joined=tuple(number for number, flag in enumerate(are_joined) if flag),
    )
    results = iter(results_of(scope.b, loop, [*slots, *stacks]))
    last = [from_slots(scope.b, results, form) for form in forms]
    if has_requirements:
        keep_running(scope.b, next(results))
    return [*last, *(x.result(scope.b, results) for x in collectors)]
