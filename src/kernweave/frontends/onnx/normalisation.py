"""Softmax and the normalisation layers, decomposed into reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernweave.errors import UnsupportedError
from kernweave.frontends.decompositions import axis_in, inverse_root, mean, softmax, standardised
from kernweave.frontends.onnx.site import Converter, Site, in_float32, rounded_to, widened
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node


def _log_softmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    shifted = b.apply("sub", x, b.reduce("max", x, axes))
    return b.apply("sub", shifted, b.apply("log", b.reduce("sum", b.apply("exp", shifted), axes)))


def _over_softmax_axes(compute: Callable[[Builder, Node, Sequence[int]], Node]) -> Converter:
    def convert(s: Site) -> Node:
        # Before opset 13 the axis and all after it count as one.
        axis = axis_in(s.attr("axis", -1 if s.opset >= 13 else 1), s[0].rank)
        return compute(s.b, s[0], [axis] if s.opset >= 13 else range(axis, s[0].rank))

    return convert


def _inverse_root(s: Site, variance: Node) -> Node:
    return inverse_root(s.b, variance, s.attr("epsilon", 1e-5))


def _standardised(s: Site, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    s.attr("stash_type", None)  # statistics are never narrower than float32
    return standardised(s.b, x, axes, s.attr("epsilon", 1e-5))


def _trailing_axes(s: Site) -> range:
    return range(axis_in(s.attr("axis", -1), s[0].rank), s[0].rank)


def _layer_norm(s: Site) -> list[Node]:
    b = s.b
    x, *parameters = (widened(b, x) for x in s.inputs if x)
    y, centre, inverse = _standardised(s, x, _trailing_axes(s))
    for op, parameter in zip(("mul", "add"), parameters, strict=False):
        y = b.apply(op, y, parameter)
    return [rounded_to(b, y, s[0].dtype), b.cast(centre, FLOAT32), b.cast(inverse, FLOAT32)]


def _rms_norm(s: Site) -> Node:
    b, x = s.b, s[0]
    s.attr("stash_type", None)
    inverse = _inverse_root(s, mean(b, b.apply("mul", x, x), _trailing_axes(s)))
    return b.apply("mul", b.apply("mul", x, inverse), s[1])


def _by_channel(s: Site, x: Node, scale: Node, shift: Node) -> Node:
    for op, parameter in (("mul", scale), ("add", shift)):
        column = s.b.reshape(parameter, (x.shape[1],) + (1,) * (x.rank - 2))
        x = s.b.apply(op, x, column)
    return x


def _batch_norm(s: Site) -> Node:
    b = s.b
    s.attr("momentum", None)
    if s.attr("training_mode", 0):
        raise UnsupportedError("training mode")
    gain, bias, centre, variance = (b.cast(s[i], s[0].dtype) for i in range(1, 5))
    scale = b.apply("mul", gain, _inverse_root(s, variance))
    return _by_channel(s, s[0], scale, b.apply("sub", bias, b.apply("mul", centre, scale)))


def _instance_norm(s: Site) -> Node:
    return _by_channel(s, _standardised(s, s[0], range(2, s[0].rank))[0], s[1], s[2])


def _group_norm(s: Site) -> Node:
    b, x, groups = s.b, s[0], s.attr("num_groups")
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = _standardised(s, grouped, range(2, grouped.rank))[0]
    if s.opset < 21:  # the parameters were per group, not per channel
        return b.reshape(_by_channel(s, y, s[1], s[2]), x.shape)
    return _by_channel(s, b.reshape(y, x.shape), s[1], s[2])


CONVERTERS: dict[str, Converter] = {
    "Softmax": in_float32(_over_softmax_axes(softmax)),
    "LogSoftmax": in_float32(_over_softmax_axes(_log_softmax)),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": in_float32(_rms_norm),
    "BatchNormalization": in_float32(_batch_norm),
    "InstanceNormalization": in_float32(_instance_norm),
    "GroupNormalization": in_float32(_group_norm),
}
