"""The fused layers that ONNX Runtime's optimisers write, decomposed so that fusion sees them."""

from __future__ import annotations

import math

from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.frontends.onnx.steps import activated, fused_convolution, step
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT32
from kernweave.ir.formats.quantised import dequantise
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import gelu, sigmoid
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.normalisation import rms_norm, standardised
from kernweave.lowerings.products import matmul
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import UnsupportedError

_EPSILON = 1e-12


def _plus(b: Builder, x: Node, *terms: Node | None) -> Node:
    for term in filter(None, terms):
        x = b.apply("add", x, term)
    return x


def _layer_norm(s: Site, x: Node, gain: Node, shift: Node | None) -> Node:
    y = standardised(s.b, x, [x.rank - 1], s.attr("epsilon", _EPSILON))[0]
    return _plus(s.b, s.b.apply("mul", y, gain), shift)


def _simplified_layer_norm(s: Site) -> list[Node]:
    b, axis = s.b, axis_in(s.attr("axis", -1), s[0].rank)
    s.attr("stash_type", None)  # statistics are never narrower than float32
    x = widened(b, s[0])
    gain = b.cast(s[1], x.dtype)
    y, inverse = rms_norm(b, x, gain, range(axis, x.rank), s.attr("epsilon", 1e-5))
    return [rounded_to(b, y, s[1].dtype), inverse]


def _with_sum(s: Site, y: Node, summed: Node) -> list[Node]:
    """Returns a skip norm's outputs: the result first and the sum last.

    The two outputs between them are for training, and are refused.
    """
    if s.wants(1) or s.wants(2):
        raise UnsupportedError("the outputs mean and inv_std_var")
    return [y, y, y, summed]


def _skip_layer_norm(s: Site) -> list[Node]:
    summed = _plus(s.b, s[0], s.optional(4), s[1])
    return _with_sum(s, _layer_norm(s, summed, s[2], s.optional(3)), summed)


def _skip_simplified_layer_norm(s: Site) -> list[Node]:
    summed = _plus(s.b, s[0], s.optional(3), s[1])
    y = rms_norm(s.b, summed, s[2], [summed.rank - 1], s.attr("epsilon", _EPSILON))[0]
    return _with_sum(s, y, summed)


def _embed_layer_norm(s: Site) -> list[Node]:
    b, (batch, tokens), dtype = s.b, s[0].shape, s[2].dtype
    s.attr("mask_index_type", None)  # only says whether the second output is there

    def rows(table: Node, ids: Node) -> Node:
        return widened(b, b.emit("gather", table, checked_indices(b, ids, table.shape[0]), axis=0))

    positions = rows(s[3], s.optional(8) or b.iota((1, tokens), 1))
    summed = _plus(b, rows(s[2], s[0]), positions, s.optional(1) and rows(s[4], s[1]))
    y = _layer_norm(s, summed, widened(b, s[5]), widened(b, s[6]))
    lengths = b.broadcast(b.constant(0, INT32), (batch,))
    if mask := s.optional(7):
        counted = b.reduce("sum", b.cast(b.apply("eq", mask, 1), INT32), [1])
        lengths = b.broadcast(b.reshape(counted, mask.shape[:1]), (batch,))
    return [rounded_to(b, y, dtype), lengths, rounded_to(b, summed, dtype)]


def _quantised_embed_layer_norm(s: Site) -> list[Node]:
    """Dequantises the three tables, the gain and the shift. The tables are still read as stored."""
    for position in range(2, 7):
        if codes := s.optional(position):
            scale, zero = (s.b.reshape(s[position + n], ()) for n in (6, 11))
            s.inputs[position] = dequantise(s.b, codes, scale, zero)
    del s.inputs[8:]
    return _embed_layer_norm(s)[:2]


def _quick_gelu(s: Site) -> Node:
    b = s.b
    return b.apply("mul", s[0], sigmoid(b, b.apply("mul", s[0], s.attr("alpha", 1.702))))


def _fused_matmul(s: Site) -> Node:
    b = s.b

    def operand(x: Node, name: str) -> Node:
        if s.attr(f"transBatch{name}", 0):
            x = b.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return b.swap_last(x) if s.attr(f"trans{name}", 0) and x.rank > 1 else x

    return b.apply("mul", matmul(b, operand(s[0], "A"), operand(s[1], "B")), s.attr("alpha", 1.0))


def _fused_gemm(s: Site) -> Node:
    given = {name: s.attr(f"activation_{name}", math.nan) for name in ("alpha", "beta", "gamma")}
    parameters = {name: value for name, value in given.items() if not math.isnan(value)}
    return activated(s, step(s, "Gemm", *s.inputs), parameters)


_CONVERTERS: dict[str, Converter] = {
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_simplified_layer_norm,
    "Gelu": lambda s: gelu(s.b, s[0], "none"),
    "BiasGelu": lambda s: gelu(s.b, _plus(s.b, s[0], s[1]), "none"),
    "FastGelu": lambda s: gelu(s.b, _plus(s.b, s[0], s.optional(1)), "tanh"),
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _fused_matmul,
    "TransposeMatMul": _fused_matmul,  # its older name
    "FusedConv": lambda s: fused_convolution(s, s[0], s[1], s.optional(3)),
    "FusedGemm": _fused_gemm,
}
CONVERTERS: dict[str, Converter] = {
    **{f"com.microsoft.{name}": in_float32(convert) for name, convert in _CONVERTERS.items()},
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.QEmbedLayerNormalization": _quantised_embed_layer_norm,
    "SimplifiedLayerNormalization": _simplified_layer_norm,  # filed in the standard's domain
}
