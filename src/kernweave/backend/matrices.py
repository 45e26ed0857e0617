"""Prints the matrix instructions for AMX, for Arm's i8mm and bf16, or for the portable stand-in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

from kernweave.backend.line_writer import LineWriter
from kernweave.backend.llvm_values import type_text, typed
from kernweave.backend.matrix_stand_in import copy_square, multiply_squares
from kernweave.loopir.function import BIT, I64, POINTER, Function, Value, sum_type
from kernweave.loopir.matrices import OWN_REGISTERS, MatrixUse
from kernweave.machine.micro_kernels import MatrixKernel
from kernweave.machine.target import platform_of

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_UNASKED, _GRANTED, _REFUSED = range(3)


@cache
def _ask_linux() -> Function:
    """Builds a function that tells whether Linux grants AMX. Only its first call asks.

    A grant holds for all threads and passes to a forked child. Linux refuses if the processor lacks
    AMX, or if a thread has a signal stack that is too small for the registers.
    """
    f = Function("ask_for_amx", [], BIT)
    answer = f.emit("static_word", POINTER)
    with f.when(f.atomic("load", answer).eq(_UNASKED)):
        status = f.call("syscall", _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA, returns=I64)
        f.atomic("compare_swap", answer, _UNASKED, f.select(status.eq(0), _GRANTED, _REFUSED))
    f.give(f.atomic("load", answer).eq(_GRANTED))
    return f


def _configuration(side: int) -> bytes:
    """Returns the 64 bytes that `ldtilecfg` reads: palette 1, with every register a full square."""
    bytes_in_rows = (4 * side).to_bytes(2, "little") * OWN_REGISTERS
    rows = bytes([side] * OWN_REGISTERS)
    return b"\1".ljust(16, b"\0") + bytes_in_rows.ljust(32, b"\0") + rows.ljust(16, b"\0")


class MatrixText(ABC):
    """Returns the last line of each instruction, and appends any earlier ones to the `printer`."""

    def __init__(self, printer: LineWriter, symbol_of: Callable[[Function], str]) -> None:
        self.printer, self.symbol_of = printer, symbol_of

    def granted(self) -> str:
        return "or i1 true, true"

    def begin(self, use: MatrixUse) -> str | None:
        return None

    def end(self) -> str | None:
        return None

    @abstractmethod
    def zero(self, use: MatrixUse) -> str: ...

    @abstractmethod
    def load(self, use: MatrixUse, address: Value) -> str: ...

    @abstractmethod
    def store(self, use: MatrixUse, address: Value) -> str: ...

    @abstractmethod
    def dot(self, use: MatrixUse) -> str: ...


class _Amx(MatrixText):
    def _call(self, intrinsic: str, use: MatrixUse, address: Value | None = None) -> str:
        memory = [] if address is None else [typed(address), f"i64 {use.stride}"]
        registers = (f"i8 {number}" for number in use.registers)
        return self.printer.extern(f"llvm.{intrinsic}", None, *registers, *memory)

    def granted(self) -> str:
        if platform_of("x86_64").system != "linux":
            return "or i1 false, false"
        return self.printer.extern(self.symbol_of(_ask_linux()), BIT)

    def begin(self, use: MatrixUse) -> str:
        data = "".join(f"\\{byte:02X}" for byte in _configuration(use.kernel.side))
        self.printer.declarations[f'@tiles = private constant [64 x i8] c"{data}", align 64'] = None
        return self.printer.extern("llvm.x86.ldtilecfg", None, "ptr @tiles")

    def end(self) -> str:
        return self.printer.extern("llvm.x86.tilerelease", None)

    def zero(self, use: MatrixUse) -> str:
        return self._call("x86.tilezero", use)

    def load(self, use: MatrixUse, address: Value) -> str:
        name = "x86.tileloaddt164" if use.is_read_once else "x86.tileloadd64"
        return self._call(name, use, address)

    def store(self, use: MatrixUse, address: Value) -> str:
        return self._call("x86.tilestored64", use, address)

    def dot(self, use: MatrixUse) -> str:
        return self._call(use.kernel.intrinsic, use)


class _InVariables(MatrixText):
    """Keeps each register in a variable of the function."""

    def _variables(self, use: MatrixUse) -> list[str]:
        for number in use.registers:
            line = f"%matrix{number} = alloca <{use.kernel.side**2} x i32>, align 16"
            if line not in self.printer.variables:
                self.printer.variables.append(line)
        return [f"ptr %matrix{number}" for number in use.registers]

    def zero(self, use: MatrixUse) -> str:
        square = f"<{use.kernel.side**2} x i32>"
        return f"store {square} zeroinitializer, {self._variables(use)[0]}, align 16"


class _StandIn(_InVariables):
    def _copy(self, use: MatrixUse, address: Value, is_load: bool) -> str:
        register = (*self._variables(use), f"i64 {4 * use.kernel.side}")
        memory = (typed(address), f"i64 {use.stride}")
        arguments = register + memory if is_load else memory + register
        return self.printer.extern(self.symbol_of(copy_square(use.kernel.side)), None, *arguments)

    def load(self, use: MatrixUse, address: Value) -> str:
        return self._copy(use, address, is_load=True)

    def store(self, use: MatrixUse, address: Value) -> str:
        return self._copy(use, address, is_load=False)

    def dot(self, use: MatrixUse) -> str:
        symbol = self.symbol_of(multiply_squares(use.kernel))
        return self.printer.extern(symbol, None, *self._variables(use))


class _Neon(_InVariables):
    """A register is a vector, with one row in each half."""

    def _rows(self, use: MatrixUse, address: Value) -> list[str]:
        second = self.printer.temporary(f"getelementptr i8, {typed(address)}, i64 {use.stride}")
        return [typed(address), f"ptr {second}"]

    def load(self, use: MatrixUse, address: Value) -> str:
        line = self.printer.temporary
        if use.stride == 8:
            square = line(f"load <2 x i64>, {typed(address)}, align 4")
        else:
            square = "poison"
            for half, row in enumerate(self._rows(use, address)):
                words = line(f"load i64, {row}, align 4")
                square = line(f"insertelement <2 x i64> {square}, i64 {words}, i32 {half}")
        return f"store <2 x i64> {square}, {self._variables(use)[0]}"

    def store(self, use: MatrixUse, address: Value) -> str:
        line = self.printer.temporary
        square = line(f"load <2 x i64>, {self._variables(use)[0]}")
        halves = [line(f"extractelement <2 x i64> {square}, i32 {half}") for half in (0, 1)]
        rows = zip(halves, self._rows(use, address), strict=True)
        return "\n".join(f"store i64 {half}, {row}, align 4" for half, row in rows)

    def dot(self, use: MatrixUse) -> str:
        line, sums, variables = (
            self.printer.temporary,
            sum_type(use.kernel).of(4),
            self._variables(use),
        )
        narrow = "<16 x i8>" if use.kernel.is_integer else "<8 x bfloat>"
        operands = zip((type_text(sums), narrow, narrow), variables, strict=True)
        values = [f"{type} {line(f'load {type}, {variable}')}" for type, variable in operands]
        result = line(self.printer.extern(f"llvm.{use.kernel.intrinsic}", sums, *values))
        return f"store {type_text(sums)} {result}, {variables[0]}"


def matrix_text(
    printer: LineWriter, symbol_of: Callable[[Function], str], kernel: MatrixKernel
) -> MatrixText:
    if not kernel.runs_with(printer.target.features):
        return _StandIn(printer, symbol_of)
    return _Amx(printer, symbol_of) if printer.x86 else _Neon(printer, symbol_of)
