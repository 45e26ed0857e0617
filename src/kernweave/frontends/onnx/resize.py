"""Resize and Upsample. Each of their ways to give a size becomes a `Stretch` of each axis."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from fractions import Fraction

from kernweave.contract.symbolic import Dim, maximum, minimum
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.resampling import ROUNDINGS, Method, Stretch, as_float, resize
from kernweave.lowerings.shapes import axes_in
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_AXES, check_limit

# A scale with a larger denominator is rounded from what was meant, and is applied in float32.
_FINEST_EXACT = 1 << 10


def _elements(b: Builder, vector: Node) -> list[Node]:
    """Splits a vector into scalars. The constant parts of a concatenation stay constants."""
    if isinstance(vector.size, int):
        check_limit(vector.size, 2 * MOST_AXES, "it lists {} scales or bounds")
    if vector.op == "concat" and vector.rank == 1:
        return [x for part in vector.inputs for x in _elements(b, part)]
    if vector.rank != 1 or not isinstance(vector.size, int):
        raise UnsupportedError(f"{vector} where a vector of fixed length belongs")
    return [b.reshape(b.narrow(vector, 0, i, 1), ()) for i in range(vector.size)]


def _by_scale(b: Builder, axis: int, old: Dim, scale: Node) -> Stretch:
    if scale.static:
        number = static_value(scale).item()
        check(0 < number < math.inf, f"a scale must be positive, not {number}")
        up, down = Fraction(number).as_integer_ratio()
        if down <= _FINEST_EXACT:
            return Stretch(axis, old * up // down, (up, down))
    size = b.cast(b.apply("mul", as_float(b, old, scale), scale), INT64)
    if size.static:
        return Stretch(axis, int(static_value(size)), scale)
    return Stretch(axis, b.measured(b.reshape(size, (1,)))[0], scale)


def _by_scales(s: Site, axes: list[int], scales: Node) -> list[Stretch]:
    pairs = zip(axes, _elements(s.b, s.b.cast(scales, FLOAT32)), strict=True)
    return [_by_scale(s.b, axis, s[0].shape[axis], scale) for axis, scale in pairs]


def _scales(s: Site, position: int) -> Node:
    """Returns the scales. They decide which axes change, so a model's input must be known."""
    return s.b.constant(s.constant(position)) if s[position].op == "input" else s[position]


def _by_sizes(s: Site, axes: list[int]) -> list[Stretch]:
    wanted = list(zip(axes, s.sizes(3), (s[0].shape[axis] for axis in axes), strict=True))
    policy = s.attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [Stretch(axis, new, (new, old)) for axis, new, old in wanted]
    check(policy in ("not_larger", "not_smaller"), f"{policy!r} is not a keep_aspect_ratio_policy")
    extreme = minimum if policy == "not_larger" else maximum

    def better(one: tuple[Dim, Dim], other: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        return extreme(one[0] * other[1], other[0] * one[1]), one[1] * other[1]

    up, down = functools.reduce(better, [(new, old) for _, new, old in wanted])
    unit = maximum(2 * down, 1)
    return [Stretch(axis, (2 * old * up + down) // unit, (up, down)) for axis, _, old in wanted]


def _upsample(s: Site) -> Node:
    """Converts Upsample, and also the first version of Resize."""
    scales = _scales(s, 1) if s.optional(1) else s.b.constant(s.attr("scales"), FLOAT32)
    x, how = s[0], Method(s.attr("mode", "nearest"), "asymmetric", "floor")
    stretches = _by_scales(s, list(range(x.rank)), scales)
    if how.mode != "nearest":
        return resize(s.b, x, stretches, how)
    # The nearest input of an axis that shrinks is the next one up.
    factors = static_value(scales) if scales.static else s.constant(1)
    shrinking = [stretch for stretch in stretches if factors[stretch.axis] < 1]
    x = resize(s.b, x, shrinking, replace(how, rounding="ceil"))
    return resize(s.b, x, [stretch for stretch in stretches if stretch not in shrinking], how)


def _resize(s: Site) -> Node:
    if s.opset < 11:
        return _upsample(s)
    how = Method(
        s.attr("mode", "nearest"),
        s.attr("coordinate_transformation_mode", "half_pixel"),
        s.attr("nearest_mode", ROUNDINGS[0]),
        s.attr("cubic_coeff_a", -0.75),
        bool(s.attr("antialias", 0)),
        bool(s.attr("exclude_outside", 0)),
        s.attr("extrapolation_value", 0.0),
    )
    check(how.rounding in ROUNDINGS, f"{how.rounding!r} is not a nearest_mode")
    axes = axes_in(s.attr("axes", range(s[0].rank)), s[0].rank)
    has_sizes = s.optional(3) is not None and s[3].size != 0
    s.attr("keep_aspect_ratio_policy", None)  # concerns only sizes
    stretches = _by_sizes(s, axes) if has_sizes else _by_scales(s, axes, _scales(s, 2))
    if how.transformation == "tf_crop_and_resize":
        ends = _elements(s.b, s[1])
        crops = zip(stretches, ends[: len(axes)], ends[len(axes) :], strict=True)
        stretches = [_cropped(stretch, start, end) for stretch, start, end in crops]
    return resize(s.b, s[0], stretches, how)


def _cropped(stretch: Stretch, start: Node, end: Node) -> Stretch:
    keeps_size = not isinstance(stretch.scale, Node) and stretch.scale[0] == stretch.scale[1]
    whole = keeps_size and (scalar_of(start), scalar_of(end)) == (0, 1)
    return stretch if whole else replace(stretch, crop=(start, end))


CONVERTERS: dict[str, Converter] = {
    "Resize": in_float32(_resize),
    "Upsample": in_float32(_upsample),
}
