"""Running totals along an axis, such as a cumulative sum."""

from __future__ import annotations

import math

import numpy as np

from kernweave.ir.graph import DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS, identity_of
from kernweave.support.errors import check

LOG_SUM_EXP = "logsumexp"


def start_of(kind: str, dtype: DType) -> float:
    """Returns the total of no elements."""
    return -math.inf if kind == LOG_SUM_EXP else identity_of(kind, dtype)


def _scan_rule(x: Node, *, kind: str, axis: int, exclusive: bool, reverse: bool) -> Typed:
    """Totals each element with those before it or, if `reverse`, with those after it.

    An `exclusive` total leaves the element itself out.
    """
    kinds = "f" if kind == LOG_SUM_EXP else ELEMENTWISE[REDUCTIONS[kind]].dtype_kinds
    check(x.dtype.kind in kinds, f"cannot take a running {kind} of {x.dtype}")
    check(0 <= axis < x.rank, f"{x} has no axis {axis}")
    return x.dtype, x.shape


def _scan(out: Sizes, x: Array, *, kind: str, axis: int, exclusive: bool, reverse: bool) -> Array:
    step = np.logaddexp if kind == LOG_SUM_EXP else ELEMENTWISE[REDUCTIONS[kind]].reference
    assert isinstance(step, np.ufunc)
    dtype, direction = np.dtype("f8") if x.dtype.kind == "f" else x.dtype, -1 if reverse else 1
    totals = step.accumulate(np.moveaxis(x, axis, 0)[::direction], dtype=dtype)
    if exclusive:
        totals = np.roll(totals, 1, 0)
        totals[:1] = start_of(kind, x.dtype)
    return np.moveaxis(totals[::direction], 0, axis)


OPS = [Op("scan", Kind.STRUCTURED, _scan_rule, _scan, reads_once=True)]
