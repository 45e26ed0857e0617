"""ONNX Runtime's attention operators. Where its docs are silent, these follow its CPU kernels."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from kernweave.contract.symbolic import Dim, minimum, total
from kernweave.frontends.onnx.microsoft_quantised import operand
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.stretching import stretched
from kernweave.lowerings import attention
from kernweave.lowerings.attention import attend, join_heads, mask_bias, per_sequence, split_heads
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.integers import scaled_product
from kernweave.lowerings.products import matmul
from kernweave.lowerings.rotary import rotate_heads
from kernweave.support.errors import UnsupportedError, check

_ROTARY_BASE = 10000.0


def refuse(s: Site, inputs: dict[int, str], **neutral: object) -> None:
    """Refuses the node if it has one of these inputs, or an attribute that is not neutral."""
    found = [name for position, name in inputs.items() if s.optional(position)]
    found += [name for name, value in neutral.items() if s.attr(name, value) != value]
    if found:
        raise UnsupportedError(found[0])


def split_widths(b: Builder, x: Node, widths: list[Dim]) -> list[Node]:
    b.require(x.shape[-1], "==", total(widths), f"{x} must hold queries, keys and values")
    return [b.narrow(x, x.rank - 1, total(widths[:i]), n) for i, n in enumerate(widths)]


def _unpadded(b: Builder, mask: Node, batch: Dim, queries: Dim, keys: Dim) -> list[Node]:
    """Returns the conditions under which a key is not padding.

    The mask holds a flag for each key, or else each sequence's end. Ends may be followed by as many
    starts, or by offsets that only a GPU's kernels need.
    """
    if mask.rank == 4:  # Megatron's has room for the longest sequence
        b.require(minimum(*mask.shape[2:]), ">=", keys, "the mask is shorter than the sequence")
        mask = b.narrow(b.narrow(mask, 2, keys - queries, queries), 3, 0, keys)
        return [b.apply("lt", 0, mask)]
    if mask.rank in (2, 3):
        rows = mask.shape[1:] if mask.rank == 3 else (1, mask.shape[1])
        flags = b.reshape(mask, (mask.shape[0], 1, *rows))
        return [b.apply("lt", 0, stretched(b, flags, (batch, 1, None, keys)))]
    check(mask.rank == 1, f"{mask} is not a mask")
    key, size = b.iota((keys,), 0), mask.size
    misfit = (size - batch) * (size - 2 * batch) * (size - 3 * batch - 2)
    b.require(misfit, "==", 0, "the mask must fit the batch")
    visible = [b.apply("lt", key, per_sequence(b, b.narrow(mask, 0, 0, batch)))]
    if size in (batch, 3 * batch + 2):
        return visible
    has_starts = b.apply("eq", b.sizes(size), b.sizes(2 * batch))
    starts = b.apply("select", has_starts, b.narrow(mask, 0, size - batch, batch), 0)
    return [*visible, b.apply("le", per_sequence(b, starts), key)]


def _masked_attention(
    s: Site, q: Node, k: Node, v: Node, past: Dim, mask: Node | None, bias: Node | None
) -> attention.AttentionStages:
    b, (batch, _, queries, _), keys = s.b, q.shape, k.shape[2]
    filler = s.attr("mask_filter_value", -10000.0)
    visible = _unpadded(b, mask, batch, queries, keys) if mask else []
    biases = [bias, mask_bias(b, visible, q.dtype, filler)]
    if s.attr("unidirectional", 0):
        # Otherwise ONNX Runtime's own kernels differ on which keys lie ahead of a query.
        reason = "unidirectional attention takes a lone query, or one for each new key"
        b.require((keys - past - queries) * (queries - 1), "==", 0, reason)
        order = attention.window_conditions(b, queries, keys, b.sizes(keys - queries), -1, 0)
        biases.append(mask_bias(b, order, q.dtype))
    return attend(b, q, k, v, biases, s.attr("scale", 0.0) or None, may_mask_all=False)


class _Cache(NamedTuple):
    """Keys or values, once the new rows have joined the past ones."""

    present: Node  # the node's output
    seen: Node  # the rows that hold tokens


def _appended(b: Builder, old: Node | None, new: Node, filled: Dim | None) -> _Cache:
    """Puts new rows after the past. A buffer that past and present share has `filled` old rows."""
    if old is None or filled is None:
        joined = b.concat([old, new], 2) if old else new
        return _Cache(joined, joined)
    end = filled + new.shape[2]
    b.require(filled, ">=", 0, "past_sequence_length cannot be negative")
    b.require(old.shape[2], ">=", end, "the new tokens must fit in the past's buffer")
    seen = b.concat([b.narrow(old, 2, 0, filled), new], 2)
    present = b.concat([seen, b.narrow(old, 2, end, old.shape[2] - end)], 2)
    return _Cache(b.conform(present, (*seen.shape[:2], old.shape[2], seen.shape[3])), seen)


def _filled_rows(s: Site, position: int) -> Dim | None:
    """Returns past_sequence_length, which is this input if the node has it."""
    if not s.optional(position):
        return None
    (filled,) = s.sizes(position)
    return filled


def _rotated(s: Site, x: Node, past: Dim) -> Node:
    """Applies GPT-NeoX's rotary embedding, whose angles follow from the positions alone."""
    b, size = s.b, s.attr("rotary_embedding_dim", 0) or x.shape[3]
    if not isinstance(size, int):
        raise UnsupportedError("a head size that is not constant")
    check(size > 0 == size % 2, "the rotated part of a head must have an even size")
    rates = b.constant(_ROTARY_BASE ** (np.arange(0, size, 2) / -size), x.dtype)
    positions = b.apply("add", b.iota((1, x.shape[2], 1), 1), b.sizes(past))
    angles = b.apply("mul", b.cast(positions, x.dtype), rates)
    return rotate_heads(b, x, b.apply("cos", angles), b.apply("sin", angles), size, False)


def _self_attention(
    s: Site,
    projected: Node,
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    filled: Dim | None,
) -> list[Node]:
    """Attends with queries, keys and values that lie side by side, and a past that stacks both."""
    b = s.b
    check(projected.rank == 3, f"the input {s[0]} must have three axes")
    projected = b.apply("add", projected, s[2]) if s.optional(2) else projected
    widths = s.attr("qkv_hidden_sizes", None) or [projected.shape[2] // 3] * 3
    q, k, v = (split_heads(b, x, s.attr("num_heads")) for x in split_widths(b, projected, widths))
    old: list[Node | None] = [None, None]
    if past:
        b.require(past.shape[0], "==", 2, "the past must hold keys and values")
        old = [b.reshape(b.narrow(past, 0, i, 1), past.shape[1:]) for i in (0, 1)]
    earlier = 0 if past is None else past.shape[3] if filled is None else filled
    s.attr("rotary_embedding_dim", None)
    if s.attr("do_rotary", 0):
        q, k = _rotated(s, q, earlier), _rotated(s, k, earlier)
    keys, values = _appended(b, old[0], k, filled), _appended(b, old[1], v, filled)
    result = join_heads(
        b, _masked_attention(s, q, keys.seen, values.seen, earlier, mask, bias).result
    )
    if not s.wants(1):
        return [result]
    return [result, b.concat([b.reshape(x, (1, *x.shape)) for x, _ in (keys, values)], 0)]


def _attention(s: Site) -> list[Node]:
    shares = s.attr("past_present_share_buffer", 0) and s.optional(4)
    check(not shares or bool(s.optional(6)), "a shared buffer needs past_sequence_length")
    filled = _filled_rows(s, 6) if shares else None
    mask, past, bias = map(s.optional, (3, 4, 5))
    return _self_attention(s, matmul(s.b, s[0], s[1]), mask, past, bias, filled)


def _quantised_attention(s: Site) -> list[Node]:
    refuse(s, {}, past_present_share_buffer=0)  # it has no input for the past's length
    if s[2].dtype != FLOAT32:
        raise UnsupportedError(f"{s[2].dtype} results")
    projected = scaled_product(s.b, operand(s, 0, 3, 6), operand(s, 1, 4, 7))
    return _self_attention(s, projected, s.optional(5), s.optional(8), None, None)


def _separate_operands(s: Site, bias: Node | None) -> list[Node]:
    """Returns queries, keys and values by head, however they are packed."""
    b, heads, given = s.b, s.attr("num_heads"), [x for x in map(s.optional, range(3)) if x]
    if given[-1].rank == 5:  # [batch, tokens, heads, operands, depth]
        packed, count = given.pop(), 3 - len(given)
        b.require(packed.shape[3], "==", count, f"{packed} must pack {count} operands")
        shape = (*packed.shape[:2], packed.shape[2] * packed.shape[4])
        given += [b.reshape(b.narrow(packed, 3, n, 1), shape) for n in range(count)]
    elif len(given) == 1:
        given = split_widths(b, s[0], [s[0].shape[-1] // 3] * 3)
    check(len(given) == 3, "it needs queries, keys and values")
    if bias:
        widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in given]
        # Keys and values that come head by head are from a cache, and have had their bias.
        pairs = zip(given, split_widths(b, bias, widths), strict=True)
        given = [x if x.rank == 4 else b.apply("add", x, part) for x, part in pairs]
    return [split_heads(b, x, heads) for x in given]


def _along_beams(b: Builder, seen: Node, sources: Node, past: Dim) -> Node:
    """Takes each past row from the beam that wrote it. `sources` is [batch, beams, tokens]."""
    check(sources.rank == 3, f"cache_indirection must have three axes, not {sources}")
    (batch, beams, room), shape = sources.shape, (seen.shape[0], past)
    b.require(batch * beams, "==", shape[0], "cache_indirection must fit the batch")
    b.require(room, ">=", past, "cache_indirection is shorter than the past")
    beam = checked_indices(b, b.narrow(sources, 2, 0, past), beams)
    first = b.apply("mul", b.iota((batch, 1, 1), 0), b.sizes(beams))
    picks = b.reshape(b.apply("add", beam, first), shape), b.iota(shape, 1)
    old = b.emit("gather", b.transpose(seen, [0, 2, 1, 3]), *picks, axis=0)
    new = b.narrow(seen, 2, past, seen.shape[2] - past)
    return b.concat([b.transpose(old, [0, 2, 1, 3]), new], 2)


class _Places(NamedTuple):
    """Where an operator has its optional inputs. The past's values and length follow its keys."""

    bias: int
    mask: int
    score_bias: int
    past: int


def _multi_head_attention(at: _Places, s: Site) -> list[Node]:
    b, (q, k, v) = s.b, _separate_operands(s, s.optional(at.bias))
    old_keys, filled = s.optional(at.past), _filled_rows(s, at.past + 2)
    caches = _appended(b, old_keys, k, filled), _appended(b, old_keys and s[at.past + 1], v, filled)
    past, (k, v) = caches[0].seen.shape[2] - k.shape[2], (cache.seen for cache in caches)
    if old_keys and (sources := s.optional(9)):
        k, v = _along_beams(b, k, sources, past), _along_beams(b, v, sources, past)
    stages = _masked_attention(s, q, k, v, past, s.optional(at.mask), s.optional(at.score_bias))
    return [join_heads(b, stages.result), *(cache.present for cache in caches), stages.biased]


def _decoder_masked_attention(s: Site) -> list[Node]:
    s.attr("past_present_share_buffer", None)  # the inputs and outputs say the same as these two
    s.attr("output_qk", None)
    return _multi_head_attention(_Places(10, 3, 4, 5), s)


def angles_at(b: Builder, cos: Node, sin: Node, positions: Node) -> tuple[Node, Node]:
    """Looks the positions up in the tables of cosines and sines."""
    rows = checked_indices(b, positions, cos.shape[0])
    return b.emit("gather", cos, rows, axis=0), b.emit("gather", sin, rows, axis=0)


def _rotary_embedding(s: Site) -> Node:
    b, positions, pairs = s.b, s[1], s[2].shape[1]
    refuse(s, {}, is_packed_batching=0, scale=1.0)
    x = split_heads(b, s[0], s.attr("num_heads", 0) or s[0].shape[-1] // (2 * pairs))
    if positions.rank < 2:  # only the first token's position is given
        positions = b.apply("add", b.iota((1, x.shape[2]), 1), b.reshape(positions, ()))
    size = s.attr("rotary_embedding_dim", 0) or x.shape[3]
    y = rotate_heads(b, x, *angles_at(b, s[2], s[3], positions), size, s.attr("interleaved", 0))
    return y if s[0].rank == 4 else b.reshape(join_heads(b, y), s[0].shape)


_CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "MultiHeadAttention": partial(_multi_head_attention, _Places(3, 4, 5, 6)),
    "DecoderMaskedMultiHeadAttention": _decoder_masked_attention,
    "RotaryEmbedding": _rotary_embedding,
}
CONVERTERS = {f"com.microsoft.{name}": in_float32(convert) for name, convert in _CONVERTERS.items()}
CONVERTERS["com.microsoft.QAttention"] = _quantised_attention
