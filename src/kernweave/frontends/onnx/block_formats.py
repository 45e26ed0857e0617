"""DequantizePacked, which decodes weights that are stored in GGUF's blocks of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT32, UINT8
from kernweave.ir.graph import FLOAT16, FLOAT32, Node
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    """Packed blocks, as a row of bytes for each. The methods read a field at a byte offset."""

    b: Builder
    rows: Node

    def bytes(self, offset: int, count: int) -> Term:
        return Term(self.b, self.b.narrow(self.rows, 1, offset, count))

    def half(self, offset: int) -> Term:
        low, high = (self.bytes(offset + n, 1).to(np.dtype("uint16")) for n in (0, 1))
        return Term(self.b, self.b.bitcast((low + high * 256).node, FLOAT16)).to(FLOAT32)

    def codes(self, offset: int, count: int, bits: int, run: int) -> Term:
        """Unpacks `count` bytes into codes of `bits` bits.

        Each run of `run` bytes gives the lowest bits of all its bytes, then their next bits, and so
        on.
        """
        b, blocks = self.b, self.rows.shape[0]
        runs = Term(b, b.reshape(self.bytes(offset, count).node, (blocks, count // run, 1, run)))
        codes = (runs >> b.constant([[n] for n in range(0, 8, bits)], UINT8)) & 2**bits - 1
        return Term(b, b.reshape(codes.node, (blocks, count * 8 // bits)))

    def nibbles(self, offset: int) -> Term:
        return self.codes(offset, 16, 4, 16).to(FLOAT32)

    def five_bits(self, offset: int) -> Term:
        return self.codes(offset, 4, 1, 1).to(FLOAT32) * 16 + self.nibbles(offset + 4)

    def looked_up(self, offset: int, table: tuple[int, ...]) -> Term:
        places = self.codes(offset, 16, 4, 16).to(INT32).node
        return Term(self.b, self.b.emit("gather", self.b.constant(table, FLOAT32), places, axis=0))


def _mxfp4(x: _Blocks) -> Term:
    halved_powers = x.b.constant(2.0 ** np.arange(-128, 128), FLOAT32)
    scale = x.b.emit("gather", halved_powers, x.bytes(0, 1).to(INT32).node, axis=0)
    return x.looked_up(1, _DOUBLED_FLOAT4) * scale


def _q2_k(x: _Blocks) -> Term:
    b = x.b
    by_element = b.constant(np.arange(256) // 16)
    scales_and_minima = Term(b, b.emit("gather", x.bytes(0, 16).node, by_element, axis=1))
    scale, least = (
        x.half(80) * (scales_and_minima & 15).to(FLOAT32),
        x.half(82) * (scales_and_minima >> 4).to(FLOAT32),
    )
    return scale * x.codes(16, 64, 2, 32).to(FLOAT32) - least


# For each format: the elements in a block, the bytes in a block, and how to decode one.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Term]]] = {
    "gguf:q4_0": (32, 18, lambda x: (x.nibbles(2) - 8) * x.half(0)),
    "gguf:q4_1": (32, 20, lambda x: x.nibbles(4) * x.half(0) + x.half(2)),
    "gguf:q5_0": (32, 22, lambda x: (x.five_bits(2) - 16) * x.half(0)),
    "gguf:q5_1": (32, 24, lambda x: x.five_bits(4) * x.half(0) + x.half(2)),
    "gguf:q8_0": (32, 34, lambda x: x.bytes(2, 32).to(INT8).to(FLOAT32) * x.half(0)),
    "gguf:iq4_nl": (32, 18, lambda x: x.looked_up(2, _NONLINEAR) * x.half(0)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
}


def _dequantize_packed(s: Site) -> Node:
    b, name, shape = s.b, s.attr("format"), s.attr("shape")
    if name not in _FORMATS:
        raise UnsupportedError(f"the format {name!r}")
    elements, size, decode = _FORMATS[name]
    check(s[0].dtype == UINT8, f"packed numbers are uint8, not {s[0].dtype}")
    check(min(shape) >= 0 == shape[-1] % elements, f"{shape} is not in blocks of {elements}")
    values = decode(_Blocks(b, b.reshape(s[0], (math.prod(shape) // elements, size))))
    return b.reshape(values.to(dtype_of(s.attr("output_dtype", 1))).node, shape)


CONVERTERS: dict[str, Converter] = {"DequantizePacked": _dequantize_packed}
