"""The standard's operators for quantised models."""

from __future__ import annotations

from kernweave.contract.symbolic import ceil_div
from kernweave.frontends.onnx.products import convolve
from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT32, NARROW_FLOATS, POWER_OF_TWO, SIGNED, UINT8
from kernweave.ir.formats.quantised import dequantise, quantise, repeated
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.lowerings.integers import centred, dynamically_quantised, nonzero
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.products import matmul
from kernweave.lowerings.shapes import axis_in
from kernweave.lowerings.windows import per_channel
from kernweave.support.errors import check


def _broadcastable(s: Site, parameter: Node) -> Node:
    """Shapes a scale or zero point so that it broadcasts against input 0.

    The parameter is per tensor, per axis or per block.
    """
    b, x, axis, block = s.b, s[0], s.attr("axis", 1), s.attr("block_size", 0)
    if parameter.size == 1 and not block:
        return b.reshape(parameter, ())
    axis = axis_in(axis, x.rank)
    reason = f"{list(parameter.shape)} does not fit axis {axis} of {list(x.shape)}"
    check(block >= 0 and parameter.rank == (x.rank if block else 1), reason)
    if not block:
        b.require(parameter.shape[0], "==", x.shape[axis], reason)
        return b.reshape(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis)))
    b.require(parameter.shape[axis], "==", ceil_div(x.shape[axis], block), reason)
    return b.broadcast(repeated(b, parameter, axis, block, x.shape[axis]), x.shape)


def _named_dtype(s: Site, attribute: str, default: DType) -> DType:
    return dtype_of(code) if (code := s.attr(attribute, 0)) else default


def _quantize(s: Site) -> Node:
    b, given = s.b, s.optional(2)
    dtype = _named_dtype(s, "output_dtype", given.dtype if given else UINT8)
    check(not given or given.dtype == dtype, f"the zero point is not {dtype}")
    working, saturates = _named_dtype(s, "precision", s[1].dtype), s.attr("saturate", 1)
    working = FLOAT32 if working == POWER_OF_TWO else working
    x, scale = (b.cast(b.cast(v, working), FLOAT32) for v in (s[0], _broadcastable(s, s[1])))
    if working != FLOAT32:
        x, scale = (
            b.cast(b.cast(b.apply("div", x, scale), working), FLOAT32),
            b.constant(1, FLOAT32),
        )
    zero = (zero := nonzero(given)) and _broadcastable(s, zero)
    if dtype in NARROW_FLOATS and not saturates:
        steps = b.apply("div", x, scale)
        return b.cast(b.apply("add", steps, b.cast(zero, FLOAT32)) if zero else steps, dtype)
    return quantise(b, x, scale, zero, dtype)


def _dequantize(s: Site) -> Node:
    b, zero = s.b, nonzero(s.optional(2))
    check(not zero or zero.dtype == s[0].dtype, f"the zero point is not {s[0].dtype}")
    scale = b.cast(s[1], FLOAT32) if s[1].dtype == POWER_OF_TWO else widened(b, s[1])
    codes = b.kept_as_stored(s[0]) if s[0].dtype in (INT8, UINT8) else s[0]
    values = dequantise(b, codes, _broadcastable(s, scale), zero and _broadcastable(s, zero))
    return rounded_to(b, values, _named_dtype(s, "output_dtype", s[1].dtype))


def _dynamic_quantize(s: Site) -> list[Node]:
    codes, scale, zero = dynamically_quantised(s.b, s[0])
    assert zero is not None
    return [codes, scale, zero]


def along_axis(b: Builder, parameter: Node | None, trailing: int) -> Node | None:
    """Shapes a scale or zero point: one value as a scalar, a vector with `trailing` axes of 1."""
    if parameter is None or (parameter.rank > 1 and parameter.size != 1):
        return parameter
    return b.reshape(parameter, () if parameter.size == 1 else (parameter.size, *[1] * trailing))


def _matmul_sums(s: Site, a: Node, a_zero: Node | None, w: Node, w_zero: Node | None) -> Node:
    b = s.b
    left, right = centred(b, a, along_axis(b, a_zero, 1)), centred(b, w, along_axis(b, w_zero, 0))
    return matmul(b, left, right, widening=True)


def _conv_sums(s: Site, x: Node, x_zero: Node | None, w: Node, w_zero: Node | None) -> Node:
    b = s.b
    check(not x_zero or x_zero.size == 1, "the data can have only one zero point")
    filters = centred(b, w, along_axis(b, w_zero, w.rank - 1))
    return convolve(s, centred(b, x, along_axis(b, x_zero, 0)), filters)


def _scale(s: Site, position: int, trailing: int) -> Node:
    return along_axis(s.b, s.b.cast(s[position], FLOAT32), trailing) or s[position]


def _requantised(s: Site, sums: Node, left: int, right: int) -> Node:
    """Quantises a product's sums to the output's type.

    The scales of the two operands and the result are inputs 1, 4 and 6. `right` is the number of
    trailing axes that `along_axis` gives the second, and `left` the number for the other two.
    """
    b = s.b
    factor = b.apply("mul", _scale(s, 1, left), _scale(s, 4, right))
    steps = b.apply("mul", b.cast(sums, FLOAT32), b.apply("div", factor, _scale(s, 6, left)))
    return quantise(b, steps, b.constant(1, FLOAT32), along_axis(b, s[7], left), s[7].dtype)


def _qlinear_matmul(s: Site) -> Node:
    b = s.b
    if s[0].dtype in SIGNED and s[3].dtype in SIGNED:
        return _requantised(s, _matmul_sums(s, s[0], s[2], s[3], s[5]), 1, 0)
    one = b.constant(1, FLOAT32)
    left = dequantise(b, s[0], one, nonzero(along_axis(b, s[2], 1)))
    right = dequantise(b, s[3], one, nonzero(along_axis(b, s[5], 0)))
    return _requantised(s, matmul(b, left, right), 1, 0)


def qlinear_conv(s: Site) -> Node:
    sums = _conv_sums(s, s[0], s[2], s[3], s[5])
    check(s[1].size == s[6].size == 1, "the data and the result can have only one scale each")
    if s.optional(8):
        check(s[8].dtype == INT32, f"the bias must be int32, not {s[8].dtype}")
        sums = s.b.apply("add", sums, per_channel(s.b, s[8], sums))
    return _requantised(s, sums, 0, sums.rank - 2)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": lambda s: _matmul_sums(s, s[0], s.optional(2), s[1], s.optional(3)),
    "ConvInteger": lambda s: _conv_sums(s, s[0], s.optional(2), s[1], s.optional(3)),
    "QLinearMatMul": _qlinear_matmul,
    "QLinearConv": qlinear_conv,
    # ONNX Runtime's quantiser writes these for types that a model's opset lacks.
    "com.microsoft.QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
}
