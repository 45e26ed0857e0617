"""Conversions between element types."""

from __future__ import annotations

import onnx

from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT32, NARROW_FLOATS, POWER_OF_TWO, UINT8, bits_of
from kernweave.ir.formats.quantised import saturated
from kernweave.ir.graph import BOOL, FLOAT32, FLOAT64, INT64, Node
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check

# What is added to a float64's bits, so that its exponent is the rounded one.
_CARRIES = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}


def _power_of_two(b: Builder, x: Node, mode: str, saturates: bool) -> Node:
    """Casts to FLOAT8E8M0, which holds only an exponent. The code 255 is NaN."""
    check(mode in _CARRIES, f"{mode!r} is not a way to round")
    size = abs(Term(b, x).to(FLOAT64))
    inside = size.apply("max", 2.0**-127).apply("min", 2.0**127)
    exponent = (Term(b, b.bitcast(inside.node, INT64)) + _CARRIES[mode]) >> 52
    code = size.eq(size if saturates else inside).select(exponent.to(INT32) - (1023 - 127), 255)
    return b.bitcast(code.to(UINT8).node, POWER_OF_TWO)


def _cast(s: Site) -> Node:
    b, x, saturates, mode = s.b, s[0], s.attr("saturate", 1), s.attr("round_mode", "up")
    if s.optional(1):
        dtype = s[1].dtype
    else:
        dtype = dtype_of(
            s.attr("to") if s.opset >= 6 else onnx.TensorProto.DataType.Value(s.attr("to"))
        )
    if dtype == POWER_OF_TWO != x.dtype:
        return _power_of_two(b, x, mode, saturates)
    if saturates and dtype in NARROW_FLOATS and dtype.itemsize == 1:
        return saturated(b, x if x.dtype == FLOAT64 else b.cast(x, FLOAT32), dtype)
    return b.cast(x, dtype)


def _bit_cast(s: Site) -> Node:
    b, x, dtype = s.b, s[0], dtype_of(s.attr("to"))
    check(bits_of(x.dtype) == bits_of(dtype), f"{x.dtype} and {dtype} differ in width")
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW_FLOATS or x.dtype.isbuiltin != 1:
        raise UnsupportedError(f"{x.dtype} data")  # kernels hold its value, not its bits
    x = b.cast(x, UINT8) if x.dtype == BOOL else x
    return b.cast(x, BOOL) if dtype == BOOL else b.bitcast(x, dtype)


CONVERTERS: dict[str, Converter] = {"Cast": _cast, "CastLike": _cast, "BitCast": _bit_cast}
