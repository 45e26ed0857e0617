"""The ops that pick each element from one of their operands at run time."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.contract.symbolic import Dim, Shape, total
from kernweave.ir.graph import Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, check_range, replace_axis
from kernweave.support.errors import check


def _pad_rule(x: Node, fill: Node, *, before: Shape, after: Shape) -> Typed:
    check(fill.dtype == x.dtype and fill.rank == 0, f"the fill must be one {x.dtype} value")
    return x.dtype, tuple(map(total, zip(before, x.shape, after, strict=True)))


def _pad(out: Sizes, x: Array, fill: Array, *, before: Sizes, after: Sizes) -> Array:
    result = np.full(out, fill, x.dtype)
    result[tuple(slice(b, b + n) for b, n in zip(before, x.shape, strict=True))] = x
    return result


def _concat_rule(*parts: Node, axis: int) -> Typed:
    kinds = {(x.dtype, replace_axis(x.shape, axis)) for x in parts}
    check(len(kinds) == 1, f"cannot join {list(parts)} on axis {axis}")
    return parts[0].dtype, replace_axis(parts[0].shape, axis, total(x.shape[axis] for x in parts))


def _concat(out: Sizes, *parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _gather_rule(x: Node, *indices: Node, axis: int, margin: Dim | None = None) -> Typed:
    """Several index tensors of one shape pick from as many neighbouring axes, from `axis` on.

    A `margin` promises that, after so many picks, one vector of indices counts through the whole
    axis, as a reflecting pad's does, and that all are int64 from 0 to below the axis's size. It
    changes no result, and lets a kernel copy that part.
    """
    check(all(i.dtype.kind == "i" for i in indices), "indices must be signed integers")
    check(len({i.shape for i in indices}) == 1, "index tensors must share a shape")
    check(axis + len(indices) <= x.rank, f"{len(indices)} indices are too many for {x}")
    return x.dtype, (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(indices) :])


def _gather(out: Sizes, x: Array, *indices: Array, axis: int, margin: int | None = None) -> Array:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        check_range(index, size)
    picks: tuple[Any, ...] = (*[slice(None)] * axis, *indices)
    return np.asarray(x[picks])


def _gather_touches(node: Node) -> dict[Node, Dim]:
    return {node.inputs[0]: node.size}


OPS = [
    Op("pad", Kind.MOVE, _pad_rule, _pad, reads_once=True),
    Op("concat", Kind.MOVE, _concat_rule, _concat, reads_once=True),
    Op(
        "gather",
        Kind.MOVE,
        _gather_rule,
        _gather,
        checks_indices=True,
        touches=_gather_touches,
    ),
]
