"""Matrix products and convolution. Float16 operands are multiplied and summed in float32."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, estimate, product
from kernweave.frontends.akg.fractal import NZ, SIDE, pack, resized, unpack
from kernweave.frontends.akg.site import Converter, Site
from kernweave.ir.graph import FLOAT16, FLOAT32, Node
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.products import matmul
from kernweave.support.errors import UnsupportedError, check

_ROW_MAJOR = ("", "DefaultFormat", "ND", "NCHW", "NHWC", "NCDHW", "NDHWC")


def _widened(s: Site, x: Node) -> Node:
    if x.dtype.kind in "iu" and s.dtype.kind in "iu":
        return s.b.cast(x, s.dtype)
    if x.dtype.kind != "f":
        raise UnsupportedError(f"{x.dtype} operands for a {s.dtype} result")
    return s.b.cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def _matrix(s: Site, position: int, format: str, transpose: str) -> tuple[Node, bool]:
    """Returns an operand as it is multiplied, and whether it is padded to whole blocks."""
    x, layouts = s[position], (s.attr(format, "").text(), s.op.operands[position].format)
    if others := [name for name in layouts if name not in (NZ, *_ROW_MAJOR)]:
        raise UnsupportedError(f"the {format} {others[0]!r}")
    fractal = NZ in layouts
    x = unpack(s.b, x) if fractal else x
    check(x.rank >= 2, f"it multiplies matrices, not {list(x.shape)}")
    return _widened(s, s.b.swap_last(x) if s.attr(transpose, False).flag() else x), fractal


def _whole_blocks(size: Dim) -> Dim:
    return ceil_div(size, SIDE) * SIDE


def _with_bias(s: Site, result: Node, padded: bool) -> Node:
    b, bias = s.b, s.b.cast(s[2], result.dtype)
    bias = unpack(b, bias) if s.op.operands[2].format == NZ else bias
    if bias.size != 1 and padded and _whole_blocks(bias.shape[-1]) == result.shape[-1]:
        bias = resized(b, bias, (*bias.shape[:-1], result.shape[-1]))
    return b.apply("add", result, b.broadcast(bias, result.shape))


def _matmul(s: Site) -> Node:
    s.takes(2, 3)
    s.check_dst_type()
    if s.attr("pack_b", False).flag():
        raise UnsupportedError("pack_b, whose layout depends on the machine that packed it")
    check(len(s.values) == 3 or not s.attr("has_bias", False).flag(), "has_bias needs a bias")
    b = s.b
    check(s[0].dtype == s[1].dtype, f"operands must share a dtype: {s[0].dtype}, {s[1].dtype}")
    left, left_padded = _matrix(s, 0, "left_format", "transpose_a")
    right, right_padded = _matrix(s, 1, "right_format", "transpose_b")
    # If only one operand is padded, its depth is cropped to the other's.
    if left_padded and left.shape[-1] == _whole_blocks(right.shape[-2]):
        left = b.narrow(left, left.rank - 1, 0, right.shape[-2])
    if right_padded and right.shape[-2] == _whole_blocks(left.shape[-1]):
        right = b.narrow(right, right.rank - 2, 0, left.shape[-1])
    result = matmul(b, left, right)
    padded = left_padded or right_padded
    packs = s.op.results[0].format == NZ or (padded and len(s.shape) == result.rank + 2)
    # A row-major result loses the padding that its declared shape does not have.
    if padded and not packs and len(s.shape) == result.rank:
        sides = zip(result.shape[-2:], s.shape[-2:], (left_padded, right_padded), strict=True)
        sizes = [n if crop and have == _whole_blocks(n) else have for have, n, crop in sides]
        result = b.conform(result, (*result.shape[:-2], *sizes))
    if len(s.values) == 3:
        result = _with_bias(s, result, padded)
    result = b.cast(result, s.dtype)
    return pack(b, result) if packs else result


def _last_two(s: Site, name: str) -> tuple[int, ...]:
    """Returns an attr's values for the height and the width. One value stands for both."""
    values = (s.integers(name, 1) * 2)[-2:]
    check(len(values) == 2 and min(values) > 0, f"{name} must be positive, not {values}")
    return tuple(values)


def _conv(s: Site) -> Node:
    s.takes(2)
    s.check_dst_type()
    b, (x, w) = s.b, (_widened(s, operand) for operand in s.alike())
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"{x.dtype} data")
    if max(s.integer("group", 1), s.integer("groups", 1)) > 1:
        raise UnsupportedError("groups")
    fits = x.rank == w.rank == 4 and x.shape[3] == w.shape[3] and w.size != 0
    check(fits, f"the filter {list(w.shape)} does not fit the NHWC data {list(x.shape)}")
    asked = s.integers("pad", 0)  # MindSpore derives pad_list from it, or else from pad_mode
    asked = asked * 4 if len(asked) == 1 else asked
    pads = s.integers("pad_list", asked)  # top, bottom, left, right
    check(pads == asked or not any(asked), "the attrs 'pad_list' and 'pad' disagree")
    check(len(pads) == 4 and min(pads) >= 0, f"pad_list needs four sizes, not {pads}")
    sizes, margins = tuple(map(estimate, w.shape[1:3])), (tuple(pads[::2]), tuple(pads[1::2]))
    window = Window(sizes, _last_two(s, "stride"), _last_two(s, "dilation"), *margins)
    for spare in window.spare(x.shape[1:3]):
        b.require(spare, ">=", 0, "the filter is larger than the data")
    matrix = b.swap_last(b.reshape(w, (w.shape[0], product(w.shape[1:]))))
    return b.cast(b.emit("conv", x, matrix, window=window, groups=1), s.dtype)


CONVERTERS: dict[str, Converter] = {"MatMul": _matmul, "BatchMatMul": _matmul, "Conv2D": _conv}
