"""Decides how a target multiplies the codes of block-quantised weights, so that no sum overflows.

The weights are the micro-kernel's left operand. On x86 that is the unsigned one, so a mask and a
shift are all that widens a short code, and the zero point is taken off each sum as a whole.
"""

from __future__ import annotations

from typing import NamedTuple

from kernweave.ir.panels import UNIT_WORDS, PanelLayout, Rounding
from kernweave.machine.micro_kernels import MICRO_KERNELS, MicroKernel
from kernweave.machine.target import Target

_MOST_SUM = 2**15 - 1
_USUAL_CODE = 64  # Rounded activations seldom have a greater mean magnitude.


def byte_kernel(target: Target) -> MicroKernel:
    """Returns the micro-kernel to use. A target that has none gets a portable stand-in."""
    return target.byte_kernel or next(kernel for kernel in MICRO_KERNELS if kernel.dot == 4)


class WeightBytes(NamedTuple):
    """How a code becomes the byte that is multiplied. Its level is `byte - centre + excess`."""

    table: tuple[int, ...] | None  # that gives the byte
    flips: bool  # whether the top bit is inverted, which makes the byte signed
    centre: int  # which the rounded rows' offsets take off
    excess: int  # which joins the minima
    highest: int

    @staticmethod
    def of(layout: PanelLayout, kernel: MicroKernel) -> WeightBytes:
        is_signed, table, zero = kernel.left.kind == "i", layout.table, layout.zero
        if table:
            shift = 0 if is_signed else max(-min(table), 0)
            return WeightBytes(
                tuple((x + shift) % 256 for x in table), False, shift, -zero, max(table) + shift
            )
        if layout.bits == 8:
            return WeightBytes(None, is_signed, 0 if is_signed else 128, 128 - zero, 255)
        return WeightBytes(None, False, zero, 0, (1 << layout.bits) - 1)


def rounding_for(layout: PanelLayout, kernel: MicroKernel) -> Rounding:
    weights, run = WeightBytes.of(layout, kernel), UNIT_WORDS // layout.pieces
    sums = layout.pieces if layout.minima is not None or weights.excess else 0
    if not kernel.needs_headroom:
        return Rounding(run, weights.centre, sums)
    # The instruction saturates the sum of two products. Adding those sums up may wrap around, so
    # only the final sum has to fit, from which the centre has been taken.
    largest = max(weights.centre, weights.highest - weights.centre)
    if largest * 2 * run * _USUAL_CODE > _MOST_SUM:
        run = UNIT_WORDS // 2
    # Rounding may add a half to each code's magnitude.
    pair, half = _MOST_SUM // weights.highest - 1, _MOST_SUM // largest - run
    limits = (pair if pair < 2 * 127 - 1 else 0, half if half < 2 * run * 127 - run else 0)
    return Rounding(run, weights.centre, sums, True, *limits)
