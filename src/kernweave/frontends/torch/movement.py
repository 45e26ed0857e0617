"""Operators that make or rearrange tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from kernweave.contract.signature import LARGEST_SIZE
from kernweave.contract.symbolic import (
    Dim,
    at_least,
    ceil_div,
    clamp,
    dense_strides,
    maximum,
    product,
    total,
)
from kernweave.frontends.torch.examples import expression_of, memory_order
from kernweave.frontends.torch.site import Converter, Site, fixed, named
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT64, INT64, Node
from kernweave.lowerings.padding import extended
from kernweave.lowerings.shapes import repeat
from kernweave.support.errors import UnsupportedError


def axis_of(x: Node, dim: int) -> int:
    """Returns an axis counted from the start. PyTorch has checked it, and gives scalars axis 0."""
    return dim % max(x.rank, 1)


def _filled(s: Site, value: Any) -> Node:
    return s.b.broadcast(s.stored(value), s.shape)


def _arange(s: Site, *limits: Any, step: Any = 1) -> Node:
    start, _, step = (0, *limits, step) if len(limits) == 1 else (*limits, step)[:3]
    b, wide = s.b, INT64 if s.dtype.kind in "iu" else FLOAT64
    steps = b.apply("mul", b.cast(b.iota(s.shape, 0), wide), s.stored(step, wide))
    return s.stored(steps if start == 0 else b.apply("add", steps, s.stored(start, wide)))


def _transpose(s: Site, x: Node, first: int = 0, second: int = -1) -> Node:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return s.b.transpose(x, [swap.get(axis, axis) for axis in range(x.rank)])


def _bitcast(s: Site, x: Node, dtype: Any) -> Node:
    if x.dtype.itemsize != s.dtype.itemsize or not {x.dtype.kind, s.dtype.kind} <= set("fiu"):
        raise UnsupportedError(f"{x.dtype} seen as {s.dtype}")
    return s.b.bitcast(x, s.dtype)


def _bounds(size: Dim, start: Dim | None, end: Dim | None, step: Dim) -> tuple[Dim, Dim, int]:
    """Returns a slice's first index, its length and its step."""

    def place(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= LARGEST_SIZE:
            return size if bound > 0 else 0
        return clamp(bound + size * at_least(-1, bound), 0, size)

    first, (stride,) = place(start or 0), fixed([step], "a step")
    last = size if end is None else place(end)
    return first, ceil_div(maximum(last - first, 0), stride), stride


def _slice(s: Site, x: Node, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Node:
    axis = axis_of(x, dim)
    first, count, stride = _bounds(x.shape[axis], start, end, step)
    s.b.require(count, "==", s.shape[axis], "the program was traced for other sizes")
    return s.b.narrow(x, axis, first, s.shape[axis], stride)


def _place(b: Builder, size: Dim, index: Dim) -> Dim:
    """Requires an index to be in range, and returns it counted from the start."""
    b.require(size, ">=", maximum(index + 1, -index), f"index {index} is out of range")
    return index + size * at_least(-1, index)


def _select(s: Site, x: Node, dim: int, index: Dim) -> Node:
    return s.b.narrow(x, axis_of(x, dim), _place(s.b, x.shape[dim], index), 1)


def _slice_scatter(
    s: Site, x: Node, part: Node, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Node:
    b, axis, part = s.b, axis_of(x, dim), s.stored(part)
    first, count, stride = _bounds(x.shape[axis], start, end, step)
    b.require(count, "==", part.shape[axis], "the program was traced for other sizes")
    if count == 0:
        return x
    if stride == 1:
        past = first + part.shape[axis]
        after = b.narrow(x, axis, past, x.shape[axis] - past)
        return b.concat([b.narrow(x, axis, 0, first), part, after], axis)
    b.require(count, ">=", 1, "the slice cannot be empty")
    offset = b.apply("sub", b.iota((x.shape[axis],), 0), b.sizes(first))
    source = b.apply("min", b.apply("max", b.apply("div", offset, stride), 0), b.sizes(count - 1))
    lands = b.apply("eq", b.apply("mul", source, stride), offset)
    lands = b.reshape(lands, lands.shape + (1,) * (x.rank - axis - 1))
    return b.apply("select", lands, b.emit("gather", part, source, axis=axis), x)


def _select_scatter(s: Site, x: Node, part: Node, dim: int, index: Dim) -> Node:
    axis, place = axis_of(x, dim), _place(s.b, x.shape[dim], index)
    part = s.b.reshape(part, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return _slice_scatter(s, x, part, axis, place, place + 1, 1)


def _split(s: Site, x: Node, sizes: Any, dim: int) -> list[Node]:
    axis = axis_of(x, dim)
    parts = [s.sizes.shape(example)[axis] for example in s.node.meta["val"]]
    for part in parts:
        s.b.require(part, ">=", 0, "a part cannot be negative")
    s.b.require(total(parts), "==", x.shape[axis], "the parts must add up to the axis")
    return [s.b.narrow(x, axis, total(parts[:i]), part) for i, part in enumerate(parts)]


def _cat(s: Site, parts: Sequence[Node], dim: int) -> Node:
    # An empty vector may be joined to a tensor of any rank.
    kept = [s.stored(x) for x in parts if x.rank == len(s.shape)]
    return s.b.concat(kept, axis_of(kept[0], dim))


def _repeat(s: Site, x: Node, repeats: Sequence[Dim]) -> Node:
    return repeat(s.b, s.b.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape), repeats)


def _flip(s: Site, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = s.b.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _pad(s: Site, x: Node, pads: Sequence[Dim], value: Any = None, mode: str = "constant") -> Node:
    none: list[Dim] = [0] * (x.rank - len(pads) // 2)
    before, after = none + list(pads[-2::-2]), none + list(pads[::-2])
    added = [tuple(maximum(pad, 0) for pad in side) for side in (before, after)]
    if mode == "constant":
        x = s.b.emit("pad", x, s.stored(value), before=added[0], after=added[1])
    else:
        for axis, (low, high) in enumerate(zip(*added, strict=True)):
            x = extended(s.b, x, mode, axis, low, high)
    for axis, size in enumerate(s.shape):
        s.b.require(size, ">=", 0, "negative pads remove more than the axis has")
        x = s.b.narrow(x, axis, maximum(-before[axis], 0), size)
    return x


def _unfold(s: Site, x: Node, dim: int, size: Dim, step: Dim) -> Node:
    b, axis = s.b, axis_of(x, dim)
    shape = (s.shape[axis], size)
    places = b.apply("add", b.apply("mul", b.iota(shape, 0), b.sizes(step)), b.iota(shape, 1))
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return b.transpose(b.emit("gather", x, places, axis=axis), order)


def _diagonal(s: Site, x: Node, offset: int, first: int, second: int) -> Node:
    b, pair = s.b, [axis_of(x, first), axis_of(x, second)]
    x = b.transpose(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    places = [b.apply("add", b.iota(s.shape[-1:], 0), max(n, 0)) for n in (-offset, offset)]
    return b.emit("gather", x, *places, axis=x.rank - 2)


def _as_strided(s: Site, x: Node, size: Any, strides: Sequence[Dim], offset: Dim | None) -> Node:
    b, example = s.b, s.node.args[0].meta["val"]
    order = memory_order(example)
    if order is None or expression_of(example.storage_offset()) != 0:
        raise UnsupportedError("an operand that is only part of its memory")
    flat, shape = b.reshape(b.transpose(x, order), (x.size,)), s.shape
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    if not offset and product(shape) == x.size and all(n == 1 or a == d for n, a, d in axes):
        return b.reshape(flat, shape)
    last = (offset or 0) + total((n - 1) * a for n, a in zip(shape, strides, strict=True))
    if isinstance(gap := x.size - 1 - last, int) and gap < 0:
        raise UnsupportedError("an operand that is only part of its memory")
    places = b.broadcast(b.sizes(offset or 0), shape)
    for axis, stride in enumerate(strides):
        places = b.apply("add", places, b.apply("mul", b.iota(shape, axis), b.sizes(stride)))
    return b.emit("gather", flat, places, axis=0)


_RESHAPES = "view _unsafe_view view_copy squeeze squeeze_copy unsqueeze unsqueeze_copy"
_COPIES = "clone alias detach lift_fresh_copy _to_copy"
CONVERTERS: dict[str, Converter] = {
    **named("zeros zeros_like new_zeros empty empty_like new_empty", lambda s, *_: _filled(s, 0)),
    **named("empty_strided empty_permuted new_empty_strided", lambda s, *_: _filled(s, 0)),
    **named("ones ones_like new_ones", lambda s, *_: _filled(s, 1)),
    **named("full full_like new_full fill scalar_tensor", lambda s, *x: _filled(s, x[-1])),
    "arange": _arange,
    **named(_COPIES, lambda s, x: s.stored(x)),
    "prims.convert_element_type": lambda s, x, dtype: s.stored(x),
    "copy": lambda s, x, source, non_blocking: _filled(s, source),
    **named(_RESHAPES, lambda s, x, *_: s.b.reshape(x, s.shape)),
    **named("view.dtype view_copy.dtype", _bitcast),
    "expand": lambda s, x, size: s.b.broadcast(x, s.shape),
    "permute": lambda s, x, dims: s.b.transpose(x, [axis_of(x, dim) for dim in dims]),
    **named("t transpose", _transpose),
    "slice": _slice,
    "select": _select,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    **named("split split_with_sizes", _split),
    "cat": _cat,
    "repeat": _repeat,
    "flip": _flip,
    "constant_pad_nd": _pad,
    **{f"reflection_pad{n}d": partial(_pad, mode="reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_pad, mode="edge") for n in (1, 2, 3)},
    "unfold": _unfold,
    "diagonal": _diagonal,
    "as_strided": _as_strided,
}
