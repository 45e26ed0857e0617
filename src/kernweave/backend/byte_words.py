"""Prints the instructions that treat each 32-bit lane as four bytes, or as two 16-bit halves."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.backend.dots import BYTE_PRODUCTS, PAIR_PRODUCTS
from kernweave.backend.line_writer import LineWriter
from kernweave.backend.llvm_values import type_text, typed
from kernweave.loopir.function import I16, U8, Type, Value

_SHUFFLES = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}


def _as(printer: LineWriter, x: Value, element: Type) -> str:
    """Returns a vector of words as an argument with narrower lanes."""
    narrow = type_text(element.of(x.type.lanes * 32 // element.bits))
    return f"{narrow} {printer.temporary(f'bitcast {typed(x)} to {narrow}')}"


def dot_halves_text(printer: LineWriter, unsigned: Value, signed: Value) -> str:
    lanes = unsigned.type.lanes
    halves, operands = I16.of(2 * lanes), [_as(printer, x, U8) for x in (unsigned, signed)]
    sums = printer.temporary(printer.extern(f"llvm.x86.{BYTE_PRODUCTS[lanes]}", halves, *operands))
    return f"bitcast {type_text(halves)} {sums} to {type_text(unsigned.type)}"


def add_halves_text(printer: LineWriter, x: Value) -> str:
    ones = f"{type_text(I16.of(2 * x.type.lanes))} splat (i16 1)"
    intrinsic = f"llvm.x86.{PAIR_PRODUCTS[x.type.lanes]}"
    return printer.extern(intrinsic, x.type, _as(printer, x, I16), ones)


def look_up_text(printer: LineWriter, table: Sequence[int], x: Value) -> str:
    lanes, codes = x.type.lanes, _as(printer, x, U8)
    vector = type_text(result := U8.of(4 * lanes))
    entries = f"{vector} <{', '.join(f'i8 {entry}' for entry in [*table] * (lanes // 4))}>"
    if "ssse3" in printer.target.features:
        found = printer.extern(f"llvm.x86.{_SHUFFLES[lanes]}", result, entries, codes)
    elif not printer.x86:
        found = printer.extern("llvm.aarch64.neon.tbl1.v16i8", result, entries, codes)
    else:
        found = f"and {codes}, zeroinitializer"
        for code, entry in enumerate(table):
            others = printer.temporary(found)
            is_code = printer.temporary(f"icmp eq {codes}, splat (i8 {code})")
            choices = f"{vector} splat (i8 {entry}), {vector} {others}"
            found = f"select <{result.lanes} x i1> {is_code}, {choices}"
    return f"bitcast {vector} {printer.temporary(found)} to {type_text(x.type)}"
