"""The usual forms of a scatter.

`kind` is None to overwrite. Otherwise it is `sum`, `prod`, `max`, `min` or `mean`, and combines the
updates with the old value. Updates apply in row-major order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kernweave.contract.symbolic import Shape
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import BOOL, FLOAT32, FLOAT64, Node
from kernweave.ir.ops.scatter import Follows
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import UnsupportedError, check

_ON_BOOLS = {"sum": "max", "prod": "min"}
_UINT64 = np.dtype("u8")


def _mean(b: Builder, x: Node, updates: Node, add: Callable[[Node, Node], Node]) -> Node:
    """Returns the mean of each element and its updates. `add` scatters a sum.

    Integers round down. Their high and low halves are summed apart, so that nothing overflows.
    """
    check(x.dtype.kind not in "bc", f"cannot take a mean of {x.dtype}")
    wide = _UINT64 if x.dtype.kind in "iu" else FLOAT64

    def total(part: Callable[[Node], Node]) -> Node:
        return add(part(b.cast(x, wide)), part(b.cast(updates, wide)))

    count = total(lambda y: b.broadcast(b.constant(1, wide), y.shape))
    if wide == FLOAT64:
        return b.cast(b.apply("div", total(lambda y: y), count), x.dtype)
    shift = 1 << 63 if x.dtype.kind == "i" else 0  # makes every number non-negative
    high = total(lambda y: b.apply("shr", b.apply("add", y, shift), 32))
    low = total(lambda y: b.apply("and", y, (1 << 32) - 1))
    low = b.apply("add", low, b.apply("mul", b.apply("rem", high, count), 1 << 32))
    high = b.apply("mul", b.apply("div", high, count), 1 << 32)
    return b.cast(b.apply("sub", b.apply("add", high, b.apply("div", low, count)), shift), x.dtype)


def _emit(
    b: Builder, x: Node, updates: Node, indices: Sequence[Node], follows: Follows, kind: str | None
) -> Node:
    check(x.dtype == updates.dtype, f"data {x} and updates {updates} must share a dtype")
    if updates.size == 0:
        return x
    if kind == "mean":
        return _mean(b, x, updates, lambda old, new: _emit(b, old, new, indices, follows, "sum"))
    dtype = x.dtype
    if kind and dtype == BOOL:
        kind = _ON_BOOLS.get(kind, kind)
    if kind and dtype in NARROW_FLOATS:
        x, updates = b.cast(x, FLOAT32), b.cast(updates, FLOAT32)
    return b.cast(b.emit("scatter", x, updates, *indices, follows=follows, kind=kind), dtype)


def _required_shape(b: Builder, updates: Node, shape: Shape) -> Node:
    reason = f"the updates {updates} must have the shape {list(shape)}"
    check(updates.rank == len(shape), reason)
    for have, want in zip(updates.shape, shape, strict=True):
        b.require(have, "==", want, reason)
    return b.conform(updates, shape)


def scatter(
    b: Builder,
    x: Node,
    indices: Sequence[Node],
    updates: Node,
    axis: int = 0,
    kind: str | None = None,
) -> Node:
    """Writes what `gather` would read: `x[:, ..., *indices] = updates`, starting at `axis`.

    The indices broadcast together, and the updates broadcast to the shape that the indices pick.
    """
    end = axis + len(indices)
    check(end <= x.rank, f"{len(indices)} indices are too many for {x}")
    picked = b.joint_shape((), *(index.shape for index in indices))
    shape, ones = (*x.shape[:axis], *picked, *x.shape[end:]), (1,) * (x.rank - end)
    spread = [b.broadcast(b.reshape(i, (*i.shape, *ones)), shape) for i in indices]
    follows = (*range(axis), *[None] * len(indices), *range(axis + len(picked), len(shape)))
    return _emit(b, x, b.broadcast(updates, shape), spread, follows, kind)


def scatter_elements(
    b: Builder, x: Node, indices: Node, updates: Node, axis: int, kind: str | None = None
) -> Node:
    """Writes each update at its own position, except along `axis`, where its index applies."""
    axis = axis_in(axis, x.rank)
    check(x.rank == indices.rank, f"data {x} and indices {indices} must have one rank")
    follows = tuple(None if a == axis else a for a in range(x.rank))
    for a in set(range(x.rank)) - {axis}:
        b.require(x.shape[a], ">=", indices.shape[a], f"indices {indices} reach past data {x}")
    return _emit(b, x, _required_shape(b, updates, indices.shape), [indices], follows, kind)


def scatter_nd(b: Builder, x: Node, indices: Node, updates: Node, kind: str | None = None) -> Node:
    """Writes at index tuples, which fill the last axis of `indices` and index the first of `x`."""
    check(indices.rank > 0, "the indices need at least one axis")
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise UnsupportedError("index tuples of a run-time length")
    check(depth > 0, "the index tuples are empty")
    places = [b.reshape(b.narrow(indices, len(outer), i, 1), outer) for i in range(depth)]
    return scatter(b, x, places, _required_shape(b, updates, (*outer, *x.shape[depth:])), 0, kind)
