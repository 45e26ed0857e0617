"""Rounds both operands of a layer to 16-bit integers, which any processor multiplies in pairs.

Each row of the activations and each column of the weights has a scale, which keeps its L2 norm
below the square root of 2**31. By the Cauchy-Schwarz inequality no int32 sum can then overflow, so
outliers need no care.
"""

from __future__ import annotations

import math

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT16, INT32
from kernweave.ir.formats.quantised import peak_bits
from kernweave.ir.graph import FLOAT32, Node
from kernweave.passes.precision.integer_products import Activations, summed_axes
from kernweave.passes.precision.scale_search import TINY
from kernweave.passes.precision.whole_words import summed_run
from kernweave.passes.winograd_tilings import may_use_winograd

_LARGEST_CODE = 32767
_LARGEST_NORM = 46300  # The root of 2**31 is 46341. The rest allows for rounding in a norm's sum.
_FAINT = 1e-15  # The squares of smaller numbers may vanish.
_DEEPEST = 1 << 16  # The steps grow with the root of the depth.
# A smaller layer cannot repay the rounding of its rows.
_FEWEST_COLUMNS, _FEWEST_WEIGHTS = 32, 4096


def gains_from_int16(layer: Node) -> bool:
    """Tells whether a layer is faster with 16-bit activations, and stays accurate."""
    depth, columns = map(estimate, layer.inputs[1].shape[-2:])
    if layer.op == "routed_matmul" or estimate(summed_run(layer)) < 2 or depth > _DEEPEST:
        return False
    is_large = columns >= _FEWEST_COLUMNS and depth * columns >= _FEWEST_WEIGHTS
    # Winograd's algorithm saves more, and its transforms would magnify the rounding.
    return is_large and not may_use_winograd(layer)


def _norm_limit(depth: int) -> float:
    """Returns the norm that so many numbers may have before each is rounded by up to a half."""
    return _LARGEST_NORM - math.sqrt(depth) / 2


def int16_weights(b: Builder, w: Node, values: np.ndarray) -> tuple[Node, Node]:
    """Returns the codes, and each column's scale. `values` are those of `w`, and are finite."""
    peak = np.maximum(np.maximum(values.max(-2), -values.min(-2)), TINY)
    norm = np.sqrt(np.einsum("...kn,...kn->...n", values, values, dtype=np.float64))
    steps = np.maximum(peak / _LARGEST_CODE, norm / _norm_limit(values.shape[-2]))
    scale = b.constant(steps[..., None, :], FLOAT32)
    # The codes stay an expression, so that only a few layers' are in memory at once.
    return b.cast(b.apply("round", b.apply("div", w, scale)), INT16), scale


def int16_activations(b: Builder, node: Node) -> tuple[Activations, Node]:
    """Returns a layer's left operand as whole numbers, and a scale for each row or image.

    A NaN or an infinity makes the results of its row or image NaN.
    """
    x, depth = node.inputs[0], estimate(node.inputs[1].shape[-2])
    # The marks keep these two out of the kernel that makes `x`, which would have to store them.
    squares = b.reduce("sum", b.emit("mul", x, x, for_reduction=True), [x.rank - 1])
    bits = b.emit("bitcast", x, to=INT32, for_reduction=True)
    peak = peak_bits(b, bits, [x.rank - 1])
    # No window of a convolution has more than the strongest pixel at every tap.
    peak, squares = (
        b.bitcast(peak_bits(b, y, summed_axes(node)), FLOAT32) for y in (peak, squares)
    )
    taps = math.prod(node.attrs["window"].sizes) if node.op == "conv" else 1
    # Where the squares vanish or overflow, the largest number bounds the norm instead.
    bound = b.apply("mul", peak, math.sqrt(depth) / _norm_limit(depth))
    norm = b.apply("mul", b.apply("sqrt", squares), math.sqrt(taps) / _norm_limit(depth))
    steps = b.apply("select", b.apply("lt", peak, _FAINT), bound, b.apply("min", norm, bound))
    scale = b.apply("max", b.apply("max", steps, b.apply("div", peak, _LARGEST_CODE)), TINY / 2**15)
    codes = b.apply("round", b.apply("mul", x, b.apply("div", 1, scale)))
    return Activations(b.cast(codes, INT16)), scale
