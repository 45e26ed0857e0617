"""Measures how far one result is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative L2 error. If `expected` is all zeros, any other result has error 1.

    The error is infinite if the shapes differ, or if NaNs and infinities lie in different places.
    """
    if found.shape != expected.shape:
        return math.inf
    if "U" in (found.dtype.kind, expected.dtype.kind):
        return 0.0 if np.array_equal(found, expected) else math.inf
    if "c" in (found.dtype.kind, expected.dtype.kind):
        found, expected = (np.stack([x.real, x.imag]) for x in (found, expected))
    got, want = found.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = got[finite], want[finite]
    scale = np.abs(want).max(initial=0.0)  # keeps the squares in range
    with np.errstate(over="ignore"):
        if scale == 0:
            return float(got.any())
        return math.sqrt(
            np.square(got / scale - want / scale).sum() / np.square(want / scale).sum()
        )


def cosine(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the cosine of the angle between two results, which is 1 if both are all zeros."""
    a, b = (
        x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (found, expected)
    )
    with np.errstate(all="ignore"):
        lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
        return float(np.vdot(a, b).real / lengths) if lengths else float(np.array_equal(a, b))


def tolerance_after(roundings: Iterable[np.dtype[Any]]) -> float:
    """Returns a tolerance for two results that may have been rounded to these types on the way."""
    steps = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
    return max([1e-4, *(8 * steps.get(dtype.name, 0) for dtype in roundings)])


def agree(found: np.ndarray, expected: np.ndarray, tolerance: float = 1e-4, steps: int = 1) -> bool:
    """Whether two results agree. Integers and booleans have to be equal.

    Floats may differ by the tolerance, or by `steps` times their type's epsilon if that is more.
    """
    if found.dtype != expected.dtype or not is_inexact(expected.dtype):
        return found.dtype == expected.dtype and np.array_equal(found, expected)
    import ml_dtypes  # here, because it can take longer to import than a command takes to run

    allowed = max(tolerance, steps * float(ml_dtypes.finfo(expected.dtype).eps))
    same = found.shape == expected.shape and found.tobytes() == expected.tobytes()
    return same or relative_error(found, expected) <= allowed
