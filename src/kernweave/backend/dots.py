"""Prints `dot`, a step of a micro-kernel, as the target's instructions or as a portable stand-in.

Without VNNI, x86 multiplies bytes only into 16-bit sums that saturate. That instruction is used
only for weights that were checked to leave it headroom. All other integer forms are exact.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.backend.line_writer import LineWriter
from kernweave.backend.llvm_values import FLOAT_INTRINSICS, name, type_suffix, type_text, typed
from kernweave.loopir.function import I16, POINTER, Type, Value
from kernweave.machine.micro_kernels import MicroKernel
from kernweave.machine.target import host_architecture

PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
BYTE_PRODUCTS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def pinned(printer: LineWriter, type: Type, sums: str) -> str:
    """Passes a vector of sums through an empty `asm`.

    LLVM would otherwise regroup the additions, and run out of registers.
    """
    vector, register = type_text(type), "v" if printer.x86 else "w"
    return f'call {vector} asm sideeffect "", "={register},0"({vector} {sums})'


def _added(printer: LineWriter, sums: Value, products: str) -> str:
    return pinned(printer, sums.type, printer.temporary(f"add {typed(sums)}, {products}"))


def _as_assembly(printer: LineWriter, element: Type, sums: Value, operands: list[str]) -> str:
    """Multiplies and adds in one piece of inline x86 assembly.

    A register tile takes every register, and only within one `asm` does a sum stay in its own.
    """
    vector, steps = type_text(sums.type), len(operands) // 2
    first = steps + 2  # after the sum, a temporary for each step, and the sum again
    places = ["*m" if x.startswith("ptr") else "v" for x in operands]
    constraints = ["=v", *["=&v"] * steps, "0", *places]
    multiply = "vpmaddwd" if element == I16 else "vpmaddubsw"
    lines = [f"{multiply} ${first + 2 * n + 1}, ${first + 2 * n}, ${n + 1}" for n in range(steps)]
    lines += [f"vpaddw ${n + 1}, $1, $1" for n in range(1, steps)]
    if element != I16 and "*m" in places:  # There is then a register to spare, and no load.
        lines.append(f"vpmaddwd ${len(constraints)}, $1, $1")
        constraints, operands = [*constraints, "v"], [*operands, f"{vector} splat (i32 65537)"]
    elif element != I16:
        printer.declarations["@ones = private constant <32 x i16> splat (i16 1), align 64"] = None
        lines.append(f"vpmaddwd (${len(constraints)}), $1, $1")
        constraints, operands = [*constraints, "r"], [*operands, "ptr @ones"]
    code, results = "\\0A".join([*lines, "vpaddd $1, $0, $0"]), ", ".join([vector] * (steps + 1))
    arguments = ", ".join([typed(sums), *operands])
    call = f'call {{{results}}} asm sideeffect "{code}", "{",".join(constraints)}"({arguments})'
    return f"extractvalue {{{results}}} {printer.temporary(call)}, 0"


def _with_intrinsics(printer: LineWriter, element: Type, sums: Value, operands: list[str]) -> str:
    lanes = sums.type.lanes
    if element != I16:
        halves, intrinsic = I16.of(2 * lanes), f"llvm.x86.{BYTE_PRODUCTS[lanes]}"
        pairs = zip(operands[::2], operands[1::2], strict=True)
        total, *others = (printer.temporary(printer.extern(intrinsic, halves, *x)) for x in pairs)
        for other in others:
            total = printer.temporary(f"add {type_text(halves)} {total}, {other}")
        operands = [f"{type_text(halves)} {x}" for x in (total, "splat (i16 1)")]
    products = printer.extern(f"llvm.x86.{PAIR_PRODUCTS[lanes]}", sums.type, *operands)
    return _added(printer, sums, printer.temporary(products))


def _int_stand_in(printer: LineWriter, element: Type, sums: Value, left: str, right: str) -> str:
    """Widens both operands to 32 bits, multiplies them and adds each lane's products."""
    count = 32 // element.bits
    wide = sums.type.of(count * sums.type.lanes)
    extend = "sext" if element.kind == "i" else "zext"
    first = printer.temporary(f"{extend} {left} to {type_text(wide)}")
    second = printer.temporary(f"sext {right} to {type_text(wide)}")
    products = printer.temporary(f"mul {type_text(wide)} {first}, {second}")
    parts = (printer.picked(wide, products, range(n, wide.lanes, count)) for n in range(count))
    total, *others = map(printer.temporary, parts)
    for other in others:
        total = printer.temporary(f"add {type_text(sums.type)} {total}, {other}")
    return _added(printer, sums, total)


def _bfloat16_stand_in(printer: LineWriter, sums: Value, words: Sequence[Value]) -> str:
    """Widens the upper halves of the words to float32 and multiplies them, then the lower ones."""
    vector, total = type_text(sums.type), typed(sums)
    fma = f"llvm.{FLOAT_INTRINSICS['fma']}.{type_suffix(sums.type)}"

    def widened(word: Value, opcode: str, operand: int) -> str:
        bits = printer.temporary(f"{opcode} {typed(word)}, splat (i32 {operand})")
        return f"{vector} {printer.temporary(f'bitcast {type_text(word.type)} {bits} to {vector}')}"

    upper = printer.extern(fma, sums.type, *(widened(x, "and", -1 << 16) for x in words), total)
    total = f"{vector} {printer.temporary(upper)}"
    return printer.extern(fma, sums.type, *(widened(x, "shl", 16) for x in words), total)


def dot_text(printer: LineWriter, kernel: MicroKernel, sums: Value, words: Sequence[Value]) -> str:
    features, lanes = printer.target.features, sums.type.lanes
    is_native = kernel.runs_with(features)
    # LLVM can parse assembly for no architecture but the host's.
    can_use_assembly = "avx2" in features and host_architecture() == "x86_64"
    uses_assembly = can_use_assembly and is_native and not kernel.intrinsic
    if not (kernel.is_integer or is_native):
        return _bfloat16_stand_in(printer, sums, words)
    element = Type(kernel.left.kind, 32 // kernel.dot)
    narrow = f"<{kernel.dot * lanes} x {type_text(element) if kernel.is_integer else 'bfloat'}>"

    def operand(x: Value) -> str:
        if x.type != POINTER:
            return f"{narrow} {printer.temporary(f'bitcast {typed(x)} to {narrow}')}"
        if uses_assembly:
            return f"ptr elementtype({narrow}) {name(x)}"
        return f"{narrow} {printer.temporary(f'load {narrow}, {typed(x)}, align 4')}"

    operands = list(map(operand, words))
    if is_native and kernel.intrinsic:
        intrinsic = f"llvm.{kernel.intrinsic.format(bits=32 * lanes)}"
        return printer.extern(intrinsic, sums.type, typed(sums), *operands)
    if not (is_native and printer.x86):  # LLVM finds Arm's widening multiplications by itself
        return _int_stand_in(printer, element, sums, *operands)
    return (_as_assembly if uses_assembly else _with_intrinsics)(printer, element, sums, operands)
