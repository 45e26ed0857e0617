"""Writes elements to the places that index tensors name."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from kernweave.ir.graph import Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, check_range
from kernweave.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS
from kernweave.support.errors import check

Follows: TypeAlias = tuple[int | None, ...]


def _scatter_rule(
    x: Node, updates: Node, *indices: Node, follows: Follows, kind: str | None
) -> Typed:
    """The result is `x` with each update applied in turn.

    An update replaces an element or, with a `kind` of reduction, is combined with it. `follows` has
    an entry for each axis of `x`. A number means that the position along that axis is the update's
    own position along the numbered axis, which the caller has to see is no longer. None means that
    the next of the `indices` gives the position. The indices have the updates' shape.
    """
    check(x.dtype == updates.dtype, f"data {x} and updates {updates} must share a dtype")
    check(all(i.dtype.kind == "i" for i in indices), "indices must be signed integers")
    fits = len(follows) == x.rank > 0 and follows.count(None) == len(indices)
    check(fits and all(i.shape == updates.shape for i in indices), "the indices do not fit")
    if kind is not None:
        check(x.dtype.kind in ELEMENTWISE[REDUCTIONS[kind]].dtype_kinds, f"cannot {kind} {x.dtype}")
    return x.dtype, x.shape


def _scatter(
    out: Sizes, x: Array, updates: Array, *indices: Array, follows: Follows, kind: str | None
) -> Array:
    own, given, places = (
        np.indices(updates.shape, sparse=True),
        iter(indices),
        np.zeros((), np.int64),
    )
    for axis, size in zip(follows, out, strict=True):
        index = next(given).astype(np.int64) if axis is None else own[axis]
        check_range(index, size)
        places = places * size + np.where(index < 0, index + size, index)
    flat, values, result = (
        np.broadcast_to(places, updates.shape).ravel(),
        updates.ravel(),
        x.flatten(),
    )
    if kind is None:
        # NumPy does not promise which of several assignments to one element stands.
        targets, latest = np.unique(flat[::-1], return_index=True)
        result[targets] = values[::-1][latest]
    else:
        step = ELEMENTWISE[REDUCTIONS[kind]].reference
        assert isinstance(step, np.ufunc)
        step.at(result, flat, values)
    return result.reshape(out)


OPS = [
    Op(
        "scatter",
        Kind.STRUCTURED,
        _scatter_rule,
        _scatter,
        reads_once=True,
        takes_epilogue=False,
        checks_indices=True,
    )
]
