"""The rotary position embedding (RoPE), which rotates pairs of a head's features."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import Dim
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node


def rotary_embedding(
    b: Builder,
    x: Node,
    cos: Node,
    sin: Node,
    size: Dim,
    interleaved: bool = False,
    whole_pairs: bool = False,
) -> Node:
    """Rotates the first `size` features along the last axis of `x`, and leaves the rest alone.

    `cos` and `sin` end in an axis with an entry for each pair, and their other axes broadcast to
    those of `x`. A pair (p, q) is two neighbours if `interleaved`, and else one feature from each
    half of the rotated part.

    `whole_pairs` changes no value, only the kernels. With it, one expression gives both members of
    a pair. Without it, they are computed apart and joined. Tuning tables know the kernels by their
    form, so a caller has to keep the form that it was released with.
    """
    (*rows, width), count, last = x.shape, size // 2, x.rank - 1
    b.require(width, ">=", size, "the rotated part must fit in a head")
    axis = last + bool(interleaved)  # of length two, it holds p and q

    def paired(outer: Sequence[Dim], pairs: Dim, members: int) -> tuple[Dim, ...]:
        return (*outer, pairs, members) if interleaved else (*outer, members, pairs)

    pairs = b.reshape(b.narrow(x, last, 0, size), paired(rows, count, 2))
    if whole_pairs:  # (p, q) * cos + (-q, p) * sin
        signs = b.reshape(b.constant([-1, 1], x.dtype), paired((), 1, 2))
        partners = b.apply("mul", b.narrow(pairs, axis, 1, 2, -1), signs)
        cos, sin = (b.reshape(t, paired(t.shape[:-1], count, 1)) for t in (cos, sin))
        rotated = b.apply("add", b.apply("mul", pairs, cos), b.apply("mul", partners, sin))
    else:
        p, q = (b.narrow(pairs, axis, member, 1) for member in (0, 1))
        cos, sin = (b.reshape(b.broadcast(t, (*rows, count)), p.shape) for t in (cos, sin))
        new_p = b.apply("sub", b.apply("mul", p, cos), b.apply("mul", q, sin))
        new_q = b.apply("add", b.apply("mul", p, sin), b.apply("mul", q, cos))
        rotated = b.concat([new_p, new_q], axis)
    rotated = b.reshape(rotated, (*rows, size))
    return b.concat([rotated, b.narrow(x, last, size, width - size)], last)


def rotate_heads(b: Builder, x: Node, cos: Node, sin: Node, size: Dim, interleaved: bool) -> Node:
    """Rotates [batch, heads, tokens, depth] by a `cos` and `sin` of [batch, tokens, pairs]."""
    cos, sin = (b.reshape(t, (t.shape[0], 1, *t.shape[1:])) for t in (cos, sin))
    return rotary_embedding(b, x, cos, sin, size, interleaved)
