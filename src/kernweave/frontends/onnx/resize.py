"""Nearest and linear Resize, as a gather or a blend of two along each axis."""

from __future__ import annotations

from fractions import Fraction

from kernweave.errors import UnsupportedError, check
from kernweave.frontends.decompositions import axes_in
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.symbolic import Dim, maximum, minimum

_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _scaled(s: Site, axes: list[int]) -> list[tuple[Dim, Dim, Dim]]:
    """For each axis, its new size and its scale as a fraction."""
    old = [s[0].shape[axis] for axis in axes]
    if s.optional(3) and s[3].size != 0:
        return [(new, new, size) for new, size in zip(s.sizes(3), old, strict=True)]
    if not s[2].static:
        raise UnsupportedError("scales that are not constant")
    scales = [Fraction(scale) for scale in static_value(s[2]).tolist()]
    check(all(scale > 0 for scale in scales), "scales must be positive")
    if any(scale.denominator > 1 << 10 for scale in scales):
        # Sizes and nearest pixels would then hang on how each engine rounds.
        raise UnsupportedError("a scale that is not a multiple of 1/1024; give sizes instead")
    pairs = zip(scales, old, strict=True)
    return [(size * f.numerator // f.denominator, f.numerator, f.denominator) for f, size in pairs]


def _source_line(mode: str, old: Dim, new: Dim, up: Dim, down: Dim) -> tuple[Dim, Dim, Dim]:
    """Output `i` lies at `(slope * i + shift) / unit` in the input. Integers keep ties exact."""
    if mode == "asymmetric":
        return down, 0, up
    if mode == "half_pixel":
        return 2 * down, down - up, 2 * up
    if mode == "pytorch_half_pixel":
        return 2 * down, (down - up) * minimum(new - 1, 1), 2 * up
    if mode == "align_corners":
        if old * up != new * down:
            raise UnsupportedError("align_corners and a scale that may not give a whole size")
        return old - 1, 0, maximum(new - 1, 1)
    raise UnsupportedError(f"the coordinate transformation {mode!r}")


def _nearest(b: Builder, place: Node, unit: Dim, rounding: str) -> Node:
    nudges = ((unit - 1) // 2, unit // 2, 0, unit - 1)
    nudged = b.apply("add", place, b.sizes(nudges[_ROUNDINGS.index(rounding)]))
    return b.apply("div", nudged, b.sizes(unit))


def _blend(b: Builder, x: Node, axis: int, place: Node, unit: Dim) -> Node:
    rest = b.apply("rem", place, b.sizes(unit))
    share = b.apply("div", b.cast(rest, x.dtype), b.cast(b.sizes(unit), x.dtype))
    share = b.reshape(share, (*share.shape, *[1] * (x.rank - 1 - axis)))
    low, high = (
        b.emit("gather", x, _nearest(b, place, unit, r), axis=axis) for r in _ROUNDINGS[2:]
    )
    return b.apply(
        "add", b.apply("mul", low, b.apply("sub", 1, share)), b.apply("mul", high, share)
    )


def _resize(s: Site) -> Node:
    b, x, mode = s.b, s[0], s.attr("mode", "nearest")
    rounding = s.attr("nearest_mode", _ROUNDINGS[0])
    check(rounding in _ROUNDINGS, f"{rounding!r} is not a nearest_mode")
    if mode != "nearest" and (mode != "linear" or x.dtype.kind != "f"):
        raise UnsupportedError(f"{mode} interpolation of {x.dtype}")
    if s.attr("antialias", 0) or s.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("antialias or keep_aspect_ratio_policy")
    for only_for_refused_modes in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        s.attr(only_for_refused_modes, None)
    transformation = s.attr("coordinate_transformation_mode", "half_pixel")
    axes = axes_in(s.attr("axes", range(x.rank)), x.rank)
    for axis, (new, up, down) in zip(axes, _scaled(s, axes), strict=True):
        old = x.shape[axis]
        slope, shift, unit = _source_line(transformation, old, new, up, down)
        if up == down:
            continue
        b.require(new, ">=", 0, "a size cannot be negative")
        b.require(old, ">=", minimum(new, 1), "an empty axis cannot be enlarged")
        place = b.apply("add", b.apply("mul", b.iota((new,), 0), b.sizes(slope)), b.sizes(shift))
        place = b.apply("min", b.apply("max", place, 0), b.sizes((old - 1) * unit))
        if mode == "nearest":
            x = b.emit("gather", x, _nearest(b, place, unit, rounding), axis=axis)
        else:
            x = _blend(b, x, axis, place, unit)
    return x


CONVERTERS: dict[str, Converter] = {"Resize": in_float32(_resize)}
