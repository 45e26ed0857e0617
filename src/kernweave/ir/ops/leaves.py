"""The ops that have no operands: inputs, constants, sizes and ranges."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.contract.symbolic import Dim, Shape
from kernweave.ir.graph import INT64, DType, Weight
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed


def declared_type(*, dtype: DType, shape: Shape, **_: Any) -> Typed:
    """The type rule of an op whose attributes state its dtype and shape."""
    return dtype, shape


def _constant(
    out: Sizes, *, data: bytes | Weight, dtype: DType, shape: Shape, loaded: bool = False
) -> Array:
    """A single number is written into the code that uses it, unless it is marked as `loaded`."""
    flat = data.load() if isinstance(data, Weight) else np.frombuffer(data, dtype)
    return flat.reshape(out)


def _sizes(out: Sizes, *, values: Sizes, **_: Any) -> Array:
    return np.array(values, INT64).reshape(out)


def _iota_rule(*, length: Dim) -> Typed:
    """The result counts from 0 up to, but not including, `length`."""
    return INT64, (length,)


OPS = [
    Op("input", Kind.LEAF, declared_type, lambda out, *, feed, **_: feed, folds=False),
    Op("constant", Kind.LEAF, declared_type, _constant),
    Op("sizes", Kind.GENERATED, declared_type, _sizes, folds=False),
    Op("iota", Kind.GENERATED, _iota_rule, lambda out, *, length: np.arange(length)),
]
