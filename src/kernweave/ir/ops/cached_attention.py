"""Attention over a KV cache that lies in blocks, and the scores that make it sparse.

Both ops take three tensors that locate each token's past. `positions` has the token's position,
which is below the attribute `longest`, and `sequences` its row of `table`. That row has the offset
of each of the sequence's blocks, as `caches` describes. A block covers `BLOCK` positions.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract.symbolic import Dim, estimate, minimum
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.ir.ops.caches import BLOCK, checked, decoded, row_width, rows_at
from kernweave.support.errors import check


def _check_cache(q: Node, cache: Node, rows: int, table: Node, *by_token: Node) -> None:
    fits = q.rank == 3 and q.dtype == FLOAT32
    fits = fits and cache.shape[-2:] == (rows, row_width(estimate(q.shape[2]), cache.dtype))
    check(fits, f"queries {q} and the cache {cache} do not fit")
    fits = table.rank == 2 and all(x.shape == q.shape[:1] for x in by_token)
    check(fits and all(x.dtype == INT64 for x in (table, *by_token)), "the table does not fit")


def _places(table: Array, sequences: Array, positions: Array, longest: int) -> Iterator[Any]:
    """Yields each token's row of the table, and its position."""
    limit = min(longest, table.shape[1] * BLOCK)
    return zip(table[checked(sequences, len(table))], checked(positions, limit), strict=True)


def _rows(cache: Array, blocks: Array, positions: Array, width: int, ratio: int = 1) -> Array:
    """Returns the cache's rows for these positions, as [..., positions, width]."""
    numbers, places = np.unique(positions // BLOCK, return_inverse=True)
    held = [rows_at(cache, blocks[number], cache.shape[-2]) for number in numbers]
    rows = np.concatenate([np.empty_like(cache[0])[..., :0, :], *held], -2)
    return decoded(rows[..., places * cache.shape[-2] + positions % BLOCK // ratio, :], width)


def extra_operands(node: Node) -> tuple[Node | None, Node | None]:
    """Returns a causal attention's sinks and its chosen blocks, where it has them."""
    extras = {x.rank: x for x in node.inputs[6:]}
    return extras.get(1), extras.get(2)


def most_keys(node: Node) -> Dim:
    """Returns the most keys that one token of a causal attention sees."""
    most: Dim = node.attrs["longest"]
    if chosen := extra_operands(node)[1]:
        return minimum(most, (chosen.shape[1] + 1) * node.attrs["ratio"])
    return minimum(most, node.attrs.get("window") or most)


def _attention_rule(
    q: Node,
    k: Node,
    v: Node,
    table: Node,
    sequences: Node,
    positions: Node,
    *extras: Node,
    longest: Dim,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    ratio: int = 1,
) -> Typed:
    """Attends from queries [tokens, heads, width] to caches [blocks, KV heads, `BLOCK`, row width].

    A token sees the positions up to its own, or only the last `window` of them. A score is
    multiplied by `scale`, and with a `cap` then becomes `cap * tanh(score / cap)`.

    One extra operand may hold a sink for each head: a score that joins the softmax but has no
    value. Another, a `top_k`, makes attention sparse. A token then sees only the runs of `ratio`
    positions that its row names, and the positions after the last whole run. If a token has fewer
    whole runs before it than its row has entries, only the first entries count.
    """
    _check_cache(q, k, BLOCK, table, sequences, positions)
    fits = k.rank == 4 and (k.dtype, k.shape) == (v.dtype, v.shape) and q.shape[1] % k.shape[1] == 0
    check(fits, f"queries {q}, keys {k} and values {v} do not fit")
    for x in extras:
        is_choice = x.op == "top_k" and x.shape[0] == q.shape[0] and window is None
        check(is_choice or (x.dtype, x.shape) == (FLOAT32, q.shape[1:2]), f"{x} does not fit")
    check(window is None or window > 0, f"a window of {window} positions is empty")
    return q.dtype, q.shape


def _attention(
    out: Sizes,
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    sequences: Array,
    positions: Array,
    *extras: Array,
    longest: int,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    ratio: int = 1,
) -> Array:
    result, by_rank, (_, heads, width) = np.empty(out), {x.ndim: x for x in extras}, out
    sinks = by_rank.get(1, np.full(heads, -np.inf)).reshape(k.shape[1], -1, 1)
    for token, (blocks, position) in enumerate(_places(table, sequences, positions, longest)):
        seen = np.arange(max(position + 1 - window, 0) if window else 0, position + 1)
        if 2 in by_rank:
            whole = len(seen) // ratio
            seen = seen[np.isin(seen // ratio, [*by_rank[2][token, :whole], whole])]
        keys, values = (_rows(x, blocks, seen, width) for x in (k, v))
        scores = q[token].reshape(len(keys), -1, width) @ keys.swapaxes(1, 2) * scale
        scores = np.concatenate([cap * np.tanh(scores / cap) if cap else scores, sinks], -1)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        result[token] = (weights[..., :-1] @ values).reshape(heads, width)
    return result


def _attention_touches(node: Node) -> dict[Node, Dim]:
    _, k, v, table, *_ = node.inputs
    return dict.fromkeys((k, v), table.shape[0] * most_keys(node) * k.shape[1] * k.shape[3])


def _block_scores_rule(
    q: Node, keys: Node, table: Node, sequences: Node, positions: Node, *, longest: Dim, ratio: int
) -> Typed:
    """Scores each run of `ratio` positions for each token, so that the best runs can be chosen.

    Queries are [tokens, heads, width]. `keys` is a cache with a row for each run, which lies in the
    block of the run's last position. A score is the sum over the heads of those products that are
    positive. It is minus infinity for a run that ends after the token.
    """
    _check_cache(q, keys, -(-BLOCK // ratio), table, sequences, positions)
    check(keys.rank == 3, f"the pooled keys {keys} cannot have heads")
    return FLOAT32, (q.shape[0], longest // ratio)


def _block_scores(
    out: Sizes, q: Array, keys: Array, *where: Array, longest: int, ratio: int
) -> Array:
    result, (table, sequences, positions) = np.full(out, -np.inf), where
    for token, (blocks, position) in enumerate(_places(table, sequences, positions, longest)):
        rows = _rows(keys, blocks, np.arange(ratio - 1, position + 1, ratio), q.shape[2], ratio)
        result[token, : len(rows)] = np.maximum(q[token] @ rows.T, 0).sum(0)
    return result


def _scores_touches(node: Node) -> dict[Node, Dim]:
    _, keys, table, *_ = node.inputs
    return {keys: table.shape[0] * node.shape[1] * keys.shape[2]}


_cached_op = partial(Op, checks_indices=True)
OPS = [
    _cached_op(
        "causal_attention", Kind.STRUCTURED, _attention_rule, _attention, touches=_attention_touches
    ),
    _cached_op(
        "block_scores", Kind.STRUCTURED, _block_scores_rule, _block_scores, touches=_scores_touches
    ),
]
