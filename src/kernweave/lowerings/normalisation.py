"""RMSNorm, and the standardisation that layer, group, instance and batch norms share."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.reductions import mean


def inverse_root(b: Builder, variance: Node, epsilon: float) -> Node:
    """Returns `1 / sqrt(variance + epsilon)`."""
    return b.apply("div", 1, b.apply("sqrt", b.apply("add", variance, epsilon)))


def standardised(
    b: Builder, x: Node, axes: Sequence[int], epsilon: float
) -> tuple[Node, Node, Node]:
    """Returns `x` scaled to mean 0 and variance 1, its mean, and its inverse standard deviation.

    The variance is taken about the mean, because E[x²] - E[x]² loses digits to cancellation.
    """
    centre = mean(b, x, axes)
    centred = b.apply("sub", x, centre)
    inverse = inverse_root(b, mean(b, b.apply("mul", centred, centred), axes), epsilon)
    return b.apply("mul", centred, inverse), centre, inverse


def rms_norm(
    b: Builder, x: Node, gain: Node, axes: Sequence[int], epsilon: float
) -> tuple[Node, Node]:
    """Returns RMSNorm, `x / sqrt(mean(x²) + epsilon) * gain`, and the reciprocal of that root."""
    inverse = inverse_root(b, mean(b, b.apply("mul", x, x), axes), epsilon)
    return b.apply("mul", b.apply("mul", x, inverse), gain), inverse
