"""Counter-based random numbers: each element is a hash of a key and of its own position.

The numbers therefore do not depend on the schedule or the number of threads. The hash is
SplitMix64's.
"""

from __future__ import annotations

import math

import numpy as np

from kernweave.contract.symbolic import Shape, product
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT32
from kernweave.ir.graph import FLOAT32, INT64, DType, Node
from kernweave.lowerings.elementary import series
from kernweave.lowerings.terms import Term

_UINT64 = np.dtype("uint64")
_GOLDEN = 0x9E3779B97F4A7C15


def _mixed(x: Term) -> Term:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _next_key(key: Term) -> Term:
    return _mixed(key.to(_UINT64) + _GOLDEN)


def uniform(b: Builder, key: Node, shape: Shape, dtype: DType) -> Node:
    """Returns float32 or float64 numbers strictly between 0 and 1. The key is an integer scalar."""
    places = Term(b, b.reshape(b.iota((product(shape),), 0), shape)).to(_UINT64)
    bits = _mixed(places * _GOLDEN + _next_key(Term(b, key)))
    mantissa_bits, integer = (23, INT32) if dtype == FLOAT32 else (52, INT64)
    return (((bits >> 64 - mantissa_bits).to(integer).to(dtype) + 0.5) * 2.0**-mantissa_bits).node


def normal(b: Builder, key: Node, shape: Shape, dtype: DType) -> Node:
    """Returns standard normal numbers, by Box and Muller's method.

    The angle spans only half a turn, over which the sine has the distribution of a whole turn.
    """
    other = _next_key(Term(b, key)).node
    first, second = (Term(b, uniform(b, k, shape, dtype)) for k in (key, other))
    angle = (second - 0.5) * math.pi
    ratio = series(angle * angle, lambda n: (-1) ** n / math.factorial(2 * n + 1), math.pi**2 / 4)
    return ((first.apply("log") * -2).apply("sqrt") * angle * ratio).node
