"""The gated delta rule, which is the recurrence of a DeltaNet layer."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Dim, product
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.ir.ops.caches import checked, rows_at
from kernweave.support.errors import check


def _delta_scan_rule(
    q: Node,
    k: Node,
    v: Node,
    decay: Node,
    rate: Node,
    states: Node,
    offsets: Node,
    sequences: Node,
    kept: Node,
) -> Typed:
    """Takes each head's state [key width, value width] through the tokens.

    For each token, the state fades by `decay`, moves by `rate` toward giving `v` for `k`, and is
    then read with `q`. Operands are [tokens, heads, ...], and neighbouring heads may share queries
    and keys. Wherever `sequences` changes, the state starts again from the cache `states`, at that
    sequence's entry of `offsets`, or from zeros if the entry is negative.

    A head's result is its readings, followed by the rows of its states after each of the tokens
    that `kept` lists, which it must do in rising order.
    """
    tokens, heads, width = v.shape
    fits = q.shape == k.shape and decay.shape == rate.shape == (tokens, heads)
    fits = fits and heads % q.shape[1] == 0 and states.shape[1:] == (heads, q.shape[2], width)
    fits = fits and q.dtype == states.dtype == FLOAT32
    check(fits, f"keys {k}, values {v} and states {states} do not fit")
    fits = all(x.dtype == INT64 and x.rank == 1 for x in (offsets, sequences, kept))
    check(fits and sequences.shape[0] == tokens, "the sequences do not fit")
    return FLOAT32, (heads, tokens + kept.shape[0] * q.shape[2], width)


def _delta_scan(out: Sizes, q: Array, k: Array, v: Array, *others: Array) -> Array:
    decay, rate, states, offsets, sequences, kept = others
    q, k = (np.repeat(x, out[0] // x.shape[1], 1)[:, :, None] for x in (q, k))
    state = zeros = np.zeros(states.shape[1:])
    readings, saved = [], []
    for token, offset in enumerate(offsets[checked(sequences, len(offsets))]):
        if token == 0 or sequences[token] != sequences[token - 1]:
            state = zeros + (rows_at(states, offset, states.shape[2]) if offset >= 0 else 0)
        state = state * decay[token, :, None, None]
        change = (v[token, :, None] - k[token] @ state) * rate[token, :, None, None]
        state = state + k[token].swapaxes(1, 2) * change
        readings.append(q[token] @ state)
        saved += [state] * (token in kept)
    return np.concatenate([np.empty((out[0], 0, out[2])), *readings, *saved], 1)


def _touches(node: Node) -> dict[Node, Dim]:
    states, offsets = node.inputs[5:7]
    return {states: offsets.size * product(states.shape[1:])}


OPS = [
    Op(
        "delta_scan",
        Kind.STRUCTURED,
        _delta_scan_rule,
        _delta_scan,
        checks_indices=True,
        touches=_touches,
    )
]
