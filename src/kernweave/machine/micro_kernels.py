"""The micro-kernels: a record for each instruction with which a product can multiply and add.

One step of a micro-kernel takes a 32-bit word of the left operand and a vector of words of the
right one. It multiplies the numbers in the left word by those in each right word, and adds the
products to that lane's 32-bit sum.

Every micro-kernel runs on every target. Where the instruction is missing, the back end prints a
portable stand-in, so that any machine can test the packing and the loops around it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

_F32, _BF16 = np.dtype("float32"), np.dtype(ml_dtypes.bfloat16)
_U8, _I8, _I16 = np.dtype("uint8"), np.dtype("int8"), np.dtype("int16")
_VNNI = ("avxvnni", "avx512vnni")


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
    def dot(self) -> int:
        """The numbers in a word, and so the multiply-adds that one lane does in a step."""
        return 4 // self.left.itemsize

    @property
    def is_integer(self) -> bool:
        return self.left.kind in "iu"

    def runs_with(self, features: Collection[str]) -> bool:
        return any(feature in features for feature in self.features)


FMA = MicroKernel("fma", _F32, _F32, ("sse2", "neon"))

# Among those with the same operands, the fastest comes first.
MICRO_KERNELS = (
    FMA,
    MicroKernel(
        "vdpbf16ps", _BF16, _BF16, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.{bits}", latency=6
    ),
    MicroKernel("vpdpwssd", _I16, _I16, _VNNI, "x86.avx512.vpdpwssd.{bits}"),
    MicroKernel("pmaddwd", _I16, _I16, ("sse2",), is_fused=False),
    MicroKernel("smlal", _I16, _I16, ("neon",), is_fused=False),
    MicroKernel("vpdpbusd", _U8, _I8, _VNNI, "x86.avx512.vpdpbusd.{bits}"),
    MicroKernel("sdot", _I8, _I8, ("dotprod",), "aarch64.neon.sdot.v4i32.v16i8"),
    MicroKernel("pmaddubsw", _U8, _I8, ("ssse3",), is_fused=False, needs_headroom=True),
)
