"""Operators that make, describe or rearrange tensors."""

from __future__ import annotations

from itertools import accumulate

from kernweave.contract.signature import LARGEST_SIZE
from kernweave.contract.symbolic import (
    Call,
    Dim,
    at_least,
    ceil_div,
    clamp,
    is_nonnegative,
    maximum,
    minimum,
    product,
    symbols_of,
    terms_of,
    total,
)
from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.reshaping import reshape
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, Node
from kernweave.lowerings.padding import extended
from kernweave.lowerings.shapes import axes_in, axis_in, repeat
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_PARTS, check_limit


def _constant(s: Site) -> Node:
    for name, dtype in (("float", FLOAT32), ("floats", FLOAT32), ("int", INT64), ("ints", INT64)):
        if (value := s.attr(f"value_{name}", None)) is not None:
            return s.b.constant(value, dtype)
    if (tensor := s.attr("value", None)) is None:
        raise UnsupportedError("a sparse or string value")
    return s.file.constant(s.b, tensor)


def _extents(s: Site, position: int) -> list[Dim]:
    """Returns an input's elements as sizes, which must not be negative."""
    sizes = s.sizes(position)
    for size in sizes:
        s.b.require(size, ">=", 0, "a size cannot be negative")
    return sizes


def _constant_of_shape(s: Site) -> Node:
    tensor = s.attr("value", None)
    fill = s.b.constant(0, FLOAT32) if tensor is None else s.file.constant(s.b, tensor)
    return s.b.broadcast(s.b.reshape(fill, ()), _extents(s, 0))


def _float_count(s: Site) -> Dim:
    """Returns the length of a Range of floats."""
    start, limit, step = (Term(s.b, s.b.reshape(x, ())).to(FLOAT64) for x in s.operands)
    steps = (limit - start) / step
    count = (abs(steps) < LARGEST_SIZE).select(steps.apply("ceil").apply("max", 0), -1)
    (signed,) = s.b.measured(count.to(INT64).node, signed=True)
    s.b.require(signed, ">=", 0, "the range has no end")
    return maximum(signed, 0)


def _integer_count(s: Site) -> Dim:
    """Returns the length of a Range of integers."""
    b = s.b
    # Only the difference becomes a size, so the limits themselves may be of any magnitude.
    s.inputs[1] = b.apply("sub", b.cast(s[1], INT64), b.cast(s[0], INT64))
    (span,), (step,) = s.sizes(1), s.sizes(2)
    b.require(maximum(step, -step), ">=", 1, "the step cannot be zero")
    for symbol in sorted(symbols_of(span) | symbols_of(step)):
        if symbol.signed:
            b.require(LARGEST_SIZE - 1, ">=", maximum(symbol.expr, -symbol.expr), "too large")
    return ceil_div(maximum(span * (2 * at_least(step, 0) - 1), 0), maximum(step, -step))


def _range(s: Site) -> Node:
    b = s.b
    s.attr("stash_type", None)  # never narrower than float32
    count = _float_count(s) if s[0].dtype.kind == "f" else _integer_count(s)
    steps = b.apply("mul", b.cast(b.iota((count,), 0), s[0].dtype), b.reshape(s[2], ()))
    return steps if scalar_of(s[0]) == 0 else b.apply("add", steps, b.reshape(s[0], ()))


def _expand(s: Site) -> Node:
    """Converts Expand. A size that is read from a tensor may prove to be 1, and keep its axis."""
    x, sizes = s[0], _extents(s, 1)
    for axis in range(-min(x.rank, len(sizes)), 0):
        input_size, size = x.shape[axis], sizes[axis]
        if input_size != 1 and any(
            symbol.signed for symbol in symbols_of(size) - symbols_of(input_size)
        ):
            s.b.require(
                (size - 1) * (size - input_size), "==", 0, f"cannot expand {input_size} to {size}"
            )
            sizes[axis] = input_size
    return s.b.broadcast(x, s.b.joint_shape(x.shape, tuple(sizes)))


def _flatten(s: Site) -> Node:
    x, axis = s[0], s.attr("axis", 1)
    check(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return s.b.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _squeeze(s: Site) -> Node:
    """Converts a Squeeze that names its axes. `squeezing.py` has the other kind."""
    x = s[0]
    axes = [axis_in(axis, x.rank) for axis in s.integers(1, "axes") or ()]
    for axis in axes:
        s.b.require(x.shape[axis], "==", 1, f"cannot squeeze axis {axis}")
    return s.b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(s: Site) -> Node:
    axes, shape = s.integers(1, "axes") or [], list(s[0].shape)
    for axis in sorted(axes_in(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return s.b.reshape(s[0], shape)


def _is_crop(size: Dim, span: Dim) -> bool:
    """Tells whether a slice's ends may cross, or its axis has been clamped before."""
    calls = (atom for atoms, _ in terms_of(size) for atom in atoms if isinstance(atom, Call))
    return not is_nonnegative(span) or any(call.function != "//" for call in calls)


def _slice_axis(b: Builder, x: Node, axis: int, start: Dim, end: Dim, step: int) -> Node:
    check(step != 0, "a step cannot be zero")
    size = x.shape[axis]

    def from_start(bound: Dim) -> Dim:
        return bound + size * at_least(-1, bound)

    def place(bound: Dim, low: Dim, high: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= LARGEST_SIZE:
            return high if bound > 0 else minimum(low, high)
        return clamp(from_start(bound), low, high)

    step = max(-LARGEST_SIZE, min(step, LARGEST_SIZE))
    if step > 0:
        first = place(start, 0, size)
        span = place(end, 0, size) - first
        # With both ends clamped, the parts of a split add up to the whole. But that formula uses
        # the size several times, so it would grow with each crop of a crop.
        if isinstance(start, int) and isinstance(end, int) and _is_crop(size, span):
            top = (
                size if end >= LARGEST_SIZE else minimum(from_start(max(end, -LARGEST_SIZE)), size)
            )
            span = top - maximum(from_start(max(-LARGEST_SIZE, min(start, LARGEST_SIZE))), 0)
    else:
        first = place(start, 0, size - 1)
        span = first - place(end, -1, size - 1)
    count = ceil_div(maximum(span, 0), abs(step))
    # Where the plain start gives the same elements, it makes for simpler addresses.
    return b.narrow(x, axis, start if step > 0 and is_nonnegative(start) else first, count, step)


def _slice(s: Site) -> Node:
    x, starts = s[0], s.sizes(1)
    axes = axes_in(s.integers(3) or range(len(starts)), x.rank)
    steps = s.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, s.sizes(2), steps, strict=True):
        x = _slice_axis(s.b, x, axis, start, end, step)
    return x


def _split(s: Site) -> list[Node]:
    x, axis = s[0], axis_in(s.attr("axis", 0), s[0].rank)
    parts, size = s.attr("num_outputs", len(s.outputs)), x.shape[axis]
    sizes = s.sizes(1) if s.optional(1) else s.attr("split", None)
    if sizes is None:
        check(parts > 0, f"it cannot make {parts} parts")
        check_limit(parts, MOST_PARTS, "it makes {} parts")
        share = ceil_div(size, parts)
        sizes = [share] * (parts - 1) + [size - share * (parts - 1)]
    for part in sizes:
        s.b.require(part, ">=", 0, "a part cannot be negative")
    s.b.require(total(sizes), "==", size, "the parts must add up to the axis")
    starts = accumulate(sizes, initial=0)
    return [s.b.narrow(x, axis, start, part) for start, part in zip(starts, sizes, strict=False)]


def _tile(s: Site) -> Node:
    return repeat(s.b, s[0], _extents(s, 1))


def _pad(s: Site) -> Node:
    b, x, mode, pads = s.b, s[0], s.attr("mode", "constant"), s.sizes(1)
    check(mode in ("constant", "edge", "reflect", "wrap"), f"{mode!r} is not a mode")
    axes = axes_in(s.integers(3) or range(x.rank), x.rank)
    check(len(pads) == 2 * len(axes), f"{len(axes)} axes need {2 * len(axes)} pads")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for axis, low, high in zip(axes, pads, pads[len(axes) :], strict=False):
        before[axis], after[axis] = low, high
    added = [tuple(maximum(pad, 0) for pad in side) for side in (before, after)]
    if mode == "constant":
        # A negative pad may remove what the other end has added.
        fill = b.reshape(s.optional(2) or b.constant(0, x.dtype), ())
        x = b.emit("pad", x, fill, before=added[0], after=added[1])
    for axis, (low, high) in enumerate(zip(*added, strict=True)):
        change = before[axis] + after[axis]
        remaining = s[0].shape[axis] + (change if mode == "constant" else change - low - high)
        b.require(remaining, ">=", 0, "negative pads remove more than the axis has")
        x = b.narrow(x, axis, maximum(-before[axis], 0), remaining)
        if mode != "constant":
            x = extended(b, x, mode, axis, low, high)
    return x


def _gather(s: Site) -> Node:
    b, x, indices = s.b, s[0], s[1]
    axis = axis_in(s.attr("axis", 0), x.rank)
    index, size = scalar_of(indices), x.shape[axis]
    if not isinstance(index, int) or indices.size != 1:
        return b.emit("gather", x, indices, axis=axis)
    b.require(size, ">=", max(index + 1, -index), f"index {index} is out of range")
    picked = b.narrow(x, axis, index if index >= 0 else size + index, 1)
    return b.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(s: Site) -> Node:
    b, x, indices = s.b, s[0], s[1]
    axis = axis_in(s.attr("axis", 0), x.rank)
    check(x.rank == indices.rank, f"data {x} and indices {indices} must have one rank")
    places = [indices if a == axis else b.iota(indices.shape, a) for a in range(x.rank)]
    return b.emit("gather", x, *places, axis=0)


def _gather_nd(s: Site) -> Node:
    b, x, indices = s.b, s[0], s[1]
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise UnsupportedError("index tuples of a run-time length")
    check(depth <= x.rank, f"{depth} indices are too many for {x}")
    batch_axes = s.attr("batch_dims", 0)
    check(0 <= batch_axes <= len(outer), f"{indices} has no {batch_axes} batch axes")
    places = [b.iota(tuple(outer), axis) for axis in range(batch_axes)]
    places += [b.reshape(b.narrow(indices, len(outer), i, 1), outer) for i in range(depth)]
    return b.emit("gather", x, *places, axis=0)


def _triangle(s: Site) -> Node:
    b, x = s.b, s[0]
    offset = b.apply("sub", b.iota(x.shape[-2:], 1), b.iota(x.shape[-2:], 0))
    diagonal = b.reshape(s.optional(1) or b.constant(0, INT64), ())
    keep = b.apply("le", *((diagonal, offset) if s.attr("upper", 1) else (offset, diagonal)))
    return b.apply("select", keep, x, b.constant(0, x.dtype))


def _depth_to_space(s: Site) -> Node:
    b, block, mode = s.b, s.attr("blocksize"), s.attr("mode", "DCR")
    check(block > 0 and mode in ("DCR", "CRD"), f"blocks of {block} in mode {mode!r} are not valid")
    batch, channels, height, width = s[0].shape
    depth = channels // (block * block)
    split = (block, block, depth) if mode == "DCR" else (depth, block, block)
    x = b.reshape(s[0], (batch, *split, height, width))
    x = b.transpose(x, [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3])
    return b.reshape(x, (batch, depth, height * block, width * block))


def _space_to_depth(s: Site) -> Node:
    b, block, mode = s.b, s.attr("blocksize"), s.attr("mode", "DCR")
    check(block > 0 and mode in ("DCR", "CRD"), f"blocks of {block} in mode {mode!r} are not valid")
    batch, channels, height, width = s[0].shape
    for size in (height, width):
        b.require(size % block, "==", 0, "the blocks must fill the image")
    x = b.reshape(s[0], (batch, channels, height // block, block, width // block, block))
    x = b.transpose(x, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return b.reshape(x, (batch, channels * block * block, height // block, width // block))


def _one_hot(s: Site) -> Node:
    b, axis = s.b, axis_in(s.attr("axis", -1), s[0].rank + 1)
    s.inputs[1] = b.cast(s[1], INT64)
    (depth,), before, after = _extents(s, 1), s[0].shape[:axis], s[0].shape[axis:]
    index = Term(b, b.reshape(s[0], (*before, 1, *after))).to(INT64)
    if s.opset >= 11:
        index = (index < 0).select(index + b.sizes(depth), index)
    off, on = (b.reshape(b.narrow(b.reshape(s[2], (2,)), 0, n, 1), ()) for n in (0, 1))
    return index.eq(b.iota((*before, depth, *after), axis)).select(on, off).node


def _eye_like(s: Site) -> Node:
    b, x = s.b, s[0]
    check(x.rank == 2, f"{x} is not a matrix")
    diagonal = (Term(b, b.iota(x.shape, 1)) - b.iota(x.shape, 0)).eq(s.attr("k", 0))
    return diagonal.to(dtype_of(code) if (code := s.attr("dtype", 0)) else x.dtype).node


def _reverse_sequence(s: Site) -> Node:
    b, x, batch, time = s.b, s[0], s.attr("batch_axis", 1), s.attr("time_axis", 0)
    check({batch, time} == {0, 1}, "the batch and time axes must be 0 and 1")
    shape = x.shape[:2]
    lengths = Term(b, b.reshape(s[1], [1 if axis == time else shape[axis] for axis in (0, 1)]))
    step = Term(b, b.iota(shape, time))
    places = {
        batch: b.iota(shape, batch),
        time: (step < lengths).select(lengths - 1 - step, step).node,
    }
    return b.emit("gather", x, places[0], places[1], axis=0)


def _center_crop_pad(s: Site) -> Node:
    b, x = s.b, s[0]
    axes = axes_in(s.attr("axes", range(x.rank)), x.rank)
    for axis, wanted in zip(axes, _extents(s, 1), strict=True):
        kept = minimum(x.shape[axis], wanted)
        x = b.narrow(x, axis, (x.shape[axis] - kept) // 2, kept)
        low = (wanted - kept) // 2
        before, after = (
            tuple(n * (a == axis) for a in range(x.rank)) for n in (low, wanted - kept - low)
        )
        x = b.emit("pad", x, b.constant(0, x.dtype), before=before, after=after)
    return x


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": in_float32(_range, exact=True),
    "Identity": lambda s: s[0],
    "Shape": lambda s: s.b.sizes(s[0].shape[s.attr("start", 0) : s.attr("end", None)]),
    "Size": lambda s: s.b.sizes(s[0].size),
    "Reshape": reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda s: s.b.transpose(s[0], s.attr("perm", range(s[0].rank)[::-1])),
    "Expand": _expand,
    "Concat": lambda s: s.b.concat(
        s.operands, axis_in(s.attr("axis") if s.opset >= 4 else s.attr("axis", 1), s[0].rank)
    ),
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "EyeLike": _eye_like,
    "ReverseSequence": _reverse_sequence,
    "CenterCropPad": _center_crop_pad,
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
