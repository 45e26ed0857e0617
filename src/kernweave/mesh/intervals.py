"""Interval arithmetic on a graph, which bounds what a core may compute in any order of summing.

Each element has its own interval, so a check against them needs no tolerance. An interval is as
narrow as rounding allows. It is wide only where terms cancel, or where a result may fall on either
side of a jump.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import BOOL, Node, ancestors
from kernweave.ir.interpreter import static_value
from kernweave.ir.registry import is_elementwise, is_view, op_of
from kernweave.support.difference import is_inexact

_MOVING = {"copy", "real", "imag", "complex"}
_APPROXIMATION_STEPS = 4  # the ulps by which NumPy's vector and scalar forms of those may differ


class Interval(NamedTuple):
    """The lowest and highest possible value of each element.

    A NaN at the high end alone means that the interval is open: any value is possible.
    """

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def exactly(values: np.ndarray) -> Interval:
        return Interval(values, values)

    @property
    def is_open(self) -> np.ndarray:
        return np.asarray(_is_nan(self.high) & ~_is_nan(self.low))

    @property
    def is_wide(self) -> np.ndarray:
        """For each element, whether it has more than one possible value."""
        return np.asarray((self.low != self.high) & ~_is_nan(self.low))

    def holds(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "c":
            real = Interval(self.low.real, self.high.real).holds(values.real)
            return np.asarray(real & Interval(self.low.imag, self.high.imag).holds(values.imag))
        inside = (self.low <= values) & (values <= self.high)
        return np.asarray(inside | self.is_open | (_is_nan(values) & _is_nan(self.low)))

    def opened(self, where: np.ndarray) -> Interval:
        """Returns a copy in which any value is possible at the elements that `where` marks."""
        if not where.any():
            return self
        dtype = self.low.dtype
        ends: tuple[complex, complex]
        if dtype.kind == "c":
            ends = 0, complex(math.nan, math.nan)
        elif is_inexact(dtype):
            ends = 0, math.nan
        elif dtype == BOOL:
            ends = 0, 1
        else:
            ends = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
        pairs = zip(ends, self, strict=True)
        return Interval(*(np.where(where, np.array(end, dtype), old) for end, old in pairs))


def _is_nan(values: np.ndarray) -> np.ndarray:
    return np.asarray(values != values)


def _value(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(op_of(node).meaning(node.shape, *operands, **node.attrs))


def _widened(x: Interval, margin: np.ndarray) -> Interval:
    margin = np.where(np.isfinite(margin), margin, 0)
    return Interval(x.low - margin, x.high + margin)


def _multilinear(node: Node, operands: Sequence[Interval]) -> Interval:
    """Bounds a float sum, product or matmul.

    The op's value at the magnitudes of its operands (its reach) bounds both what the operands'
    widths can change and what each rounding can lose.
    """
    centres, reaches = [], []
    for x in operands:
        centre = x.low.astype(np.float64)
        radius = np.zeros(())
        if x.low is not x.high:
            radius = np.where(x.is_wide, (x.high - centre) / 2, 0)
        centres.append(centre + radius)
        reaches.append(np.abs(centres[-1]) + radius)
    centre, reach = _value(node, centres), _value(node, reaches)
    first, limits = node.inputs[0], ml_dtypes.finfo(node.dtype)
    roundings = (
        estimate(first.shape[-1]) if node.op == "matmul" else reaches[0].size // centre.size - 1
    )
    margin = math.expm1(roundings * float(limits.eps) / 2) * reach
    margin += (reach > 0) * (roundings * float(limits.smallest_subnormal))
    is_open = np.isfinite(centre) & (reach > float(limits.max))  # it may overflow on the way
    if any(x.low is not x.high for x in operands):
        margin += np.abs(reach - _value(node, [np.abs(x) for x in centres]))
        unbounded = [x.is_wide & ~np.isfinite(y) for x, y in zip(operands, reaches, strict=True)]
        if any(x.any() for x in unbounded):
            is_open |= ~np.isfinite(reach)
    ends = _widened(Interval.exactly(centre), margin)
    return Interval(*(end.astype(node.dtype) for end in ends)).opened(is_open)


def _reduction(node: Node, x: Interval) -> Interval:
    """Bounds a maximum, a minimum, or an integer sum or product.

    None of these rounds, but the integer ones may wrap.
    """
    result = Interval(*(_value(node, [end]).astype(node.dtype) for end in x))
    doubtful = x.is_open if node.attrs["kind"] in ("max", "min") else x.is_wide
    return result.opened(np.any(doubtful, node.attrs["axes"], keepdims=True))


def _is_irregular(node: Node, operands: Sequence[Interval]) -> np.ndarray:
    """Marks the elements whose result need not lie between its values at the operands' ends."""
    if node.op == "select":
        return np.asarray(operands[0].is_wide & (node.dtype.kind == "c"))
    first, last = operands[0], operands[-1]
    wraps = not any(is_inexact(x) or x == BOOL for x in (node.dtype, first.low.dtype))
    jumps = wraps or node.op in ("rem", "bitcast")
    doubtful = np.any([x.is_wide if jumps else x.is_open for x in operands], 0)
    if node.op == "div":
        doubtful |= last.is_wide & (last.low <= 0) & (last.high >= 0)
    elif node.op == "pow":
        doubtful |= (first.low < 0) & (last.is_wide | ((first.high >= 0) & (last.low < 0)))
    elif node.op == "eq" and first is not last:
        overlap = (first.low <= last.high) & (last.low <= first.high)
        doubtful |= (first.is_wide | last.is_wide) & overlap
    return np.asarray(doubtful)


def _elementwise(node: Node, known: Mapping[Node, Interval]) -> Interval:
    """Bounds an element-wise op by its values at the operands' ends, and at 0 if it turns there."""
    operands = [known[x] for x in node.inputs]
    turns = node.op in ("abs", "pow") or node.inputs == node.inputs[:1] * 2
    turns |= node.op == "cast" and node.dtype == BOOL
    samples: dict[Node, list[np.ndarray]] = {}
    for source, (low, high) in zip(node.inputs, operands, strict=True):
        samples[source] = [low] if low is high else [low, high]
        if turns and low is not high:
            samples[source].append(np.where((low < 0) & (high > 0), np.zeros_like(low), low))
    corners = (dict(zip(samples, x, strict=True)) for x in itertools.product(*samples.values()))
    values = (_value(node, [x[y] for y in node.inputs]).astype(node.dtype) for x in corners)
    low = high = next(values)
    for value in values:
        low = np.where((value < low) | _is_nan(low), value, low)
        high = np.where((value > high) | _is_nan(value), value, high)
    result = Interval(low, high)
    # The costly ops are the transcendental functions, which kernels approximate.
    if op_of(node).is_costly and is_inexact(node.dtype):
        margin = _APPROXIMATION_STEPS * np.spacing(np.maximum(np.abs(low), np.abs(high)))
        if node.op in ("sin", "cos"):  # they may turn anywhere, but their slope is at most 1
            margin += np.minimum(operands[0].high - operands[0].low, 2)
        result = _widened(result, margin * ((low != 0) | (high != 0)))
    return result if low is high else result.opened(_is_irregular(node, operands))


def _interval(node: Node, known: Mapping[Node, Interval]) -> Interval:
    operands = [known[x] for x in node.inputs]
    if node.op == "reduce" and (node.attrs["kind"] in ("max", "min") or not is_inexact(node.dtype)):
        return _reduction(node, *operands)
    if node.op in ("reduce", "matmul"):
        return _multilinear(node, operands)
    if is_elementwise(node) and node.op not in _MOVING:
        return _elementwise(node, known)
    if node.op == "gather" and any(x.is_wide.any() for x in operands[1:]):
        return Interval.exactly(np.zeros(tuple(map(estimate, node.shape)), node.dtype)).opened(
            np.array(True)
        )
    low = _value(node, [x.low for x in operands]).astype(node.dtype, copy=False)
    if all(x.low is x.high for x in operands):
        return Interval.exactly(low)
    return Interval(low, _value(node, [x.high for x in operands]).astype(node.dtype, copy=False))


def intervals_of(roots: Sequence[Node], given: Mapping[Node, Interval]) -> list[Interval]:
    """Returns the roots' intervals, computed from the given ones. Other constants are exact."""

    def is_leaf(node: Node) -> bool:
        return node in given or (node.static and not is_view(node))

    nodes, known = ancestors(roots, is_leaf), dict(given)
    uses = Counter([*roots, *(x for node in nodes if not is_leaf(node) for x in node.inputs)])
    with np.errstate(all="ignore"):
        for node in (node for node in nodes if node not in given):
            if is_leaf(node):
                known[node] = Interval.exactly(static_value(node))
                continue
            known[node] = _interval(node, known)
            uses.subtract(node.inputs)
            for spent in {x for x in node.inputs if not uses[x]}:
                del known[spent]
    return [known[root] for root in roots]
