"""The fuel of one rendering, counted in steps, and the sizes of the values that it works on.

A step stands for up to about a microsecond of work. Allocating memory takes steps too, so the one
limit on steps bounds both the time and the memory of a rendering.
"""

from __future__ import annotations

import sys
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinMethodType, NoneType
from typing import Any

from jinja2 import Undefined
from jinja2.utils import Namespace

from kernweave.support.errors import ModelError
from kernweave.support.limits import (
    DEEPEST_VALUES,
    LARGEST_TEMPLATE_VALUE,
    MOST_TEMPLATE_BITS,
    MOST_TEMPLATE_STEPS,
    check_limit,
)

COPIED_PER_STEP = 256  # bytes that are allocated, or characters that are compared
PROCESSED_PER_STEP = 16  # characters that a filter or a method reads or writes

_ITEM_SIZE = 8  # the characters that a list, a dict or a small number counts as
_DEEPEST = 2 * DEEPEST_VALUES  # a template may put the deepest message into lists of its own
_COLLECTIONS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)
# A method is among them because `schema.items` gives one, even if the dict has the key "items".
_SCALARS = (float, NoneType, Undefined, BuiltinMethodType)


@dataclass
class _Tank:
    used: int = 0


_tank: ContextVar[_Tank] = ContextVar("tank")  # each thread renders with its own


@contextmanager
def full_tank() -> Iterator[None]:
    """Gives the code within it the fuel for one rendering."""
    token = _tank.set(_Tank())
    try:
        yield
        spend(0)  # Some of Jinja's tests swallow every error, even the lack of fuel.
    finally:
        _tank.reset(token)


def spend(steps: int) -> None:
    tank = _tank.get()
    tank.used += steps
    if tank.used > MOST_TEMPLATE_STEPS:
        check_limit(tank.used, MOST_TEMPLATE_STEPS, "it takes {} steps")


def check_size(size: int) -> None:
    check_limit(size, LARGEST_TEMPLATE_VALUE, "it works on a value of {} characters")


def check_bits(bits: int) -> None:
    check_limit(bits, MOST_TEMPLATE_BITS, "it makes a number of {} bits")


def spend_on_processing(size: int) -> None:
    """Pays in advance for reading or writing a value of this many characters."""
    check_size(size)
    spend(max(size, 0) // PROCESSED_PER_STEP)


def spend_on_result(value: Any) -> Any:
    """Pays for the memory of a new value, and returns the value for the template to use."""
    if isinstance(value, str | list | tuple):
        check_size(len(value))
    elif isinstance(value, int):
        check_bits(value.bit_length())
    spend(sys.getsizeof(value) // COPIED_PER_STEP)
    return value


class LazyItems:
    """The result of a lazy filter such as `map`. Each item costs a step when it is taken."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        spend(1)
        return next(self._items)

    def _peek(self) -> list[Any]:
        """Returns the remaining items without using them up."""
        items = list(self)
        self._items = iter(items)
        return items


def length_of(value: Any) -> int:
    """Returns how many items a loop over the value would get."""
    if isinstance(value, LazyItems):
        return len(value._peek())
    return len(value) if hasattr(type(value), "__len__") else 0


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, LazyItems):
        return value._peek()
    if isinstance(value, Namespace):
        return [value._Namespace__attrs]  # Jinja has no public way to list its attributes.
    raise ModelError(f"it uses a {type(value).__name__} as data, which is not supported")


def size_of(value: Any, depth: int = 0) -> int:
    """Returns roughly how many characters the value has when it is written out.

    A part that occurs twice counts twice, as it would in printing or comparing. Each part costs a
    step. A value that is nested too deeply is refused, since hashing it could overflow the stack.
    """
    if isinstance(value, str):
        return len(value)
    if isinstance(value, int):
        return _ITEM_SIZE + value.bit_length()
    if isinstance(value, _SCALARS):
        return _ITEM_SIZE
    check_limit(depth, _DEEPEST, "it nests values {} levels deep")
    parts = _parts_of(value)
    spend(2 + length_of(parts))
    return _ITEM_SIZE + sum(2 + size_of(part, depth + 1) for part in parts)
