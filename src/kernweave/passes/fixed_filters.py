"""Tells filters that were designed, such as a box or Sobel's, from weights that were trained.

A designed filter gives exact zeros and whole numbers, and programs rely on those. Each test here
looks at one filter at a time, so a scale that has been folded into the weights hides nothing.
"""

from __future__ import annotations

import math

import numpy as np

from kernweave.ir.dtypes import INT16, SIGNED, limits_of
from kernweave.ir.graph import FLOAT64, Node
from kernweave.ir.interpreter import static_value

_SAMPLED_FILTERS = 64
# Training can leave a few degenerate filters, so a layer needs this share of designed ones.
_LEAST_SHARE = 0.25
# A filter with at most this many distinct magnitudes is designed. Trained weights that are
# quantised also have few, so the limit is lower for them.
_MOST_LEVELS, _MOST_QUANTISED_LEVELS = 16, 4


def _is_designed(weights: np.ndarray, is_quantised: bool) -> bool:
    """Judges one filter, whose `weights` are [taps, channels]."""
    if weights.min() >= 0 or weights.max() <= 0:
        return True
    levels = np.unique(np.abs(weights[weights != 0]))
    if len(levels) <= (_MOST_QUANTISED_LEVELS if is_quantised else _MOST_LEVELS):
        return True
    if not is_quantised and (levels == np.rint(levels)).all():
        return True
    # One kernel that each channel takes with a factor of its own makes a matrix of rank 1.
    return len(weights) > 1 and np.linalg.matrix_rank(weights, rtol=1e-3) == 1


def _peak(codes: np.ndarray) -> float:
    return max(float(codes.max()), -float(codes.min()))


def has_fixed_filters(layer: Node) -> bool:
    """Tells whether the constant weights of a convolution or a matmul look designed."""
    w = layer.inputs[1]
    if w.size == 0:
        return True
    taps = math.prod(layer.attrs["window"].sizes) if layer.op == "conv" else 1
    values = static_value(w)
    places = np.linspace(0, values.shape[-1] - 1, min(values.shape[-1], _SAMPLED_FILTERS))
    sample = values[..., places.astype(int)].astype(FLOAT64)
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    # A quantiser spreads weights over the range of their type; a small-integer filter does not.
    has_codes = w.dtype in (*SIGNED, INT16) and _peak(values) >= limits_of(w.dtype)[1] / 2
    is_quantised = bool(has_codes or w.op == "widen")
    filters = [x.reshape(taps, -1) for x in np.moveaxis(sample, -1, 0) if x.any()]
    return sum(_is_designed(x, is_quantised) for x in filters) >= _LEAST_SHARE * len(filters)
