"""The portable stand-in for a matrix engine, as loop-IR functions on squares of words in memory.

It follows Intel's description of AMX step by step. Arm's `bfmmla` rounds its sums to odd instead,
so its results differ from the stand-in's in their last bits.
"""

from __future__ import annotations

from functools import cache

from kernweave.loopir.function import F32, I32, I64, POINTER, U8, U32, Function, Value
from kernweave.machine.micro_kernels import MatrixKernel


@cache
def copy_square(side: int) -> Function:
    """Builds `copy(to, its stride, source, its stride)`, whose strides count bytes."""
    f = Function("copy_square", [POINTER, I64, POINTER, I64])
    to, to_stride, source, stride = f.parameters
    with f.loop(0, side) as row:
        f.store(to.at(row * to_stride, U8), f.load(source.at(row * stride, U8), I32.of(side)))
    return f


def _flushed(x: Value) -> Value:
    """Replaces a denormal by the zero of its sign."""
    bits = x.bits_as(U32)
    return x.function.select((bits & 0x7F800000).eq(0), bits & 1 << 31, bits).bits_as(F32)


def _halves(word: Value) -> tuple[Value, Value]:
    """Returns the even and the odd bfloat16 of a word, as the engine reads them."""
    return _flushed((word << 16).bits_as(F32)), _flushed((word & -1 << 16).bits_as(F32))


def _bytes(word: Value, is_signed: bool) -> list[Value]:
    fields = word if is_signed else word.bits_as(U32)
    return [(fields << 24 - 8 * n >> 24).bits_as(I32) for n in range(4)]


@cache
def multiply_squares(kernel: MatrixKernel) -> Function:
    """Builds `multiply(sums, left, right)`.

    For floats, the products of the even numbers and those of the odd ones are added up apart, each
    from zero. The two totals are then added to each other, and that to the earlier sum.
    """
    f, side = Function("multiply_squares", [POINTER] * 3), kernel.side
    (sums, left, right), words = f.parameters, I32.of(side)
    vector = words if kernel.is_integer else F32.of(side)
    with f.loop(0, side) as row:
        even, odd = f.variable(0, vector), f.variable(0, vector)
        with f.loop(0, side) as step:
            a = f.load(left.at(row * side + step), I32)
            if kernel.right_by_columns:
                b = f.load(right.at(f.lane_numbers(side) * side + step), words)
            else:
                b = f.load(right.at(step * side), words)
            if kernel.is_integer:
                for x, y in zip(_bytes(a, kernel.left.kind == "i"), _bytes(b, True), strict=True):
                    even.set(even.get() + x * y)
            else:
                for total, x, y in zip((even, odd), _halves(a), _halves(b), strict=True):
                    total.set(_flushed(f.op("fma", x, y, total.get())))
        earlier = f.load(place := sums.at(row * side), vector)
        if kernel.is_integer:
            f.store(place, earlier + even.get())
        else:
            f.store(place, _flushed(_flushed(earlier) + _flushed(even.get() + odd.get())))
    return f
