"""Sums, products, maxima and minima over any axes. The reduced axes stay, with size 1."""

from __future__ import annotations

import numpy as np

from kernweave.ir.graph import Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, widened
from kernweave.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS, identity_of
from kernweave.support.errors import check


def _reduce_rule(x: Node, *, kind: str, axes: Sizes) -> Typed:
    check(x.dtype.kind in ELEMENTWISE[REDUCTIONS[kind]].dtype_kinds, f"cannot {kind} {x.dtype}")
    return x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _reduce(out: Sizes, x: Array, *, kind: str, axes: Sizes) -> Array:
    initial, x = identity_of(kind, x.dtype), widened(x) if kind in ("sum", "prod") else x
    return np.asarray(getattr(np, kind)(x, axis=axes, keepdims=True, initial=initial))


OPS = [Op("reduce", Kind.REDUCTION, _reduce_rule, _reduce, reads_once=True)]
