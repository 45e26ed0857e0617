"""Adding the products of 16-bit pairs or 8-bit quads to 32-bit sums, exactly, on any target.

AVX2's own 8-bit product saturates its pair sums at 16 bits, so it is never used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernweave.backend.llvm_values import type_text, typed
from kernweave.kernels.loop import Type, Value
from kernweave.target import Target

if TYPE_CHECKING:
    from kernweave.backend.llvm_text import Printer

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def dot_text(printer: Printer, target: Target, element: Type, sums: Value, *words: Value) -> str:
    """`element` is the type of the first operand's numbers; the second's are signed."""
    count, lanes = 32 // element.bits, sums.type.lanes
    narrow, wide = (type_text(x.of(count * lanes)) for x in (element, sums.type))
    left, right = (
        f"{narrow} {printer.temporary(f'bitcast {typed(x)} to {narrow}')}" for x in words
    )
    vnni = not {"avxvnni", "avx512vnni"}.isdisjoint(target.features)
    if vnni and element in (Type("i", 16), Type("u", 8)):
        name = f"llvm.x86.avx512.{'vpdpwssd' if count == 2 else 'vpdpbusd'}.{32 * lanes}"
        return printer.extern(name, sums.type, typed(sums), left, right)
    if "dotprod" in target.features and element == Type("i", 8):
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return printer.extern(name, sums.type, typed(sums), left, right)
    if target.architecture == "x86_64" and count == 2:
        pairs = printer.extern(f"llvm.x86.{_PAIR_PRODUCTS[lanes]}", sums.type, left, right)
        return f"add {typed(sums)}, {printer.temporary(pairs)}"
    first = printer.temporary(f"{'s' if element.kind == 'i' else 'z'}ext {left} to {wide}")
    second = printer.temporary(f"sext {right} to {wide}")
    products = printer.temporary(f"mul {wide} {first}, {second}")
    parts = [
        printer.picked(sums.type.of(count * lanes), products, range(place, count * lanes, count))
        for place in range(count)
    ]
    total, *others = map(printer.temporary, parts)
    for other in others:
        total = printer.temporary(f"add {type_text(sums.type)} {total}, {other}")
    return f"add {typed(sums)}, {total}"
