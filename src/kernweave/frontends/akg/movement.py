"""Ops that move, repeat or pick elements."""

from __future__ import annotations

from kernweave.contract.symbolic import ceil_div, estimate
from kernweave.frontends.akg.fractal import NZ, SIDE, pack, unpack
from kernweave.frontends.akg.site import Converter, Site, constant, same_but_for_ones
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.shapes import axes_in, axis_in, repeat
from kernweave.support.errors import UnsupportedError, check


def _reshape(s: Site) -> Node:
    s.takes(1, 2)
    return s.b.reshape(s[0], s.shape)


def _broadcast(s: Site) -> Node:
    s.takes(1, 2)
    x = s.operand(0, s.dtype)
    return s.b.broadcast(s.b.reshape(x, ()) if x.size == 1 else x, s.shape)


def _zeros_like(s: Site) -> Node:
    s.takes(1)
    return s.b.broadcast(s.b.constant(0, s[0].dtype), s[0].shape)


def _transpose(s: Site) -> Node:
    s.takes(1, 2)
    return s.b.transpose(s[0], axes_in(s.integers("perm", operand=1), s[0].rank))


def _tile(s: Site) -> Node:
    s.takes(1, 2)
    x, repeats = s[0], s.integers("multiples", operand=1)
    check(min(repeats, default=0) >= 0, f"multiples cannot be negative: {repeats}")
    x = s.b.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    return repeat(s.b, x, [1] * (x.rank - len(repeats)) + repeats)


def _concat(s: Site) -> Node:
    parts = [x if x.rank else s.b.reshape(x, (1,)) for x in s.alike()]
    return s.b.concat(parts, axis_in(s.integer("axis", 0), parts[0].rank))


def _indices(s: Site, position: int) -> Node:
    x = s[position]
    check(x.dtype.kind in "iu", f"indices must be integers, not {x.dtype}")
    if x.dtype.kind == "i":
        return x
    # The largest unsigned values must not turn into negative indices, which count from the end.
    return s.b.cast(s.b.apply("min", x, 2**63 - 1) if x.dtype.itemsize == 8 else x, INT64)


def _gather(s: Site) -> Node:
    s.takes(2, 3)
    if s.integer("batch_dims", 0):
        raise UnsupportedError("batch_dims")
    axis = axis_in(s.integer("axis", 0, operand=2), s[0].rank)
    return s.b.emit("gather", s[0], _indices(s, 1), axis=axis)


def _one_hot(s: Site) -> Node:
    s.takes(3, 4)
    b, indices, count = s.b, _indices(s, 0), len(s.values)
    depth = s.integer("depth", operand=1 if count == 4 else None)
    check(0 <= depth < 2**31, f"the depth cannot be {depth}")
    axis = axis_in(s.integer("axis", -1), indices.rank + 1)
    if indices.dtype.itemsize < 4:
        indices = b.cast(indices, INT64)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    column = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hit = b.apply("eq", column, b.cast(b.iota(shape, axis), indices.dtype))
    on, off = (b.reshape(s.operand(i, s.dtype), ()) for i in (count - 2, count - 1))
    return b.apply("select", hit, on, off)


def _margin(s: Site, name: str) -> tuple[int, ...]:
    sizes = s.integers(name)
    fits = len(sizes) == s[0].rank and min(sizes, default=0) >= 0
    check(fits, f"{name} needs a size for each of {s[0].rank} axes, not {sizes}")
    return tuple(sizes)


def _pad(s: Site) -> Node:
    s.takes(1)
    fill = constant(s.b, s.attr("pad_val", 0), s[0].dtype)
    return s.b.emit("pad", s[0], fill, before=_margin(s, "head"), after=_margin(s, "tail"))


def _unpad(s: Site) -> Node:
    s.takes(1)
    shape = [estimate(n) - cut for n, cut in zip(s[0].shape, _margin(s, "tail"), strict=True)]
    check(min(shape, default=0) >= 0, f"tail is larger than the operand {list(s[0].shape)}")
    return s.b.conform(s[0], shape)


def _strided_slice(s: Site) -> Node:
    s.takes(1, 4)
    b, x = s.b, s[0]
    bounds = [s.integers(name, operand=i) for i, name in enumerate(("begin", "end", "strides"), 1)]
    check(len(set(map(len, bounds))) == 1, "begin, end and strides must be equally long")
    count = len(bounds[0])

    def marked(name: str) -> set[int]:
        """Returns the entries of the slice whose bit is set in this mask."""
        return {i for i in range(count) if s.integer(f"{name}_mask", 0) >> i & 1}

    ellipses = marked("ellipsis")
    added = marked("new_axis") - ellipses
    skipped = x.rank - (count - len(added) - len(ellipses))
    check(len(ellipses) < 2 and skipped >= 0, f"the slice does not fit {list(x.shape)}")
    axis = 0
    for i, (begin, end, step) in enumerate(zip(*bounds, strict=True)):
        if i in ellipses or i in added:
            axis += skipped * (i in ellipses)
            continue
        check(step != 0, "a stride cannot be zero")
        places = range(estimate(x.shape[axis]))
        if i in marked("shrink_axis"):
            check(-len(places) <= begin < len(places), f"{begin} is out of range on axis {axis}")
            picked = places[begin:][:1]
        else:
            picked = places[
                None if i in marked("begin") else begin : None if i in marked("end") else end : step
            ]
        first = picked.start if picked else 0
        x = b.narrow(x, axis, first, len(picked), picked.step if len(picked) > 1 else 1)
        axis += 1
    return x  # the importer's reshape to the declared shape adds and drops axes of size 1


def _trans_data(s: Site) -> Node:
    s.takes(1)
    source = s.attr("src_format", s.op.operands[0].format).text()
    wanted = s.attr("dst_format", s.op.results[0].format).text()
    if {source, wanted} not in ({NZ, "DefaultFormat"}, {NZ, "NCHW"}):
        raise UnsupportedError(f"{source} to {wanted}")
    if wanted == NZ:
        return pack(s.b, s[0])
    whole, shape = unpack(s.b, s[0]), s.integers("output_shape", list(s.shape))
    *batch, rows, columns = [1, 1, *shape]
    padded = (ceil_div(rows, SIDE) * SIDE, ceil_div(columns, SIDE) * SIDE)
    fits = padded == whole.shape[-2:] and same_but_for_ones(batch, whole.shape[:-2])
    check(fits and min(rows, columns) >= 0, f"{list(s[0].shape)} does not unpack to {shape}")
    return s.b.conform(whole, (*whole.shape[:-2], rows, columns))


CONVERTERS: dict[str, Converter] = {
    "Reshape": _reshape,
    "EquivFormat": _reshape,
    "BroadcastTo": _broadcast,
    "ZerosLike": _zeros_like,
    "Transpose": _transpose,
    "Tile": _tile,
    "Concat": _concat,
    "Gather": _gather,
    "OneHot": _one_hot,
    "PadAkg": _pad,
    "UnPadAkg": _unpad,
    "StridedSlice": _strided_slice,
    "TransData": _trans_data,
}
