"""The type rules and meanings of the primitives that text generation adds, as in `ops`."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from kernweave.contract.symbolic import Dim, Shape
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.support.errors import check

Typed: TypeAlias = tuple[DType, Shape]
Sizes: TypeAlias = tuple[int, ...]
Array: TypeAlias = np.ndarray


def overlay_rule(rows: Node, buffer: Node, *, starts: Shape) -> Typed:
    """The input `buffer` with `rows` written over a part of it, which the caller sees to exist.

    It has to be that input's update and only use, so only the new elements are ever touched.
    """
    fits = rows.dtype == buffer.dtype and rows.rank == buffer.rank == len(starts)
    check(fits and buffer.op == "input", f"cannot write {rows} over {buffer}")
    return buffer.dtype, buffer.shape


def overlay(out: Sizes, rows: Array, buffer: Array, *, starts: Sizes) -> Array:
    result = buffer.copy()
    result[tuple(slice(at, at + n) for at, n in zip(starts, rows.shape, strict=True))] = rows
    return result


def block_scores_rule(queries: Node, keys: Node) -> Typed:
    """For [tokens, heads, width] and [blocks, width]: the heads' positive products, summed."""
    fits = (queries.rank, keys.rank) == (3, 2) and queries.shape[2] == keys.shape[1]
    check(fits and queries.dtype == FLOAT32, f"queries {queries} and keys {keys} do not fit")
    return FLOAT32, (queries.shape[0], keys.shape[0])


def block_scores(out: Sizes, queries: Array, keys: Array) -> Array:
    return np.asarray(np.maximum(queries @ keys.astype(np.float64).T, 0).sum(1))


def causal_attention_rule(q: Node, k: Node, v: Node, *blocks: Node, ratio: int = 1) -> Typed:
    """Scaled attention of [tokens, heads, width] over [shared heads, positions, width].

    The tokens are the last of the positions, and each sees those up to its own. With `blocks`,
    it sees only the whole blocks of `ratio` positions that its row names, and the tail after the
    last whole block. If it has fewer whole blocks than a row is long, the row's first count.
    """
    fits = q.rank == k.rank == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]
    fits = fits and q.shape[1] % k.shape[0] == 0 and k.dtype == v.dtype
    check(fits and q.dtype == FLOAT32, f"queries {q}, keys {k} and values {v} do not fit")
    check(all(x.op == "top_k" and x.shape[0] == q.shape[0] for x in blocks), "blocks do not fit")
    return q.dtype, q.shape


def causal_attention(
    out: Sizes, q: Array, k: Array, v: Array, *blocks: Array, ratio: int = 1
) -> Array:
    result = np.empty(out)
    for token, queries in enumerate(q.astype(np.float64)):
        seen = np.arange(k.shape[1] - len(q) + token + 1)
        for chosen in blocks:
            whole = len(seen) // ratio
            seen = seen[np.isin(seen // ratio, [*chosen[token, :whole], whole])]
        keys, values = (x[:, seen].astype(np.float64) for x in (k, v))
        scores = queries.reshape(len(k), -1, out[2]) @ keys.swapaxes(1, 2) / np.sqrt(out[2])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        result[token] = (weights / weights.sum(-1, keepdims=True) @ values).reshape(out[1:])
    return result


def delta_scan_rule(
    q: Node, k: Node, v: Node, decay: Node, rate: Node, state: Node, *, kept: Dim
) -> Typed:
    """The gated delta rule. For each token, a head's `state` [key width, value width] fades by
    `decay`, moves by `rate` toward giving `v` for `k`, and is then read with `q`.

    Operands are [tokens, heads, ...]; neighbouring heads may share queries and keys. A head's
    result is its readings, followed by the rows of its states after the last `kept` tokens.
    """
    tokens, heads, width = v.shape
    fits = q.shape == k.shape and decay.shape == rate.shape == (tokens, heads)
    fits = fits and heads % q.shape[1] == 0 and state.shape == (heads, q.shape[2], width)
    check(fits and q.dtype == FLOAT32, f"keys {k}, values {v} and state {state} do not fit")
    return FLOAT32, (heads, tokens + kept * q.shape[2], width)


def delta_scan(
    out: Sizes, q: Array, k: Array, v: Array, decay: Array, rate: Array, state: Array, *, kept: int
) -> Array:
    q, k = (np.repeat(x, len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    state, readings, states = state.astype(np.float64), [], []
    for token in range(len(v)):
        state = state * decay[token, :, None, None]
        change = (v[token, :, None] - k[token] @ state) * rate[token, :, None, None]
        state = state + k[token].swapaxes(1, 2) * change
        readings.append(q[token] @ state)
        states += [state] * (token >= len(v) - kept)
    return np.concatenate([np.empty((out[0], 0, out[2])), *readings, *states], 1)


def routed_matmul_rule(x: Node, weights: Node, picks: Node) -> Typed:
    """Each row of `x` times the one of the constant matrices that `picks` names for it."""
    fits = weights.rank == 3 and x.shape == (*picks.shape, weights.shape[1])
    check(fits and weights.static and picks.op == "top_k", f"cannot multiply {x} by {weights}")
    return FLOAT32, (*picks.shape, weights.shape[2])


def routed_matmul(out: Sizes, x: Array, weights: Array, picks: Array) -> Array:
    result = np.empty(out)
    for pick in np.unique(picks):
        result[picks == pick] = x[picks == pick] @ weights[pick].astype(np.float64)
    return result
