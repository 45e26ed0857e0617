"""Attention and its position encoding, decomposed. The attention pass finds the former again."""

from __future__ import annotations

import math

from kernweave.errors import UnsupportedError
from kernweave.frontends.decompositions import matmul, softmax
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, Node
from kernweave.symbolic import Dim, minimum


def _split_heads(b: Builder, x: Node, heads: int) -> Node:
    if x.rank == 4:
        return x
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def _repeat_heads(b: Builder, x: Node, heads: Dim) -> Node:
    batch, own, *rest = x.shape
    repeated = b.broadcast(b.reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return b.reshape(repeated, (batch, heads, *rest))


def _bias(s: Site, queries: Dim, keys: Dim, past: Dim) -> Node | None:
    b, bias = s.b, s.optional(3)
    zero, hidden = b.constant(0, s[0].dtype), b.constant(-math.inf, s[0].dtype)
    if bias is not None:
        bias = (
            b.apply("select", bias, zero, hidden)
            if bias.dtype == BOOL
            else b.cast(bias, zero.dtype)
        )
        if s.opset >= 24:  # a mask may stop short of the keys
            none = (0,) * bias.rank
            short = keys - minimum(bias.shape[-1], keys)
            bias = b.emit("pad", bias, hidden, before=none, after=(*none[1:], short))
    if s.attr("is_causal", 0):
        ahead = b.apply("sub", b.iota((queries, keys), 1), b.iota((queries, keys), 0))
        causal = b.apply("select", b.apply("le", ahead, b.sizes(past)), zero, hidden)
        bias = causal if bias is None else b.apply("add", bias, causal)
    return bias


def _attention(s: Site) -> list[Node]:
    b = s.b
    if s.optional(6) or s.wants(3):
        raise UnsupportedError("nonpad_kv_seqlen or qk_matmul_output")
    s.attr("qk_matmul_output_mode", None)
    s.attr("softmax_precision", None)  # the softmax is never narrower than float32
    q = _split_heads(b, s[0], s.attr("q_num_heads", 0))
    k, v = (_split_heads(b, s[i], s.attr("kv_num_heads", 0)) for i in (1, 2))
    past = s[4].shape[2] if s.optional(4) else 0
    if s.optional(4):
        k, v = b.concat([s[4], k], 2), b.concat([s[5], v], 2)
    heads, depth = q.shape[1], q.shape[3]
    if not isinstance(depth, int):
        raise UnsupportedError("a head size that is not constant")
    scores = matmul(b, q, b.swap_last(_repeat_heads(b, k, heads)))
    scores = b.apply("mul", scores, s.attr("scale", 1 / math.sqrt(depth)))
    if cap := s.attr("softcap", 0.0):
        scores = b.apply("mul", b.apply("tanh", b.apply("div", scores, cap)), cap)
    bias = _bias(s, q.shape[2], k.shape[2], past)
    if bias is not None:
        scores = b.apply("add", scores, b.broadcast(bias, scores.shape))
    y = matmul(b, softmax(b, scores, [3]), _repeat_heads(b, v, heads))
    if bias is not None:
        # A row that may see nothing gives zeros, where a plain softmax gives NaN.
        blind = b.apply("eq", b.reduce("max", bias, [bias.rank - 1]), -math.inf)
        y = b.apply("select", blind, 0, y)
    if s[0].rank == 3:
        y = b.reshape(b.transpose(y, [0, 2, 1, 3]), (y.shape[0], y.shape[2], heads * y.shape[3]))
    return [y, k, v]


def _rotary_embedding(s: Site) -> Node:
    b = s.b
    x = _split_heads(b, s[0], s.attr("num_heads", 0))
    *rows, depth = x.shape
    turned = s.attr("rotary_embedding_dim", 0) or depth
    b.require(depth, ">=", turned, "the rotated part must fit in a head")
    tables = [b.emit("gather", s[i], s[3], axis=0) if s.optional(3) else s[i] for i in (1, 2)]
    cos, sin = (b.reshape(t, (t.shape[0], 1, *t.shape[1:])) for t in tables)
    # An axis of two holds each pair: neighbours when interleaved, else the two halves.
    half, axis = turned // 2, 4 if s.attr("interleaved", 0) else 3
    pairs = b.reshape(b.narrow(x, 3, 0, turned), (*rows, *((half, 2) if axis == 4 else (2, half))))
    first, second = (b.narrow(pairs, axis, i, 1) for i in (0, 1))
    cos, sin = (b.reshape(b.broadcast(t, (*rows, half)), first.shape) for t in (cos, sin))
    real = b.apply("sub", b.apply("mul", first, cos), b.apply("mul", second, sin))
    imaginary = b.apply("add", b.apply("mul", first, sin), b.apply("mul", second, cos))
    y = b.reshape(b.concat([real, imaginary], axis), (*rows, turned))
    y = b.concat([y, b.narrow(x, 3, turned, depth - turned)], 3)
    return y if s[0].rank == 4 else b.reshape(b.transpose(y, [0, 2, 1, 3]), s[0].shape)


CONVERTERS: dict[str, Converter] = {
    "Attention": in_float32(_attention),
    "RotaryEmbedding": in_float32(_rotary_embedding),
}
