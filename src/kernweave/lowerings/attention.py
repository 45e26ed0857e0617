"""Attention, its masks, caches and position encoding. The attention pass fuses the first again.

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
    """The result and the stages before it. A stage that is used keeps the rest from fusing."""

    scaled: Node
    capped: Node
    biased: Node
    weights: Node
    result: Node


def split_heads(b: Builder, x: Node, heads: Dim) -> Node:
    if x.rank == 4:
        return x
    check(heads != 0, f"the number of heads in {x} is missing")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def join_heads(b: Builder, x: Node) -> Node:
    batch, heads, tokens, depth = x.shape
    return b.reshape(b.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * depth))


def _repeat_heads(b: Builder, x: Node, heads: Dim) -> Node:
    batch, own, *rest = x.shape
    repeated = b.broadcast(b.reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return b.reshape(repeated, (batch, heads, *rest))


def per_sequence(b: Builder, numbers: Node) -> Node:
    """One whole number for each sequence, shaped to go with the scores."""
    return b.reshape(b.cast(numbers, INT64), (numbers.size, 1, 1, 1))


def window_conditions(
    b: Builder, queries: Dim, keys: Dim, past: Node, behind: int, ahead: int
) -> list[Node]:
    """Conditions for a query, which follows `past` keys, to see a key. -1 sets no limit."""
    own = b.apply("add", b.iota((queries, 1), 0), past)
    key = b.iota((1, keys), 1)
    early = [b.apply("le", b.apply("sub", own, behind), key)] * (behind >= 0)
    return early + [b.apply("le", key, b.apply("add", own, ahead))] * (ahead >= 0)


def mask_bias(b: Builder, visible: list[Node], dtype: DType, by: float = -math.inf) -> Node | None:
    """A bias that leaves only those scores alone that meet all the conditions."""
    if not visible:
        return None
    condition = functools.reduce(functools.partial(b.apply, "and"), visible)
    return b.apply("select", condition, b.constant(0, dtype), by)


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
    """A blind query, whose biases hide every key, gives zeros where a plain softmax gives NaN."""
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
        blind = b.apply("eq", b.reduce("max", bias, [bias.rank - 1]), -math.inf)
        weights, result = (b.apply("select", blind, 0, x) for x in (weights, result))
    return AttentionStages(scaled, capped, biased, weights, result)


def checked_indices(b: Builder, numbers: Node, limit: Dim) -> Node:
    """The same as int64. A call fails if one is negative or reaches the limit."""
    numbers = b.cast(numbers, INT64)
    unwrapped = b.apply("sub", numbers, b.sizes(limit))  # a gather would count from the end
    picks = b.apply("select", b.apply("lt", numbers, 0), unwrapped, numbers)
    return b.emit("gather", b.iota((limit,), 0), picks, axis=0)


def write_cache(b: Builder, cache: Node, new: Node, starts: Node, axis: int, wraps: bool) -> Node:
    """The cache with new rows along `axis`, from a place of its own for each of the batch."""
    batch, room, count = cache.shape[0], cache.shape[axis], new.shape[axis]
    new = b.broadcast(new, (*cache.shape[:axis], count, *cache.shape[axis + 1 :]))
    b.require(room, ">=", count, "the new rows must fit in the cache")
    row = b.apply("sub", b.iota((batch, room), 1), b.reshape(starts, (batch, 1)))
    if wraps:
        row = b.apply(
            "rem", b.apply("add", b.apply("rem", row, b.sizes(room)), b.sizes(room)), b.sizes(room)
        )
    fresh = b.apply("and", b.apply("le", 0, row), b.apply("lt", row, b.sizes(count)))
    # The batch moves next to the rows, where one gather picks both. A spare row is always there.
    order = [*range(1, axis), 0, *range(axis, cache.rank)]
    margin = tuple(int(a == axis) for a in range(cache.rank))
    rows = b.transpose(new, order)
    if not is_nonnegative(count - 1):
        zero = b.cast(b.constant(0), new.dtype)
        rows = b.emit("pad", rows, zero, before=(0,) * cache.rank, after=margin)
    picks = b.iota((batch, room), 0), b.apply("select", fresh, row, 0)
    rows = b.emit("gather", rows, *picks, axis=axis - 1)
    rows = b.transpose(rows, [order.index(a) for a in range(cache.rank)])
    fresh = b.reshape(fresh, [n if a in (0, axis) else 1 for a, n in enumerate(cache.shape)])
    return b.apply("select", fresh, rows, cache)


def rotary_embedding(
    b: Builder, x: Node, cos: Node, sin: Node, turned: Dim, interleaved: bool
) -> Node:
    """Rotary encoding of each head's first `turned` numbers, by [batch, tokens, pairs] angles."""
    *rows, depth = x.shape
    b.require(depth, ">=", turned, "the rotated part must fit in a head")
    cos, sin = (b.reshape(t, (t.shape[0], 1, *t.shape[1:])) for t in (cos, sin))
    # An axis of two holds each pair: neighbours when interleaved, else the two halves.
    half, axis = turned // 2, 4 if interleaved else 3
    pairs = b.reshape(b.narrow(x, 3, 0, turned), (*rows, *((half, 2) if axis == 4 else (2, half))))
    first, second = (b.narrow(pairs, axis, i, 1) for i in (0, 1))
    cos, sin = (b.reshape(b.broadcast(t, (*rows, half)), first.shape) for t in (cos, sin))
    real = b.apply("sub", b.apply("mul", first, cos), b.apply("mul", second, sin))
    imaginary = b.apply("add", b.apply("mul", first, sin), b.apply("mul", second, cos))
    y = b.reshape(b.concat([real, imaginary], axis), (*rows, turned))
    return b.concat([y, b.narrow(x, 3, turned, depth - turned)], 3)
