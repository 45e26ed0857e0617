"""Dynamic quantisation: integer weights, and activations that are rounded to 8 bits at run time.

Both operands first go through a Hadamard transform, which cancels in their product. It spreads an
outlier over 16 channels, so that one scale for a whole row or column is good enough.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT16
from kernweave.ir.formats.quantised import pad_axis, peak_bits
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.formats import HADAMARD_BLOCK
from kernweave.passes.precision.headroom import MOST_LOAD, load
from kernweave.passes.precision.integer_products import Activations
from kernweave.passes.precision.rounding import computed_constant, int4_groups
from kernweave.passes.precision.rounding_plan import rotated
from kernweave.passes.precision.scale_search import TINY


def rotated_weights(b: Builder, w: Node, factors: np.ndarray | None) -> np.ndarray:
    """`factors` has a number for each channel. A convolution's taps all take the same."""
    if factors is not None:
        w = b.apply("mul", w, b.constant(np.resize(factors, (estimate(w.shape[-2]), 1))))
    return rotated(static_value(pad_axis(b, w, -2, HADAMARD_BLOCK)))


def int8_weights(b: Builder, values: np.ndarray, needs_headroom: bool) -> tuple[Node, Node]:
    """Returns the codes, and each column's scale."""
    scale = np.maximum(np.abs(values).max(-2, keepdims=True), TINY) / 127
    if needs_headroom:
        scale = np.maximum(scale, load(values, 2) / (MOST_LOAD - 2))  # four roundings can add 2
    codes = np.rint(values / scale).astype(INT8)
    return computed_constant(b, codes), b.constant(scale, FLOAT32)


def int4_weights(
    b: Builder, values: np.ndarray, group: int, feedback: Sequence[np.ndarray]
) -> tuple[Node, Node]:
    """Returns codes that widen to int8, and each column's scale."""
    codes, multipliers, scale = int4_groups(values, group, feedback)
    stored = computed_constant(b, codes), computed_constant(b, multipliers)
    return b.emit("widen", *stored, parts=("scale",), group=group, to=INT8), b.constant(scale)


def rounded_activations(b: Builder, x: Node, axes: list[int]) -> tuple[Activations, Node]:
    """Returns whole numbers, and a scale for each row or image. A NaN makes its scale NaN."""
    rotated = b.emit("hadamard", pad_axis(b, x, -1, HADAMARD_BLOCK))
    peak = b.apply("max", b.bitcast(peak_bits(b, rotated, axes), FLOAT32), TINY)
    steps = b.apply("round", b.apply("mul", rotated, b.apply("div", 127, peak)))
    return Activations(b.cast(steps, INT16), b.constant(-128, INT16)), b.apply("div", peak, 127)
