"""The element-wise primitives on loop-IR values, and how each dtype is held in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernweave.ir.dtypes import FLOAT4, INT2, INT4, NARROW_FLOATS, NIBBLES, POWER_OF_TWO, bits_of
from kernweave.ir.graph import DType, Node
from kernweave.ir.registry import is_elementwise
from kernweave.loopir import libm, math, narrow_floats
from kernweave.loopir.function import BIT, F32, F64, I16, I32, I64, U32, U64, Type, Value
from kernweave.machine.target import Target

# By the bits of a float.
_VECTORISED: dict[int, dict[str, Callable[..., Value]]] = {
    32: {"exp": math.exp, "log": math.log, "erf": math.erf, "tanh": math.tanh},
    64: {"exp": libm.exp, "log": libm.log, "tanh": libm.tanh},
}
_FROM_LIBM = ("erf", "sin", "cos", "pow", "rem")
_HELD_AS_FLOAT32 = (*NARROW_FLOATS, POWER_OF_TWO, FLOAT4)
# Vectors divide only floats. In these types, no quotient of integers rounds up to a whole number.
_EXACT_QUOTIENTS = {I32: F64, **{Type(kind, bits): F32 for kind in "iu" for bits in (8, 16)}}
_NEVER_ROUND = ("copy", "select", "max", "min", "neg", "abs", "floor", "ceil", "round")


def register_type(dtype: DType) -> Type:
    """Returns the type in which registers hold a dtype.

    A narrow float is held as the float32 of the same value, and complex64 as its 64 bits.
    """
    if dtype in _HELD_AS_FLOAT32:
        return F32
    if dtype in NIBBLES:
        return Type("i" if dtype in (INT4, INT2) else "u", 8)
    if dtype.kind in "bc":
        return BIT if dtype.kind == "b" else U64
    return Type(dtype.kind, 8 * dtype.itemsize)


def memory_type(dtype: DType) -> Type:
    """Returns the type with which a dtype is loaded and stored."""
    held = register_type(dtype)
    return held if held.bits == 8 * dtype.itemsize else Type("u", 8 * dtype.itemsize)


def from_memory(raw: Value, dtype: DType, target: Target) -> Value:
    """Converts loaded bits to the register type."""
    if dtype in NARROW_FLOATS:
        return narrow_floats.decode(raw, NARROW_FLOATS[dtype], target)
    if dtype == POWER_OF_TWO:
        return narrow_floats.decode_power_of_two(raw)
    if dtype == FLOAT4:
        return narrow_floats.decode_float4(raw)
    if dtype in NIBBLES:
        spare = 8 - bits_of(dtype)
        return raw << spare >> spare
    return raw.ne(0) if dtype.kind == "b" else raw


def to_memory(value: Value, dtype: DType, target: Target) -> Value:
    """Converts a value of the register type to the bits to store."""
    if dtype in NARROW_FLOATS:
        encode = partial(narrow_floats.encode, value, NARROW_FLOATS[dtype], target)
        return value.function.cached((value, dtype), encode)
    if dtype == POWER_OF_TWO:  # frontends round to it by their own rules
        return (value.bits_as(U32) >> 23).to(memory_type(dtype))
    if dtype == FLOAT4:
        return narrow_floats.encode_float4(value)
    return value & 2 ** bits_of(dtype) - 1 if dtype in NIBBLES else value.to(memory_type(dtype))


def _narrow_to_odd(x: Value) -> Value:
    """Rounds float64 to float32 such that rounding again, to a narrow float, acts as one step."""
    f, near = x.function, x.to(F32)
    back, bits = near.to(F64), near.bits_as(U32)
    toward_zero = f.select(f.op("abs", back) > f.op("abs", x), bits - 1, bits)
    return f.select(back.ne(x), toward_zero | 1, bits).bits_as(F32)


def _cast(x: Value, dtype: DType) -> Value:
    wanted = register_type(dtype)
    if wanted == BIT:
        return x.ne(0)
    if x.type.kind == "f" and wanted.kind != "f" and wanted[:2] != ("u", 64):
        # Through a wider signed type, so that out-of-range values wrap as they do in NumPy.
        x = x.to(I64 if wanted.bits == 64 or wanted == U32 else I32)
    return _narrow_to_odd(x) if dtype in _HELD_AS_FLOAT32 and x.type.of(1) == F64 else x.to(wanted)


def _from_libm(op: str, *operands: Value) -> Value:
    """Calls the C library's function on each lane."""
    f, type = operands[0].function, max(x.type for x in operands)
    name = {"rem": "fmod"}.get(op, op) + ("f" if type.bits == 32 else "")
    slots = [f.variable(x, type).address for x in operands]
    with f.loop(0, type.lanes) as lane:
        places = [slot.at(lane, type.of(1)) for slot in slots]
        arguments = [f.load(place, type.of(1)) for place in places]
        f.store(places[0], f.call(name, *arguments, returns=type.of(1)))
    return f.load(slots[0], type)


def _sine(op: str, x: Value) -> Value:
    """Computes a sine or a cosine in vectors, and calls the C library for a rare huge argument."""
    f = x.function
    result, huge = f.variable(math.sine(x, op == "cos")), f.op("abs", x) > math.SINE_REACH
    with f.when(f.any(huge)):
        result.set(f.select(huge, _from_libm(op, x), result.get()))
    return result.get()


def _remainder(x: Value, y: Value) -> Value:
    """Computes `fmod` of float32s in vectors, and calls the C library for a rare huge quotient.

    In float64, the whole part of a quotient below 2**24 is exact, and so is what it leaves.
    """
    f, top, bottom = x.function, x.to(F64), y.to(F64)
    quotient = top / bottom
    rest = f.select(f.op("abs", quotient) < 1.0, top, top - quotient.to(I32).to(F64) * bottom)
    result = f.variable(f.op("copysign", rest.to(F32), x))
    with f.when(f.any(~(f.op("abs", quotient) < 2.0**24))):
        result.set(_from_libm("rem", x, y))
    return result.get()


def _without_libm(op: str, *operands: Value) -> Value:
    """Computes a C library function on a GPU. It works in float64, so float32 is rounded once."""
    f, type = operands[0].function, max(x.type for x in operands)
    slots = [f.variable(x, type) for x in operands]
    for lane in range(type.lanes):  # unrolled, since a GPU cannot index its registers
        places = [slot.address.at(lane, type.of(1)) for slot in slots]
        result = libm.FUNCTIONS[op](*(f.load(place, type.of(1)).to(F64) for place in places))
        f.store(places[0], result.to(type))
    return slots[0].get()


def _integer_division(op: str, a: Value, b: Value) -> Value:
    """Divides without the processor's traps: a zero divisor, and the lowest integer over -1."""
    f = a.function
    minus_one = b.eq(-1) if b.type.kind == "i" else b.ne(b)
    divisor = f.select(b.eq(0) | minus_one, 1, b)
    exact = _EXACT_QUOTIENTS.get(a.type.of(1))
    if exact and max(a.type.lanes, b.type.lanes) > 1 and b.constant is None:
        quotient = (a.to(exact) / divisor.to(exact)).to(I32).to(a.type)
        result = quotient if op == "div" else a - quotient * divisor
    else:
        result = f.op(op, a, divisor)
    return result if op == "rem" else f.select(b.eq(0), 0, f.select(minus_one, 0 - a, result))


def _integer_power(base: Value, exponent: Value) -> Value:
    f, type = base.function, max(base.type, exponent.type)
    result, square = f.variable(1, type), f.variable(base, type)
    with f.loop(0, type.bits) as bit:
        wanted = ((exponent >> bit.to(type)) & 1).ne(0)
        result.set(f.select(wanted, result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return f.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result.get())


def _round(op: str, x: Value, target: Target) -> Value:
    f = x.function
    if target.architecture != "x86_64" or "sse4.1" in target.features:
        return f.op(op, x)
    # Without a rounding instruction, adding and removing 2**mantissa bits drops the fraction.
    shift, size = 2.0 ** (23 if x.type.bits == 32 else 52), f.op("abs", x)
    near = f.op("copysign", f.select(size < shift, size + shift - shift, size), x)
    if op != "round":
        overshoots, correction = (near > x, -1.0) if op == "floor" else (near < x, 1.0)
        near = f.op("copysign", f.select(overshoots, near + correction, near), x)
    return near


def _complex_part(op: str, *operands: Value) -> Value:
    """Builds a complex64 from its parts, or takes one of them."""
    if op == "complex":
        real, imag = (part.to(F32).bits_as(U32).to(U64) for part in operands)
        return real | (imag << 32)
    return (operands[0] >> 32 * (op == "imag")).to(U32).bits_as(F32)


def _extreme(op: str, x: Value, other: Value) -> Value:
    """Returns the maximum or the minimum, which is NaN if either operand is."""
    f = x.function
    chosen = f.max(x, other) if op == "max" else f.min(x, other)
    is_a_number = other.constant is not None and other.constant == other.constant
    return chosen if x.type.kind != "f" or is_a_number else f.select(other.ne(other), other, chosen)


def running_extreme(op: str, so_far: Value, x: Value) -> Value:
    """Returns the maximum or the minimum of floats, which is NaN if either operand is.

    It joins the bits of the results for both orders of the operands, one of which keeps a NaN.
    That is the quickest way, but where zeros of both signs meet, it gives -0.
    """
    f, word = x.function, Type("u", x.type.bits)
    choose = f.max if op == "max" else f.min
    return (choose(so_far, x).bits_as(word) | choose(x, so_far).bits_as(word)).bits_as(x.type)


def _on_floats(op: str, target: Target, *operands: Value) -> Value:
    x = operands[0]
    if function := _VECTORISED[x.type.bits].get(op):
        return function(x)
    if op == "pow" and x.type.bits == 32:
        return libm.short_power(*operands)
    if op in ("sin", "cos") and x.type.bits == 32 and not target.is_gpu:
        return _sine(op, x)
    if op == "rem" and x.type.bits == 32 and not target.is_gpu:
        return _remainder(*operands)
    if op in _FROM_LIBM:
        return (_without_libm if target.is_gpu else _from_libm)(op, *operands)
    return x.function.op(op, *operands)


def _on_integers(op: str, *operands: Value) -> Value:
    x, f = operands[0], operands[0].function
    if op in ("div", "rem"):
        return _integer_division(op, *operands)
    if op in ("neg", "abs"):
        return 0 - x if op == "neg" else f.select(x < 0, 0 - x, x)
    return _integer_power(*operands) if op == "pow" else f.op(op, *operands)


def apply(op: str, target: Target, *operands: Value) -> Value:
    """Applies any primitive but a cast. The result is not yet rounded to a narrow dtype."""
    x = operands[0]
    if op == "copy":
        return x
    if op == "select":
        return x.function.select(*operands)
    if op in ("real", "imag", "complex"):
        return _complex_part(op, *operands)
    if op == "centre":
        return x.to(I16) - operands[1].to(I16)
    if op == "not":
        return ~x
    if op in ("max", "min"):
        return _extreme(op, *operands)
    if op in ("floor", "ceil", "round"):
        return _round(op, x, target)
    return _on_floats(op, target, *operands) if x.type.kind == "f" else _on_integers(op, *operands)


def rounded(value: Value, dtype: DType, target: Target) -> Value:
    """Rounds a value of the register type to one that the dtype can hold."""
    if dtype not in _HELD_AS_FLOAT32 and dtype not in NIBBLES:
        return value
    raw = to_memory(value, dtype, target)
    result = from_memory(raw, dtype, target)
    result.function.cached((result, dtype), lambda: raw)  # so that a store does not round again
    return result


def rounds(node: Node) -> bool:
    """Tells whether a node's result is rounded to a narrow float, which takes extra steps."""
    return node.dtype in _HELD_AS_FLOAT32 and is_elementwise(node) and node.op not in _NEVER_ROUND


def lower(op: str, dtype: DType, target: Target, *operands: Value) -> Value:
    """Applies any element-wise primitive, and rounds its result to `dtype`."""
    if op == "bitcast":
        return from_memory(operands[0].bits_as(memory_type(dtype)), dtype, target)
    result = _cast(operands[0], dtype) if op == "cast" else apply(op, target, *operands)
    return result if op in _NEVER_ROUND else rounded(result, dtype, target)
