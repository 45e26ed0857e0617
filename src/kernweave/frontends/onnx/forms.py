"""How a value passes into or out of a branch or a loop body, which take and give only tensors.

A form is a value's type. It lists the tensors, or slots, that carry any value of that type. Where
two paths meet, `united` gives a form that fits the values of both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from kernweave.contract.symbolic import Dim, is_nonnegative, total
from kernweave.frontends.onnx import packing
from kernweave.frontends.onnx.values import (
    Choice,
    Option,
    Outline,
    Packed,
    Reshaped,
    Value,
    choice_of,
    equals,
    filled,
    outlines_by_rank,
    shared_outline,
    tensors,
)
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, DType, Node
from kernweave.support.errors import check


@dataclass(frozen=True)
class TensorForm:
    dtype: DType
    outline: Outline


@dataclass(frozen=True)
class ListForm:
    items: tuple[TensorForm, ...]

    @property
    def kinds(self) -> list[Hashable]:
        return list(map(_kind, self.items))


@dataclass(frozen=True)
class PackedForm:
    """Items of one known shape are carried as a stack, and others as their elements and a table."""

    dtype: DType
    outlines: tuple[Outline, ...]

    @property
    def stack(self) -> Outline | None:
        shape = packing.common_shape(self.outlines)
        # If there are no items, nothing has checked that their sizes are not negative.
        return (None, *shape) if shape is not None and all(map(is_nonnegative, shape)) else None


@dataclass(frozen=True)
class ChoiceForm:
    """The first slot has the option's number. The slots of the other options may be empty."""

    options: tuple[PlainForm, ...]


PlainForm: TypeAlias = TensorForm | ListForm | PackedForm | None
Form: TypeAlias = PlainForm | ChoiceForm


def form_of(value: Value | Reshaped, shows: Callable[[Dim], bool] = lambda size: True) -> Form:
    """Returns a value's form, with only those sizes that `shows` accepts."""

    def shown(outline: Outline) -> Outline:
        return tuple(n if n is not None and shows(n) else None for n in outline)

    def plain(x: Node | Option) -> PlainForm:
        if isinstance(x, Node | Reshaped):
            return TensorForm((x.node if isinstance(x, Reshaped) else x).dtype, shown(x.shape))
        if isinstance(x, Packed):
            return PackedForm(x.data.dtype, tuple(map(shown, x.outlines)))
        return (
            None if x is None else ListForm(tuple(TensorForm(y.dtype, shown(y.shape)) for y in x))
        )

    if isinstance(value, Choice):
        return ChoiceForm(tuple(_as_option(plain(x)) for x in value.options.values()))
    return plain(value)


def _kind(form: Form) -> Hashable:
    """Returns what forms have to share, if they are to be united without a choice."""
    if isinstance(form, TensorForm):
        return form.dtype, len(form.outline)
    return form and ("choice" if isinstance(form, ChoiceForm) else "sequence")


def packed_form(*forms: Form) -> PackedForm | None:
    """Returns a form for all these sequences, or None if all are empty lists."""
    items = [item for x in forms if isinstance(x, ListForm) for item in x.items]
    items += [
        TensorForm(x.dtype, y) for x in forms if isinstance(x, PackedForm) for y in x.outlines
    ]
    dtypes = {x.dtype for x in items}
    check(len(dtypes) <= 1, f"a sequence has items of the types {sorted(map(str, dtypes))}")
    return PackedForm(dtypes.pop(), outlines_by_rank(x.outline for x in items)) if items else None


def _as_option(form: PlainForm) -> PlainForm:
    """An option has to be able to be empty, which a list of items cannot."""
    return packed_form(form) or form


def _united_alike(first: PlainForm, second: PlainForm) -> PlainForm:
    if isinstance(first, TensorForm) and isinstance(second, TensorForm):
        return TensorForm(first.dtype, shared_outline(first.outline, second.outline))
    if isinstance(first, ListForm) and isinstance(second, ListForm) and first.kinds == second.kinds:
        pairs = zip(first.items, second.items, strict=True)
        return ListForm(
            tuple(TensorForm(x.dtype, shared_outline(x.outline, y.outline)) for x, y in pairs)
        )
    return packed_form(first, second)


def united(first: Form, second: Form) -> Form:
    found: dict[Hashable, PlainForm] = {}
    for form in (first, second):
        for x in form.options if isinstance(form, ChoiceForm) else [form]:
            found[_kind(x)] = _united_alike(found.get(_kind(x), x), x)
    options = list(found.values())
    return ChoiceForm(tuple(map(_as_option, options))) if options[1:] else options[0]


def _option_slots(form: PlainForm) -> list[TensorForm]:
    if not isinstance(form, TensorForm):
        return slots_of(form)
    others = (n if isinstance(n, int) else None for n in form.outline[1:])
    return [TensorForm(form.dtype, (None, *others))]


def slots_of(form: Form) -> list[TensorForm]:
    if isinstance(form, ChoiceForm):
        return [
            TensorForm(INT64, ()),
            *(x for option in form.options for x in _option_slots(option)),
        ]
    if isinstance(form, PackedForm):
        if form.stack:
            return [TensorForm(form.dtype, form.stack)]
        return [TensorForm(form.dtype, (None,)), TensorForm(INT64, (None, len(form.outlines[-1])))]
    if isinstance(form, ListForm):
        return list(form.items)
    return [] if form is None else [form]


def _empty(b: Builder, slots: list[TensorForm]) -> list[Node]:
    return [b.broadcast(b.constant(0, x.dtype), [n or 0 for n in x.outline]) for x in slots]


def _choice_to_slots(b: Builder, value: Value, form: ChoiceForm) -> list[Node]:
    given: dict[Hashable, tuple[Dim, Option]] = {}
    if isinstance(value, Choice):
        kinds = (_kind(form_of(x)) for x in value.options.values())
        chosen = ((equals(value.which, n), x) for n, x in value.options.items())
        given = dict(zip(kinds, chosen, strict=True))
    else:
        own = Reshaped(value, value.shape) if isinstance(value, Node) else value
        given[_kind(form_of(value))] = 1, own
    numbers, nodes = [], []
    for number, wanted in enumerate(form.options):
        is_chosen, option = given.get(_kind(wanted), (0, None))
        numbers.append(number * is_chosen)
        if isinstance(option, Reshaped):
            x = option.guarded(b, is_chosen)
            nodes += [x if x.rank else b.reshape(x, (1,))]
        else:
            nodes += to_slots(b, option, wanted) if option else _empty(b, _option_slots(wanted))
    return [b.sizes(total(numbers)), *nodes]


def to_slots(b: Builder, value: Value, form: Form) -> list[Node]:
    """Returns the tensors that carry a value. The form has to be at least as wide as its own."""
    if isinstance(form, ChoiceForm):
        return _choice_to_slots(b, value, form)
    if not isinstance(form, PackedForm):
        return tensors(value if isinstance(value, list) else [value] if value else [])
    if not value:
        return _empty(b, slots_of(form))
    assert isinstance(value, list | Packed)
    items = packing.as_packed(b, value)
    if form.stack:
        return [b.reshape(items.data, [items.count if n is None else n for n in form.stack])]
    return [items.data, packing.widened_table(b, items, len(form.outlines[-1]))]


def _option_from_slots(b: Builder, nodes: Iterator[Node], form: PlainForm) -> Option:
    if isinstance(form, TensorForm):
        return Reshaped(x := next(nodes), filled(form.outline, x.shape), is_exact=True)
    if isinstance(form, PackedForm):
        if form.stack:
            return packing.unstacked(b, next(nodes))
        return packing.packed(b, next(nodes), next(nodes), form.outlines)
    return None if form is None else [next(nodes) for _ in form.items]


def from_slots(b: Builder, nodes: Iterator[Node], form: Form) -> Value:
    """Returns the value that the next tensors carry."""
    if isinstance(form, TensorForm):
        return next(nodes)
    if not isinstance(form, ChoiceForm):
        return choice_of(b, 0, {0: _option_from_slots(b, nodes, form)})
    (which,) = b.measured(next(nodes), signed=True)
    return choice_of(
        b, which, dict(enumerate(_option_from_slots(b, nodes, x) for x in form.options))
    )
