"""The operators that sample an image at computed coordinates."""

from __future__ import annotations

from kernweave.frontends.onnx.products import declared_window
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.graph import Node
from kernweave.lowerings import sampling
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.windows import per_channel
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_TAPS, check_limit


def _grid_sample(s: Site) -> Node:
    mode, padding = s.attr("mode", "linear").removeprefix("bi"), s.attr("padding_mode", "zeros")
    check(mode in ("nearest", "linear", "cubic"), f"{mode!r} is not a mode")
    check(padding in ("zeros", "border", "reflection"), f"{padding!r} is not a padding_mode")
    check(s[0].rank == s[1].rank > 2, f"the grid {s[1]} does not fit {s[0]}")
    if mode != "nearest" and s[0].dtype.kind != "f":
        raise UnsupportedError(f"{mode} interpolation of {s[0].dtype}")
    return sampling.grid_sample(s.b, s[0], s[1], mode, padding, bool(s.attr("align_corners", 0)))


def _affine_grid(s: Site) -> Node:
    batch, _, *spatial = s.sizes(1)
    s.b.require(batch, "==", s[0].shape[0], "each image must have one matrix")
    for size in spatial:
        s.b.require(size, ">=", 0, "a size cannot be negative")
    return sampling.affine_grid(s.b, s[0], spatial, bool(s.attr("align_corners", 0)))


def _deform_conv(s: Site) -> Node:
    b, x, w, groups = s.b, s[0], s[1], s.attr("group", 1)
    window = declared_window(s, w.shape[2:], x.rank - 2)
    shifts = s.attr("offset_group", 1) * len(window.taps) * len(window.sizes)
    b.require(s[2].shape[1], "==", shifts, "each tap must have an offset along each axis")
    offsets = b.conform(s[2], (s[2].shape[0], shifts, *s[2].shape[2:]))
    y = sampling.deformed_convolution(b, x, w, offsets, s.optional(4), window, groups)
    return b.apply("add", y, per_channel(b, s[3], y)) if s.optional(3) else y


def _roi_align(s: Site) -> Node:
    b, mode, samples = s.b, s.attr("mode", "avg"), s.attr("sampling_ratio", 0)
    default = "half_pixel" if s.opset >= 16 else "output_half_pixel"
    transformation = s.attr("coordinate_transformation_mode", default)
    check(transformation in ("half_pixel", "output_half_pixel"), f"{transformation!r} is unknown")
    check(mode in ("avg", "max"), f"{mode!r} is not a mode")
    check(s[0].rank == 4 and s[1].rank == 2, f"the boxes {s[1]} do not fit {s[0]}")
    b.require(s[1].shape[1], "==", 4, "a box has four coordinates")
    centred = transformation == "half_pixel"
    boxes = b.apply("sub", b.apply("mul", s[1], s.attr("spatial_scale", 1.0)), 0.5 * centred)
    bins = s.attr("output_height", 1), s.attr("output_width", 1)
    check(min(bins) > 0 <= samples, "the numbers of bins and samples must be positive")
    check_limit(samples * samples, MOST_TAPS, "a bin has {} samples")
    images = checked_indices(b, s[2], s[0].shape[0])
    return sampling.roi_align(b, s[0], boxes, images, bins, samples, mode, None if centred else 1)


CONVERTERS: dict[str, Converter] = {
    "GridSample": in_float32(_grid_sample, exact=True),
    "AffineGrid": in_float32(_affine_grid),
    "DeformConv": in_float32(_deform_conv),
    "RoiAlign": in_float32(_roi_align, exact=True),
}
