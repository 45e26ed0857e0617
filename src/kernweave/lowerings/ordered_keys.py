"""Integers that are ordered as floats are. Both zeros give 0, and NaN needs a key of its own."""

from __future__ import annotations

import numpy as np

from kernweave.ir.graph import DType
from kernweave.ir.op import Array
from kernweave.lowerings.terms import Term


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def keys_of_array(values: Array) -> Array:
    magnitude = np.abs(values).view(key_dtype(values.dtype))
    return np.asarray(np.where(values < 0, -magnitude, magnitude))


def keys_of(x: Term) -> Term:
    magnitude = Term(x.b, x.b.bitcast(abs(x).node, key_dtype(x.node.dtype)))
    return (x < 0).select(-magnitude, magnitude)
