"""Vectorised float32 functions. The coefficients are minimax fits for relative error."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernweave.loopir.function import F32, F64, I32, U32, U64, Operand, Value
from kernweave.machine.target import Target

# exp(r) for |r| <= ln(2) / 2; 2**r for |r| <= 1/2; 2**r for 0 <= r <= 1.
_EXP = (1.0, 1.0, 0.49999997, 0.16666506, 0.041667137, 0.008369095, 0.0013888854)
_EXP2_ABOUT_ZERO = (1.0, 0.693147, 0.24022242, 0.05550734, 0.009671517, 0.0013264725)
_EXP2_FROM_ZERO = (1.0, 0.6931513, 0.24016444, 0.05579993, 0.0090170065, 0.0018671413)
# (1 - 2**r) / r for |r| <= 1/2, and log2(erfc(x)) / x for x up to 4, where erf rounds to 1.
_EXP2_LOSS = (-0.6931472, -0.2402265, -0.05550357, -0.009618031, -0.0013390873, -0.00015469738)
_LOG_ERFC = (
    *(-1.6279072, -0.918438, -0.1483889, 0.028100979),
    *(-0.00068640785, -0.001476407, 0.0004173578, -3.8679573e-05),
)
# log2 of the normal distribution's upper tail, up to its reach, where the logarithm rounds to -30.
_LOG_TAIL = (
    *(-1.0, -1.1511089, -0.45916432, -0.05266661),
    *(0.0073631275, -0.00040698188, -5.7696456e-05, 8.858332e-06),
)
_TAIL_REACH, _TAIL_BITS = 6.0, 30
# tanh(x) / x as a ratio of polynomials in x², up to where tanh rounds to 1.
_TANH_TOP = (1.0, 0.13379712, 0.003494028, 2.0583375e-05, 1.33189255e-08)
_TANH_BOTTOM = (1.0, 0.46713027, 0.025871048, 0.00032830823, 7.761959e-07)
_TANH_REACH = 9.02
# ln(2) in two parts; the first is short, so that small multiples of it are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that integer plus 127 in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# pi in two parts; the multiples of the first are exact up to SINE_REACH.
_PI_HIGH, _PI_LOW = float.fromhex("0x1.921fb544p+1"), 1.2154201013012384e-10
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
SINE_REACH = 2.0**20


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """Returns a * b + c, rounded only once if the processor has an instruction for that."""
    return a.function.op("fma", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant coefficient comes first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _exp_parts(x: Value, shift: int = 0) -> tuple[Value, Value]:
    """Splits exp(x) into a mantissa and a power of 2, by way of x = n * ln(2) + r.

    The mantissa is exp(r) / 2**shift. The second result's low bits are n + shift + 127.
    """
    rounded = fma(x, 1 / math.log(2), _ROUNDER + shift)
    n = rounded - (_ROUNDER + shift)
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return polynomial(rest, [c * 2.0**-shift for c in _EXP]), rounded.bits_as(I32)


def _power_of_two(biased: Value) -> Value:
    """Returns the float whose exponent field is the low bits of an integer."""
    return (biased << 23).bits_as(F32)


def exp(x: Value) -> Value:
    f = x.function
    mantissa, biased = _exp_parts(f.min(f.max(x, -104.0), 89.0))
    # Scaling in two halves reaches both infinity and the denormals.
    doubly_biased = biased - (0x4B400000 - 127)
    half = doubly_biased >> 1
    return mantissa * _power_of_two(half) * _power_of_two(doubly_biased - half)


def exp_of_negative(x: Value) -> Value:
    """Computes exp(x) for x <= 0 or NaN. One shifted scale reaches the denormals."""
    mantissa, biased = _exp_parts(x.function.max(x, -104.0), shift=32)
    return mantissa * _power_of_two(biased)


def exp_plus_one(x: Value) -> Value:
    """Computes exp(x) + 1, in which denormals play no part. One shifted scale reaches infinity."""
    f = x.function
    mantissa, biased = _exp_parts(f.min(f.max(x, -64.0), 89.0), shift=-1)
    return fma(mantissa, _power_of_two(biased), 1.0)


def exp2_of_negative(x: Value, target: Target) -> Value:
    """Computes 2**x for x <= 0 or NaN, as in a softmax. Results below the normal range may be 0."""
    f = x.function
    if target.scales_exponents:
        return f.op("scale", polynomial(f.op("fraction", x), _EXP2_FROM_ZERO), x)
    x = f.max(x, -127.0)
    rounded = x + _ROUNDER
    mantissa = polynomial(x - (rounded - _ROUNDER), _EXP2_ABOUT_ZERO)
    return mantissa * _power_of_two(rounded.bits_as(I32))


def softmax_shift(peak: Value) -> Value:
    """Returns what a running softmax subtracts from its scores: their peak, or 0 if that is -inf.

    Subtracting -inf from itself would give NaN.
    """
    return peak.function.select(peak.eq(-math.inf), 0.0, peak)


def erf(x: Value) -> Value:
    """Computes erf as 1 - erfc, since GELU's negative tail is made of the last bits before -1."""
    f = x.function
    size = f.min(f.op("abs", x), 4.0)
    slope = polynomial(size, _LOG_ERFC)
    rounded = fma(size, slope, _ROUNDER)
    rest, power = fma(size, slope, _ROUNDER - rounded), _power_of_two(rounded.bits_as(I32))
    return f.op("copysign", fma(power * rest, polynomial(rest, _EXP2_LOSS), 1.0 - power), x)


def gelu(x: Value) -> Value:
    """Computes x times the normal distribution function, from that distribution's tail.

    The scale is shifted so that its exponent field, and with it the tail, is 0 at the reach.
    """
    f, shift = x.function, _TAIL_BITS - 127
    exponent = polynomial(f.min(f.op("abs", x), _TAIL_REACH), _LOG_TAIL)
    rounded = exponent + (_ROUNDER + shift)
    rest = exponent - (rounded - (_ROUNDER + shift))
    mantissa = polynomial(rest, [c * 2.0**-shift for c in _EXP2_ABOUT_ZERO])
    tail = mantissa * _power_of_two(rounded.bits_as(I32))
    return x * f.select(x.bits_as(I32) < 0, tail, 1.0 - tail)


def tanh(x: Value) -> Value:
    f, square = x.function, x * x
    ratio = x * polynomial(square, _TANH_TOP) / polynomial(square, _TANH_BOTTOM)
    # Further out the ratio may be NaN, so choose by the argument, which keeps a true NaN.
    return f.min(f.max(f.select(square > _TANH_REACH**2, x, ratio), -1.0), 1.0)


def sine(x: Value, leads: bool) -> Value:
    """Computes the sine or, if `leads`, the cosine, which leads the sine by a quarter turn.

    It subtracts multiples of pi in float64, which keeps the result accurate near its zeros.
    """
    wide, rounder = x.to(F64), 1.5 * 2**52
    rounded = fma(wide, 1 / math.pi, 0.5 * leads) + rounder
    halves = rounded - rounder - 0.5 * leads
    rest = fma(halves, -_PI_LOW, fma(halves, -_PI_HIGH, wide))
    result = (rest * polynomial(rest * rest, _SINE)).to(F32)
    return (result.bits_as(U32) ^ rounded.bits_as(U64).to(U32) << 31).bits_as(F32)


def log(x: Value) -> Value:
    f = x.function
    tiny = x < 2.0**-126
    bits = f.select(tiny, x * 2.0**23, x).bits_as(I32)
    # x = m * 2**n with m between sqrt(1/2) and sqrt(2).
    n = (bits - 0x3F3504F3) >> 23
    d = (bits - (n << 23)).bits_as(F32) - 1.0
    power = f.select(tiny, n - 23, n).to(F32)
    # log(1 + d) = 2 atanh(s) with s = d / (2 + d), and 2s = d - s*d.
    s = d / (d + 2.0)
    series = s * s * polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, fma(s, series - d, d)))
    special = f.select(x.eq(0.0), -math.inf, f.select(x < 0.0, math.nan, x))
    return f.select((x > 0.0) & (x < math.inf), result, special)
