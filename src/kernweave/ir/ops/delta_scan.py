"""The gated delta rule, which is the recurrence of a DeltaNet layer."""

from __future__ import annotations

from collections.abc import Iterator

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
    kept_offsets: Node,
) -> Typed:
    """Takes each head's state [key width, value width] through the tokens.

    For each token, the state fades by `decay`, moves by `rate` toward giving `v` for `k`, and is
    then read with `q`. Operands are [tokens, heads, ...], and neighbouring heads may share queries
    and keys. Wherever `sequences` changes, the state starts again from the cache `states`, at that
    sequence's entry of `offsets`, or from zeros if the entry is negative.

    The result is the readings, in the shape of `v`. The last two operands serve `delta_states`.
    """
    tokens, heads, width = v.shape
    fits = q.shape == k.shape and decay.shape == rate.shape == (tokens, heads)
    fits = fits and heads % q.shape[1] == 0 and states.shape[1:] == (heads, q.shape[2], width)
    fits = fits and q.dtype == states.dtype == FLOAT32
    check(fits, f"keys {k}, values {v} and states {states} do not fit")
    fits = all(x.dtype == INT64 and x.rank == 1 for x in (offsets, sequences, kept, kept_offsets))
    fits = fits and sequences.shape[0] == tokens and kept.shape == kept_offsets.shape
    check(fits, "the sequences do not fit")
    return FLOAT32, v.shape


def _delta_states_rule(scan: Node, *operands: Node) -> Typed:
    """The result is a scan's cache, with the state after each `kept` token written at its offset.

    The operands are the scan and then its own. `kept` has to rise, and a negative offset leaves its
    state out. A written state must overlap neither another, nor one from which other tokens start.
    The result has to be the update of the cache, which is an input that no other op reads.
    """
    check(scan.op == "delta_scan" and scan.inputs == operands, f"{scan} is not their scan")
    states = operands[5]
    check(states.op == "input", f"cannot write to {states}")
    return states.dtype, states.shape


def _states(k: Array, v: Array, decay: Array, rate: Array, *where: Array) -> Iterator[Array]:
    """Yields the states of all the heads after each token."""
    states, offsets, sequences, *_ = where
    k = np.repeat(k, v.shape[1] // k.shape[1], 1)[:, :, None]
    state = zeros = np.zeros(states.shape[1:])
    for token, offset in enumerate(offsets[checked(sequences, len(offsets))]):
        if token == 0 or sequences[token] != sequences[token - 1]:
            state = zeros + (rows_at(states, offset, states.shape[2]) if offset >= 0 else 0)
        state = state * decay[token, :, None, None]
        change = (v[token, :, None] - k[token] @ state) * rate[token, :, None, None]
        yield (state := state + k[token].swapaxes(1, 2) * change)


def _delta_scan(out: Sizes, q: Array, *others: Array) -> Array:
    q = np.repeat(q, out[1] // q.shape[1], 1)[:, :, None]
    return np.reshape([x @ state for x, state in zip(q, _states(*others), strict=True)], out)


def _delta_states(out: Sizes, readings: Array, q: Array, *others: Array) -> Array:
    *_, states, _, _, kept, kept_offsets = others
    result, offsets = states.copy(), dict(zip(kept, kept_offsets, strict=True))
    for token, state in enumerate(_states(*others)):
        if offsets.get(token, -1) >= 0:
            rows_at(result, offsets[token], out[2])[...] = state
    return result


def _touches(node: Node) -> dict[Node, Dim]:
    states, offsets = node.inputs[5:7]
    return {states: offsets.size * product(states.shape[1:])}


OPS = [
    Op(
        "delta_scan",
        Kind.STRUCTURED,
        _delta_scan_rule,
        _delta_scan,
        takes_epilogue=False,
        checks_indices=True,
        touches=_touches,
    ),
    Op(
        "delta_states",
        Kind.STRUCTURED,
        _delta_states_rule,
        _delta_states,
        takes_epilogue=False,
        writes_in_place=True,
        is_second_result=True,
        checks_indices=True,
        touches=lambda node: {node: node.inputs[-1].size * product(node.shape[1:])},
    ),
]
