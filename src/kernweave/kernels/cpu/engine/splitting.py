"""Splits float32 numbers into bfloat16 parts, and guards against those for which that is wrong.

A float32 is exactly the sum of three bfloat16 numbers: its high, middle and low parts. Six of the
nine products of two numbers' parts give their product to float32's accuracy. That fails for
infinity and NaN, for a high part that rounds up to infinity, and for parts or products so small
that the engine takes them for zero. So packing notes the range of each block's exponents, and two
blocks meet on the engine only if their ranges rule all that out.
"""

from __future__ import annotations

from kernweave.ir.dtypes import NARROW_FLOATS, bits_of
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, U32, Function, Value

_UPPER_HALF, _BIAS = -1 << 16, 127
# A number's last bit is 2**-23 of it and has to be normal, and its high part has to stay finite.
_LEAST_EXPONENT, _MOST_EXPONENT = -103, 126
# From 2**-100 on, what the engine flushes is below a product's last bit. Up to 2**100, no block's
# sum can overflow, in whichever order it is added.
_PRODUCT_EXPONENTS = 100


def parts_in(stored: Packing) -> int:
    """Returns how many bfloat16 parts hold any weight of this layout exactly."""
    if stored.group:
        return 3
    if stored.codes in NARROW_FLOATS:
        return NARROW_FLOATS[stored.codes].mantissa_bits // 8 + 1
    return min(-(-bits_of(stored.codes) // 8), 3)


def _parts(x: Value, count: int) -> list[Value]:
    """Returns bits whose upper halves are the parts.

    The high part is rounded to nearest, so that the products that are left out have no bias.
    """
    parts: list[Value] = []
    for number in range(count - 1):
        parts.append((x.bits_as(U32) + (0 if number else 0x8000)) & _UPPER_HALF)
        x = x - parts[-1].bits_as(F32)
    return [*parts, x.bits_as(U32) & _UPPER_HALF]


class Splitter:
    """Splits the vectors of one block, and keeps the range of their magnitudes."""

    def __init__(self, f: Function, lanes: int, parts: int) -> None:
        self._f, self._count = f, parts
        self._least, self._most = (f.variable(x, U32.of(lanes)) for x in (-1, 0))

    def words(self, first: Value, second: Value) -> list[Value]:
        """Returns a vector of words for each part. A word pairs the two vectors' lanes."""
        f = self._f
        for x in (first, second):
            magnitude = x.bits_as(U32) << 1
            self._least.set(f.min(self._least.get(), magnitude - 1))  # A zero wraps around.
            self._most.set(f.max(self._most.get(), magnitude))
        pairs = zip(_parts(first, self._count), _parts(second, self._count), strict=True)
        return [even >> 16 | odd for even, odd in pairs]

    def store_range(self, header: Value) -> None:
        """Stores bounds on the biased exponents of all the numbers other than zero."""
        f = self._f
        f.store(header, f.across(self._least.get(), f.min) >> 24)
        f.store(header.at(1), f.across(self._most.get(), f.max) >> 24)


def may_meet(left: Value, right: Value) -> Value:
    """Tells from two blocks' headers whether their split product has float32's accuracy."""
    f = left.function
    least, most = ([f.load(header.at(n), U32) for header in (left, right)] for n in (0, 1))
    return (
        (f.min(*least) >= _BIAS + _LEAST_EXPONENT)
        & (f.max(*most) <= _BIAS + _MOST_EXPONENT)
        & (least[0] + least[1] >= 2 * _BIAS - _PRODUCT_EXPONENTS)
        & (most[0] + most[1] <= 2 * _BIAS + _PRODUCT_EXPONENTS)
    )
