"""Matrix products, convolution and pooling."""

from __future__ import annotations

from dataclasses import replace

from kernweave.errors import UnsupportedError, check
from kernweave.frontends.decompositions import matmul, mean
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.narrow import INT32
from kernweave.ir.ops import Window
from kernweave.symbolic import Dim, Shape, ceil_div, maximum, minimum, product

_EXACT_TAPS = 2**24 // 255**2  # float32 holds every sum of so many 8-bit products


def _gemm(s: Site) -> Node:
    b, alpha, beta = s.b, s.attr("alpha", 1.0), s.attr("beta", 1.0)
    fits = s[1].rank == 2 and (s[0].rank == 2 or s.opset >= 29)
    check(fits, f"it multiplies matrices, not {s[0]} and {s[1]}")
    if s[0].dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise UnsupportedError("scaled integers")
    left = b.swap_last(s[0]) if s.attr("transA", 0) and s[0].rank > 1 else s[0]
    right = b.swap_last(s[1]) if s.attr("transB", 0) else s[1]
    result = b.apply("mul", matmul(b, left, right), alpha)
    if s.optional(2) is None or beta == 0:
        return result
    return b.apply("add", result, b.broadcast(b.apply("mul", s[2], beta), result.shape))


def _window(s: Site, sizes: Shape) -> Window:
    spatial, count = s[0].shape[2:], s[0].rank - 2
    kernel = tuple(size for size in sizes if isinstance(size, int))
    if kernel != sizes:
        raise UnsupportedError("a window whose size is not constant")
    strides, dilations = (tuple(s.attr(name, [1] * count)) for name in ("strides", "dilations"))
    pads, mode = s.attr("pads", [0] * 2 * count), s.attr("auto_pad", "NOTSET") or "NOTSET"
    lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2}
    check(count > 0 and lengths == {count}, f"the window {list(kernel)} does not fit {s[0]}")
    check(min(kernel + strides + dilations) > 0 <= min(pads), "window attributes must be positive")
    check(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"{mode!r} is not an auto_pad")
    window = Window(kernel, strides, dilations, (0,) * count, (0,) * count)
    if mode == "NOTSET":
        return replace(window, before=tuple(pads[:count]), after=tuple(pads[count:]))
    if mode == "VALID":
        return window
    axes = zip(spatial, strides, window.spare(spatial), strict=True)
    needed = [maximum((ceil_div(n, stride) - 1) * stride - spare, 0) for n, stride, spare in axes]
    lesser, greater = tuple(n // 2 for n in needed), tuple(n - n // 2 for n in needed)
    before, after = (lesser, greater) if mode == "SAME_UPPER" else (greater, lesser)
    return replace(window, before=before, after=after)


def _slide(b: Builder, op: str, x: Node, *weights: Node, window: Window, **attrs: object) -> Node:
    """ONNX puts channels first and the IR puts them last. Neighbouring transposes cancel."""
    for spare in window.spare(x.shape[2:]):
        b.require(spare, ">=", 0, "the window is larger than the padded input")
    last = b.transpose(x, [0, *range(2, x.rank), 1])
    result = b.emit(op, last, *weights, window=window, **attrs)
    return b.transpose(result, [0, x.rank - 1, *range(1, x.rank - 1)])


def _float_data(s: Site) -> Node:
    if s[0].dtype != FLOAT32:
        raise UnsupportedError(f"{s[0].dtype} data")
    return s[0]


def convolve(s: Site, x: Node, w: Node) -> Node:
    """Of float32, or of int16 that holds the differences of 8-bit numbers, which gives int32."""
    b, groups = s.b, s.attr("group", 1)
    window = _window(s, w.shape[2:])
    declared = tuple(s.attr("kernel_shape", window.sizes))
    check(declared == window.sizes, f"kernel_shape {list(declared)} does not match the weights {w}")
    if not all(isinstance(size, int) and size > 0 for size in w.shape):
        raise UnsupportedError("weights whose shape is empty or not constant")
    check(groups > 0, "the number of groups must be positive")
    channels = b.agree([x.shape[1], w.shape[1] * groups], f"{w} does not fit the channels of {x}")
    x = b.conform(x, (x.shape[0], channels, *x.shape[2:]))
    matrix = b.reshape(
        b.transpose(w, [*range(2, w.rank), 1, 0]), (product(w.shape[1:]), w.shape[0])
    )
    depthwise = groups > 1 and groups == channels == w.shape[0]
    if x.dtype != FLOAT32 and depthwise and len(window.taps) <= _EXACT_TAPS:
        x, matrix = b.cast(x, FLOAT32), b.cast(matrix, FLOAT32)
        return b.cast(_slide(b, "conv", x, matrix, window=window, groups=groups), INT32)
    return _slide(b, "conv", x, matrix, window=window, groups=groups)


def per_channel(b: Builder, vector: Node, like: Node) -> Node:
    return b.reshape(vector, (like.shape[1],) + (1,) * (like.rank - 2))


def _conv(s: Site) -> Node:
    check(s[0].dtype == s[1].dtype, f"the data is {s[0].dtype} but the weights are {s[1].dtype}")
    y = convolve(s, _float_data(s), s[1])
    return s.b.apply("add", y, per_channel(s.b, s[2], y)) if s.optional(2) else y


def _pool_windows(s: Site) -> tuple[Window, Window]:
    """The declared window, and the same with the overhang that `ceil_mode` allows."""
    window, spatial = _window(s, tuple(s.attr("kernel_shape"))), _float_data(s).shape[2:]
    if not s.attr("ceil_mode", 0):
        return window, window
    if s.attr("auto_pad", "NOTSET") == "VALID":
        raise UnsupportedError("both ceil_mode and VALID padding, on which engines disagree")
    after: list[Dim] = []
    for axis, spare in enumerate(window.spare(spatial)):
        stride = window.strides[axis]
        # The last window has to start inside the input or its leading padding.
        moves = minimum(
            ceil_div(spare, stride), (spatial[axis] + window.before[axis] - 1) // stride
        )
        after.append(maximum(window.after[axis] + moves * stride - spare, 0))
    return window, replace(window, after=tuple(after))


def _max_pool(s: Site) -> Node:
    s.attr("storage_order", None)  # concerns only the indices, which are refused
    return _slide(s.b, "pool", s[0], window=_pool_windows(s)[1], kind="max")


def _average_pool(s: Site) -> Node:
    b, (declared, window) = s.b, _pool_windows(s)
    summed = _slide(b, "pool", s[0], window=window, kind="sum")
    spatial, counting = s[0].shape[2:], window
    if s.attr("count_include_pad", 0):
        axes = zip(spatial, declared.before, declared.after, window.after, strict=True)
        spatial = tuple(n + low + minimum(high, reach) for n, low, high, reach in axes)
        overhang = (maximum(a - d, 0) for a, d in zip(window.after, declared.after, strict=True))
        counting = replace(window, before=(0,) * len(spatial), after=tuple(overhang))
    if all(pad == 0 for pad in counting.before + counting.after):
        return b.apply("div", summed, len(window.taps))
    ones = b.broadcast(b.constant(1, FLOAT32), (1, 1, *spatial))
    return b.apply("div", summed, _slide(b, "pool", ones, window=counting, kind="sum"))


_CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda s: matmul(s.b, s[0], s[1]),
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda s: mean(s.b, s[0], range(2, s[0].rank)),
    "GlobalMaxPool": lambda s: s.b.reduce("max", s[0], range(2, s[0].rank)),
}
CONVERTERS = {name: in_float32(converter) for name, converter in _CONVERTERS.items()}
