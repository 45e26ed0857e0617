"""A product of bytes and 4-bit weights, in which both have a scale for each block of the depth."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Shape, product
from kernweave.ir.dtypes import INT8, INT32, UINT8
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check

WORD_ROWS = 8  # of the weights, in one 32-bit word


def _rule(
    left: Node, scales: Node, offsets: Node, words: Node, factors: Node, *zeros: Node, shape: Shape
) -> Typed:
    """Each block adds `(left @ codes + offsets * zeros) * scales * factors` to the result.

    `left` is int8 [rows, depth], and its `scales` and int32 `offsets` are [rows, blocks]. The
    weights' columns are cut into panels. `words` is [panels, blocks, steps, columns], and holds the
    unsigned codes of eight rows: byte n has row n in its low half and row n + 4 in its high half.
    `factors` and `zeros` are [panels, blocks, 1, columns]. Without `zeros`, they are all 1.
    """
    panels, blocks, steps, width = words.shape
    fits = [x.dtype for x in (left, scales, offsets, words)] == [INT8, FLOAT32, INT32, INT32]
    fits = fits and left.shape == (product(shape[:-1]), blocks * steps * WORD_ROWS)
    fits = fits and scales.shape == offsets.shape == (left.shape[0], blocks)
    fits = fits and all(x.shape == (panels, blocks, 1, width) for x in (factors, *zeros))
    fits = fits and [x.dtype for x in zeros] in ([], [UINT8])
    check(fits and all(x.static for x in (words, factors, *zeros)), f"{left} does not fit {words}")
    return FLOAT32, shape


def _meaning(
    out: Sizes, left: Array, scales: Array, offsets: Array, words: Array, *rows: Array, shape: Shape
) -> Array:
    panels, blocks, steps, width = words.shape
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28], INT32)[:, None]
    codes = (words[:, :, :, None] >> shifts & 15).reshape(panels, blocks, steps * WORD_ROWS, width)
    codes, factors, *zeros = (np.concatenate(x, -1).astype(np.float64) for x in (codes, *rows))
    result = np.zeros((len(left), panels * width))
    for n, part in enumerate(np.split(left, blocks, 1)):
        sums = part @ codes[n] + offsets[:, n, None] * (zeros[0][n] if zeros else 1)
        result += sums * scales[:, n, None] * factors[n]
    return result[:, : out[-1]].reshape(out)


OPS = [
    Op(
        "nibble_product",
        Kind.STRUCTURED,
        _rule,
        _meaning,
        dense_operands=(0, 1, 2),
        picks_integer_kernel=lambda node: True,
    )
]
