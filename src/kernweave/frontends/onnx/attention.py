"""The standard's Attention, RotaryEmbedding and TensorScatter, which writes a KV cache."""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim, minimum
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.lowerings import attention
from kernweave.lowerings.attention import attend, join_heads, mask_bias, split_heads
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.rotary import rotate_heads
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import check


def _mask(s: Site, keys: Dim) -> Node | None:
    """Returns `attn_mask` as a bias. From opset 24, keys beyond the mask's end are hidden."""
    b, given, dtype = s.b, s.optional(3), s[0].dtype
    bias = given and (mask_bias(b, [given], dtype) if given.dtype == BOOL else b.cast(given, dtype))
    if bias is None or s.opset < 24:
        return bias
    none, short = (0,) * bias.rank, keys - minimum(bias.shape[-1], keys)
    return b.emit("pad", bias, b.constant(-math.inf, dtype), before=none, after=(*none[1:], short))


def _visible(s: Site, queries: Dim, keys: Dim) -> list[Node]:
    """Returns the conditions, from lengths, windows and causality, for a query to see a key."""
    b, visible = s.b, []
    past = b.sizes(s[4].shape[2] if s.optional(4) else 0)
    if s.optional(6):
        check(not s.optional(4), "nonpad_kv_seqlen cannot go with past keys")
        lengths = attention.per_sequence(b, s[6])
        visible.append(b.apply("lt", b.iota((keys,), 0), lengths))
        past = b.apply("sub", lengths, b.sizes(queries))
    behind, ahead = s.attr("left_window_size", -1), s.attr("right_window_size", -1)
    check(min(behind, ahead) >= -1, "a window's size must be -1 or more")
    ahead = 0 if s.attr("is_causal", 0) else ahead
    return visible + attention.window_conditions(b, queries, keys, past, behind, ahead)


def _attention(s: Site) -> list[Node]:
    b, stage = s.b, s.attr("qk_matmul_output_mode", 0)
    check(0 <= stage <= 3, f"{stage} is not a qk_matmul_output_mode")
    s.attr("softmax_precision", None)  # the softmax is never narrower than float32
    q = split_heads(b, s[0], s.attr("q_num_heads", 0))
    k, v = (split_heads(b, s[i], s.attr("kv_num_heads", 0)) for i in (1, 2))
    if s.optional(4):
        k, v = b.concat([s[4], k], 2), b.concat([s[5], v], 2)
    biases = [_mask(s, k.shape[2]), mask_bias(b, _visible(s, q.shape[2], k.shape[2]), q.dtype)]
    stages = attend(
        b, q, k, b.cast(v, q.dtype), biases, s.attr("scale", None), s.attr("softcap", 0.0)
    )
    return [stages.result if s[0].rank == 4 else join_heads(b, stages.result), k, v, stages[stage]]


def _rotary_embedding(s: Site) -> Node:
    b = s.b
    x = split_heads(b, s[0], s.attr("num_heads", 0))
    cos, sin = (b.emit("gather", s[i], s[3], axis=0) if s.optional(3) else s[i] for i in (1, 2))
    size = s.attr("rotary_embedding_dim", 0) or x.shape[3]
    y = rotate_heads(b, x, cos, sin, size, s.attr("interleaved", 0))
    return y if s[0].rank == 4 else b.reshape(join_heads(b, y), s[0].shape)


def _tensor_scatter(s: Site) -> Node:
    b, cache, new, mode = s.b, s[0], s[1], s.attr("mode", "linear")
    axis = axis_in(s.attr("axis", -2), cache.rank)
    check(axis > 0, "the rows cannot lie along the batch's axis")
    check(mode in ("linear", "circular"), f"{mode!r} is not a mode")
    starts = s.optional(2) or b.broadcast(b.constant(0, INT64), cache.shape[:1])
    if mode == "linear" and s.optional(2):
        starts = checked_indices(b, starts, cache.shape[axis] - new.shape[axis] + 1)
    return attention.write_cache(b, cache, new, starts, axis, wraps=mode == "circular")


CONVERTERS: dict[str, Converter] = {
    "Attention": in_float32(_attention),
    "RotaryEmbedding": in_float32(_rotary_embedding),
    "TensorScatter": _tensor_scatter,
}
