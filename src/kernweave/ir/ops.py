"""Every primitive's type rule and, next to it, its meaning in NumPy.

A rule takes the input nodes and the attributes, and returns a dtype and a shape. A meaning takes
the result's shape, the input arrays and the attributes, all with sizes made concrete.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.script import fresh_entropy
from kernweave.contract.symbolic import Dim, Shape, ceil_div, product, total
from kernweave.ir import decoding, ordering, recurrence, scanning, scattering
from kernweave.ir.bounds import IndexOutOfRange as IndexOutOfRange
from kernweave.ir.bounds import check_range
from kernweave.ir.decoding import Array, Sizes, Typed
from kernweave.ir.dtypes import BFLOAT16, INT8, INT16, INT32, UINT8
from kernweave.ir.elementwise import ELEMENTWISE, REDUCTIONS, identity_of
from kernweave.ir.graph import BOOL, FLOAT16, FLOAT32, INT64, DType, Node, Weight
from kernweave.support.errors import ModelError, check
from kernweave.support.limits import MOST_ELEMENTS, MOST_TAPS, check_limit

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

HADAMARD_BLOCK = 16
_HALVES = (FLOAT16, BFLOAT16)
VIEWS = frozenset(["reshape", "transpose", "slice", "broadcast"])
STRUCTURED = frozenset(
    ["matmul", "conv", "pool", "attention", "to_tiles", "from_tiles"]
    + ["top_k", "block_scores", "causal_attention", "delta_scan", "routed_matmul"]
    + ["scan", "scatter", "row_order", "suppress", "recurrence"]
)


@dataclass(frozen=True)
class Op:
    rule: Callable[..., Typed]
    meaning: Callable[..., Array]


def _declared(*, dtype: DType, shape: Shape, **_: Any) -> Typed:
    return dtype, shape


def _declared_elsewhere(*_: Any, **attrs: Any) -> Array:
    raise AssertionError("control flow is the interpreter's own")


def _constant(out: Sizes, *, data: bytes | Weight, dtype: DType, shape: Shape) -> Array:
    flat = data.load() if isinstance(data, Weight) else np.frombuffer(data, dtype)
    return flat.reshape(out)


def _elementwise(name: str) -> Op:
    info = ELEMENTWISE[name]

    def rule(*inputs: Node, to: DType | None = None, **marks: object) -> Typed:
        check(len(inputs) == info.arity, f"takes {info.arity} operands, not {len(inputs)}")
        values = inputs[1:] if name == "select" else inputs
        check(name != "select" or inputs[0].dtype == BOOL, "the condition must be bool")
        dtype = values[0].dtype
        # Nearly every node passes through here, so messages are formatted only on failure.
        if any(x.dtype != dtype for x in values):
            found = " and ".join(str(x.dtype) for x in values)
            raise ModelError(f"operands must share a dtype, not {found}")
        if dtype.kind not in info.kinds:
            raise ModelError(f"{name} is not defined for {dtype}")
        if any(x.shape != inputs[0].shape for x in inputs):
            raise ModelError(f"shapes differ: {inputs}")
        return next(x for x in (info.result, to, dtype) if x is not None), inputs[0].shape

    if name == "bitcast":
        return Op(rule, lambda out, x, *, to: x.view(to))
    return Op(rule, lambda out, *arrays, **_: info.reference(*arrays))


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


def _slice_rule(x: Node, *, starts: Shape, steps: Sizes, shape: Shape) -> Typed:
    check(x.rank == len(starts) == len(steps) == len(shape), "a slice names every axis")
    return x.dtype, shape


def _slice(out: Sizes, x: Array, *, starts: Sizes, steps: Sizes, shape: Sizes) -> Array:
    x = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return np.asarray(x)[tuple(slice(size) for size in out)]


def _pad_rule(x: Node, fill: Node, *, before: Shape, after: Shape) -> Typed:
    check(fill.dtype == x.dtype and fill.rank == 0, f"the fill must be one {x.dtype} value")
    return x.dtype, tuple(map(total, zip(before, x.shape, after, strict=True)))


def _pad(out: Sizes, x: Array, fill: Array, *, before: Sizes, after: Sizes) -> Array:
    result = np.full(out, fill, x.dtype)
    result[tuple(slice(b, b + n) for b, n in zip(before, x.shape, strict=True))] = x
    return result


def _with(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _concat_rule(*parts: Node, axis: int) -> Typed:
    kinds = {(x.dtype, _with(x.shape, axis)) for x in parts}
    check(len(kinds) == 1, f"cannot join {list(parts)} on axis {axis}")
    return parts[0].dtype, _with(parts[0].shape, axis, total(x.shape[axis] for x in parts))


def _gather_rule(x: Node, *indices: Node, axis: int) -> Typed:
    """Several index tensors of one shape pick from as many neighbouring axes, from `axis` on."""
    check(all(i.dtype.kind == "i" for i in indices), "indices must be signed integers")
    check(len({i.shape for i in indices}) == 1, "index tensors must share a shape")
    check(axis + len(indices) <= x.rank, f"{len(indices)} indices are too many for {x}")
    return x.dtype, (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(indices) :])


def _gather(out: Sizes, x: Array, *indices: Array, axis: int) -> Array:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        check_range(index, size)
    picks: tuple[Any, ...] = (*[slice(None)] * axis, *indices)
    return np.asarray(x[picks])


def _reduce_rule(x: Node, *, kind: str, axes: Sizes) -> Typed:
    check(x.dtype.kind in ELEMENTWISE[REDUCTIONS[kind]].kinds, f"cannot {kind} {x.dtype}")
    return x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _wide(x: Array) -> Array:
    """Sums are taken in float64, so that the oracle is better than what it judges."""
    return x.astype(np.float64) if "float" in x.dtype.name else x


def _summed(sums: Array, left: Array) -> Array:
    """Float64 holds integer products' sums exactly. They then wrap, as int32 sums do."""
    return sums.astype(np.int64) if left.dtype.kind in "iu" else sums


def _reduce(out: Sizes, x: Array, *, kind: str, axes: Sizes) -> Array:
    initial, x = identity_of(kind, x.dtype), _wide(x) if kind in ("sum", "prod") else x
    return np.asarray(getattr(np, kind)(x, axis=axes, keepdims=True, initial=initial))


def _hadamard_rule(x: Node) -> Typed:
    """Each block of the last axis times a Hadamard matrix, whose square is the block's length."""
    check(x.dtype == FLOAT32 and x.shape[-1] % HADAMARD_BLOCK == 0, f"{x} is not in whole blocks")
    return x.dtype, x.shape


def hadamard_matrix() -> Array:
    places = np.arange(HADAMARD_BLOCK)
    return np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1).astype(FLOAT32)


def _hadamard(out: Sizes, x: Array) -> Array:
    """By butterflies, rounded as the kernel rounds: its results go on to become whole numbers."""
    for stride in (HADAMARD_BLOCK >> n for n in range(1, HADAMARD_BLOCK.bit_length())):
        low, high = np.moveaxis(x.reshape(-1, 2, stride), 1, 0)
        x = np.stack([low + high, low - high], 1)
    return x.reshape(out)


def _product_dtype(left: Node, right: Node) -> DType:
    """Float32 takes weights of any narrower type, 16-bit floats give float32, and 8- and 16-bit
    integers give int32.

    A product's `headroom` changes no value: it is what `passes.headroom` found of its weights.
    """
    if left.dtype == FLOAT32 and (right.dtype == FLOAT32 or right.dtype.itemsize <= 2):
        return FLOAT32
    if left.dtype == right.dtype in _HALVES:
        return FLOAT32
    integers = left.dtype in (INT8, UINT8, INT16) and right.dtype in (INT8, INT16)
    check(
        integers and right.dtype.itemsize <= left.dtype.itemsize, f"no product of {left}, {right}"
    )
    return INT32


def _widen_rule(codes: Node, *rows: Node, parts: tuple[str, ...], group: int, to: DType) -> Typed:
    """Constant weights `(codes - zero) * scale`, with a row of each part for each group of rows.

    A product reads them as they are stored.
    """
    shape = (*codes.shape[:-2], ceil_div(codes.shape[-2], group), codes.shape[-1])
    check(len(rows) == len(parts) and all(x.shape == shape for x in rows), "the groups do not fit")
    return to, codes.shape


def _widen(
    out: Sizes, codes: Array, *rows: Array, parts: tuple[str, ...], group: int, to: DType
) -> Array:
    values = codes.astype(to)
    for part, row in zip(parts, rows, strict=True):
        spread = np.repeat(row.astype(to), group, -2)[..., : out[-2], :]
        values = values - spread if part == "zero" else values * spread
    return values


def _matmul(out: Sizes, a: Array, b: Array, headroom: int = 0) -> Array:
    return _summed(a.astype(np.float64) @ b.astype(np.float64), a)


def _matmul_rule(a: Node, b: Node, headroom: int = 0) -> Typed:
    """`b` is one matrix for all the rows of `a`, or has the same batch axes."""
    batched = b.rank == 2 or a.shape[:-2] == b.shape[:-2]
    check(batched and a.shape[-1] == b.shape[-2], f"cannot multiply {a} by {b}")
    return _product_dtype(a, b), (*a.shape[:-1], b.shape[-1])


@dataclass(frozen=True)
class Window:
    """How a convolution or pool slides over the spatial axes of a channels-last tensor."""

    sizes: Sizes
    strides: Sizes
    dilations: Sizes
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        check_limit(math.prod(self.sizes), MOST_TAPS, "a window has {} taps")
        numbers = (*self.strides, *self.dilations, *self.before, *self.after)
        farthest = max((abs(n) for n in numbers if isinstance(n, int)), default=0)
        check_limit(farthest, MOST_ELEMENTS, "a window has a stride, a dilation or a pad of {}")

    @property
    def taps(self) -> list[Sizes]:
        return list(itertools.product(*map(range, self.sizes)))

    def spare(self, spatial: Shape) -> Shape:
        """How far the window can move along each padded axis."""
        axes = zip(spatial, self.before, self.after, self.sizes, self.dilations, strict=True)
        return tuple(n + low + high - (k - 1) * d - 1 for n, low, high, k, d in axes)

    def source(self, position: Shape, tap: Shape) -> Shape:
        """What a tap reads for an output position. Leading axes may be given alone."""
        axes = zip(position, tap, self.strides, self.dilations, self.before, strict=False)
        return tuple(p * stride + t * dilation - low for p, t, stride, dilation, low in axes)

    def output(self, spatial: Shape) -> Shape:
        return tuple(n // s + 1 for n, s in zip(self.spare(spatial), self.strides, strict=True))


def _shifted(out: Sizes, x: Array, window: Any, fill: float) -> Iterator[Array]:
    """What each tap of the window sees, at every output position."""
    margins = [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)]
    padded = np.pad(_wide(x), margins, constant_values=fill)
    for tap in window.taps:
        starts = (0, *(t * d for t, d in zip(tap, window.dilations, strict=True)), 0)
        shape = (*out[:-1], x.shape[-1])
        yield _slice(shape, padded, starts=starts, steps=(1, *window.strides, 1), shape=shape)


def _conv_rule(x: Node, w: Node, *, window: Window, groups: int, headroom: int = 0) -> Typed:
    """`x` is [batch, spatial..., channels]; `w` is [taps * channels of a group, filters]."""
    fits = w.rank == 2 and w.shape[0] * groups == product(window.sizes) * x.shape[-1]
    check(fits and w.shape[1] % groups == 0, f"{w} does not fit {x} in {groups} groups")
    return _product_dtype(x, w), (x.shape[0], *window.output(x.shape[1:-1]), w.shape[1])


def is_depthwise(x: Node, w: Node, groups: int) -> bool:
    return groups > 1 and groups == x.shape[-1] == w.shape[1]


def slides(node: Node) -> bool:
    """Whether it takes each channel's windows by themselves."""
    return node.op == "pool" or (
        node.op == "conv" and is_depthwise(node.inputs[0], node.inputs[1], node.attrs["groups"])
    )


def _conv(
    out: Sizes, x: Array, w: Array, *, window: Window, groups: int, headroom: int = 0
) -> Array:
    depth, filters, pixels = x.shape[-1] // groups, out[-1] // groups, int(np.prod(out[:-1]))
    weights = w.astype(np.float64).reshape(len(window.taps), depth, groups, filters)
    result = np.zeros((groups, pixels, filters))
    for seen, weight in zip(_shifted(out, x, window, 0), weights, strict=True):
        result += seen.reshape(pixels, groups, depth).swapaxes(0, 1) @ weight.swapaxes(0, 1)
    return _summed(result.swapaxes(0, 1).reshape(out), x)


def _pool_rule(x: Node, *, kind: str, window: Window) -> Typed:
    check(x.dtype == FLOAT32, "pooling is a float32 primitive")
    return x.dtype, (x.shape[0], *window.output(x.shape[1:-1]), x.shape[-1])


def _pool(out: Sizes, x: Array, *, kind: str, window: Window) -> Array:
    step = ELEMENTWISE[REDUCTIONS[kind]].reference
    return functools.reduce(step, _shifted(out, x, window, identity_of(kind, x.dtype)))


def _to_tiles_rule(x: Node, *, window: Window, matrix: Matrix) -> Typed:
    """Each square patch P of an image becomes `matrix @ P @ matrix.T`, flattened."""
    check(x.dtype == FLOAT32 and window.sizes == (len(matrix[0]),) * 2, "the matrix does not fit")
    return x.dtype, (x.shape[0], *window.output(x.shape[1:-1]), len(matrix) ** 2, x.shape[-1])


def _to_tiles(out: Sizes, x: Array, *, window: Window, matrix: Matrix) -> Array:
    patches = np.stack(list(_shifted((*out[:-2], out[-1]), x, window, 0)), -2)
    return np.asarray(np.kron(matrix, matrix) @ patches)


def _from_tiles_rule(tiles: Node, x: Node, w: Node, *, window: Window, matrix: Matrix) -> Typed:
    """The same transform of flattened patches, which are then laid side by side and cropped.

    The transforms smear an infinity or NaN over its whole tile. So wherever the result is not
    finite, it is taken from the plain convolution of `x` with `w` instead.
    """
    check(tiles.shape[3:] == (len(matrix[0]) ** 2, w.shape[1]), "the matrix does not fit")
    return _conv_rule(x, w, window=window, groups=1)


def _from_tiles(
    out: Sizes, tiles: Array, x: Array, w: Array, *, window: Window, matrix: Matrix
) -> Array:
    (images, high, wide, _, filters), side = tiles.shape, len(matrix)
    patches = (np.kron(matrix, matrix) @ tiles).reshape(images, high, wide, side, side, filters)
    image = patches.swapaxes(2, 3).reshape(images, high * side, wide * side, filters)
    image = image[:, : out[1], : out[2]]
    return np.where(np.isfinite(image), image, _conv(out, x, w, window=window, groups=1))


def _attention_rule(q: Node, k: Node, v: Node, *extras: Node, steps: Any, **_: Any) -> Typed:
    """softmax(steps(scale * q @ k.T)) @ v.

    A step is an element-wise op and the place of the scores among its operands. Its other
    operands are the next `extras`, each laid out [..., keys, queries]. With `zero_nan`, a row
    whose softmax is NaN gives zeros.
    """
    fits = k.shape[:-1] == v.shape[:-1] and _with(q.shape, q.rank - 2) == _with(k.shape, q.rank - 2)
    check(
        fits and q.dtype == k.dtype == v.dtype in (FLOAT32, *_HALVES),
        f"queries {q}, keys {k} and values {v} do not fit",
    )
    check(all(x.shape == (*k.shape[:-1], q.shape[-2]) for x in extras), "a mask does not fit")
    check(len(extras) == sum(ELEMENTWISE[op].arity - 1 for op, _ in steps), "steps lack operands")
    return FLOAT32, (*q.shape[:-1], v.shape[-1])


def apply_steps(steps: Any, scores: Any, extras: list[Any], apply: Callable[..., Any]) -> Any:
    """Run an attention's score steps, with `apply(op, *operands)` doing the arithmetic."""
    remaining = iter(extras)
    for op, place in steps:
        operands = [scores if i == place else next(remaining) for i in range(ELEMENTWISE[op].arity)]
        scores = apply(op, *operands)
    return scores


def _attention(
    out: Sizes,
    q: Array,
    k: Array,
    v: Array,
    *extras: Array,
    scale: float,
    steps: Any,
    zero_nan: bool,
) -> Array:
    scores = (_wide(k) @ _wide(q).swapaxes(-1, -2) * scale).astype(FLOAT32)
    scores = apply_steps(steps, scores, list(extras), lambda op, *x: ELEMENTWISE[op].reference(*x))
    weights = np.exp(_wide(scores) - scores.max(-2, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-2, keepdims=True)
    if zero_nan:
        weights[np.isnan(weights)] = 0
    return np.asarray(weights.swapaxes(-1, -2) @ v)


OPS: dict[str, Op] = {
    **{name: _elementwise(name) for name in ELEMENTWISE},
    "input": Op(_declared, lambda out, *, feed, **_: feed),
    "constant": Op(_declared, _constant),
    "sizes": Op(_declared, lambda out, *, values, **_: np.array(values, INT64).reshape(out)),
    "iota": Op(lambda *, length: (INT64, (length,)), lambda out, *, length: np.arange(length)),
    "entropy": Op(lambda: (INT64, ()), lambda out: fresh_entropy()),
    # The interpreter runs the inner graphs, and gives a control node the list of their results.
    **dict.fromkeys(("if", "loop"), Op(lambda *operands, **_: (FLOAT32, ()), _declared_elsewhere)),
    "result": Op(lambda control, **own: _declared(**own), _declared_elsewhere),
    "reshape": Op(_reshape_rule, lambda out, x, **_: x.reshape(out)),
    "transpose": Op(_transpose_rule, lambda out, x, *, perm: x.transpose(perm)),
    "broadcast": Op(_broadcast_rule, lambda out, x, **_: np.broadcast_to(x, out)),
    "slice": Op(_slice_rule, _slice),
    "pad": Op(_pad_rule, _pad),
    "concat": Op(_concat_rule, lambda out, *parts, axis: np.concatenate(parts, axis)),
    "gather": Op(_gather_rule, _gather),
    "hadamard": Op(_hadamard_rule, _hadamard),
    "reduce": Op(_reduce_rule, _reduce),
    "matmul": Op(_matmul_rule, _matmul),
    "widen": Op(_widen_rule, _widen),
    "conv": Op(_conv_rule, _conv),
    "pool": Op(_pool_rule, _pool),
    "to_tiles": Op(_to_tiles_rule, _to_tiles),
    "from_tiles": Op(_from_tiles_rule, _from_tiles),
    "attention": Op(_attention_rule, _attention),
    "recurrence": Op(recurrence.recurrence_rule, recurrence.recurrence),
    "scan": Op(scanning.scan_rule, scanning.scan),
    "scatter": Op(scattering.scatter_rule, scattering.scatter),
    "overlay": Op(decoding.overlay_rule, decoding.overlay),
    "top_k": Op(ordering.top_k_rule, ordering.top_k),
    "row_order": Op(ordering.row_order_rule, ordering.row_order),
    "suppress": Op(ordering.suppress_rule, ordering.suppress),
    "block_scores": Op(decoding.block_scores_rule, decoding.block_scores),
    "causal_attention": Op(decoding.causal_attention_rule, decoding.causal_attention),
    "delta_scan": Op(decoding.delta_scan_rule, decoding.delta_scan),
    "routed_matmul": Op(decoding.routed_matmul_rule, decoding.routed_matmul),
}
