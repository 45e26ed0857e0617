"""Quantising, dequantising, and the float layers that quantised models wrap in those."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from kernweave.ir.builder import EAGER_ELEMENTS
from kernweave.support.errors import ModelError, UnsupportedError
from tests.helpers import layers
from tests.helpers.checks import (
    compile_afresh,
    only,
    onnxruntime_of,
    optimised,
    products_in,
    stored_bytes,
)
from tests.helpers.narrow_cases import Cases, clipped, convolved, dequantised, forms, spread, wide
from tests.helpers.nets import Net, code_of, graph_of

SHAPE = (5, 37, 19)
# The shape of the scale, and the attributes.
LAYOUTS = [
    ((), {}),
    ((37,), {}),
    ((19,), {"axis": -1}),
    ((5, 10, 19), {"block_size": 4}),
    ((5, 37, 2), {"axis": 2, "block_size": 16}),
    ((2, 37, 19), {"axis": 0, "block_size": 3}),
]
INTEGERS = ["uint8", "int8", "uint4", "int4", "uint16", "int16"]
FLOAT8S = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def test_quantise_and_dequantise_integers(width):
    c = Cases()
    for number, (shape, layout) in enumerate(LAYOUTS * 2):
        dtype = INTEGERS[(number + number // 6 * 3) % 6]
        scale, zero, codes = c.scales(*shape), c.codes(dtype, *shape), c.codes(dtype, *SHAPE)
        step = spread(scale, SHAPE, **layout).astype(np.float32)
        # Half steps, whose quotients fall on ties and just beside them.
        x = np.rint(c.normal(*SHAPE) * ml_dtypes.iinfo(dtype).max) / 2 * step
        x.flat[:4] = np.inf, -np.inf, 3e30, -3e30
        parameters = [c.fed(scale), c.fed(zero)] if number % 2 else [scale, zero]
        want = clipped(wide(np.rint(x / step)) + spread(zero, SHAPE, **layout), dtype)
        c.expect(c.QuantizeLinear(c.fed(x), *parameters, **layout), want, dtype)
        want = dequantised(codes, scale, zero, **layout).astype(np.float32)
        c.expect(c.DequantizeLinear(c.fed(codes), *parameters, **layout), want)
    c.check(width)


def test_other_types_of_codes_and_scales():
    c = Cases(23)
    x, scale = c.normal(*SHAPE) * 5, c.scales(37)
    steps = x / scale[:, None]
    c.expect(c.QuantizeLinear(c.fed(x), scale), clipped(np.rint(steps), "uint8"), "uint8")
    y = c.QuantizeLinear(c.fed(x), scale, output_dtype=code_of("int4"))
    c.expect(y, clipped(np.rint(steps), "int4"), "int4")
    for dtype in FLOAT8S:
        largest, zero = float(ml_dtypes.finfo(dtype).max), np.zeros(37, dtype)
        codes = np.clip(steps, -largest, largest).astype(dtype)
        c.expect(c.QuantizeLinear(c.fed(x), scale, zero), codes, dtype)
        c.expect(c.QuantizeLinear(c.fed(x), scale, zero, saturate=0), steps.astype(dtype), dtype)
        c.expect_near(c.DequantizeLinear(c.fed(codes), scale, zero), dequantised(codes, scale))
    bias = c.codes("int32", 37)
    c.expect_near(c.DequantizeLinear(c.fed(bias), scale, axis=0), dequantised(bias, scale, axis=0))
    for dtype in ("float16", "bfloat16"):
        short, step, zero = x.astype(dtype), scale.astype(dtype), c.codes("int8", 37)
        # The scale's type is the precision of the division.
        codes = clipped(np.rint(wide(short / step[:, None])) + zero[:, None], "int8").astype("i1")
        c.expect(c.QuantizeLinear(c.fed(short), step, zero), codes, "int8")
        want = dequantised(codes, step, zero).astype(dtype)
        c.expect(c.DequantizeLinear(c.fed(codes), step, zero), want, dtype)
        y = c.DequantizeLinear(c.fed(codes), step, zero, output_dtype=code_of("float32"))
        c.expect_near(y, dequantised(codes, step, zero))
    c.check()


def test_dynamic_quantisation(width, rng):
    net = Net()
    model = net.model(*net.DynamicQuantizeLinear(net.input(["n", 33]), outputs=3))
    compiled, oracle = compile_afresh(model, width), onnxruntime_of(model)
    for rows in (1, 7, 3000):
        x = rng.standard_normal((rows, 33)).astype(np.float32)
        for values in (x, np.abs(x) + 1, -np.abs(x) - 1, x * 1e-20, x * 0):
            got, want = (run({"x0": values}) for run in (compiled.run, oracle))
            for name in want:
                np.testing.assert_array_equal(got[name], want[name], strict=True)


def weights(c, dtype, shape, parameters=(), zero=True, scale_type="float32", **layout):
    """A dequantised constant, and its value."""
    codes = (c.normal(*shape) * 40).astype(dtype) if "float" in dtype else c.codes(dtype, *shape)
    parts = (
        codes,
        c.scales(*parameters, dtype=scale_type),
        c.codes(dtype, *parameters) if zero else None,
    )
    return c.DequantizeLinear(*parts, **layout), dequantised(*parts, **layout)


def activations(c, dtype, *shape):
    """An input that passes through a pair, and its value afterwards."""
    x, scale, zero = c.normal(*shape), c.scales(), c.codes(dtype)
    codes = clipped(wide(np.rint(x / scale)) + wide(zero), dtype)
    pair = c.DequantizeLinear(c.QuantizeLinear(c.fed(x), scale, zero), scale, zero)
    return pair, dequantised(codes, scale, zero)


@pytest.mark.slow
@forms(None, "uint8")
def test_pairs_around_layers_become_integer_products(integer_form):
    c = Cases()
    x, left = activations(c, "uint8", 2, 7, 131)
    w, right = weights(c, "int8", (131, 70), (70,))
    c.expect_near(c.MatMul(x, w), left @ right)
    x, left = activations(c, "int8", 5, 131)
    w, right = weights(c, "uint8", (70, 131), (70,), axis=0)
    bias, scale = c.codes("int16", 70).astype("i4"), c.scales(70) / 50
    y = c.Gemm(x, w, c.DequantizeLinear(bias, scale, axis=0), transB=1, alpha=0.3)
    c.expect_near(y, 0.3 * left @ right.T + bias * scale)
    for filters, attributes in [
        ((32, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((300, 32, 1, 1), {}),
        ((80, 16, 3, 3), {"pads": [0, 1, 2, 1], "strides": [2, 2], "group": 2}),
    ]:
        x, left = activations(c, "uint8", 2, 32, 9, 8)
        w, right = weights(c, "int8", filters, filters[:1], "group" in attributes, axis=0)
        c.expect_near(c.Conv(x, w, **attributes), convolved(left, right, **attributes))
    # These three are merged into one product.
    x, left = activations(c, "uint8", 3, 128)
    for parameters, zero in [((), True), ((72,), False), ((), False)]:
        w, right = weights(c, "int8", (128, 72), parameters, zero)
        c.expect_near(c.Transpose(c.MatMul(x, w)), (left @ right).T)
    c.check()
    assert {node.dtype.name for node in products_in(optimised(c.whole))} == {"int32"}


def test_pairs_that_no_integer_product_fits():
    c = Cases()
    w, right = weights(c, "int8", (130, 70), (70,))
    for axis, size in enumerate((6, 130)):
        parts = c.codes("uint8", 6, 130), c.scales(size), c.codes("uint8", size)
        x = c.DequantizeLinear(c.fed(parts[0]), *parts[1:], axis=axis)
        c.expect_near(c.MatMul(x, w), dequantised(*parts, axis=axis) @ right)
    for dtype in ("int16", "int4"):
        x, left = activations(c, dtype, 6, 130)
        c.expect_near(c.MatMul(x, w), left @ right)
    x, left = activations(c, "uint8", 6, 130)
    gate = c.normal(6, 130)
    c.expect_near(c.MatMul(c.Mul(x, c.fed(gate)), w), (left * gate) @ right)
    w, right = weights(c, "int8", (130, 70), (130,), axis=0)
    c.expect_near(c.MatMul(x, w), left @ right)
    # These sums would overflow int32.
    full, one = np.full((40000, 2), 255, np.uint8), np.float32(1)
    y = c.MatMul(c.DequantizeLinear(c.fed(full.T.copy()), one), c.DequantizeLinear(full, one))
    c.expect(y, wide(full.T) @ wide(full), within=1e-3 * 40000 * 255**2)
    c.check()


# The type of the codes, the scales' shape, whether there are zero points, and the attributes.
STORED = [
    ("int8", (), False, {}),
    ("uint8", (90,), True, {}),
    ("int4", (90,), False, {}),
    ("uint4", (10, 90), True, {"axis": 0, "block_size": 32}),
    ("int8", (13, 90), True, {"axis": 0, "block_size": 24}),
    ("uint4", (19, 90), False, {"axis": 0, "block_size": 16}),
    ("float8_e4m3fn", (90,), False, {}),
    ("float8_e5m2", (5, 90), False, {"axis": 0, "block_size": 64}),
    ("float8_e4m3fnuz", (), False, {}),
    ("uint8", (1, 90), False, {"axis": 0, "block_size": 512}),
]


@pytest.mark.slow
def test_weights_alone_are_read_as_stored(width):
    c = Cases()
    for number, (dtype, parameters, zero, layout) in enumerate(STORED):
        x = c.normal([1, 3, 40][number % 3], 301)
        w, right = weights(c, dtype, (301, 90), parameters, zero, **layout)
        c.expect_near(c.MatMul(c.fed(x), w), wide(x) @ right)
    c.check(width)


@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("block", [0, 64])
def test_weights_and_tables_take_only_their_own_bits(block, dtype, zero):
    c, (depth, columns) = Cases(), (512, 192)
    x, rows = c.input([3, depth]), c.input([3], "int64")
    scales = (depth // block, columns) if block else (columns,)
    layout = {"axis": 0, "block_size": block} if block else {}
    first, second = (weights(c, dtype, (depth, columns), scales, zero, **layout)[0] for _ in "12")
    merged = [c.Transpose(c.MatMul(x, w)) for w in (first, second)]
    for outputs in ([c.MatMul(x, first)], merged, [c.Gather(c.Transpose(first), rows)]):
        bits = 8 * stored_bytes(c.model(*outputs)) / (depth * columns * len(outputs))
        assert bits < ml_dtypes.iinfo(dtype).bits + 1, outputs


def test_weights_in_other_layouts():
    c = Cases()
    x, image = c.normal(3, 5, 100), c.normal(2, 24, 7, 6)
    for shape, parameters, layout in [
        ((100, 90), (100, 3), {"block_size": 32}),
        ((100, 90), (17, 90), {"axis": 0, "block_size": 6}),
        ((3, 100, 40), (3,), {"axis": 0}),
        ((3, 100, 40), (3, 7, 40), {"block_size": 16}),
    ]:
        w, right = weights(c, "uint4", shape, parameters, **layout)
        c.expect_near(c.MatMul(c.fed(x), w), wide(x) @ right)
    w, right = weights(c, "int4", (120, 90), (8, 90), axis=0, block_size=16)
    c.expect_near(c.MatMul(c.fed(x), c.Slice(w, [8], [108], [0])), wide(x) @ right[8:108])
    c.expect_near(
        c.MatMul(c.fed(x), c.Slice(w, [115], [15], [0], [-1])), wide(x) @ right[115:15:-1]
    )
    (top, upper), (bottom, lower) = (weights(c, "int8", (n, 200), (200,)) for n in (44, 56))
    c.expect_near(c.MatMul(c.fed(x), c.Concat(top, bottom, axis=0)), x @ np.vstack([upper, lower]))
    for dtype, filters, parameters, group, layout in [
        ("uint8", (40, 24, 3, 3), (40,), 1, {"axis": 0}),
        ("int4", (40, 24, 3, 3), (40, 3, 3, 3), 1, {"block_size": 8}),
        ("uint4", (80, 12, 3, 3), (80, 2, 3, 3), 2, {"block_size": 8}),
        ("int8", (160, 6, 3, 3), (160,), 4, {"axis": 0}),
        ("int8", (24, 1, 5, 5), (24,), 24, {"axis": 0}),
    ]:
        w, right = weights(c, dtype, filters, parameters, **layout)
        for attributes in ({"group": group}, {"group": group, "pads": [1] * 4}):
            y = c.Conv(c.fed(image), w, **attributes)
            c.expect_near(y, convolved(image, right, **attributes))
    c.check()


def test_gathers_read_tables_as_stored():
    c = Cases()
    for number, (dtype, parameters, layout) in enumerate(
        [
            ("uint8", (), {}),
            ("int8", (400,), {"axis": 0}),
            ("int4", (131,), {}),
            ("uint4", (400, 5), {"block_size": 32}),
            ("int4", (400, 44), {"block_size": 3}),
            ("uint4", (), {}),
            ("int4", (400, 5), {"block_size": 32}),
            ("float8_e5m2fnuz", (400,), {"axis": 0}),
        ]
    ):
        w, table = weights(c, dtype, (400, 131), parameters, number < 5, **layout)
        for shape in [(), (1,), (2, 9)][number % 2 :: 2]:
            rows = np.asarray(c.rng.integers(-400, 400, shape))
            c.expect_near(c.Gather(w, c.fed(rows)), table[rows])
    c.check()


def packed(numbers, bits):
    """Along the last axis, lowest bits first."""
    planes = np.unpackbits(numbers[..., None], -1, bits, "little")
    return np.packbits(planes.reshape(*numbers.shape[:-1], -1), -1, "little")


def matmul_nbits(c, rows, depth, columns, bits, block, zeros=None, dtype="float32"):
    blocks = -(-depth // block)
    codes = c.rng.integers(0, 2**bits, (columns, blocks, block), np.uint8)
    zero = c.rng.integers(0, 2**bits, (columns, blocks), np.uint8)
    if zeros == "floats":
        given = zero = (zero + c.scales(columns, blocks) * 10).astype(dtype)
    else:
        given, zero = (packed(zero, bits), zero) if zeros else (None, zero * 0 + 2 ** (bits - 1))
    x, bias = c.normal(*rows, depth, dtype=dtype), c.normal(columns, dtype=dtype)
    scale = c.scales(columns, blocks, dtype=dtype)
    w = ((wide(codes) - wide(zero)[..., None]) * wide(scale)[..., None]).reshape(columns, -1)
    operands = (c.fed(x), packed(codes, bits), scale.ravel(), given, None, bias)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    y = c.MatMulNBits(*operands, domain="com.microsoft", **sizes)
    c.expect_near(y, wide(x) @ w[:, :depth].T + wide(bias), dtype)


def test_matmul_nbits(width):
    c = Cases()
    matmul_nbits(c, (1,), 256, 70, 4, 32)
    matmul_nbits(c, (2, 23), 1100, 50, 4, 128, "packed")
    matmul_nbits(c, (3,), 301, 33, 8, 16, "packed")
    matmul_nbits(c, (20,), 150, 65, 2, 32, "packed")
    matmul_nbits(c, (1, 1), 700, 17, 4, 512, "floats")
    matmul_nbits(c, (5,), 40, 3, 4, 64)
    c.compare(onnxruntime_of(c.whole)(c.given), "ONNX Runtime")  # which defines the operator
    matmul_nbits(c, (), 200, 48, 2, 16)
    matmul_nbits(c, (9,), 320, 40, 4, 64, "packed", "float16")
    c.check(width)


@pytest.mark.parametrize(("zeros", "dtype"), [(None, "float32"), ("packed", "float16")])
def test_matmul_nbits_stays_four_bits(zeros, dtype):
    c = Cases()
    matmul_nbits(c, (1,), 1024, 384, 4, 64, zeros, dtype)
    assert stored_bytes(c.whole) < 0.6 * 1024 * 384


def test_parameters_that_do_not_fit_are_refused():
    c = Cases()
    x, codes = c.input([4, 6]), c.input([4, 6], "uint8")
    w, bytes_in = c.codes("int8", 6, 3), c.codes("uint8", 3, 1, 8)
    sizes = {"K": 6, "N": 3, "block_size": 16, "domain": "com.microsoft"}
    for y, error, message in [
        (c.QuantizeLinear(x, c.scales(4)), ModelError, "does not fit axis 1"),
        (c.QuantizeLinear(x, c.scales(4, 2), block_size=2), ModelError, "does not fit axis 1"),
        (c.DequantizeLinear(codes, c.scales(), np.int8(3)), ModelError, "not uint8"),
        (c.MatMulInteger(x, w), ModelError, "8-bit integers"),
        (c.MatMulInteger(codes, w, c.codes("uint8", 5)), ModelError, "cannot broadcast"),
        (c.MatMulNBits(x, bytes_in, c.scales(3), bits=3, **sizes), UnsupportedError, "3 bits"),
        (c.MatMulNBits(x, bytes_in, c.scales(4), **sizes), ModelError, "cannot reshape"),
    ]:
        with pytest.raises(error, match=message):
            graph_of(c.model(y))


@pytest.mark.parametrize("style", ["dynamic", "QDQ"])
@pytest.mark.parametrize("kind", ["encoder", "residual"])
def test_models_from_onnxruntime_s_quantiser(kind, style, tmp_path):
    from onnxruntime import quantization

    net, path = Net(), str(tmp_path / "quantised.onnx")
    y = layers.encoder(net, 1, 4, 24) if kind == "encoder" else layers.residual_network(net, 32)
    model = onnx.shape_inference.infer_shapes(net.model(y))
    feeds = net.feeds(b=2, s=13, h=30, w=26)
    original = only(onnxruntime_of(model)(feeds))
    # With 7-bit weights, ONNX Runtime's own products cannot saturate.
    options = {"per_channel": True, "reduce_range": True}
    if style == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    else:
        batches = iter([feeds])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        layer_types = ["MatMul", "Conv"]
        quantization.quantize_static(
            model, path, reader, op_types_to_quantize=layer_types, **options
        )
    got, theirs = only(compile_afresh(path).run(feeds)), only(onnxruntime_of(path)(feeds))
    # One code that rounds the other way changes all that follows, but less than quantising did.
    assert np.linalg.norm(got - theirs) < 0.3 * np.linalg.norm(theirs - original)
    weighted = [node for node in products_in(optimised(path)) if node.inputs[1].static]
    large = [node for node in weighted if node.inputs[1].size > EAGER_ELEMENTS]
    assert {node.dtype.name for node in large} == {"int32"}
