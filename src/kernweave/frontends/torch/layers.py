"""Products, attention, normalisation, convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from kernweave.contract.symbolic import Dim, product
from kernweave.frontends.torch.site import Converter, Site, fixed, named
from kernweave.ir.graph import BOOL, FLOAT32, INT64, Node
from kernweave.ir.ops.windows import Window
from kernweave.lowerings import windows
from kernweave.lowerings.attention import attend, mask_bias, window_conditions
from kernweave.lowerings.indices import clamped
from kernweave.lowerings.normalisation import inverse_root, standardised
from kernweave.lowerings.products import matmul
from kernweave.lowerings.reductions import mean
from kernweave.lowerings.resampling import Method, Stretch, resize
from kernweave.lowerings.sampling import grid_sample
from kernweave.lowerings.transposed_convolution import transposed_convolution
from kernweave.support.errors import UnsupportedError


def _product(s: Site, x: Node, y: Node) -> Node:
    return matmul(s.b, s.operand(x), s.operand(y))


def _linear(s: Site, x: Node, w: Node, bias: Node | None) -> Node:
    w = s.operand(w)
    y = _product(s, x, s.b.swap_last(w) if w.rank > 1 else w)
    return s.b.apply("add", y, s.operand(bias)) if bias else y


def _add_product(s: Site, bias: Node, x: Node, y: Node, beta: Any, alpha: Any) -> Node:
    b = s.b
    scaled = b.apply("mul", _product(s, x, y), s.operand(alpha))
    if beta == 0:
        return scaled
    return b.apply("add", scaled, b.apply("mul", s.operand(bias), s.operand(beta)))


def _attention(
    s: Site,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Node:
    if dropout:
        raise UnsupportedError("dropout")
    b, outer = s.b, (1, 1, *s.shape[:-2])[-max(len(s.shape) - 2, 2) :]

    def by_heads(x: Node, heads: Dim | None = None) -> Node:
        """Reshapes an operand of any rank to [batch, heads, rows, columns]."""
        heads = heads or (x.shape[-3] if x.rank > 2 else 1)
        x = b.broadcast(x, (*outer[:-1], heads, *x.shape[-2:]))
        return b.reshape(x, (product(outer[:-1]), *x.shape[-3:]))

    q, k, v = by_heads(s.operand(q), outer[-1]), by_heads(s.operand(k)), by_heads(s.operand(v))
    bias = None
    if mask:
        mask = b.reshape(mask, (1,) * (2 - mask.rank) + mask.shape)
        bias = mask_bias(b, [mask], q.dtype) if mask.dtype == BOOL else s.operand(mask)
        bias = by_heads(bias) if bias and len(outer) > 2 else bias
    causal = window_conditions(b, q.shape[2], k.shape[2], b.constant(0), -1, 0) if is_causal else []
    biases = [bias, mask_bias(b, causal, q.dtype)]
    return attend(b, q, k, v, biases, scale, may_mask_all=mask is not None).result


def _flash_attention(
    s: Site, q: Node, k: Node, v: Node, dropout: float, is_causal: bool, attn_mask: Any, scale: Any
) -> list[Node]:
    if s.wants(1):
        raise UnsupportedError("the logarithms of the sums")
    return [_attention(s, q, k, v, attn_mask, dropout, is_causal, scale)]


def _affine(s: Site, x: Node, weight: Node | None, bias: Node | None, by_channel: bool) -> Node:
    """Multiplies by `weight` and adds `bias`. Either may be absent."""
    for op, parameter in (("mul", weight), ("add", bias)):
        if parameter:
            parameter = s.operand(parameter)
            x = s.b.apply(
                op, x, windows.per_channel(s.b, parameter, x) if by_channel else parameter
            )
    return x


def _layer_norm(s: Site, x: Node, shape: Any, weight: Any, bias: Any, eps: float) -> list[Node]:
    y, *statistics = standardised(s.b, s.operand(x), range(x.rank - len(shape), x.rank), eps)
    return [_affine(s, y, weight, bias, False), *statistics]


def _group_norm(s: Site, x: Node, weight: Any, bias: Any, *rest: Any) -> list[Node]:
    b, (groups, eps) = s.b, rest[-2:]
    grouped = b.reshape(s.operand(x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, *statistics = standardised(b, grouped, range(2, grouped.rank), eps)
    return [_affine(s, b.reshape(y, x.shape), weight, bias, True), *statistics]


def _batch_norm(
    s: Site, x: Node, weight: Any, bias: Any, centre: Node, variance: Node, _: Any, eps: float
) -> list[Node]:
    b = s.b
    scale = _affine(s, inverse_root(b, s.operand(variance), eps), weight, None, False)
    shift = _affine(s, b.apply("neg", b.apply("mul", s.operand(centre), scale)), None, bias, False)
    return [_affine(s, s.operand(x), scale, shift, True), *[b.constant([], FLOAT32)] * 2]


def _own_batch_norm(s: Site, x: Node, weight: Any, bias: Any, *rest: Any) -> list[Node]:
    """Normalises by the batch's own statistics. Instance normalisation arrives this way too."""
    y, *statistics = standardised(s.b, s.operand(x), [0, *range(2, x.rank)], rest[-1])
    return [_affine(s, y, weight, bias, True), *statistics]


def _window(count: int, sizes: Any, strides: Any, pads: Any, dilations: Any = (1,)) -> Window:
    """Returns a window over `count` axes. One number may stand for all the axes.

    The strides default to the sizes.
    """
    parts = [
        fixed(list(x) * (count // len(x)), "a window")
        for x in (sizes, strides or sizes, dilations, pads)
    ]
    return Window(parts[0], parts[1], parts[2], parts[3], parts[3])


def _convolution(s: Site, x: Node, w: Node, bias: Node | None, *settings: Any) -> Node:
    strides, pads, dilations, transposed, output_padding, groups = settings
    x, w, count = s.operand(x), s.operand(w), w.rank - 2
    if x.dtype.kind != "f":
        raise UnsupportedError(f"{x.dtype} data")
    window = _window(count, w.shape[2:], strides, pads, dilations)
    if not transposed:
        return _affine(s, windows.convolution(s.b, x, w, window, groups), None, bias, True)
    after = tuple(n - added for n, added in zip(window.after, output_padding * count, strict=False))
    window = replace(window, after=after)
    return transposed_convolution(s.b, x, w, bias and s.operand(bias), window, groups)


def _batched(s: Site, x: Node, count: int) -> Node:
    """Adds a batch axis to an operand with `count` spatial axes, if it has none."""
    return s.b.reshape(s.operand(x), (1, *x.shape)[-count - 2 :])


def _max_pool(count: int) -> Converter:
    def convert(s: Site, x: Node, *settings: Any) -> list[Node | None]:
        x, window = _batched(s, x, count), _window(count, *settings[:4])
        window = windows.with_overhang(window, x.shape[2:]) if settings[4] else window
        places = windows.max_pool_indices(s.b, x, window) if s.wants(1) else None
        return [windows.pool(s.b, "max", x, window), places]

    return convert


def _average_pool(count: int) -> Converter:
    def convert(s: Site, x: Node, *settings: Any) -> Node:
        x, declared = _batched(s, x, count), _window(count, *settings[:3])
        rounds_up, count_pads, divisor = settings[3:]
        window = windows.with_overhang(declared, x.shape[2:]) if rounds_up else declared
        if divisor:
            return s.b.apply("div", windows.pool(s.b, "sum", x, window), divisor)
        return windows.average_pool(s.b, x, declared, window, count_pads)

    return convert


def _adaptive_average(s: Site, x: Node, sizes: Sequence[Dim]) -> Node:
    """Averages one axis at a time. The bins may overlap, and may differ in length by one."""
    b, x = s.b, s.operand(x)
    for axis, bins in enumerate(sizes, x.rank - len(sizes)):
        old, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        if old % bins == 0:
            x = mean(b, b.reshape(x, (*before, bins, old // bins, *after)), [axis + 1])
        else:
            shape, size, count = (bins, old // bins + 2), b.sizes(old), b.sizes(bins)
            starts = b.apply("mul", b.iota(shape, 0), size)
            places = b.apply("add", b.apply("div", starts, count), b.iota(shape, 1))
            inside = b.apply("lt", b.apply("mul", places, count), b.apply("add", starts, size))
            inside = b.reshape(inside, shape + (1,) * len(after))
            members = b.emit("gather", x, clamped(b, places, old), axis=axis)
            summed = b.reduce("sum", b.apply("select", inside, members, 0), [axis + 1])
            x = b.apply("div", summed, b.reduce("sum", b.cast(inside, x.dtype), [1]))
        x = b.reshape(x, (*before, bins, *after))
    return x


def _stretches(s: Site, x: Node, scales: Sequence[float] | None) -> list[Stretch]:
    stretches = []
    for axis in range(2, x.rank):
        scale: tuple[Dim, Dim] = s.shape[axis], x.shape[axis]
        if scales:
            new, old = scale
            scale = Fraction(scales[axis - 2]).limit_denominator(1 << 20).as_integer_ratio()
            # Where a size stays or doubles, some of PyTorch's kernels ignore the factor.
            if (times := scale[0] // scale[1]) in (1, 2) and scale[1] != 1:
                reason = f"PyTorch has no one result for the scale factor {scales[axis - 2]} here"
                s.b.require(new, ">=", times * old + 1, reason)
        stretches.append(Stretch(axis, s.shape[axis], scale))
    return stretches


def _interpolation(mode: str, antialias: bool = False) -> Converter:
    def convert(s: Site, x: Node, sizes: Any, align_corners: bool, scales: Any) -> Node:
        how = Method(mode, "align_corners" if align_corners else "half_pixel")
        if antialias and align_corners:
            raise UnsupportedError("align_corners")
        if antialias:
            how = replace(how, antialias=True, exclude_outside=True, cubic_a=-0.5)
        return resize(s.b, s.operand(x), _stretches(s, x, scales), how)

    return convert


def _nearest(shift: float) -> Converter:
    def convert(s: Site, x: Node, sizes: Any, scales: Any) -> Node:
        b, repeats = s.b, []
        for stretch in _stretches(s, x, scales):
            axis, old, new = stretch.axis, x.shape[stretch.axis], stretch.size
            if new % old == 0 and (not scales or scales[axis - 2] == new // old):
                repeats.append(Stretch(axis, new, (new // old, 1)))
                continue
            # PyTorch uses float32, whose rounding decides between two equally near inputs.
            step = b.apply("div", s.stored(old, FLOAT32), s.stored(new, FLOAT32))
            step = b.constant(1 / scales[axis - 2], FLOAT32) if scales else step
            places = b.apply("mul", b.apply("add", b.cast(b.iota((new,), 0), FLOAT32), shift), step)
            x = b.emit("gather", x, clamped(b, b.cast(places, INT64), old), axis=axis)
        return resize(b, x, repeats, Method("nearest", "asymmetric", "floor"))

    return convert


def _grid_sample(s: Site, x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    how = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return grid_sample(s.b, s.operand(x), s.operand(grid), *how, corners)


RESIZERS: dict[str, Converter] = {
    **{f"upsample_nearest{n}d.vec": _nearest(0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d.vec": _nearest(0.5) for n in (1, 2, 3)},
    **named("upsample_linear1d.vec upsample_bilinear2d.vec", _interpolation("linear")),
    "upsample_trilinear3d.vec": _interpolation("linear"),
    "upsample_bicubic2d.vec": _interpolation("cubic"),
    "_upsample_bilinear2d_aa.vec": _interpolation("linear", antialias=True),
    "_upsample_bicubic2d_aa.vec": _interpolation("cubic", antialias=True),
}
CONVERTERS: dict[str, Converter] = {
    **named("mm.default bmm.default matmul mv dot", _product),
    "linear": _linear,
    **named("addmm.default baddbmm.default addmv", _add_product),
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _own_batch_norm,
    "convolution": _convolution,
    **{f"max_pool{n}d_with_indices": _max_pool(n) for n in (2, 3)},
    **{f"avg_pool{n}d": _average_pool(n) for n in (2, 3)},
    **named("_adaptive_avg_pool2d _adaptive_avg_pool3d", _adaptive_average),
    **named("grid_sampler_2d grid_sampler_3d", _grid_sample),
    **RESIZERS,
}
