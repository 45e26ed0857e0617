"""The loop IR's instructions for a matrix engine, whose registers each hold a square of words.

Registers go by number, as in AMX, and keep their content only within one function.
"""

from __future__ import annotations

from typing import NamedTuple

from kernweave.loopir.function import BIT, Function, Value
from kernweave.machine.micro_kernels import MatrixKernel

OWN_REGISTERS = 8  # of an engine that has a file of its own


class MatrixUse(NamedTuple):
    """The detail of a matrix instruction."""

    kernel: MatrixKernel
    registers: tuple[int, ...] = ()
    stride: int = 0  # bytes between the rows in memory
    is_read_once: bool = False  # a hint that a load should not displace much from the L1 cache


class Matrices:
    """Adds one micro-kernel's matrix instructions to a function."""

    def __init__(self, f: Function, kernel: MatrixKernel) -> None:
        self._f, self._kernel = f, kernel

    def are_granted(self) -> Value:
        """Returns whether the system lets this process use the engine. No other call may if not."""
        return self._f.emit("matrix_granted", BIT, detail=MatrixUse(self._kernel))

    def begin(self) -> None:
        """Prepares this thread's registers. Other code may have left them in any state."""
        self._f.effect("matrix_begin", detail=MatrixUse(self._kernel))

    def end(self) -> None:
        """Gives the registers up, so that the system need not save them on a switch of threads."""
        self._f.effect("matrix_end", detail=MatrixUse(self._kernel))

    def zero(self, register: int) -> None:
        self._f.effect("matrix_zero", detail=MatrixUse(self._kernel, (register,)))

    def load(self, register: int, address: Value, stride: int, is_read_once: bool = False) -> None:
        use = MatrixUse(self._kernel, (register,), stride, is_read_once)
        self._f.effect("matrix_load", address, detail=use)

    def store(self, register: int, address: Value, stride: int) -> None:
        self._f.effect("matrix_store", address, detail=MatrixUse(self._kernel, (register,), stride))

    def dot(self, sums: int, left: int, right: int) -> None:
        """Adds the product of two registers to a third."""
        self._f.effect("matrix_dot", detail=MatrixUse(self._kernel, (sums, left, right)))
