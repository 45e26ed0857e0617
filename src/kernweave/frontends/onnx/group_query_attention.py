"""ONNX Runtime's GroupQueryAttention, whose sequences each have their own length in a KV cache."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, maximum, minimum
from kernweave.frontends.onnx.microsoft_attention import angles_at, refuse, split_widths
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings import attention
from kernweave.lowerings.attention import attend, join_heads, mask_bias, per_sequence, split_heads
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.rotary import rotate_heads
from kernweave.support.errors import check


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
    refuse(s, scales | {16: "query_seqlens"}, qk_output=0, sliding_window_cache=0, **unquantised)
    for name in ("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"):
        s.unread.discard(name)  # these concern only what is refused above
    counts = (heads, kv_heads, kv_heads)
    packed: list[Dim] = [n * (s[0].shape[2] // sum(counts)) for n in counts]
    operands = [s[0], s[1], s[2]] if s.optional(1) else split_widths(b, s[0], packed)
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
        angles = angles_at(b, s[7], s[8], _positions(b, s.optional(9), past, tokens, total_length))
        q, k = (rotate_heads(b, x, *angles, 2 * s[7].shape[1], interleaved) for x in (q, k))
    present = [_present(b, s.optional(i), x, past, capacity) for i, x in ((3, k), (4, v))]

    window = s.attr("local_window_size", -1)
    check(window == -1 or window > 0, "local_window_size must be positive or -1")
    ahead = 0 if s.attr("causal", 1) else -1
    visible = attention.window_conditions(b, tokens, capacity, past, max(window - 1, -1), ahead)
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


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.GroupQueryAttention": in_float32(_group_query_attention)
}
