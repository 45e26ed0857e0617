"""ONNX models: one for each way of holding things, and the onnx package's node tests."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from fuzz.mutators import Files

_LARGEST = 1 << 15  # bytes
_HEAD = '<ir_version: 10, opset_import: ["": 21, "own": 1, "com.microsoft": 1]>'
_TEXTS = [
    """dense (float[n, 4] x, float[4, 6] w, float[6] bias) => (float[n, 6] y) {
        p = MatMul(x, w) q = Add(p, bias) r = LayerNormalization(q, bias) y = Softmax(r) }""",
    """image (float[1, 2, h, 6] x, float[4, 2, 3, 3] w) => (float[] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1>(x, w)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        t = ConvTranspose<strides = [2, 2]>(p, w)
        y = AveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(t) }""",
    """made (float[n, 6] x) => (float[] y, int64[] r)
        <int64[2] dims = {6, 6}, int64 zero = {0}, int64 six = {6}, int64 one = {1}> {
        ones = ConstantOfShape<value = float[1] {1}>(dims) mask = Trilu(ones)
        counts = Range(zero, six, one) grid = Expand(counts, dims) r = Tile(grid, dims)
        y = MatMul(x, mask) }""",
    """sizes (float[n, m] x) => (float[] y, float[] z)
        <int64[1] start = {1}, int64[1] end = {9}, int64[1] rest = {-1}, int64[2] two = {2, 1}> {
        s = Shape(x) d = Mul(s, two) e = Mul(d, s) first = Slice(e, start, end)
        target = Concat<axis = 0>(rest, start) flat = Reshape(x, target)
        y = Expand(flat, first) z, unused = Split<num_outputs = 2>(x) }""",
    """control (float[3] x, bool c) => (float[] y, float[] all) <int64 turns = {3}> {
        y, all = Loop(turns, c, x) <body = turn (int64 i, bool go, float[3] v)
            => (bool again, float[3] next, float[3] row) {
            again = Identity(go) row = Neg(v)
            next = If(c) <then_branch = a () => (float[3] t) { t = Add(v, x) },
                else_branch = b () => (float[3] e) { e = Relu(v) }> }> }""",
    """functions (float[2, 3] x) => (float[] y) { y = own.Twice<slope = 0.5>(x) }
        <domain: "own", opset_import: ["": 21, "own": 1]>
        Twice<slope>(a) => (c) {
            b = own.Once<slope: float = @slope>(a) c = own.Once<slope: float = @slope>(b) }
        <domain: "own", opset_import: ["": 21]>
        Once<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
    """fused (float[1, n, 8] x, float[8, 24] w, float[24] bias, float[8] gain) => (float[] y) {
        a = com.microsoft.Attention<num_heads = 2>(x, w, bias)
        s = com.microsoft.SkipLayerNormalization<epsilon = 0.001>(a, x, gain)
        m = com.microsoft.MultiHeadAttention<num_heads = 2>(s, s, s)
        y = com.microsoft.BiasGelu(m, gain) }""",
    """packed (float[n, 32] x, uint8[4, 2, 8] codes, float[8] scales) => (float[] y) {
        y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 16>(x, codes, scales)
        }""",
]


def parsed(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(_HEAD + text)


def _with_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inputs after the first become constants, unless they are scalars."""
    for info in model.graph.input[1:]:
        if shape := [axis.dim_value for axis in info.type.tensor_type.shape.dim]:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            array = (np.arange(np.prod(shape)) % 7).reshape(shape).astype(dtype)
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
    return model


def with_external_data(model: onnx.ModelProto) -> Files:
    data = b""
    for tensor in model.graph.initializer:
        onnx.external_data_helper.set_external_data(
            tensor, "weights.bin", len(data), len(tensor.raw_data)
        )
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), "weights.bin": data}


def own_models() -> list[Files]:
    models = [_with_weights(parsed(text)) for text in _TEXTS]
    files = [{"model.onnx": model.SerializeToString()} for model in models]
    return [*files, with_external_data(models[0])]


def _forms(model: onnx.ModelProto, inputs: list[Any]) -> Iterator[bytes]:
    """As given; with only its first input left as one; with that input's sizes open; and with
    no inputs, so that the whole model is folded."""

    def store(info: onnx.ValueInfoProto, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), info.name))

    yield model.SerializeToString()
    pairs = list(zip(model.graph.input, inputs, strict=True))
    for pair in pairs[1:]:
        store(*pair)
    yield model.SerializeToString()
    for info, value in pairs[:1]:
        for number, axis in enumerate(info.type.tensor_type.shape.dim):
            if axis.dim_value != 1:
                axis.dim_param = f"n{number}"
        yield model.SerializeToString()
        store(info, value)
        yield model.SerializeToString()


def node_tests() -> list[Files]:
    """A few for each operator, so that those with hundreds of tests do not crowd out the rest."""
    from onnx.backend.test.case.node import collect_testcases

    by_ops: dict[tuple[str, ...], list[Any]] = {}
    with warnings.catch_warnings(action="ignore"):
        for test in collect_testcases():
            if test.model and "expanded" not in test.name:
                ops = tuple(node.op_type for node in test.model.graph.node)
                by_ops.setdefault(ops, []).append(test)
    chosen = [x for tests in by_ops.values() for x in tests[:: 1 + len(tests) // 8]]
    forms = (form for test in chosen for form in _forms(test.model, test.data_sets[0][0]))
    return [{"model.onnx": x} for x in dict.fromkeys(forms) if len(x) <= _LARGEST]
