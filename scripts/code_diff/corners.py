"""Models that reach the rarer branches of the CPU generators.

Add new models at the end, so that the jobs keep their names. A graph input whose name starts with
`w` becomes a constant.
"""

from __future__ import annotations

import json

import numpy as np
import onnx
import safetensors.numpy

from fuzz.mutators import Files
from fuzz.seeds import onnx_models

_TEXTS = [
    """computed_right (float[600, 520] x, float[520, 300] a, float[300, 520] b, float[5, 520] few)
        => (float[] y, float[] z, float[] u) {
        t = Transpose(b) y = MatMul(x, a) z = MatMul(x, t) u = MatMul(few, t) }""",
    """tall (float[4000, 64] x, float[64, 64] w, float[4000, 64] skip) => (float[] y) {
        p = MatMul(x, w) y = Add(p, skip) }""",
    """integers (uint8[n, 96] x, int8[96, 40] w, int8[96, 40] a, uint8[n, 8, 9, 9] image,
        int8[20, 8, 3, 3] w2) => (int32[] y, int32[] z, int32[] c) {
        y = MatMulInteger(x, w) z = MatMulInteger(x, a)
        c = ConvInteger<pads = [1, 1, 1, 1]>(image, w2) }""",
    """coded (float[n, 256] x, float[200, 256] many, uint8[96, 8, 16] w, float[768] w_scales,
        uint8[384] w_zeros) => (float[] y, float[] z) {
        y = com.microsoft.MatMulNBits<K = 256, N = 96, bits = 4, block_size = 32>(
            x, w, w_scales, w_zeros)
        z = com.microsoft.MatMulNBits<K = 256, N = 96, bits = 4, block_size = 32>(
            many, w, w_scales) }""",
    """denormals (float[n, 32] x, float[32, 32] w) => (float[] y, float[] z) {
        p = MatMul(x, w) e = Exp(p) y = Neg(e) q = MatMul(y, w) z = Log(q) }""",
    """masked (float[2, n, 24] q, float[2, 24, m] k, float[2, m, 24] v, float[n, m] mask)
        => (float[] y) { s = MatMul(q, k) t = Add(s, mask) p = Softmax(t) y = MatMul(p, v) }""",
    """recurrent (float[t, n, 8] x, float[2, 120, 8] w, float[2, 120, 40] r, float[1, 1600, 8] w2,
        float[1, 1600, 400] w3, float[2, 40, 8] w4, float[2, 40, 40] w5)
        => (float[] y, float[] z, float[] u) {
        y = GRU<hidden_size = 40, direction = "bidirectional">(x, w, r)
        z = LSTM<hidden_size = 400>(x, w2, w3)
        u = RNN<hidden_size = 40, direction = "bidirectional", activations = ["Relu", "Tanh"]>(
            x, w4, w5) }""",
    """pools (float[1, 20, 90, 90] x, float[1, 4, 2] line) => (float[] y, float[] z, float[] u) {
        y = AveragePool<kernel_shape = [80, 80], strides = [5, 5]>(x)
        z = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)
        u = MaxPool<kernel_shape = [2]>(line) }""",
    """reductions (float[n, 300, 40] x, float[30, 7, 50] a, float16[n, m] h, float[90000, 24] c)
        => (float[] y, float[] z, float16[] u, float[] v)
        <int64[1] first = {0}, int64[2] ends = {0, 2}> {
        y = Softmax<axis = 1>(x) z = ReduceSum(a, ends) u = Softmax(h) v = ReduceSum(c, first) }""",
    """transposes (float[9, 50, 70] x, float[9, 70, 50] a, float[6, 20, 12, 64] b,
        float[2048, 2048] big) => (float[] y, float[] z, float[] u, float[] v) {
        t = Transpose<perm = [0, 2, 1]>(x) y = Add(t, a) s = Relu(y)
        z = Transpose<perm = [0, 2, 1]>(s) u = Transpose<perm = [0, 2, 1, 3]>(b) v = Neg(big) }""",
    """scans (float[n, 30, 1] x, float[m, 7, 50] a, int64[5, 9] b)
        => (float[] y, float[] z, int64[] u) <int64 first = {0}, int64 second = {1}> {
        y = CumSum<exclusive = 1, reverse = 1>(x, second) z = CumSum(a, first)
        u = CumSum<reverse = 1>(b, first) }""",
    """scatters (float[n, 600] x, int64[5, 1] rows, float[5, 600] a, int64[5, 600] places)
        => (float[] y, float[] z, float[] u) {
        y = ScatterND<reduction = "add">(x, rows, a) z = ScatterElements(x, places, a)
        u = ScatterElements<axis = 1>(x, places, a) }""",
    """orders (double[n, 700] x, uint32[3, 90] a, float[1, n, 4] boxes, float[1, 3, n] scores)
        => (double[] y, int64[] z, uint32[] u, int64[] v, int64[] kept, uint32[] unique)
        <int64[1] k = {20}, int64[1] most = {30}, float[1] overlap = {0.5}> {
        y, z = TopK<largest = 0>(x, k) u, v = TopK(a, k) unique = Unique<axis = 0>(a)
        kept = NonMaxSuppression(boxes, scores, most, overlap) }""",
    """arithmetic (float[n] x, double[n] d, int32[n] i, uint8[n] b)
        => (float[] y, float16[] z, int32[] u, uint8[] v, bool[] any) {
        s = Sin(x) f = Floor(s) c = Ceil(x) r = Round(x) t = Sum(f, c, r) y = Pow(t, x)
        e = Exp(d) z = Cast<to = 10>(e) p = Pow(i, i) a = Abs(p) q = Div(a, i) u = Mod(q, i)
        v = Div(b, b) k = Cast<to = 9>(x) any = Not(k) }""",
    """convolutions (float[n, 24, h, 14] x, float[40, 24, 3, 3] w, float[1, 700, 9, 9] deep,
        float[20, 700, 3, 2] w2, float[1, 16, 100, 100] image, float[16, 1, 96, 96] w3)
        => (float[] y, float[] z, float[] u) {
        y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w) z = Conv(deep, w2)
        u = Conv<group = 16>(image, w3) }""",
    """deep_coded (float[600, 2048] x, uint8[128, 64, 16] w, float[8192] w_scales) => (float[] y) {
        y = com.microsoft.MatMulNBits<K = 2048, N = 128, bits = 4, block_size = 32>(x, w, w_scales)
        }""",
    """computed_filters (float[1, 8, 9, 9] x, float[12, 4, 2, 2] filters) => (float[] y) {
        y = Conv<group = 2>(x, filters) }""",
]

_EXPERTS = """<ir_version: 10, opset_import: ["": 29]>
    experts (float[n, 64] x, float[6, 64, 80] w, int64[n, 2] picks) => (float[] y) {
        y = GroupedMatMul(x, w, picks) }"""

# Sizes at which the generators block, split or prefetch, which the small models never reach.
_LARGE = [
    """deep (float[n, 8200] x, float[8200, 70] w) => (float[] y) { y = MatMul(x, w) }""",
    """wide (float[300, 520] x, float[520, 1100] w) => (float[] y) { y = MatMul(x, w) }""",
    """both_computed (float[b, n, 96] x) => (float[] y, float[] z) {
        t = Transpose<perm = [0, 2, 1]>(x) e = Exp(t) y = MatMul(x, e) z = MatMul(t, x) }""",
    """windows (float[n, 32, h, 28] x, float[32, 1, 3, 3] w, float[48, 8, 3, 3] w2)
        => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1], group = 32>(x, w)
        b = Conv<group = 4, strides = [2, 2]>(a, w2)
        y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(b) }""",
    """sums (float[4, 1000000] x) => (float[] rows, float[] columns, float[] y)
        <int64[1] first = {0}, int64[1] last = {1}> {
        rows = ReduceSum(x, last) columns = ReduceMax(x, first) t = Transpose(x) y = Tanh(t) }""",
    """order (float[n, 50000] x) => (float[] best, int64[] places, float[] totals)
        <int64[1] k = {40}, int64 axis = {1}> {
        best, places = TopK(x, k) totals = CumSum(x, axis) }""",
]


def _with_constants(model: onnx.ModelProto) -> Files:
    rng = np.random.default_rng(0)
    for info in model.graph.input:
        if info.name.startswith("w"):
            tensor = info.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.uniform(0, 100, [axis.dim_value for axis in tensor.shape.dim])
            constant = onnx.numpy_helper.from_array(values.astype(dtype), info.name)
            model.graph.initializer.append(constant)
    return {"model.onnx": model.SerializeToString()}


def _decoder() -> Files:
    """Returns a Llama whose heads fill several vectors, and which has four for each KV head."""
    width, features, shared_width = 160, 40, 40
    config = {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True}
    config |= {"vocab_size": 16, "hidden_size": width, "intermediate_size": 64}
    config |= {"num_attention_heads": width // features, "num_key_value_heads": 1}
    layer = {f"self_attn.{x}_proj": (width, width) for x in "qo"}
    layer |= {f"self_attn.{x}_proj": (shared_width, width) for x in "kv"}
    layer |= {f"mlp.{x}_proj": (64, width) for x in ("gate", "up")}
    layer["mlp.down_proj"] = (width, 64)
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (16, width), "norm": (width,)}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {f"layers.0.{x}_layernorm": (width,) for x in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    weights = {f"model.{x}.weight": rng.random(shape, np.float32) for x, shape in shapes.items()}
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": safetensors.numpy.save(weights),
    }


def models() -> list[Files]:
    parsed = [onnx.parser.parse_model(_EXPERTS), *map(onnx_models.parsed, _TEXTS)]
    return [_decoder(), *map(_with_constants, parsed)]


def large_models() -> list[Files]:
    return [_with_constants(onnx_models.parsed(text)) for text in _LARGE]
