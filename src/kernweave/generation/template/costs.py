"""What each of a template's operators, filters, tests and methods costs in fuel.

A cost is a function that takes the operation's own arguments and spends fuel before the operation
runs. So an operation that would make a vast value, such as `"a" * 10**10`, is refused before it
allocates anything. An operation that has no cost here cannot be used.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Iterable
from typing import Any

from kernweave.generation.template.fuel import (
    COPIED_PER_STEP,
    LazyItems,
    check_bits,
    check_size,
    length_of,
    size_of,
    spend,
    spend_on_processing,
)
from kernweave.support.errors import ModelError

Cost = Callable[..., None]

_PERCENT_WIDTH = re.compile(r"[%)][-#0 +]*([\d.*]+)")


def _total_size(*values: Any, **named: Any) -> int:
    return sum(map(size_of, [*values, *named.values()]))


def _width(value: Any) -> int:
    """Returns the characters of padding that an argument asks for, as a count or as text."""
    return abs(value) if isinstance(value, int) else size_of(value)


def free(*values: Any, **named: Any) -> None:
    """The operation does not look into its arguments, or pays for itself as it runs."""


def _copy(*values: Any, **named: Any) -> None:
    """The operation copies or compares its arguments at the speed of memory."""
    check_size(size := _total_size(*values, **named))
    spend(size // COPIED_PER_STEP)


def _linear(*values: Any, **named: Any) -> None:
    """The operation's time and result are proportional to the size of its arguments."""
    spend_on_processing(_total_size(*values, **named))


def _lookup(container: Any, *keys: Any, **named: Any) -> None:
    """The operation reads its other arguments, but not the whole of the first."""
    _linear(*keys, **named)


def _per_item(items: Any, *values: Any, **named: Any) -> None:
    """The operation passes on items without looking into them."""
    if not isinstance(items, LazyItems):  # which pay as they are taken
        spend(length_of(items))
    _linear(*values, **named)


def _per_item_and_linear(items: Any, *values: Any, **named: Any) -> None:
    """The operation runs Python code for each item, or for each character of a string."""
    spend(2 * length_of(items))
    _linear(items, *values, **named)


def _padding(value: Any, *widths: Any, **named: Any) -> None:
    """The operation's result grows with a number among its arguments."""
    spend_on_processing(size_of(value) + sum(map(_width, [*widths, *named.values()])))


def _batch(items: Any, *counts: Any, **named: Any) -> None:
    spend(length_of(items) + sum(map(_width, [*counts, *named.values()])))


def _round(value: Any, precision: Any = 0, method: Any = None) -> None:
    check_bits(4 * _width(precision))  # it computes 10 ** precision
    _linear(value, method)


def _search(text: Any, *patterns: Any, **named: Any) -> None:
    """The operation may compare the whole pattern at each place in the text."""
    _linear(text, *patterns, **named)
    spend(size_of(text) * _total_size(*patterns, **named) // (4 * COPIED_PER_STEP))


def _replace(text: Any, old: Any, new: Any, count: Any = None) -> None:
    _linear(text, old, new)
    spend_on_processing(str(text).count(str(old)) * size_of(new))


def _expand_tabs(text: str, tabsize: Any = 8) -> None:
    spend_on_processing(len(text) + text.count("\t") * _width(tabsize))


def _join(items: Any, d: Any = "", attribute: Any = None) -> None:
    """`d` is Jinja's name for the separator."""
    _per_item_and_linear(items, attribute)
    spend_on_processing(length_of(items) * size_of(d))


def _sum(items: Any, attribute: Any = None, start: Any = 0) -> None:
    """A sum of lists copies the partial sum for each item."""
    _per_item_and_linear(items, attribute, start)
    if not isinstance(start, int | float):
        spend(length_of(items) * _total_size(items, start) // COPIED_PER_STEP)


def _indent(text: Any, width: Any = 4, first: Any = False, blank: Any = False) -> None:
    _linear(text)
    spend(lines := 1 + len(str(text).splitlines()))
    spend_on_processing(lines * _width(width))


def _tojson(
    value: Any,
    ensure_ascii: Any = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: Any = False,
) -> None:
    def spacing(part: Any, depth: int) -> int:
        """Each part may get a separator and two indented lines."""
        parts = part.values() if isinstance(part, dict) else part
        inner = parts if isinstance(part, dict | list | tuple) else ()
        return separator + 2 * depth * width + sum(spacing(x, depth + 1) for x in inner)

    _linear(value)
    if indent is not None or separators is not None:
        separator, width = size_of(separators), _width(indent or 0)
        spend_on_processing(size_of(value) + spacing(value, 1))


def _fields(count: int, specifications: Iterable[str], arguments: int) -> None:
    """Pays for the fields of a format string, each of which may print all the arguments."""
    spend(2 * count)
    padding = 0
    for specification in specifications:
        if "*" in specification or "{" in specification:
            raise ModelError("it takes a format's width from an argument, which is not supported")
        padding += sum(map(int, re.findall(r"\d+", specification)))
    spend_on_processing(count * arguments + padding)


def _percent_format(text: Any, /, *values: Any, **named: Any) -> None:
    _linear(text)
    text = str(text)
    _fields(text.count("%"), _PERCENT_WIDTH.findall(text), _total_size(*values, **named))


def _brace_format(text: str, /, *values: Any, **named: Any) -> None:
    _linear(text)
    spend(count := text.count("{"))
    specifications = (field[2] or "" for field in string.Formatter().parse(text))
    _fields(count, specifications, _total_size(*values, **named))


def _modulo(left: Any, right: Any = 2) -> None:
    """On a string, `%` formats. So do the tests `odd`, `even` and `divisibleby`, which use it."""
    if isinstance(left, str):
        _percent_format(left, right)
    else:
        _linear(left, right)


def _multiply(left: Any, right: Any) -> None:
    for items, times in ((left, right), (right, left)):
        if isinstance(times, int):
            check_size(length_of(items) * times)


def _power(base: Any, exponent: Any) -> None:
    if isinstance(base, int) and isinstance(exponent, int):
        check_bits(base.bit_length() * exponent)


def _strftime(format: Any) -> None:
    spend_on_processing(256 * size_of(format))  # Python gives up on a longer result


def _table(names_by_cost: dict[Cost, str]) -> dict[str, Cost]:
    return {name: cost for cost, names in names_by_cost.items() for name in names.split()}


# An operator that is free at most doubles a value, so it is enough to pay for its result.
OPERATORS: dict[str, Cost] = {
    **dict.fromkeys(["+", "/", "//"], free),
    "-": _linear,
    "*": _multiply,
    "**": _power,
    "%": _modulo,
    "~": _copy,
    "==": _copy,  # and every other comparison
}
FILTERS = _table(
    {
        free: "count d default first last length",
        _lookup: "attr",
        _linear: "abs capitalize e escape filesizeformat float forceescape int lower safe string "
        "truncate upper",
        _per_item: "items list map random reject rejectattr reverse select selectattr",
        _per_item_and_linear: "dictsort groupby max min sort title unique urlencode wordcount",
        _padding: "center",
        _batch: "batch slice",
        _round: "round",
        _search: "trim",
        _replace: "replace",
        _join: "join",
        _sum: "sum",
        _indent: "indent",
        _tojson: "tojson",
        _percent_format: "format",
    }
)
TESTS = _table(
    {
        free: "boolean callable defined escaped false float integer iterable mapping none number "
        "sameas sequence string true undefined",
        _copy: "== != < <= > >= eq equalto ge greaterthan gt in le lessthan lt ne",
        _linear: "filter lower test upper",
        _modulo: "divisibleby even odd",
    }
)
# The first argument of a method's cost is the object that it is called on.
METHODS = _table(
    {
        free: "cycle items keys next reset values",
        _lookup: "changed endswith startswith",
        lambda mapping, key, default=None: _linear(key): "get",
        _linear: "bit_length capitalize casefold copy count find index is_integer isalnum isalpha "
        "isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle "
        "isupper lower partition removeprefix removesuffix split splitlines swapcase title upper",
        _padding: "center ljust rjust zfill",
        _search: "lstrip rfind rindex rpartition rsplit rstrip strip",
        _replace: "replace",
        lambda separator, items: _join(items, separator): "join",
        _expand_tabs: "expandtabs",
        lambda _, keys, value=None: _per_item_and_linear(keys): "fromkeys",
        _brace_format: "format format_map",
    }
)
FUNCTIONS = _table(
    {
        free: "cycler joiner range",
        # Keyword arguments are only stored, but the keys of a positional one are hashed.
        lambda *pairs, **named: _linear(*pairs): "dict namespace",
        _linear: "raise_exception",
        _strftime: "strftime_now",
    }
)
