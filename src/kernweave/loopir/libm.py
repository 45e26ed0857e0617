"""The C library's functions in float64, for vectors and for targets that have no C library.

`exp`, `log`, `tanh` and `short_power` take vectors, and the others take one number.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from kernweave.loopir.function import F32, F64, I64, U64, Type, Value
from kernweave.loopir.math import fma, polynomial

_U128 = Type("u", 128)
_MANTISSA, _BIAS = 52, 1023
# Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA + _BIAS
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD  # its bits
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")  # short, so that small multiples of it are exact
_LN2_LOW = 1.9082149292705877e-10
_EXP_LESS_ONE = [1 / math.factorial(n) for n in range(1, 16)]  # (exp(x) - 1) / x, for |x| <= 1/2
_SINE, _COSINE = ([(-1) ** n / math.factorial(2 * n + k) for n in range(10)] for k in (1, 0))
_TURN_WORDS, _LEADING_WORDS = 21, 2


def _power_of_two(rounded: Value) -> Value:
    """Returns 2**n, given n + _ROUNDER."""
    return (rounded.bits_as(U64) << _MANTISSA).bits_as(F64)


def exp(x: Value) -> Value:
    f = x.function
    x = f.min(f.max(x, -746.0), 710.0)
    n = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    # Scaling in two halves reaches both infinity and the denormals.
    first = fma(n, 0.5, _ROUNDER)
    second = n - (first - _ROUNDER) + _ROUNDER
    mantissa = fma(rest, polynomial(rest, _EXP_LESS_ONE[:13]), 1.0)
    return mantissa * _power_of_two(first) * _power_of_two(second)


def _split(x: Value) -> tuple[Value, Value]:
    """Returns d and n for a normal x = (1 + d) * 2**n, where 1 + d is from sqrt(1/2) to sqrt(2)."""
    shifted = x.bits_as(U64) + ((_BIAS << _MANTISSA) - _ROOT_OF_HALF)
    d = ((shifted & (1 << _MANTISSA) - 1) + _ROOT_OF_HALF).bits_as(F64) - 1.0
    biased = (shifted >> _MANTISSA) | (_BIAS + _MANTISSA) << _MANTISSA
    return d, biased.bits_as(F64) - (2.0**_MANTISSA + _BIAS)


def log(x: Value) -> Value:
    f, tiny = x.function, x < 2.0**-1022
    d, n = _split(f.select(tiny, x * 2.0**54, x))
    # log(1 + d) = 2 atanh(s)
    power, s = f.select(tiny, n - 54.0, n), d / (d + 2.0)
    series = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(11)])
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, fma(s, series - d, d)))
    special = f.select(x.eq(0.0), -math.inf, f.select(x < 0.0, math.nan, x))
    return f.select((x > 0.0) & (x < math.inf), result, special)


def tanh(x: Value) -> Value:
    f = x.function
    twice = f.min(f.op("abs", x), 20.0) * 2.0
    grown = f.select(twice < 0.5, twice * polynomial(twice, _EXP_LESS_ONE), exp(twice) - 1.0)
    return f.op("copysign", grown / (grown + 2.0), x)


def erf(x: Value) -> Value:
    """Sums the series for erf whose terms are all positive, so that nothing cancels."""
    f = x.function
    size = f.min(f.op("abs", x), 6.0)
    term, total = f.variable(size), f.variable(size)
    with f.loop(1, 128) as n:
        term.set(term.get() * (size * size) / (n.to(F64) + 0.5))
        total.set(total.get() + term.get())
        f.leave_if(term.get() <= total.get() * 2.0**-56)
    result = f.min(total.get() * exp(0.0 - size * size) * (2 / math.sqrt(math.pi)), 1.0)
    return f.op("copysign", f.select(size.eq(6.0), 1.0, result), x)


@cache
def _turns_in_a_radian() -> list[int]:
    """Returns the bits of 1 / (2 pi) as 64-bit words, after some words of zeros.

    It computes pi by Machin's formula.
    """
    bits = 64 * _TURN_WORDS
    one = 1 << bits + 64

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    digits = (one << bits) // (32 * arctangent_of_inverse(5) - 8 * arctangent_of_inverse(239))
    words = [digits >> 64 * n & (1 << 64) - 1 for n in reversed(range(_TURN_WORDS))]
    return [0] * _LEADING_WORDS + words


def _sine(x: Value, quarters: int) -> Value:
    """Computes the sine of |x| plus a number of quarter turns.

    It multiplies the mantissa by 1 / (2 pi) as integers, where the whole turns overflow and so drop
    out exactly (Payne and Hanek's reduction).
    """
    f, size = x.function, x.function.op("abs", x)
    bits = f.max(size, 0.5).bits_as(U64)
    # The exponent decides which 192 bits of 1 / (2 pi) matter.
    first = ((bits >> _MANTISSA) & 0x7FF) - (_BIAS + _MANTISSA) + 64 * _LEADING_WORDS
    table, shift = f.table(_turns_in_a_radian()).at((first >> 6).to(I64), U64), first & 63
    words = [f.load(table.at(n, U64), U64) for n in range(4)]
    high, low, lowest = (
        ((a << shift) | (b >> 1 >> (63 - shift))).to(_U128)
        for a, b in zip(words, words[1:], strict=False)
    )
    mantissa = (bits & (1 << _MANTISSA) - 1) | 1 << _MANTISSA
    turns = mantissa.to(_U128) * ((high << 64) | low) + (mantissa.to(_U128) * lowest >> 64)
    # Split the fraction of a turn into the nearest quarter turn and the angle that is left.
    nearest, rest = ((turns + (1 << 125)) >> 126).to(I64), turns << 2
    fraction = fma((rest.to(U64) >> 11).to(F64), 2.0**-53, (rest >> 64).to(I64).to(F64))
    angle = f.select(size < 0.5, size, fraction * (2.0**-64 * math.pi / 2))
    quadrant, square = f.select(size < 0.5, 0, nearest) + quarters, angle * angle
    value = f.select(
        (quadrant & 1).ne(0), polynomial(square, _COSINE), angle * polynomial(square, _SINE)
    )
    return f.select(
        size < math.inf, f.select((quadrant & 2).ne(0), f.op("neg", value), value), math.nan
    )


def sin(x: Value) -> Value:
    return _sine(x, 0) * x.function.op("copysign", x.function.value(1.0, F64), x)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def _is_whole(x: Value) -> Value:
    size, unit = x.function.op("abs", x), 2.0 ** (23 if x.type.bits == 32 else _MANTISSA)
    return (size >= unit) | (size + unit - unit).eq(size)


def _signed_power(x: Value, y: Value, of_size: Value) -> Value:
    """Returns x**y with all its special cases, given |x|**y."""
    f, size = x.function, x.function.op("abs", x)
    result = f.select(y.eq(0.0) | (size.eq(1.0) & y.eq(y)), 1.0, of_size)
    signed = f.select(_is_whole(y) & ~_is_whole(y * 0.5), f.op("copysign", result, x), result)
    is_complex = (x < 0.0) & (size < math.inf) & ~_is_whole(y)
    return f.select(x.eq(1.0), 1.0, f.select(is_complex, math.nan, signed))


def short_power(x: Value, y: Value) -> Value:
    """Computes a power of float32s. It keeps about 32 bits until it rounds the result."""
    f, size = x.function, x.function.op("abs", x)
    d, n = _split(size.to(F64))
    s = d / (d + 2.0)
    log2 = fma(s, polynomial(s * s, [2 / (2 * k + 1) / math.log(2) for k in range(6)]), n)
    # The logarithms of 0, infinity and NaN enter through the exponent.
    factor = f.select(size.eq(0.0), math.inf, f.select(size < math.inf, 1.0, size))
    exponent = f.min(f.max((y * factor).to(F64) * log2, -200.0), 200.0)
    rounded = exponent + _ROUNDER
    series = [math.log(2) ** k / math.factorial(k) for k in range(9)]
    mantissa = polynomial(exponent - (rounded - _ROUNDER), series)
    return _signed_power(x, y, (mantissa * _power_of_two(rounded)).to(F32))


def power(x: Value, y: Value) -> Value:
    f, size = x.function, x.function.op("abs", x)
    result = f.variable(exp(y * log(size)))
    # Small whole powers are multiplied out, so that they are exact wherever they can be.
    with f.when(_is_whole(y) & (f.op("abs", y) < 64.0)):
        count, product, square = f.op("abs", y).to(I64), f.variable(1.0, F64), f.variable(size)
        with f.loop(0, 6) as bit:
            product.set(product.get() * f.select(((count >> bit) & 1).ne(0), square.get(), 1.0))
            square.set(square.get() * square.get())
        found = product.get()
        is_normal = (found >= 2.0**-1022) & (found < math.inf)
        result.set(f.select(is_normal, f.select(y < 0.0, 1.0 / found, found), result.get()))
    return _signed_power(x, y, result.get())


def remainder(x: Value, y: Value) -> Value:
    """Computes C's `fmod` by long division, in which every subtraction is exact."""
    f, size, unit = x.function, x.function.op("abs", x), x.function.op("abs", y)
    rest, multiple = f.variable(size), f.variable(unit)
    with f.when((size < math.inf) & (unit > 0.0)):
        with f.forever():
            f.leave_if(multiple.get() * 2.0 > size)
            multiple.set(multiple.get() * 2.0)
        with f.forever():
            left, step = rest.get(), multiple.get()
            rest.set(f.select(left >= step, left - step, left))
            f.leave_if(step.eq(unit))
            multiple.set(step * 0.5)
    with f.otherwise():
        rest.set(math.nan)
    return f.op("copysign", rest.get(), x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{function.__name__: function for function in (exp, log, tanh, erf, sin, cos)},
    "pow": power,
    "rem": remainder,
}
