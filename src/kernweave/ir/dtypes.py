"""The dtypes that are narrower than float32, and what is known about each."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kernweave.ir.graph import FLOAT16, DType

INT8, UINT8, INT16, INT32 = map(np.dtype, ("int8", "uint8", "int16", "int32"))
# An array or a tensor gives each of these a byte. Packed weights hold two in one.
INT4, UINT4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
INT2, UINT2 = np.dtype(ml_dtypes.int2), np.dtype(ml_dtypes.uint2)
BFLOAT16, FLOAT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
# These two are only stored and converted. Neither is a `FloatFormat`: one has no sign, one no NaN.
POWER_OF_TWO, FLOAT4 = np.dtype(ml_dtypes.float8_e8m0fnu), np.dtype(ml_dtypes.float4_e2m1fn)

NIBBLES = (INT4, UINT4, INT2, UINT2)  # the integers that fit in half a byte
SIGNED = {INT8: INT8, UINT8: INT8, INT4: INT4, UINT4: INT4}  # the types of quantised codes


@dataclass(frozen=True)
class FloatFormat:
    """The bit layout of a narrow floating-point type."""

    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = True  # without it, only the very last code is NaN
    has_negative_zero: bool = True  # without it, that code is the one NaN and the bias is higher

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - self.has_negative_zero


NARROW_FLOATS: dict[DType, FloatFormat] = {
    FLOAT16: FloatFormat(5, 10),
    BFLOAT16: FloatFormat(8, 7),
    FLOAT8: FloatFormat(4, 3, False),
    np.dtype(ml_dtypes.float8_e4m3fnuz): FloatFormat(4, 3, False, False),
    np.dtype(ml_dtypes.float8_e5m2): FloatFormat(5, 2),
    np.dtype(ml_dtypes.float8_e5m2fnuz): FloatFormat(5, 2, False, False),
}
_SHORT_BITS = {INT4: 4, UINT4: 4, FLOAT4: 4, INT2: 2, UINT2: 2}


def bits_of(dtype: DType) -> int:
    return _SHORT_BITS.get(dtype, 8 * dtype.itemsize)


def limits_of(dtype: DType) -> tuple[float, float]:
    """Returns the lowest and the highest finite value."""
    info = ml_dtypes.finfo(dtype) if "float" in dtype.name else ml_dtypes.iinfo(dtype)
    return float(info.min), float(info.max)
