"""Converts narrow floats to and from float32. Rounding is to nearest, with ties to even."""

from __future__ import annotations

from kernweave.ir.dtypes import FloatFormat
from kernweave.loopir.function import F16, F32, I16, I32, U16, U32, Type, Value
from kernweave.machine.target import Target

_INFINITY, _QUIET = 0x7F800000, 0x00400000
_HALF = FloatFormat(5, 10)


def _specials(format: FloatFormat) -> tuple[int, int, int]:
    """Returns the sign bit, the first magnitude that is not finite, and NaN's magnitude."""
    sign = 1 << format.bits - 1
    if not format.has_infinity:
        return sign, sign - format.has_negative_zero, sign - format.has_negative_zero
    infinity = sign - (1 << format.mantissa_bits)
    return sign, infinity, infinity | 1 << format.mantissa_bits - 1


def _through_half(raw: Value, format: FloatFormat) -> Value:
    """Decodes a float8 with the processor's instruction for float16.

    A float8's fields, moved to their places in a float16, give its value times a power of 2.
    """
    if format.has_infinity:
        return (raw.to(U16) << 8).bits_as(F16).to(F32)
    moved = raw.bits_as(Type("i", 8)).to(I16) << 7
    # The top exponent bit now repeats the sign. This clears it, except in NaN, whose sum carries.
    half = moved ^ ((moved + 0x80) & 0x4000)
    return half.bits_as(F16).to(F32) * 2.0 ** (_HALF.bias - format.bias)


def decode_power_of_two(raw: Value) -> Value:
    """Decodes float8_e8m0. Setting a mantissa bit makes the first code 2**-127 and the last NaN."""
    bits = raw.to(U32) << 23
    return raw.function.select(bits.eq(0) | bits.eq(_INFINITY), bits | _QUIET, bits).bits_as(F32)


def decode_float4(raw: Value) -> Value:
    f, bits = raw.function, raw.to(U32)
    body = bits & 7
    magnitude = f.select(body < 2, body * (126 << 23), (body << 22) + (126 << 23))
    return (magnitude | (bits & 8) << 28).bits_as(F32)


def encode_float4(value: Value) -> Value:
    """Rounds to float4, saturating. As in ml_dtypes, NaN becomes the zero of the opposite sign."""
    f, size = value.function, value.function.op("abs", value)
    code = ((value.bits_as(U32) >> 28) & 8) ^ (value.ne(value).to(U32) << 3)
    for below, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code = f.select(size >= tie if below % 2 else size > tie, code + 1, code)
    return code.to(Type("u", 8))


def decode(raw: Value, format: FloatFormat, target: Target) -> Value:
    """Returns the float32 that has exactly the value of a narrow float's bits."""
    if format.exponent_bits == 8:
        return (raw.to(U32) << 16).bits_as(F32)
    if target.converts_float16 and format.has_negative_zero:
        return raw.bits_as(F16).to(F32) if format == _HALF else _through_half(raw, format)
    f, bits, (sign, limit, _) = raw.function, raw.to(U32), _specials(format)
    body = bits & (sign - 1)
    moved = body << 23 - format.mantissa_bits
    step = 2.0 ** (1 - format.bias - format.mantissa_bits)
    denormal = (body.to(I32).to(F32) * step).bits_as(U32)
    normal = moved + (127 - format.bias << 23)
    magnitude = f.select(body < (1 << format.mantissa_bits), denormal, normal)
    special = body >= limit if format.has_negative_zero else bits.eq(sign)
    beyond = moved | (_INFINITY if format.has_infinity else _INFINITY | _QUIET)
    return (f.select(special, beyond, magnitude) | (bits & sign) << 32 - format.bits).bits_as(F32)


def encode(value: Value, format: FloatFormat, target: Target) -> Value:
    """Rounds a float32 to a narrow float, and returns its bits.

    A value that is too large becomes infinity, or NaN if the format has no infinity.
    """
    if format == _HALF and target.converts_float16:
        return value.to(F16).bits_as(U16)
    f, bits, (sign, limit, nan) = value.function, value.bits_as(U32), _specials(format)
    body, dropped, rebias = bits & 0x7FFFFFFF, 23 - format.mantissa_bits, 127 - format.bias << 23
    nearest = body - rebias + ((1 << dropped - 1) - 1) + ((body >> dropped) & 1)
    code = f.min(nearest >> dropped, limit)
    if rebias:
        # One float32 step at this size is one denormal step, so the addition does the rounding.
        size = 128 - format.bias + dropped
        denormal = (body.bits_as(F32) + 2.0 ** (size - 127)).bits_as(U32) - (size << 23)
        code = f.select(body < rebias + (1 << 23), denormal, code)
    code = f.select(body > _INFINITY, nan, code)
    signed = code | ((bits >> 32 - format.bits) & sign)
    signed = signed if format.has_negative_zero else f.select(code.eq(0), 0, signed)
    return signed.to(Type("u", format.bits))
