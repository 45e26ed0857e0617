"""Softmax and the normalisation layers, decomposed into reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernweave.contract.symbolic import product
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.activations import log_softmax, softmax
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.normalisation import inverse_root, rms_norm, standardised
from kernweave.lowerings.reductions import arg_extreme, mean
from kernweave.lowerings.shapes import axes_in, axis_in
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit


def _hardmax(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    first, end = axes[0], axes[-1] + 1
    rows = b.reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))
    chosen = b.apply("eq", b.iota(rows.shape, first), arg_extreme(b, "max", rows, first))
    return b.reshape(b.cast(chosen, x.dtype), x.shape)


def _over_softmax_axes(compute: Callable[[Builder, Node, Sequence[int]], Node]) -> Converter:
    def convert(s: Site) -> Node:
        # Before opset 13 the axis and all after it count as one.
        axis = axis_in(s.attr("axis", -1 if s.opset >= 13 else 1), s[0].rank)
        return compute(s.b, s[0], [axis] if s.opset >= 13 else range(axis, s[0].rank))

    return convert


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
    s.attr("stash_type", None)  # statistics are never narrower than float32
    return rms_norm(s.b, s[0], s[1], _trailing_axes(s), s.attr("epsilon", 1e-5))[0]


def _by_channel(s: Site, x: Node, scale: Node, shift: Node) -> Node:
    """Scales and shifts each channel."""
    for op, parameter in (("mul", scale), ("add", shift)):
        column = s.b.reshape(parameter, (x.shape[1],) + (1,) * (x.rank - 2))
        x = s.b.apply(op, x, column)
    return x


def _moments(b: Builder, x: Node, axes: Sequence[int]) -> tuple[Term, Term]:
    """Returns the mean, and the variance about it."""
    centre = Term(b, mean(b, x, axes))
    return centre, Term(b, mean(b, ((x - centre) * (x - centre)).node, axes))


def _batch_norm(s: Site) -> list[Node]:
    b, momentum = s.b, s.attr("momentum", 0.9)
    x = widened(b, s[0])
    if x is not s[0]:  # `in_float32` does not fit, since the statistics keep their own type
        b.narrow_origins |= dict.fromkeys(b.origins, s[0].dtype)
    gain, bias, centre, variance = (b.cast(widened(b, s[i]), x.dtype) for i in range(1, 5))
    if not s.attr("training_mode", 0):
        scale = b.apply("mul", gain, inverse_root(b, variance, s.attr("epsilon", 1e-5)))
        y = _by_channel(s, x, scale, b.apply("sub", bias, b.apply("mul", centre, scale)))
        return [rounded_to(b, y, s[0].dtype)]
    axes = [0, *range(2, x.rank)]
    y = _by_channel(s, _standardised(s, x, axes)[0], gain, bias)
    running = (
        Term(b, old) * momentum + b.reshape((new * (1 - momentum)).node, old.shape)
        for old, new in zip((centre, variance), _moments(b, x, axes), strict=True)
    )
    return [rounded_to(b, y, s[0].dtype), *(r.to(s[3].dtype).node for r in running)]


def _mean_variance_norm(s: Site) -> Node:
    x, epsilon = Term(s.b, s[0]), float(s.attr("epsilon", 1e-9))
    axes = axes_in(s.attr("axes", [0, 2, 3]) or range(s[0].rank), s[0].rank)
    centre, variance = _moments(s.b, s[0], axes)
    return ((x - centre) / (variance.apply("sqrt") + epsilon)).node


def _lp_norm(s: Site) -> Node:
    x, order, axes = Term(s.b, s[0]), s.attr("p", 2), [axis_in(s.attr("axis", -1), s[0].rank)]
    check(order in (1, 2), f"p must be 1 or 2, not {order}")
    norm = abs(x).reduce("sum", axes) if order == 1 else (x * x).reduce("sum", axes).apply("sqrt")
    return norm.eq(0).select(0, x / norm).node


def _local_response_norm(s: Site) -> Node:
    b, x, size, beta = s.b, s[0], s.attr("size"), s.attr("beta", 0.75)
    check(size > 0, "the size must be positive")
    check_limit(size, MOST_WRITTEN_OUT, "it sums over {} channels")
    before, after = ((0, n, *[0] * (x.rank - 2)) for n in ((size - 1) // 2, size // 2))
    padded = b.emit("pad", b.apply("mul", x, x), b.constant(0, x.dtype), before=before, after=after)
    first, *others = (Term(b, b.narrow(padded, 1, start, x.shape[1])) for start in range(size))
    base: Term = sum(others, first) * (s.attr("alpha", 1e-4) / size) + s.attr("bias", 1.0)
    if beta == 0.75:  # the usual power; roots are vectorised, and pow is not
        return (x / (base.apply("sqrt") * base.apply("sqrt").apply("sqrt"))).node
    return (x / base.apply("pow", beta)).node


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
    "LogSoftmax": in_float32(_over_softmax_axes(log_softmax)),
    "Hardmax": in_float32(_over_softmax_axes(_hardmax), exact=True),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": in_float32(_rms_norm),
    "BatchNormalization": _batch_norm,
    "MeanVarianceNormalization": in_float32(_mean_variance_norm),
    "LpNormalization": in_float32(_lp_norm),
    "LRN": in_float32(_local_response_norm),
    "InstanceNormalization": in_float32(_instance_norm),
    "GroupNormalization": in_float32(_group_norm),
}
