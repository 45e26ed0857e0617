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


def _are_designed(filters: np.ndarray, is_quantised: bool) -> np.ndarray:
    """Judges each of the `filters`, which are [filters, taps, channels]."""
    flat = filters.reshape(len(filters), math.prod(filters.shape[1:]))
    designed: np.ndarray = (flat.min(1) >= 0) | (flat.max(1) <= 0)
    magnitudes = np.sort(np.abs(flat), 1)
    levels = np.count_nonzero(np.diff(magnitudes, axis=1, prepend=0), 1)
    designed |= levels <= (_MOST_QUANTISED_LEVELS if is_quantised else _MOST_LEVELS)
    if not is_quantised:
        designed |= (flat == np.rint(flat)).all(1)
    if filters.shape[1] > 1:
        # One kernel that each channel takes with a factor of its own makes a matrix of rank 1. The
        # eigenvalues of this small product are the squares of its singular values.
        scaled = filters / magnitudes[:, -1, None, None]
        is_wide = filters.shape[1] <= filters.shape[2]
        square = scaled @ scaled.swapaxes(1, 2) if is_wide else scaled.swapaxes(1, 2) @ scaled
        values = np.linalg.eigvalsh(square)
        designed |= (values[:, :-1] <= 1e-6 * values[:, -1:]).all(1)
    return designed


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
    filters = np.moveaxis(sample, -1, 0).reshape(len(places), taps, -1)
    filters = filters[filters.any((1, 2))]
    return bool(_are_designed(filters, is_quantised).sum() >= _LEAST_SHARE * len(filters))
