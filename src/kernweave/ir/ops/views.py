"""Views, which show a tensor's elements under other indices. `ir/indexing.py` maps the indices."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Shape, product
from kernweave.ir.graph import Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check


def _reshape_rule(x: Node, *, shape: Shape) -> Typed:
    if isinstance(x.size, int) and isinstance(product(shape), int):
        check(x.size == product(shape), f"cannot reshape {list(x.shape)} to {list(shape)}")
    return x.dtype, shape


def _transpose_rule(x: Node, *, perm: Sizes) -> Typed:
    check(sorted(perm) == list(range(x.rank)), f"{list(perm)} does not permute {x.rank} axes")
    return x.dtype, tuple(x.shape[axis] for axis in perm)


def _broadcast_rule(x: Node, *, shape: Shape) -> Typed:
    fits = x.rank == len(shape) and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True))
    check(fits, f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return x.dtype, shape


def _stretch_rule(x: Node, *, shape: Shape) -> Typed:
    """A stretch is a broadcast of open sizes. Each is 1 or the new size, as only a call shows."""
    pairs = zip(x.shape, shape, strict=False)
    fits = x.rank == len(shape) and all(a == b or not isinstance(a, int) for a, b in pairs)
    check(fits, f"cannot stretch {list(x.shape)} to {list(shape)}")
    return x.dtype, shape


def _slice_rule(x: Node, *, starts: Shape, steps: Sizes, shape: Shape) -> Typed:
    check(x.rank == len(starts) == len(steps) == len(shape), "a slice names every axis")
    return x.dtype, shape


def slice_array(out: Sizes, x: Array, *, starts: Sizes, steps: Sizes, shape: Sizes) -> Array:
    x = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return np.asarray(x)[tuple(slice(size) for size in out)]


OPS = [
    Op("reshape", Kind.VIEW, _reshape_rule, lambda out, x, **_: x.reshape(out)),
    Op("transpose", Kind.VIEW, _transpose_rule, lambda out, x, *, perm: x.transpose(perm)),
    Op("broadcast", Kind.VIEW, _broadcast_rule, lambda out, x, **_: np.broadcast_to(x, out)),
    Op("stretch", Kind.VIEW, _stretch_rule, lambda out, x, **_: np.broadcast_to(x, out)),
    Op("slice", Kind.VIEW, _slice_rule, slice_array),
]
