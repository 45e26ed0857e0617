"""Recognises a float tensor that is made from narrow codes, a zero point and a scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kernweave.contract.symbolic import (
    Call,
    Dim,
    Shape,
    Symbol,
    ceil_div,
    estimate,
    substitute,
    symbols_of,
    terms_of,
)
from kernweave.ir.builder import EAGER_ELEMENTS, Builder
from kernweave.ir.dtypes import (
    INT4,
    INT8,
    INT16,
    NARROW_FLOATS,
    POWER_OF_TWO,
    SIGNED,
    UINT4,
    UINT8,
    bits_of,
)
from kernweave.ir.formats.quantised import flipped
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.indexing import generic_index, index_symbols, operand_index
from kernweave.ir.interpreter import static_value
from kernweave.ir.registry import is_elementwise, is_view

_DEEPEST = 12
WHOLE = 0  # the run of a tensor that does not change along an axis


@dataclass(frozen=True)
class Coded:
    """A tensor of the form `(codes - zero) * scale`. All three are broadcast to its shape."""

    codes: Node
    zero: Node | None = None  # in the codes' dtype
    scale: Node | None = None  # float32

    def mapped(self, view: Callable[[Node], Node]) -> Coded:
        """Applies a view to each of the three parts."""
        return Coded(
            view(self.codes), self.zero and view(self.zero), self.scale and view(self.scale)
        )


def _filled(b: Builder, like: Node, value: int) -> Node:
    return b.broadcast(b.constant(value, FLOAT32 if value else like.dtype), like.shape)


def _joined(b: Builder, parts: list[Coded], axis: int) -> Coded | None:
    if len({part.codes.dtype for part in parts}) > 1:
        return None
    zeros, scales = (
        [x.zero or _filled(b, x.codes, 0) for x in parts],
        [x.scale or _filled(b, x.codes, 1) for x in parts],
    )
    return Coded(
        b.concat([part.codes for part in parts], axis),
        b.concat(zeros, axis) if any(part.zero for part in parts) else None,
        b.concat(scales, axis) if any(part.scale for part in parts) else None,
    )


def as_coded(b: Builder, node: Node, depth: int = _DEEPEST) -> Coded | None:
    """Returns the parts of a narrow tensor that has only been widened, scaled and moved.

    The result is None for any other node.
    """
    if node.op == "cast" and node.dtype == INT8 and node.inputs[0].dtype in (INT4, UINT4):
        return Coded(node.inputs[0])  # nibbles are widened through bytes
    if node.dtype in NARROW_FLOATS or node.dtype in SIGNED:
        return Coded(node)
    if node.op == "centre":
        return Coded(*node.inputs)
    if not depth or not node.inputs or node.dtype not in (FLOAT32, INT16):
        return None
    if node.op == "concat" and node.static:
        parts = [part for x in node.inputs if (part := as_coded(b, x, depth - 1))]
        return _joined(b, parts, node.attrs["axis"]) if len(parts) == len(node.inputs) else None
    if node.op == "gather" and node.static:
        inner = as_coded(b, node.inputs[0], depth - 1)
        if inner and inner.codes.dtype in NARROW_FLOATS and not inner.scale:
            return Coded(b.emit("gather", inner.codes, *node.inputs[1:], **node.attrs))
    exact = node.op == "cast" and (node.dtype == FLOAT32 or node.inputs[0].dtype in SIGNED)
    scales = node.op == "mul" and node.dtype == FLOAT32
    inner = as_coded(b, node.inputs[0], depth - 1) if exact or scales or is_view(node) else None
    if inner is None or exact:
        return inner
    if scales:
        factor = node.inputs[1]
        return replace(inner, scale=b.apply("mul", inner.scale, factor) if inner.scale else factor)
    return inner.mapped(lambda x: b.emit(node.op, x, **node.attrs))


def stored_type(scale: Node) -> DType:
    """Returns the narrow type that a scale was widened from, or else its own type."""
    base = scale
    while is_view(base):
        base = base.inputs[0]
    if base.op == "concat":
        types = {stored_type(part) for part in base.inputs}
        return types.pop() if len(types) == 1 else scale.dtype
    source = base.inputs[0].dtype if base.op == "cast" else scale.dtype
    return source if source in (*NARROW_FLOATS, POWER_OF_TWO) else scale.dtype


def _leaf_indices(node: Node, index: Shape, depth: int = _DEEPEST) -> Iterator[Dim]:
    """Yields the indices at which an element's value is looked up."""
    while is_view(node):
        node, index = node.inputs[0], operand_index(node, index)
    if depth and (is_elementwise(node) or node.op == "concat") and node.static:
        yield from [index[node.attrs["axis"]]] if node.op == "concat" else ()
        for operand in node.inputs:
            yield from _leaf_indices(operand, index, depth - 1)
    else:
        yield from index


def _divisors(value: Dim) -> Iterator[int]:
    for atom in (atom for atoms, _ in terms_of(value) for atom in atoms):
        if isinstance(atom, Call):
            top, bottom = atom.operands
            yield from [bottom] if isinstance(bottom, int) and atom.function == "//" else ()
            yield from _divisors(top)


def steady_run(node: Node | None, axis: int) -> int:
    """Returns the length of the runs of equal neighbours along an axis, such as a scale's group.

    The result is `WHOLE` if the tensor does not change along the axis. Values are looked at only in
    a tensor so small that the builder folds its structure away.
    """
    if node is None:
        return WHOLE
    if node.static and 0 < estimate(node.size) <= EAGER_ELEMENTS:
        values = np.moveaxis(static_value(node), axis, 0)
        if (values == values[:1]).all():
            return WHOLE
    symbol = index_symbols(node.shape)[axis]
    moving = [i for i in _leaf_indices(node, generic_index(node.shape)) if symbol in symbols_of(i)]
    if not moving:
        return WHOLE
    for run in sorted({n for index in moving for n in _divisors(index)}, reverse=True):
        block, place = Symbol("block", ceil_div(node.shape[axis], run)), Symbol("place", run)
        split = {symbol: block.expr * run + place.expr}
        if not any(place in symbols_of(substitute(index, split)) for index in moving):
            return run
    return 1


def thinned(b: Builder, node: Node, axis: int, run: int = WHOLE) -> Node:
    """Keeps one element of each run along the axis."""
    axis %= node.rank
    return b.narrow(node, axis, 0, ceil_div(node.shape[axis], run) if run else 1, run or 1)


def with_signed_codes(b: Builder, coded: Coded) -> Coded:
    """Shifts unsigned codes and their zero point down together, and drops a zero point of 0."""
    codes, zero = coded.codes, coded.zero
    if SIGNED.get(codes.dtype, codes.dtype) != codes.dtype:
        middle = b.constant(1 << bits_of(codes.dtype) - 1, codes.dtype)
        is_computed = codes.dtype == UINT8 and not codes.static
        codes, zero = (
            flipped(b, x) if is_computed else b.cast(b.apply("centre", x, middle), SIGNED[x.dtype])
            for x in (codes, zero or _filled(b, codes, 0))
        )
    if zero and zero.static:
        few = thinned(b, zero, -2, steady_run(zero, -2))
        zero = zero if np.any(static_value(few).astype(INT8)) else None
    return Coded(codes, zero, coded.scale)
