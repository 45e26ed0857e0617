"""FRACTAL_NZ, the blocked layout of Ascend processors.

It stores [..., M, N] as [..., N/16, M/16, 16, 16], padded with zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import Dim, ceil_div
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.support.errors import check

NZ = "FRACTAL_NZ"
SIDE = 16


def _permuted(b: Builder, x: Node, last_four: Sequence[int]) -> Node:
    lead = x.rank - 4
    return b.transpose(x, [*range(lead), *(lead + axis for axis in last_four)])


def resized(b: Builder, x: Node, shape: Sequence[Dim]) -> Node:
    """Crops, or pads with zeros, at the end of each axis."""
    spare = [want - have for want, have in zip(shape, x.shape, strict=True)]
    after = tuple(max(n, 0) for n in spare if isinstance(n, int))
    padded = b.emit("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)
    return b.conform(padded, shape)


def pack(b: Builder, x: Node) -> Node:
    check(x.rank >= 2, f"{NZ} holds matrices, not {list(x.shape)}")
    *batch, rows, columns = x.shape
    high, wide = ceil_div(rows, SIDE), ceil_div(columns, SIDE)
    padded = resized(b, x, (*batch, high * SIDE, wide * SIDE))
    return _permuted(b, b.reshape(padded, (*batch, high, SIDE, wide, SIDE)), [2, 0, 1, 3])


def unpack(b: Builder, x: Node) -> Node:
    """Returns the row-major matrices, with their padding."""
    check(x.rank >= 4 and x.shape[-2:] == (SIDE, SIDE), f"{list(x.shape)} is not a {NZ} shape")
    *batch, wide, high = x.shape[:-2]
    return b.reshape(_permuted(b, x, [1, 2, 0, 3]), (*batch, high * SIDE, wide * SIDE))


def beside_fractal(b: Builder, x: Node, result: Sequence[int]) -> Node:
    """Shapes a row or a column in the default format to broadcast with a fractal operand."""
    physical = x.rank == len(result) and all(
        have in (1, want) for have, want in zip(x.shape, result, strict=True)
    )
    if physical or x.size == 1:
        return x
    *batch, rows, columns = (1, *x.shape) if x.rank == 1 else x.shape
    reason = f"{list(x.shape)} cannot be combined with a {NZ} operand"
    check(1 in (rows, columns), f"{reason}: only a row or a column can; use TransData")
    check(all(n == 1 or n % SIDE == 0 for n in (rows, columns)), f"{reason}: it needs whole blocks")
    blocks = (ceil_div(columns, SIDE), ceil_div(rows, SIDE))
    return b.reshape(x, (*batch, *blocks, *(1 if n == 1 else SIDE for n in (rows, columns))))
