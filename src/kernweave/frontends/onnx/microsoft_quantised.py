"""ONNX Runtime's operators on 8-bit tensors, which its quantisers and its optimiser write.

Products multiply and add integers. Any other operator widens its codes in registers, and rounds its
result to codes again, so only bytes go through memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernweave.contract.symbolic import product
from kernweave.frontends.onnx.quantisation import along_axis, qlinear_conv
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.frontends.onnx.steps import step
from kernweave.ir.dtypes import INT8, INT32, UINT8
from kernweave.ir.formats.quantised import dequantise, quantise, saturated
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.integers import (
    Quantised,
    centred,
    dynamically_quantised,
    integer_sums,
    nonzero,
    scaled_product,
)
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.shapes import axis_in
from kernweave.lowerings.windows import channels_first, channels_last
from kernweave.support.errors import check


def operand(s: Site, codes: int, scale: int, zero: int, trailing: int = 0) -> Quantised:
    """Returns the tensor whose parts are these inputs. See `along_axis` for `trailing`."""
    given = s.optional(zero)
    check(s[codes].dtype in (INT8, UINT8), f"input {codes} must hold bytes, not {s[codes].dtype}")
    check(not given or given.dtype == s[codes].dtype, f"input {zero} is not {s[codes].dtype}")
    factor = along_axis(s.b, widened(s.b, s[scale]), trailing) or s[scale]
    return Quantised(s[codes], factor, nonzero(along_axis(s.b, given, trailing)))


def _coding(s: Site, position: int) -> tuple[Node, Node | None]:
    """Returns a whole tensor's scale, which is this input, and its zero point, which follows."""
    zero = nonzero(s.optional(position + 1))
    return s.b.reshape(s[position], ()), zero and s.b.reshape(zero, ())


def _values(s: Site, position: int) -> Node:
    check(s[position].dtype in (INT8, UINT8), f"input {position} must hold bytes")
    return dequantise(s.b, s[position], *_coding(s, position + 1))


def _codes(s: Site, y: Node, position: int, like: Node) -> Node:
    return quantise(s.b, y, *_coding(s, position), like.dtype)


def _rounded(s: Site, steps: Node, zero: Node | None, like: Node) -> Node:
    return quantise(s.b, steps, s.b.constant(1, FLOAT32), zero, like.dtype)


def _rounded_with_zero(s: Site, y: Node, position: int) -> Node:
    """Adds the zero point before it rounds, as some kernels do. That decides where ties go."""
    b, (scale, zero) = s.b, _coding(s, position)
    steps = b.apply("div", y, scale)
    steps = b.apply("add", steps, b.cast(zero, FLOAT32)) if zero else steps
    return saturated(b, b.apply("round", steps), s[0].dtype)


def _unary(op: str, s: Site) -> Node:
    return _codes(s, step(s, op, _values(s, 0)), 3, s[0])


def _binary(op: str, s: Site) -> Node:
    return _rounded_with_zero(s, step(s, op, _values(s, 0), _values(s, 3)), 6)


def _softmax(s: Site) -> Node:
    b, (scale, zero) = s.b, _coding(s, 3)
    how = {"opset": s.attr("opset"), "attributes": {"axis": s.attr("axis", -1)}}
    levels = b.apply("floor", b.apply("div", 1, scale))  # as ONNX Runtime has it
    return _rounded(s, b.apply("mul", step(s, "Softmax", _values(s, 0), **how), levels), zero, s[0])


def _recoded(s: Site, position: int, wanted: int) -> Node:
    """Returns an input with the scale and the zero point that start at input `wanted`."""
    if _coding(s, position + 1) == _coding(s, wanted):
        return s[position]
    return _codes(s, _values(s, position), wanted, s[position])


def _concat(s: Site) -> Node:
    check(len(s.inputs) % 3 == 2, "each tensor needs a scale and a zero point")
    parts = [_recoded(s, position, 0) for position in range(2, len(s.inputs), 3)]
    return s.b.concat(parts, axis_in(s.attr("axis"), s[2].rank))


def _average_pool(s: Site) -> Node:
    return _rounded_with_zero(s, step(s, "AveragePool", _values(s, 0)), 3)


def _global_average_pool(s: Site) -> Node:
    b, x, (scale, zero), (result_scale, result_zero) = s.b, s[0], _coding(s, 1), _coding(s, 3)
    sums = b.reduce("sum", b.cast(centred(b, x, zero), INT32), range(2, x.rank))
    divisor = b.apply("mul", result_scale, b.cast(b.sizes(product(x.shape[2:])), FLOAT32))
    steps = b.apply("mul", b.cast(sums, FLOAT32), b.apply("div", scale, divisor))
    return _rounded(s, steps, result_zero, x)


def _in_either_layout(convert: Callable[[Site], Node], s: Site) -> Node:
    if not s.attr("channels_last", 0):
        return convert(s)
    s.inputs[0] = channels_first(s.b, s[0])
    return channels_last(s.b, convert(s))


def _gemm(s: Site) -> Node:
    b, left, right = s.b, operand(s, 0, 1, 2), operand(s, 3, 4, 5)
    check(s[0].rank == s[3].rank == 2, f"it multiplies matrices, not {s[0]} and {s[3]}")
    check(s[1].size == 1, "the left operand can have only one scale")
    left, right = (
        x._replace(codes=b.swap_last(x.codes)) if s.attr(name, 0) else x
        for x, name in ((left, "transA"), (right, "transB"))
    )
    sums = integer_sums(b, left, right)
    sums = step(s, "Add", sums, s[6]) if s.optional(6) else sums
    factor = b.apply("mul", b.apply("mul", left.scale, s.attr("alpha", 1.0)), right.scale)
    if not s.optional(7):
        return b.apply("mul", b.cast(sums, FLOAT32), factor)
    scale, zero = _coding(s, 7)
    steps = b.apply("mul", b.cast(sums, FLOAT32), b.apply("div", factor, scale))
    return _rounded(s, steps, zero, s.optional(8) or s[0])


def _biased_product(s: Site, left: Quantised, right: Quantised, bias: Node | None) -> Node:
    y = scaled_product(s.b, left, right)
    return s.b.apply("add", y, widened(s.b, bias)) if bias else y


def _integer_to_float(s: Site) -> Node:
    y = _biased_product(s, operand(s, 0, 2, 4), operand(s, 1, 3, 5), s.optional(6))
    return rounded_to(s.b, y, s[2].dtype)


def _dynamic_matmul(s: Site) -> Node:
    return _biased_product(s, dynamically_quantised(s.b, s[0]), operand(s, 1, 2, 3), s.optional(4))


_CONVERTERS: dict[str, Converter] = {
    "QLinearAdd": partial(_binary, "Add"),
    "QLinearMul": partial(_binary, "Mul"),
    "QLinearSigmoid": partial(_unary, "Sigmoid"),
    "QLinearLeakyRelu": partial(_unary, "LeakyRelu"),
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": lambda s: step(s, "Where", s[0], _recoded(s, 1, 7), _recoded(s, 4, 7)),
    "QLinearAveragePool": partial(_in_either_layout, _average_pool),
    "QLinearGlobalAveragePool": partial(_in_either_layout, _global_average_pool),
    "QLinearConv": partial(_in_either_layout, qlinear_conv),
    "NhwcMaxPool": lambda s: channels_last(s.b, step(s, "MaxPool", channels_first(s.b, s[0]))),
    "QGemm": _gemm,
    "MatMulIntegerToFloat": _integer_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
}
CONVERTERS = {f"com.microsoft.{name}": convert for name, convert in _CONVERTERS.items()}
