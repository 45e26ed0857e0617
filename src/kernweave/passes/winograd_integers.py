"""Winograd's algorithm for convolutions of 8-bit codes, which gives their exact sums.

The transforms have whole coefficients, and both transformed operands fit 16 bits. The results are a
fixed multiple of the true ones, and are computed modulo 2**32. Multiplying by an inverse removes
the odd part of that multiple, and a shift removes the rest, so the true sums have to leave a few
bits free.
"""

from __future__ import annotations

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT32
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import static_value
from kernweave.passes.winograd_tilings import Tiling, transforms_of

_LARGEST_CODE = 255  # less its zero point; transformed, it grows at most a hundredfold


def _multiple(node: Node, tiling: Tiling) -> tuple[int, int]:
    """Returns the odd factor and the power of two by which the results are too large."""
    multiple = transforms_of(tiling, in_integers=True).divisor ** (node.rank - 2)
    shift = (multiple & -multiple).bit_length() - 1
    return multiple >> shift, shift


def exact_tilings(node: Node, tilings: list[Tiling]) -> list[Tiling]:
    """Returns those of the tilings in which an integer convolution cannot overflow."""
    x, w = base_of(node.inputs[0]), node.inputs[1]
    codes = x.inputs[0] if x.op in ("centre", "cast") and x.dtype.itemsize > 1 else x
    tilings = [tiling for tiling in tilings if tiling.taps == 3]  # Others need the point 1/2.
    if not tilings or codes.dtype.itemsize > 1 or w.dtype != INT8 or w.op == "widen":
        return []
    largest = _LARGEST_CODE * int(np.abs(static_value(w), dtype=INT32).sum(0).max())
    return [tiling for tiling in tilings if largest << _multiple(node, tiling)[1] < 2**31]


def true_sums(b: Builder, results: Node, tiling: Tiling) -> Node:
    odd, shift = _multiple(results, tiling)
    inverse = np.array(pow(odd, -1, 2**32), np.uint32).view(INT32)
    return b.apply("shr", b.apply("mul", results, b.constant(inverse)), shift)
