"""Matrix products, convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from kernweave.contract.symbolic import Dim, Shape, dense_strides, maximum, product
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.ops.windows import WideWindow, Window
from kernweave.lowerings import windows
from kernweave.lowerings.products import matmul
from kernweave.lowerings.reductions import mean
from kernweave.lowerings.transposed_convolution import transposed_convolution, transposed_sizes
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_TAPS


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


def declared_window(s: Site, sizes: Shape, count: int, kind: type[Window] = Window) -> Window:
    """Returns the window over `count` axes, with only the pads that the node spells out."""
    kernel = tuple(size for size in sizes if isinstance(size, int))
    if kernel != sizes:
        raise UnsupportedError("a window whose size is not constant")
    declared = tuple(s.attr("kernel_shape", kernel))
    check(declared == kernel, f"kernel_shape {list(declared)} is not the weights' {list(kernel)}")
    strides, dilations = (tuple(s.attr(name, [1] * count)) for name in ("strides", "dilations"))
    pads = s.attr("pads", [0] * 2 * count)
    lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2}
    check(count > 0 and lengths == {count}, f"the window {list(kernel)} does not fit {s[0]}")
    check(min(kernel + strides + dilations) > 0 <= min(pads), "window attributes must be positive")
    pads = pads if _auto_pad(s) == "NOTSET" else [0] * 2 * count
    return kind(kernel, strides, dilations, tuple(pads[:count]), tuple(pads[count:]))


def _auto_pad(s: Site) -> str:
    mode: str = s.attr("auto_pad", "NOTSET") or "NOTSET"
    check(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"{mode!r} is not an auto_pad")
    return mode


def _evenly_padded(s: Site, window: Window, needed: list[Dim]) -> Window:
    """Splits the padding that each axis needs between its ends, as `auto_pad` says."""
    lesser, greater = tuple(n // 2 for n in needed), tuple(n - n // 2 for n in needed)
    before, after = (lesser, greater) if _auto_pad(s) == "SAME_UPPER" else (greater, lesser)
    return replace(window, before=before, after=after)


def _same_padding(size: Dim, stride: int, reach: int) -> Dim:
    """Returns the padding that gives `ceil(size / stride)` places.

    `reach` is the distance from a window's first tap to its last.
    """
    needed = reach - (size - 1) % stride
    return needed if reach + 1 >= stride else maximum(needed, 0) if reach else 0


def _window(s: Site, sizes: Shape, kind: type[Window] = Window) -> Window:
    """Returns the node's window, with any padding that `auto_pad` asks for."""
    window, spatial = declared_window(s, sizes, s[0].rank - 2, kind), s[0].shape[2:]
    if not _auto_pad(s).startswith("SAME"):
        return window
    reaches = [(k - 1) * d for k, d in zip(window.sizes, window.dilations, strict=True)]
    axes = list(zip(spatial, window.strides, reaches, strict=True))
    window = _evenly_padded(s, window, [_same_padding(*axis) for axis in axes])
    # Where a window is shorter than its stride, the padding is a maximum, which would stay in the
    # formula of the result's size. More padding at the end, which no window reaches, cancels it.
    after = (
        high if isinstance(n, int) or reach + 1 >= stride else reach - low
        for (n, stride, reach), low, high in zip(axes, window.before, window.after, strict=True)
    )
    return replace(window, after=tuple(after))


def convolve(s: Site, x: Node, w: Node) -> Node:
    return windows.convolution(s.b, x, w, _window(s, w.shape[2:]), s.attr("group", 1))


def _conv(s: Site) -> Node:
    check(s[0].dtype == s[1].dtype, f"the data is {s[0].dtype} but the weights are {s[1].dtype}")
    if s[0].dtype.kind != "f":
        raise UnsupportedError(f"{s[0].dtype} data")
    y = convolve(s, s[0], s[1])
    return s.b.apply("add", y, windows.per_channel(s.b, s[2], y)) if s.optional(2) else y


def _conv_transpose(s: Site) -> Node:
    spatial = s[0].shape[2:]
    window, none = declared_window(s, s[1].shape[2:], len(spatial)), (0,) * len(spatial)
    extra, wanted = s.attr("output_padding", none), s.attr("output_shape", None)
    check(min(extra) >= 0, "output_padding cannot be negative")
    window = replace(window, after=tuple(n - e for n, e in zip(window.after, extra, strict=True)))
    if wanted is None and _auto_pad(s).startswith("SAME"):
        axes = zip(window.sizes, window.dilations, extra, window.strides, strict=True)
        if any((k - 1) * d + 1 + e < stride for k, d, e, stride in axes):
            raise UnsupportedError(
                "SAME padding with a stride beyond the kernel, on which engines disagree"
            )
        wanted = [n * stride for n, stride in zip(spatial, window.strides, strict=True)]
    if wanted is not None:
        whole = transposed_sizes(spatial, replace(window, before=none, after=none))
        cut = [n - size for n, size in zip(whole, wanted[-len(spatial) :], strict=True)]
        # No pad is negative, so a result that has to grow does so at its end.
        window = _evenly_padded(
            s, window, [maximum(n + e, 0) for n, e in zip(cut, extra, strict=True)]
        )
        after = tuple(n - low for n, low in zip(cut, window.before, strict=True))
        window = replace(window, after=after)
    return transposed_convolution(s.b, s[0], s[1], s.optional(2), window, s.attr("group", 1))


def _col2im(s: Site) -> Node:
    b, x, spatial = s.b, s[0], tuple(s.sizes(1))
    window = declared_window(s, tuple(s.integers(2) or ()), len(spatial))
    places, taps = windows.window_places(b, spatial, window), len(window.taps)
    b.require(x.shape[2], "==", product(places), "the columns do not match the window's places")
    x = b.reshape(x, (x.shape[0], x.shape[1] // taps, *window.sizes, *places))
    return windows.summed_patches(b, x, spatial, window)


def _pool_windows(s: Site) -> tuple[Window, Window]:
    """Returns the declared window, and the same with the overhang that `ceil_mode` allows."""
    sizes = tuple(s.attr("kernel_shape"))
    window = _window(s, sizes, WideWindow if math.prod(sizes) > MOST_TAPS else Window)
    if not s.attr("ceil_mode", 0) or _auto_pad(s).startswith("SAME"):  # SAME rounds up already
        return window, window
    return window, windows.with_overhang(window, s[0].shape[2:])


def _column_major(b: Builder, offsets: Node, spatial: Shape) -> Node:
    """Turns row-major offsets into an image into column-major ones."""
    result = b.constant(0, offsets.dtype)
    for size, step in zip(spatial[::-1], dense_strides(spatial)[::-1], strict=True):
        place = b.apply("rem", b.apply("div", offsets, b.sizes(step)), b.sizes(size))
        result = b.apply("add", b.apply("mul", result, b.sizes(size)), place)
    return result


def _max_pool(s: Site) -> list[Node]:
    b, x, window, by_column = s.b, s[0], _pool_windows(s)[1], s.attr("storage_order", 0)
    y = windows.pool(b, "max", x, window)
    if not s.wants(1):
        return [y]
    offsets, spatial = windows.max_pool_indices(b, x, window), x.shape[2:]
    offsets = _column_major(b, offsets, spatial) if by_column else offsets
    image = b.reshape(b.iota((product(x.shape[:2]),), 0), x.shape[:2] + (1,) * len(spatial))
    return [y, b.apply("add", offsets, b.apply("mul", image, b.sizes(product(spatial))))]


def _max_unpool(s: Site) -> Node:
    x = s[0]
    window = declared_window(s, tuple(s.attr("kernel_shape")), x.rank - 2)
    shape = s.sizes(2) if s.optional(2) else [*x.shape[:2], *transposed_sizes(x.shape[2:], window)]
    return windows.unpooled(s.b, x, s[1], tuple(shape))


def _average_pool(s: Site) -> Node:
    (declared, whole), counts_padding = _pool_windows(s), s.attr("count_include_pad", 0)
    if counts_padding and declared != whole and max(whole.dilations) > 1:
        # The standard's test counts the overhang as padding, and ONNX Runtime does not.
        raise UnsupportedError(
            "dilations, ceil_mode and count_include_pad, on which engines disagree"
        )
    return windows.average_pool(s.b, s[0], declared, whole, counts_padding)


def _norm(s: Site, summed: Callable[[Node], Node]) -> Node:
    """Returns the p-norm of the elements that `summed` adds up."""
    b, order = s.b, s.attr("p", 2)
    check(order > 0, "p must be positive")
    if order == 2:
        return b.apply("sqrt", summed(b.apply("mul", s[0], s[0])))
    return b.apply("pow", summed(b.apply("pow", b.apply("abs", s[0]), order)), 1 / order)


_CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda s: matmul(s.b, s[0], s[1]),
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Col2Im": _col2im,
    "MaxUnpool": _max_unpool,
    "AveragePool": _average_pool,
    "LpPool": lambda s: _norm(s, lambda x: windows.pool(s.b, "sum", x, _pool_windows(s)[1])),
    "GlobalLpPool": lambda s: _norm(s, lambda x: s.b.reduce("sum", x, range(2, x.rank))),
    "GlobalAveragePool": lambda s: mean(s.b, s[0], range(2, s[0].rank)),
    "GlobalMaxPool": lambda s: s.b.reduce("max", s[0], range(2, s[0].rank)),
}
CONVERTERS = {name: in_float32(converter) for name, converter in _CONVERTERS.items()}
# The index of a maximum can depend on how the inputs were rounded, so it needs them exact.
CONVERTERS["MaxPool"] = lambda s: in_float32(_max_pool, exact=s.wants(1))(s)
