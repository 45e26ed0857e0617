"""The micro-kernels: a record for each instruction with which a product can multiply and add.

One step of a micro-kernel takes a 32-bit word of the left operand and a vector of words of the
right one. It multiplies the numbers in the left word by those in each right word, and adds the
products to that lane's 32-bit sum. The micro-kernel of a matrix engine takes a square of words of
each operand instead, and adds their product to a square of sums.

Every micro-kernel runs on every target. Where the instruction is missing, the back end prints a
portable stand-in, so that any machine can test the packing and the loops around it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

_F32, _BF16 = np.dtype("float32"), np.dtype(ml_dtypes.bfloat16)
_U8, _I8, _I16 = np.dtype("uint8"), np.dtype("int8"), np.dtype("int16")
_VNNI = ("avxvnni", "avx512vnni")
# Of the nine products of two split numbers, these matter to a float32. Part 0 is the highest. Each
# pair shares a part with the next, which saves loads, and the largest product comes last.
_PAIRS_OF_PARTS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0))


@dataclass(frozen=True)
class MicroKernel:
    name: str
    left: np.dtype[Any]
    right: np.dtype[Any]  # as registers hold it; weights may be stored narrower
    features: tuple[str, ...]  # a processor needs any one of these
    intrinsic: str = ""  # LLVM's name for the instruction, with {bits} for the vector's width
    is_fused: bool = True  # if not, its products need a register before they are added
    # Whether it adds products in 16 bits first, and so is exact only for small weights.
    needs_headroom: bool = False
    latency: int = 4  # in cycles

    @property
    def word_bytes(self) -> int:
        return max(self.left.itemsize, 4)

    @property
    def dot(self) -> int:
        """The numbers in a word, and so the multiply-adds that one lane does in a step."""
        return self.word_bytes // self.left.itemsize

    @property
    def is_integer(self) -> bool:
        return self.left.kind in "iu"

    def runs_with(self, features: Collection[str]) -> bool:
        return any(feature in features for feature in self.features)


@dataclass(frozen=True, kw_only=True)
class MatrixKernel(MicroKernel):
    """An instruction of a matrix engine.

    It never stands alone. Products that are too small for it, or that it must not compute, go to
    the target's vector micro-kernel for the same types, which reads the same stored weights.
    """

    side: int  # rows in a register, and words in each row
    grid: tuple[int, int]  # registers of sums in a full tile, down and across
    speed: float  # of a large product, as a multiple of that of float32 vectors
    repaying_rows: int  # that repay the packing, for each pair of parts
    parts: int = 1  # bfloat16 numbers into which a float32 operand is split
    right_by_columns: bool = False  # whether a row of the right register is a column of the matrix
    # Whether its registers are a file of their own, which the system has to grant to the process
    # and each thread has to configure.
    has_own_registers: bool = False

    @property
    def chunk(self) -> int:
        """The steps of the vector micro-kernel that one instruction covers."""
        return self.side * (2 if self.parts > 1 else 1)

    @property
    def rows(self) -> int:
        return self.side * self.grid[0]

    @property
    def columns(self) -> int:
        return self.side * self.grid[1]

    def pairs(self, right_parts: int) -> list[tuple[int, int]]:
        """Returns the parts of the left and the right operand to multiply, in order."""
        return [(a, b) for a, b in _PAIRS_OF_PARTS if a < self.parts and b < right_parts]

    def fewest_rows(self, right_parts: int = 3) -> int:
        """Returns the rows from which it beats the vectors."""
        return self.repaying_rows * len(self.pairs(min(right_parts, self.parts)))

    def suits(self, steps: int, columns: int) -> bool:
        """Tells whether a right operand is large enough. A split cannot afford much padding."""
        least = 2 if self.parts > 1 else 1
        return steps >= least * self.chunk and columns >= least * self.columns


FMA = MicroKernel("fma", _F32, _F32, ("sse2", "neon"))

# Among those with the same operands, the fastest comes first.
MICRO_KERNELS = (
    FMA,
    MicroKernel(
        "vdpbf16ps", _BF16, _BF16, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.{bits}", latency=6
    ),
    MicroKernel("bfdot", _BF16, _BF16, ("bf16",), "aarch64.neon.bfdot.v4f32.v8bf16"),
    MicroKernel("vpdpwssd", _I16, _I16, _VNNI, "x86.avx512.vpdpwssd.{bits}"),
    MicroKernel("pmaddwd", _I16, _I16, ("sse2",), is_fused=False),
    MicroKernel("smlal", _I16, _I16, ("neon",), is_fused=False),
    MicroKernel("vpdpbusd", _U8, _I8, _VNNI, "x86.avx512.vpdpbusd.{bits}"),
    MicroKernel("sdot", _I8, _I8, ("dotprod",), "aarch64.neon.sdot.v4i32.v16i8"),
    MicroKernel("pmaddubsw", _U8, _I8, ("ssse3",), is_fused=False, needs_headroom=True),
)

# These take one number of 32 or 64 bits at a time, and their sums have its type. They need no
# particular instruction, and no pass converts numbers for them.
WIDE_KERNELS = tuple(
    MicroKernel(f"wide {dtype}", dtype, dtype, FMA.features)
    for dtype in map(np.dtype, ("float64", "int32", "uint32", "int64", "uint64"))
)

_amx = partial(MatrixKernel, side=16, grid=(2, 2), repaying_rows=4, has_own_registers=True)
_mmla = partial(MatrixKernel, side=2, grid=(3, 8), repaying_rows=12, right_by_columns=True)

# AMX's speeds are those of a prototype in C on an Emerald Rapids. Arm's are three quarters of the
# instructions' peaks, and have not been measured.
MATRIX_KERNELS = (
    _amx("split", _F32, _F32, ("amx-bf16",), "x86.tdpbf16ps", speed=1.8, parts=3, repaying_rows=8),
    _amx("tdpbf16ps", _BF16, _BF16, ("amx-bf16",), "x86.tdpbf16ps", speed=6.3),
    _amx("tdpbusd", _U8, _I8, ("amx-int8",), "x86.tdpbusd", speed=11),
    _mmla("bfmmla", _BF16, _BF16, ("bf16",), "aarch64.neon.bfmmla", speed=3),
    _mmla("smmla", _I8, _I8, ("i8mm",), "aarch64.neon.smmla.v4i32.v16i8", speed=6),
)
