"""Element-wise operators."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike
from onnx.helper import np_dtype_to_tensor_dtype

from benchmarks.operators.net import Case, Net

_SHAPE = (512, 1001)


def _operand(n: Net, dtype: DTypeLike, is_positive: bool = False) -> str:
    values = n.numbers(*_SHAPE, dtype=dtype)
    return n.feed(abs(values) + 1 if is_positive else values, free=(1,))


def _unary(op: str, dtype: DTypeLike = np.float32, is_positive: bool = False) -> Case:
    return lambda n: n.op(op, _operand(n, dtype, is_positive))


def _binary(op: str, dtype: DTypeLike = np.float32, **attributes: int) -> Case:
    return lambda n: n.op(op, *(_operand(n, dtype, True) for _ in range(2)), **attributes)


def _cast(source: DTypeLike, result: DTypeLike) -> Case:
    code = np_dtype_to_tensor_dtype(np.dtype(result))
    return lambda n: n.op("Cast", _operand(n, source, is_positive=True), to=code)


def _masked_scores(n: Net) -> str:
    mask, scores = n.feed(n.numbers(1, 1, 256, 256) > 0), n.input(1, 12, 256, 256)
    return n.op("Where", mask, scores, n.constant(-1e4, np.float32))


def _sine_plus_cosine(n: Net) -> str:
    x = n.input(512, 1024)
    return n.op("Add", n.op("Sin", x), n.op("Cos", x))


CASES: dict[str, Case] = {
    "where": _masked_scores,
    "sin_cos": _sine_plus_cosine,
    "pow": lambda n: n.op("Pow", n.feed(abs(n.numbers(512, 1024))), n.constant(0.3, np.float32)),
    "pow_tensors": _binary("Pow"),
    **{op.lower(): _unary(op) for op in ("Relu", "Exp", "Erf", "Gelu", "Tanh", "Sigmoid")},
    **{op.lower(): _unary(op) for op in ("Softplus", "Elu", "Mish", "Atan", "Sign", "Round")},
    **{op.lower(): _unary(op, is_positive=True) for op in ("Log", "Sqrt")},
    **{f"{op.lower()}_f64": _unary(op, np.float64, True) for op in ("Exp", "Log", "Tanh", "Sin")},
    "div": _binary("Div"),
    "fmod": _binary("Mod", fmod=1),
    "add_u8": _binary("Add", np.uint8),
    "mul_i64": _binary("Mul", np.int64),
    "div_i32": _binary("Div", np.int32),
    "mod_i64": _binary("Mod", np.int64),
    "less": _binary("Less"),
    "and": lambda n: n.op("And", *(n.feed(n.numbers(*_SHAPE) > 0, (1,)) for _ in range(2))),
    "cast_u8_f32": _cast(np.uint8, np.float32),
    "cast_f32_u8": _cast(np.float32, np.uint8),
    "cast_f32_f16": _cast(np.float32, np.float16),
    "cast_i64_f32": _cast(np.int64, np.float32),
    "cast_f32_i64": _cast(np.float32, np.int64),
    "sub_rgb": lambda n: n.op("Sub", n.input(1, 480, 640, 3, free=(1, 2)), n.weights(3)),
    "mul_channels": lambda n: n.op("Mul", n.input(1, 1280, 7, 7), n.input(1, 1280, 1, 1, free=())),
    "quantise": lambda n: n.op(
        "QuantizeLinear", _operand(n, "f4"), n.constant(0.02, "f4"), n.constant(128, "u1")
    ),
}
