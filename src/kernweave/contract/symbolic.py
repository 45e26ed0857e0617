"""Substitutes into integer expressions, evaluates them, and turns indices into offsets and back.

`expressions.py` has their canonical form and their arithmetic. Other modules import both from here.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from kernweave.contract.expressions import (
    FUNCTIONS,
    Atom,
    Call,
    Dim,
    Expr,
    Monomial,
    Shape,
    Symbol,
    Term,
    as_atom,
    at_least,
    ceil_div,
    clamp,
    collected,
    degree,
    floor_div,
    is_nonnegative,
    long_calls,
    maximum,
    minimum,
    nesting,
    product,
    symbols_of,
    terms_of,
    total,
)
from kernweave.contract.formula_graph import results_for

__all__ = [
    "FUNCTIONS",
    "Atom",
    "Call",
    "Dim",
    "Expr",
    "Monomial",
    "Shape",
    "Symbol",
    "Term",
    "as_atom",
    "at_least",
    "ceil_div",
    "clamp",
    "collected",
    "degree",
    "floor_div",
    "is_nonnegative",
    "long_calls",
    "maximum",
    "minimum",
    "nesting",
    "product",
    "symbols_of",
    "terms_of",
    "total",
    "coefficient",
    "dense_strides",
    "estimate",
    "evaluate",
    "ravel",
    "substitute",
    "unravel",
]

_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
}


def substitute(value: Dim, mapping: Mapping[Symbol, Dim]) -> Dim:
    """Replaces symbols by expressions, and simplifies the result."""
    if isinstance(value, int) or value.symbols.isdisjoint(mapping):
        return value
    return _substituted(value, tuple([(x, mapping[x]) for x in value.symbols if x in mapping]))


@lru_cache(maxsize=1 << 12)
def _substituted(value: Expr, pairs: tuple[tuple[Symbol, Dim], ...]) -> Dim:
    mapping = dict(pairs)

    def in_call(call: Call, known: Mapping[Call, Dim]) -> Dim:
        if call.symbols.isdisjoint(mapping):
            return call.expr
        return FUNCTIONS[call.function](*(in_sum(x, known) for x in call.operands))

    def in_atom(atom: Atom, known: Mapping[Call, Dim]) -> Dim:
        if isinstance(atom, Call):
            return known[atom] if atom.is_long else in_call(atom, known)
        assert isinstance(atom, Symbol)
        return mapping.get(atom, atom.expr)

    def in_sum(x: Dim, known: Mapping[Call, Dim]) -> Dim:
        return total(c * product(in_atom(a, known) for a in atoms) for atoms, c in terms_of(x))

    def replacements(call: Call) -> list[Dim | None]:
        return [mapping.get(symbol) for symbol in call.symbols]

    return in_sum(value, results_for(long_calls(value), "substitute", replacements, in_call))


def _call_value(call: Call, size_of: Callable[[str], int], known: Mapping[Call, int]) -> int:
    left, right = call.operands
    return _ON_INTEGERS[call.function](_value(left, size_of, known), _value(right, size_of, known))


def _value(value: Dim, size_of: Callable[[str], int], known: Mapping[Call, int] | None) -> int:
    """Evaluates an expression. `known` has the values of its long calls, once one has been met."""
    if not isinstance(value, Expr):
        return int(value)
    result = 0
    for atoms, factor in value.terms:
        for atom in atoms:
            if not isinstance(atom, Call):
                factor *= size_of(str(atom))
            elif not atom.is_long:
                factor *= _call_value(atom, size_of, {})
            else:
                known = known or results_for(
                    long_calls(value),
                    "evaluate",
                    lambda call: [size_of(symbol.name) for symbol in call.symbols],
                    lambda call, inner: _call_value(call, size_of, inner),
                )
                factor *= known[atom]
        result += factor
    return result


def evaluate(value: Dim, size_of: Callable[[str], int]) -> int:
    """Returns the expression's value. `size_of` gives each symbol's value from its name."""
    return _value(value, size_of, None)


def estimate(value: Dim) -> int:
    """Returns a plausible value, for choices that affect only speed or memory."""
    if isinstance(value, int):
        return value
    return evaluate(value, lambda name: 1 if "batch" in name.lower() else 128)


def coefficient(value: Dim, symbol: Symbol) -> Dim | None:
    """Returns how much `value` grows when `symbol` grows by one, or None if that varies."""
    found: list[Term] = []
    for atoms, factor in terms_of(value):
        others = tuple(atom for atom in atoms if symbol not in atom.symbols)
        if len(others) != len(atoms):
            if len(others) + 1 != len(atoms) or symbol not in atoms:
                return None
            found.append((others, factor))
    return collected(found)


def dense_strides(shape: Sequence[Dim]) -> Shape:
    strides = itertools.accumulate(shape[:0:-1], operator.mul, initial=1)
    return tuple(strides)[::-1][: len(shape)]


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """Returns the offset of an element in a dense, row-major tensor."""
    return total(i * stride for i, stride in zip(index, dense_strides(shape), strict=True))


def unravel(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """Returns the index of the element at an offset in a dense, row-major tensor."""
    index: list[Dim] = []
    outer: Dim | None = None
    for size, stride in zip(shape, dense_strides(shape), strict=True):
        if size == 1:
            index.append(0)
            continue
        steps = floor_div(offset, stride)
        index.append(steps if outer is None else steps - outer * size)
        outer = steps
    return tuple(index)
