"""ONNX Runtime's attention operators. Where its docs are silent, these follow its CPU kernels."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, maximum, minimum, total
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings import attention
from kernweave.lowerings.attention import attend, join_heads, mask_bias, per_sequence, split_heads
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.products import matmul
from kernweave.lowerings.rotary import rotate_heads
from kernweave.support.errors import UnsupportedError, check


def _refuse(s: Site, inputs: dict[int, str], **neutral: object) -> None:
    """Refuses the node if it has one of these inputs, or an attribute that is not neutral."""
    found = [name for position, name in inputs.items() if s.optional(position)]
    found += [name for name, value in neutral.items() if s.attr(name, value) != value]
    if found:
        raise UnsupportedError(found[0])


def _parts(b: Builder, x: Node, widths: list[Dim]) -> list[Node]:
    b.require(x.shape[-1], "==", total(widths), f"{x} must hold queries, keys and values")
    return [b.narrow(x, x.rank - 1, total(widths[:i]), n) for i, n in enumerate(widths)]


def _unpadded(b: Builder, mask: Node, batch: Dim, keys: Dim) -> list[Node]:
    """Returns the conditions under which a key is not padding.

    The mask holds a flag for each key, or else each sequence's end and then perhaps its start.
    """
    if mask.rank in (2, 3):
        rows = mask.shape[1:] if mask.rank == 3 else (1, mask.shape[1])
        return [b.apply("lt", 0, b.reshape(mask, (mask.shape[0], 1, *rows)))]
    if mask.rank != 1 or mask.size == 3 * batch + 2:
        raise UnsupportedError(f"a mask of shape {list(mask.shape)}")
    key, has_starts = b.iota((keys,), 0), mask.size == 2 * batch
    b.require(mask.size, "==", batch * (1 + has_starts), "the mask must fit the batch")
    ends, starts = (per_sequence(b, b.narrow(mask, 0, at * batch, batch)) for at in (0, has_starts))
    return [b.apply("lt", key, ends)] + [b.apply("le", starts, key)] * has_starts


def _masked_attention(
    s: Site, q: Node, k: Node, v: Node, past: Dim, mask: Node | None, bias: Node | None
) -> attention.AttentionStages:
    b, (batch, _, queries, _), keys = s.b, q.shape, k.shape[2]
    filler = s.attr("mask_filter_value", -10000.0)
    biases = [bias, mask and mask_bias(b, _unpadded(b, mask, batch, keys), q.dtype, filler)]
    if s.attr("unidirectional", 0):
        # Otherwise ONNX Runtime's own kernels differ on which keys lie ahead of a query.
        reason = "unidirectional attention takes a lone query, or one for each new key"
        b.require((keys - past - queries) * (queries - 1), "==", 0, reason)
        order = attention.window_conditions(b, queries, keys, b.sizes(keys - queries), -1, 0)
        biases.append(mask_bias(b, order, q.dtype))
    return attend(b, q, k, v, biases, s.attr("scale", 0.0) or None, may_mask_all=False)


def _attention(s: Site) -> list[Node]:
    b = s.b
    _refuse(s, {6: "past_sequence_length"}, do_rotary=0, past_present_share_buffer=0)
    s.attr("rotary_embedding_dim", None)
    projected = matmul(b, s[0], s[1])
    projected = b.apply("add", projected, s[2]) if s.optional(2) else projected
    widths = s.attr("qkv_hidden_sizes", None) or [s[1].shape[1] // 3] * 3
    q, k, v = (split_heads(b, x, s.attr("num_heads")) for x in _parts(b, projected, widths))
    if past := s.optional(4):
        b.require(past.shape[0], "==", 2, "the past must hold keys and values")
        old_k, old_v = (b.reshape(b.narrow(past, 0, i, 1), past.shape[1:]) for i in (0, 1))
        k, v = b.concat([old_k, k], 2), b.concat([old_v, v], 2)
    stages = _masked_attention(s, q, k, v, k.shape[2] - q.shape[2], s.optional(3), s.optional(5))
    present = [b.concat([b.reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if s.wants(1) else []
    return [join_heads(b, stages.result), *present]


def _multi_head_attention(s: Site) -> list[Node]:
    b, heads = s.b, s.attr("num_heads")
    _refuse(s, {8: "past_sequence_length", 9: "cache_indirection"})
    if s[0].rank == 5 or s[1].rank == 5:
        raise UnsupportedError("packed keys and values")
    operands = [s[0], s[1], s[2]]
    if s.optional(3):
        widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in operands]
        # Keys and values that come head by head are from a cache, and have had their bias.
        pairs = zip(operands, _parts(b, s[3], widths), strict=True)
        operands = [x if x.rank == 4 else b.apply("add", x, bias) for x, bias in pairs]
    q, k, v = (split_heads(b, x, heads) for x in operands)
    past = s[6].shape[2] if s.optional(6) else 0
    if s.optional(6):
        k, v = b.concat([s[6], k], 2), b.concat([s[7], v], 2)
    stages = _masked_attention(s, q, k, v, past, s.optional(4), s.optional(5))
    return [join_heads(b, stages.result), k, v]


def _angles(b: Builder, cos: Node, sin: Node, positions: Node) -> tuple[Node, Node]:
    """Looks the positions up in the tables of cosines and sines."""
    rows = checked_indices(b, positions, cos.shape[0])
    return b.emit("gather", cos, rows, axis=0), b.emit("gather", sin, rows, axis=0)


def _rotary_embedding(s: Site) -> Node:
    b, positions, pairs = s.b, s[1], s[2].shape[1]
    _refuse(s, {}, is_packed_batching=0, scale=1.0)
    x = split_heads(b, s[0], s.attr("num_heads", 0) or s[0].shape[-1] // (2 * pairs))
    if positions.rank < 2:  # only the first token's position is given
        positions = b.apply("add", b.iota((1, x.shape[2]), 1), b.reshape(positions, ()))
    size = s.attr("rotary_embedding_dim", 0) or x.shape[3]
    y = rotate_heads(b, x, *_angles(b, s[2], s[3], positions), size, s.attr("interleaved", 0))
    return y if s[0].rank == 4 else b.reshape(join_heads(b, y), s[0].shape)


def _extended(b: Builder, x: Node, axis: int, size: Dim) -> Node:
    """Pads the end of an axis with zeros, up to `size`."""
    after = tuple(size - n if a == axis else 0 for a, n in enumerate(x.shape))
    return b.emit("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)


def _present(b: Builder, old: Node | None, new: Node, past: Node, capacity: Dim) -> Node:
    """Returns the new KV cache: each sequence's `past` old rows, its new rows, then zeros."""
    cache = b.broadcast(b.constant(0, new.dtype), (*new.shape[:2], capacity, new.shape[3]))
    if old:
        kept = b.apply("lt", b.iota((capacity, 1), 0), past)
        cache = b.apply("select", kept, b.broadcast(_extended(b, old, 2, capacity), cache.shape), 0)
    return attention.write_cache(b, cache, new, past, 2, wraps=False)


def _positions(b: Builder, given: Node | None, past: Node, tokens: Dim, total_length: Dim) -> Node:
    """Returns each token's position for the rotary embedding."""
    steps = b.iota((1, tokens), 1)
    if given is None:
        return b.apply("add", steps, b.reshape(past, (past.size, 1)))
    # A first prompt counts on from the very first of the given positions.
    b.require(given.size, ">=", 1, "position_ids cannot be empty")
    counted = b.apply("add", steps, b.narrow(b.reshape(given, (given.size,)), 0, 0, 1))
    return b.apply("select", b.apply("eq", b.sizes(tokens), b.sizes(total_length)), counted, given)


def _with_sink(
    b: Builder, biases: list[Node | None], sinks: Node | None, heads: int, keys: Dim
) -> list[Node | None]:
    """Extends the biases to one more key, whose score is the head's sink, or else 0."""
    biases = [bias and _extended(b, bias, 3, keys + 1) for bias in biases]
    if sinks:
        is_sink = b.apply("eq", b.iota((keys + 1,), 0), b.sizes(keys))
        biases.append(b.apply("select", is_sink, b.reshape(sinks, (heads, 1, 1)), 0))
    return biases


def _grouped_operands(s: Site) -> list[Node]:
    """Returns GroupQueryAttention's queries, keys and values, which may come in one input."""
    b, heads, kv_heads = s.b, s.attr("num_heads"), s.attr("kv_num_heads")
    scales = {12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 15: "k_norm_weight"}
    unquantised = {"k_quant_type": "NONE", "v_quant_type": "NONE"}
    _refuse(
        s,
        scales | {16: "query_seqlens"},
        causal=1,
        qk_output=0,
        sliding_window_cache=0,
        **unquantised,
    )
    counts = (heads, kv_heads, kv_heads)
    packed: list[Dim] = [n * (s[0].shape[2] // sum(counts)) for n in counts]
    operands = [s[0], s[1], s[2]] if s.optional(1) else _parts(b, s[0], packed)
    return [split_heads(b, x, n) for x, n in zip(operands, counts, strict=True)]


def _group_query_attention(s: Site) -> list[Node]:
    b, heads = s.b, s.attr("num_heads")
    q, k, v = _grouped_operands(s)
    batch, _, tokens, _ = q.shape
    b.require(k.shape[2], "==", tokens, "each query must bring one key")
    b.require(s[5].size, "==", batch, "seqlens_k must fit the batch")
    total_length, cached = s.sizes(6)[0], s[3].shape[2] if s.optional(3) else 0
    capacity = maximum(total_length, cached)
    last = per_sequence(b, checked_indices(b, s[5], minimum(total_length, cached + tokens)))
    # A first prompt that is padded at its end has fewer keys than tokens.
    past = b.apply("max", b.apply("sub", last, b.sizes(tokens - 1)), 0)

    interleaved = s.attr("rotary_interleaved", 0)
    if s.attr("do_rotary", 0):
        angles = _angles(b, s[7], s[8], _positions(b, s.optional(9), past, tokens, total_length))
        q, k = (rotate_heads(b, x, *angles, 2 * s[7].shape[1], interleaved) for x in (q, k))
    present = [_present(b, s.optional(i), x, past, capacity) for i, x in ((3, k), (4, v))]

    window = s.attr("local_window_size", -1)
    check(window == -1 or window > 0, "local_window_size must be positive or -1")
    visible = attention.window_conditions(b, tokens, capacity, past, max(window - 1, -1), 0)
    visible.append(b.apply("le", b.iota((capacity,), 0), last))
    biases = [mask_bias(b, visible, q.dtype)]
    if given := s.optional(10):
        biases.append(_extended(b, given, 3, maximum(capacity, given.shape[3])))
    k, v = present
    if s.attr("smooth_softmax", -1) == 1 or s.optional(11):
        # An attention sink is one more key, of zeros, whose value adds nothing.
        k, v = (_extended(b, x, 2, capacity + 1) for x in present)
        biases = _with_sink(b, biases, s.optional(11), heads, capacity)
    stages = attend(b, q, k, v, biases, s.attr("scale", 0.0) or None, s.attr("softcap", 0.0))
    return [join_heads(b, stages.result), *present]


_CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "RotaryEmbedding": _rotary_embedding,
}
CONVERTERS = {f"com.microsoft.{name}": in_float32(convert) for name, convert in _CONVERTERS.items()}
