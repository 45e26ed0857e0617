"""Folds a model's shape arithmetic into expressions over the open sizes.

It applies to small integer tensors, such as those that Shape, Gather and Concat nodes pass on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernweave.contract.symbolic import (
    Dim,
    at_least,
    degree,
    is_nonnegative,
    maximum,
    minimum,
    terms_of,
)
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.op import IndexOutOfRange
from kernweave.ir.registry import is_view, op_of

LIMIT = 64  # elements; a longer tensor is data, not a shape
_HIGHEST_DEGREE, _MOST_FACTORS = 32, 1 << 8


class _NotASize(Exception):
    pass


def _divide(a: Dim, b: Dim) -> Dim:
    if b == 0 or not is_nonnegative(b):
        raise _NotASize
    return maximum(a, 0) // b - maximum(-a, 0) // b  # toward zero


_RULES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "max": maximum,
    "min": minimum,
    "le": lambda a, b: at_least(b, a),
    "lt": lambda a, b: at_least(b, a + 1),
    "eq": lambda a, b: at_least(a, b) * at_least(b, a),
    "select": lambda condition, a, b: condition * a + (1 - condition) * b,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "and": operator.mul,
    "or": maximum,
    "xor": lambda a, b: a + b - 2 * a * b,
    "not": lambda a: 1 - a,
}


def _is_small(node: Node) -> bool:
    wide = node.dtype.kind == "b" or (node.dtype.kind == "i" and node.dtype.itemsize >= 4)
    size = node.size
    return wide and not has_symbols(node.shape) and isinstance(size, int) and size <= LIMIT


def known_sizes(node: Node) -> np.ndarray | None:
    """Returns the node's elements as an array of `Dim`, or None if they depend on data."""
    if node.static and node.dtype.kind in "iub":
        return static_value(node).astype(np.int64).astype(object)
    if node.op == "sizes":
        return np.array(node.attrs["values"], object).reshape(node.attrs["shape"])
    return None


def _is_tame(size: Dim) -> bool:
    """Tells whether a formula is small enough to keep.

    Folded sizes are exact where a tensor's integers would wrap, and a formula's degree or its terms
    can double with every op.
    """
    terms = terms_of(size)
    factors = sum(len(atoms) for atoms, _ in terms)
    fits = all(-(2**63) <= factor < 2**63 for _, factor in terms)
    return fits and degree(size) <= _HIGHEST_DEGREE and factors <= _MOST_FACTORS


def fold_sizes(node: Node) -> np.ndarray | None:
    """Returns the elements of an op on known sizes, or None if it must be left to run time."""
    sizes = _folded(node)
    return sizes if sizes is not None and all(map(_is_tame, sizes.flat)) else None


def _folded(node: Node) -> np.ndarray | None:
    if not any(x.op == "sizes" for x in node.inputs) or not _is_small(node):
        return None
    if not all(_is_small(x) and (x.static or x.op == "sizes") for x in node.inputs):
        return None
    operands: list[Any] = [known_sizes(x) for x in node.inputs]
    rule = _RULES.get(node.op) or (_LOGIC.get(node.op) if node.dtype.kind == "b" else None)
    if node.op == "cast":
        rule = (lambda a: 1 - _RULES["eq"](a, 0)) if node.dtype.kind == "b" else (lambda a: a)
    try:
        if rule is not None:
            return np.array(np.frompyfunc(rule, len(operands), 1)(*operands), object)
        if node.op == "gather" and all(index.static for index in node.inputs[1:]):
            operands[1:] = map(static_value, node.inputs[1:])
        elif node.op == "reduce" and node.size == 1:
            step = {"sum": operator.add, "prod": operator.mul}.get(node.attrs["kind"])
            value = functools.reduce(step or _RULES[node.attrs["kind"]], operands[0].flat)
            return np.full(operands[0].ndim * [1], value, object)
        elif not (is_view(node) or node.op == "concat") or has_symbols(tuple(node.attrs.values())):
            return None
        return np.array(op_of(node).meaning(node.shape, *operands, **node.attrs), object)
    except (_NotASize, IndexOutOfRange):
        return None


def has_symbols(value: Any) -> bool:
    """Tells whether a shape or an attribute is known only at run time."""
    if isinstance(value, tuple):
        return any(map(has_symbols, value))
    return bool(getattr(value, "symbols", None))
