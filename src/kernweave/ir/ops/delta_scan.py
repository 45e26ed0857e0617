"""The gated delta rule, which is the recurrence of a DeltaNet layer."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check


def _delta_scan_rule(
    q: Node, k: Node, v: Node, decay: Node, rate: Node, state: Node, *, kept: Dim
) -> Typed:
    """Takes each head's `state` [key width, value width] through the tokens.

    For each token, the state fades by `decay`, moves by `rate` toward giving `v` for `k`, and is
    then read with `q`. Operands are [tokens, heads, ...], and neighbouring heads may share queries
    and keys. A head's result is its readings, followed by the rows of its states after each of the
    last `kept` tokens.
    """
    tokens, heads, width = v.shape
    fits = q.shape == k.shape and decay.shape == rate.shape == (tokens, heads)
    fits = fits and heads % q.shape[1] == 0 and state.shape == (heads, q.shape[2], width)
    check(fits and q.dtype == FLOAT32, f"keys {k}, values {v} and state {state} do not fit")
    return FLOAT32, (heads, tokens + kept * q.shape[2], width)


def _delta_scan(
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


OPS = [Op("delta_scan", Kind.STRUCTURED, _delta_scan_rule, _delta_scan)]
