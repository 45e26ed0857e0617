"""Arithmetic on floats that are narrower than float32.

An operator widens its operands to float32 and rounds its result back. Where one operator feeds
another, the rounding between them is skipped, unless the reader needs the exact operand.
"""

from __future__ import annotations

from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.op import Kind
from kernweave.ir.registry import op_of


def rounded_to(b: Builder, x: Node, dtype: DType) -> Node:
    """Casts an operator's float32 result to its own type. `widened` may skip this rounding."""
    return b.emit("cast", x, to=dtype, implied=True) if dtype in NARROW_FLOATS else b.cast(x, dtype)


def _unrounded(b: Builder, x: Node, depth: int = 5) -> Node | None:
    """Returns `x` as it was before `rounded_to`, or None if that did not produce it.

    It looks back through at most `depth` ops that only move elements.
    """
    if x.op == "cast" and x.attrs.get("implied"):
        return x.inputs[0]
    if not depth or not (x.op == "select" or op_of(x).kind in (Kind.VIEW, Kind.MOVE)):
        return None
    found = {y: _unrounded(b, y, depth - 1) for y in x.inputs if y.dtype == x.dtype}
    if not any(found.values()):
        return None
    operands = (found[y] or b.cast(y, FLOAT32) if y in found else y for y in x.inputs)
    return b.emit(x.op, *operands, **x.attrs)


def widened(b: Builder, x: Node, exact: bool = False) -> Node:
    """Returns a narrow float as float32, and any other tensor as it is.

    Unless `exact` is set, the value is the one from before its producer rounded it.
    """
    if x.dtype not in NARROW_FLOATS:
        return x
    return (None if exact else _unrounded(b, x)) or b.cast(x, FLOAT32)
