"""Attention, with its masks and its KV cache.

Attention is spelt out here as products and a softmax, which passes/attention.py fuses again.
Queries, keys and values are [batch, heads, tokens, depth].
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, is_nonnegative
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, DType, Node
from kernweave.lowerings.activations import softmax
from kernweave.lowerings.products import matmul
from kernweave.support.errors import UnsupportedError, check


class AttentionStages(NamedTuple):
    """The result of attention, and the scores at each stage before it.

    A graph that uses one of the earlier stages cannot have its attention fused.
    """

    scaled: Node
    capped: Node
    biased: Node
    weights: Node
    result: Node


def split_heads(b: Builder, x: Node, heads: Dim) -> Node:
    """Turns [batch, tokens, heads * depth] into heads. A tensor of rank 4 is already split."""
    if x.rank == 4:
        return x
    check(heads != 0, f"the number of heads in {x} is missing")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def join_heads(b: Builder, x: Node) -> Node:
    """Undoes `split_heads`."""
    batch, heads, tokens, depth = x.shape
    return b.reshape(b.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * depth))


def _repeat_heads(b: Builder, x: Node, heads: Dim) -> Node:
    """Repeats each key or value head for the query heads that share it."""
    batch, kv_heads, *rest = x.shape
    repeated = b.broadcast(
        b.reshape(x, (batch, kv_heads, 1, *rest)), (batch, kv_heads, heads // kv_heads, *rest)
    )
    return b.reshape(repeated, (batch, heads, *rest))


def per_sequence(b: Builder, numbers: Node) -> Node:
    """Shapes one integer for each sequence so that it broadcasts against the scores."""
    return b.reshape(b.cast(numbers, INT64), (numbers.size, 1, 1, 1))


def window_conditions(
    b: Builder, queries: Dim, keys: Dim, past: Node, behind: int, ahead: int
) -> list[Node]:
    """Returns the conditions, each [queries, keys], under which a query sees a key.

    The first query follows `past` keys. A query sees `behind` keys before its own position and
    `ahead` keys after it, where -1 sets no limit. A causal mask has `ahead` at 0.
    """
    query = b.apply("add", b.iota((queries, 1), 0), past)
    key = b.iota((1, keys), 1)
    recent = [b.apply("le", b.apply("sub", query, behind), key)] * (behind >= 0)
    return recent + [b.apply("le", key, b.apply("add", query, ahead))] * (ahead >= 0)


def mask_bias(
    b: Builder, visible: list[Node], dtype: DType, fill: float = -math.inf
) -> Node | None:
    """Returns a bias that is 0 where all the conditions hold, and `fill` elsewhere.

    With no conditions it returns None.
    """
    if not visible:
        return None
    condition = functools.reduce(functools.partial(b.apply, "and"), visible)
    return b.apply("select", condition, b.constant(0, dtype), fill)


def attend(
    b: Builder,
    q: Node,
    k: Node,
    v: Node,
    biases: list[Node | None],
    scale: float | None = None,
    cap: float = 0.0,
    may_mask_all: bool = True,
) -> AttentionStages:
    """Builds scaled dot-product attention, with the biases added to the scores.

    A `cap` other than 0 soft-caps the scores with tanh. With `may_mask_all`, a query whose biases
    hide every key gives zeros, where a plain softmax would give NaN.
    """
    heads, depth = q.shape[1], q.shape[3]
    if scale is None:
        if not isinstance(depth, int):
            raise UnsupportedError("a head size that is not constant")
        scale = 1 / math.sqrt(depth)
    scaled = b.apply("mul", matmul(b, q, b.swap_last(_repeat_heads(b, k, heads))), scale)
    capped = b.apply("mul", b.apply("tanh", b.apply("div", scaled, cap)), cap) if cap else scaled
    given = [bias for bias in biases if bias is not None]
    bias = functools.reduce(functools.partial(b.apply, "add"), given) if given else None
    biased = b.apply("add", capped, b.broadcast(bias, capped.shape)) if bias else capped
    weights = softmax(b, biased, [3])
    result = matmul(b, weights, _repeat_heads(b, v, heads))
    if bias and may_mask_all:
        all_masked = b.apply("eq", b.reduce("max", bias, [bias.rank - 1]), -math.inf)
        weights, result = (b.apply("select", all_masked, 0, x) for x in (weights, result))
    return AttentionStages(scaled, capped, biased, weights, result)


def write_cache(b: Builder, cache: Node, new: Node, starts: Node, axis: int, wraps: bool) -> Node:
    """Returns the cache with new rows written along `axis`.

    Each sequence of the batch has its own first row in `starts`. With `wraps`, the cache is a ring.
    """
    batch, capacity, count = cache.shape[0], cache.shape[axis], new.shape[axis]
    new = b.broadcast(new, (*cache.shape[:axis], count, *cache.shape[axis + 1 :]))
    b.require(capacity, ">=", count, "the new rows must fit in the cache")
    row = b.apply("sub", b.iota((batch, capacity), 1), b.reshape(starts, (batch, 1)))
    if wraps:
        row = b.apply(
            "rem",
            b.apply("add", b.apply("rem", row, b.sizes(capacity)), b.sizes(capacity)),
            b.sizes(capacity),
        )
    is_new = b.apply("and", b.apply("le", 0, row), b.apply("lt", row, b.sizes(count)))
    # The batch axis moves next to the rows, so that one gather can index both. If there may be
    # no new rows, a spare one gives the gather something to read.
    order = [*range(1, axis), 0, *range(axis, cache.rank)]
    margin = tuple(int(a == axis) for a in range(cache.rank))
    rows = b.transpose(new, order)
    if not is_nonnegative(count - 1):
        zero = b.cast(b.constant(0), new.dtype)
        rows = b.emit("pad", rows, zero, before=(0,) * cache.rank, after=margin)
    picks = b.iota((batch, capacity), 0), b.apply("select", is_new, row, 0)
    rows = b.emit("gather", rows, *picks, axis=axis - 1)
    rows = b.transpose(rows, [order.index(a) for a in range(cache.rank)])
    is_new = b.reshape(is_new, [n if a in (0, axis) else 1 for a, n in enumerate(cache.shape)])
    return b.apply("select", is_new, rows, cache)
