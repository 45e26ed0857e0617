"""Prints the loop IR's types, constants and arithmetic as LLVM assembly."""

from __future__ import annotations

import math
import struct
from functools import cache, lru_cache

import numpy as np

from kernweave.loopir.function import COMPARISONS, Type, Value

_FLOATS = {16: "half", 32: "float", 64: "double"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
FLOAT_INTRINSICS = {
    "fma": "fmuladd",
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("sqrt", "floor", "ceil", "copysign")},
}


@cache
def type_text(type: Type | None) -> str:
    if type is None:
        return "void"
    scalar = (
        "ptr" if type.kind == "p" else _FLOATS[type.bits] if type.kind == "f" else f"i{type.bits}"
    )
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


@cache
def type_suffix(type: Type) -> str:
    """Returns a type as the names of overloaded intrinsics spell it, such as `v8f32`."""
    scalar = "p0" if type.kind == "p" else f"{'f' if type.kind == 'f' else 'i'}{type.bits}"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


@lru_cache(maxsize=1 << 12)
def _float_literal(number: float, is_negative: bool, bits: int) -> str:
    """`is_negative` keeps the two zeros apart, which are equal as keys."""
    with np.errstate(over="ignore"):
        exact = float(np.dtype(f"f{bits // 8}").type(number))
    return "0x" + struct.pack(">d", exact).hex()


def _literal(number: float, type: Type) -> str:
    if type.kind == "f":
        return _float_literal(number, math.copysign(1, number) < 0, type.bits)
    if type.kind == "p":
        return "null"
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def name(value: Value) -> str:
    """Returns a value as an LLVM operand: a register's name, or a constant's literal."""
    if value.constant is None:
        return f"%v{value.number}"
    if value.type.lanes == 1:
        return _literal(value.constant, value.type)
    scalar = value.type.of(1)
    if isinstance(value.constant, tuple):
        return (
            f"<{', '.join(f'{type_text(scalar)} {_literal(x, scalar)}' for x in value.constant)}>"
        )
    return f"splat ({type_text(scalar)} {_literal(value.constant, scalar)})"


def typed(value: Value) -> str:
    if value.constant is None:
        return f"{type_text(value.type)} %v{value.number}"
    return f"{type_text(value.type)} {name(value)}"


@cache
def opcode(op: str, type: Type) -> str:
    """Returns LLVM's instruction for an arithmetic operation or a comparison on this type.

    No fast-math flag is ever set, so only an explicit `fma` may skip a rounding.
    """
    if type.kind == "f":
        return f"fcmp {_FLOAT_TESTS[op]}" if op in COMPARISONS else f"f{op}"
    sign = "s" if type.kind == "i" else "u"
    if op in COMPARISONS:
        return f"icmp {op if op in ('eq', 'ne') else sign + op}"
    if op == "shr":
        return "ashr" if type.kind == "i" else "lshr"
    return sign + op if op in ("div", "rem") else op


def conversion(source: Type, result: Type) -> str:
    """Returns LLVM's instruction that converts a number from one type to another."""
    if "p" in (source.kind, result.kind):
        return "ptrtoint" if source.kind == "p" else "inttoptr"
    if source.kind == "f":
        if result.kind == "f":
            return "fpext" if result.bits > source.bits else "fptrunc"
        return "fptosi" if result.kind == "i" else "fptoui"
    if result.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if result.bits <= source.bits:
        return "trunc" if result.bits < source.bits else "bitcast"
    return "sext" if source.kind == "i" else "zext"
