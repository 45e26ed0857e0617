"""The ops behind scaled number formats that cannot be spelt out element by element."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import ceil_div
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check

HADAMARD_BLOCK = 16


def _hadamard_rule(x: Node) -> Typed:
    """Multiplies each block of the last axis by a Hadamard matrix, which spreads outliers.

    Applying the op twice multiplies a tensor by the block's length.
    """
    check(x.dtype == FLOAT32 and x.shape[-1] % HADAMARD_BLOCK == 0, f"{x} is not in whole blocks")
    return x.dtype, x.shape


def hadamard_matrix() -> Array:
    places = np.arange(HADAMARD_BLOCK)
    return np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1).astype(FLOAT32)


def _hadamard(out: Sizes, x: Array) -> Array:
    """Adds in the kernel's own order, since the results are then rounded to whole numbers."""
    for stride in (HADAMARD_BLOCK >> n for n in range(1, HADAMARD_BLOCK.bit_length())):
        low, high = np.moveaxis(x.reshape(-1, 2, stride), 1, 0)
        x = np.stack([low + high, low - high], 1)
    return x.reshape(out)


def _widen_rule(codes: Node, *rows: Node, parts: tuple[str, ...], group: int, to: DType) -> Typed:
    """The result is constant weights of the form `(codes - zero) * scale`.

    `parts` says which of "zero" and "scale" each further operand is. Such an operand has one row
    for each `group` rows of the codes. A product reads all of them as they are stored.
    """
    shape = (*codes.shape[:-2], ceil_div(codes.shape[-2], group), codes.shape[-1])
    check(len(rows) == len(parts) and all(x.shape == shape for x in rows), "the groups do not fit")
    return to, codes.shape


def _widen(
    out: Sizes, codes: Array, *rows: Array, parts: tuple[str, ...], group: int, to: DType
) -> Array:
    values = codes.astype(to)
    for part, row in zip(parts, rows, strict=True):
        spread = np.repeat(row.astype(to), group, -2)[..., : out[-2], :]
        values = values - spread if part == "zero" else values * spread
    return values


OPS = [
    Op("hadamard", Kind.FORMAT, _hadamard_rule, _hadamard, is_costly=True),
    Op("widen", Kind.FORMAT, _widen_rule, _widen, reads_once=True),
]
