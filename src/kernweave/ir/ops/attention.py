"""Attention over whole tensors or over a KV cache, and the scores that make it sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, replace_axis, widened
from kernweave.ir.ops.elementwise import ELEMENTWISE
from kernweave.ir.ops.products import HALF_FLOATS
from kernweave.support.errors import check


def _attention_rule(q: Node, k: Node, v: Node, *extras: Node, steps: Any, **_: Any) -> Typed:
    """The result is `softmax(steps(scale * q @ k.T)) @ v`.

    A step is an element-wise op and the place of the scores among its operands. Its other
    operands are the next `extras`, each laid out [..., keys, queries]. With `zero_nan`, a row
    whose softmax is NaN gives zeros.
    """
    fits = k.shape[:-1] == v.shape[:-1] and replace_axis(q.shape, q.rank - 2) == replace_axis(
        k.shape, q.rank - 2
    )
    check(
        fits and q.dtype == k.dtype == v.dtype in (FLOAT32, *HALF_FLOATS),
        f"queries {q}, keys {k} and values {v} do not fit",
    )
    check(all(x.shape == (*k.shape[:-1], q.shape[-2]) for x in extras), "a mask does not fit")
    check(len(extras) == sum(ELEMENTWISE[op].arity - 1 for op, _ in steps), "steps lack operands")
    return FLOAT32, (*q.shape[:-1], v.shape[-1])


def apply_steps(steps: Any, scores: Any, extras: list[Any], apply: Callable[..., Any]) -> Any:
    """Runs an attention's score steps, with `apply(op, *operands)` doing the arithmetic."""
    remaining = iter(extras)
    for op, place in steps:
        operands = [scores if i == place else next(remaining) for i in range(ELEMENTWISE[op].arity)]
        scores = apply(op, *operands)
    return scores


def _attention(
    out: Sizes,
    q: Array,
    k: Array,
    v: Array,
    *extras: Array,
    scale: float,
    steps: Any,
    zero_nan: bool,
) -> Array:
    scores = (widened(k) @ widened(q).swapaxes(-1, -2) * scale).astype(FLOAT32)
    scores = apply_steps(steps, scores, list(extras), lambda op, *x: ELEMENTWISE[op].reference(*x))
    weights = np.exp(widened(scores) - scores.max(-2, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-2, keepdims=True)
    if zero_nan:
        weights[np.isnan(weights)] = 0
    return np.asarray(weights.swapaxes(-1, -2) @ v)


def _causal_attention_rule(q: Node, k: Node, v: Node, *blocks: Node, ratio: int = 1) -> Typed:
    """Attends from queries [tokens, heads, width] to a cache [KV heads, positions, width].

    The tokens are the last of the positions, and each sees the positions up to its own. With
    `blocks`, attention is sparse: a token sees only the blocks of `ratio` positions that its row of
    `blocks` names, and the positions after the last whole block. If a token has fewer whole blocks
    before it than its row has entries, only the first entries count.
    """
    fits = q.rank == k.rank == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]
    fits = fits and q.shape[1] % k.shape[0] == 0 and k.dtype == v.dtype
    check(fits and q.dtype == FLOAT32, f"queries {q}, keys {k} and values {v} do not fit")
    check(all(x.op == "top_k" and x.shape[0] == q.shape[0] for x in blocks), "blocks do not fit")
    return q.dtype, q.shape


def _causal_attention(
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


def _block_scores_rule(queries: Node, keys: Node) -> Typed:
    """Scores each block of a cache for each token, so that the best blocks can be chosen.

    Queries are [tokens, heads, width] and keys [blocks, width]. A score is the sum over the heads
    of those products that are positive.
    """
    fits = (queries.rank, keys.rank) == (3, 2) and queries.shape[2] == keys.shape[1]
    check(fits and queries.dtype == FLOAT32, f"queries {queries} and keys {keys} do not fit")
    return FLOAT32, (queries.shape[0], keys.shape[0])


def _block_scores(out: Sizes, queries: Array, keys: Array) -> Array:
    return np.asarray(np.maximum(queries @ keys.astype(np.float64).T, 0).sum(1))


OPS = [
    Op("attention", Kind.STRUCTURED, _attention_rule, _attention),
    Op(
        "causal_attention",
        Kind.STRUCTURED,
        _causal_attention_rule,
        _causal_attention,
        dense_operands=(1, 2),
    ),
    Op("block_scores", Kind.STRUCTURED, _block_scores_rule, _block_scores, dense_operands=(1,)),
]
