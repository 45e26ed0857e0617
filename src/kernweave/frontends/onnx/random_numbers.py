"""Operators that draw random numbers."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np

from kernweave.contract.symbolic import Shape
from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, DType, Node
from kernweave.lowerings import randomness
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.reductions import arg_extreme
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check


def _key(s: Site) -> Node:
    """Returns the generator's key: the node's seed, or else fresh entropy in each call."""
    if (seed := s.attr("seed", None)) is None:
        # All nodes share a call's entropy, so each mixes in a unique name from the builder.
        return s.b.apply("xor", s.b.entropy(), zlib.crc32(s.b.nested().prefix.encode()))
    return s.b.constant(np.float64(seed).view(INT64))


def _working(dtype: DType) -> DType:
    """Returns the type in which numbers of this type are drawn."""
    check("float" in dtype.name, f"it needs a floating-point type, not {dtype}")
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _unit(s: Site, shape: Shape, dtype: DType) -> Term:
    return Term(s.b, randomness.uniform(s.b, _key(s), shape, _working(dtype)))


def _uniform(s: Site, shape: Shape, dtype: DType) -> Term:
    low, high = float(s.attr("low", 0.0)), float(s.attr("high", 1.0))
    return _unit(s, shape, dtype) * (high - low) + low


def _normal(s: Site, shape: Shape, dtype: DType) -> Term:
    standard = Term(s.b, randomness.normal(s.b, _key(s), shape, _working(dtype)))
    return standard * float(s.attr("scale", 1.0)) + float(s.attr("mean", 0.0))


def _result_type(s: Site, default: DType) -> DType:
    return dtype_of(code) if (code := s.attr("dtype", 0)) else default


def _of_shape(draw: Callable[[Site, Shape, DType], Term]) -> Converter:
    def convert(s: Site) -> Node:
        shape, dtype = tuple(s.attr("shape")), _result_type(s, FLOAT32)
        check(min(shape, default=0) >= 0, "a size cannot be negative")
        return draw(s, shape, dtype).to(dtype).node

    return convert


def _like(draw: Callable[[Site, Shape, DType], Term]) -> Converter:
    def convert(s: Site) -> Node:
        dtype = _result_type(s, s[0].dtype)
        return draw(s, s[0].shape, dtype).to(dtype).node

    return convert


def _bernoulli(s: Site) -> Node:
    hit = _unit(s, s[0].shape, s[0].dtype) < widened(s.b, s[0], exact=True)
    return hit.to(_result_type(s, s[0].dtype)).node


def _multinomial(s: Site) -> Node:
    """Samples by the Gumbel-max trick: the largest log-probability after adding Gumbel noise."""
    b, (rows, classes), samples = s.b, s[0].shape, s.attr("sample_size", 1)
    check(samples >= 0, "the number of samples cannot be negative")
    noise = -(-_unit(s, (rows, samples, classes), s[0].dtype).apply("log")).apply("log")
    logits = Term(b, b.reshape(widened(b, s[0]), (rows, 1, classes)))
    picks = arg_extreme(b, "max", (logits - logits.reduce("max", [2]) + noise).node, 2)
    return b.cast(b.reshape(picks, (rows, samples)), dtype_of(s.attr("dtype", 6)))


def _dropout(s: Site) -> list[Node]:
    b, x = s.b, s[0]
    s.attr("ratio", None)  # an attribute only in opsets that have no training mode
    s.attr("seed", None)
    if s.optional(2) and s.constant(2).item() and (not s.optional(1) or s.constant(1).item()):
        wide = widened(b, x)
        ratio = Term(b, b.cast(b.reshape(s.optional(1) or b.constant(0.5), ()), wide.dtype))
        kept = _unit(s, x.shape, x.dtype) >= ratio
        return [rounded_to(b, kept.select(Term(b, wide) / (1 - ratio), 0).node, x.dtype), kept.node]
    return [x, b.broadcast(b.constant(True, x.dtype if s.opset < 10 else None), x.shape)]


CONVERTERS: dict[str, Converter] = {
    "RandomUniform": _of_shape(_uniform),
    "RandomUniformLike": _like(_uniform),
    "RandomNormal": _of_shape(_normal),
    "RandomNormalLike": _like(_normal),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "Dropout": _dropout,
}
