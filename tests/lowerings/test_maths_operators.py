"""Compiled mathematical operators against NumPy and Python, where the node tests are too mild."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import assert_close, assert_identical, only, onnxruntime_of
from tests.helpers.nets import Net, code_of, graph_of

NAMES = "Log1p Expm1 Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh"
FUNCTIONS = {name: getattr(np, name.replace("A", "arc").lower()) for name in NAMES.split()}


def run(net, outputs, *arrays):
    compiled = kernweave.compile(net.model(*outputs))
    return list(compiled.run(dict(zip(net.inputs, arrays, strict=True))).values())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_over_the_whole_range(dtype):
    info, net = np.finfo(dtype), Net(29)
    near = np.geomspace(info.eps / 2, 0.9, 300)
    last = np.log(info.max) + np.linspace(-1, 1, 20)  # where the exponentials overflow
    wide = np.geomspace(float(info.tiny) * 4, float(info.max) / 2, 3000)
    zeros = np.arange(1, 700_000, 331) * np.pi / 2
    x = np.concatenate([[0, 1, np.inf, np.nan], 1 - near, 1 + near, last, wide, zeros, near * 9])
    x = np.concatenate([x, -x]).astype(dtype)
    data = net.input(["n"], dtype)
    results = run(net, [net.node(op, data) for op in FUNCTIONS], x)
    for (op, function), got in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            want = function(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=0, err_msg=op)
        assert (np.signbit(got) == np.signbit(want))[want == 0].all(), op


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_long_integers_are_exact(dtype):
    net, big = Net(28), 2**53 + 1
    a = np.array([[big, 2**62 + 3, 7], [big + 2, big * 3, np.iinfo(dtype).max]], dtype)
    b = np.array([[3, big, 21], [big + 1, 5, 1]], dtype)
    x, y, limit = net.input([2, 3], dtype), net.input([2, 3], dtype), np.array(big + 2, dtype)
    p, q = a.astype(object), b.astype(object)
    small = net.Mod(y, np.array(23, dtype))
    cases = {
        net.Add(x, y): p + q,
        net.Sub(x, y): p - q,
        net.Mul(x, y): p * q,
        net.Div(x, y): p // q,
        net.Mod(x, y): p % q,
        net.Pow(x, small): p ** (q % 23),
        net.Pow(x, np.array(3, dtype)): p**3,
        net.Max(x, y): np.maximum(p, q),
        net.Clip(x, None, limit): np.minimum(p, big + 2),
        net.BitShift(x, small, direction="LEFT"): p << q % 23,
        net.BitShift(x, y, direction="RIGHT"): p >> np.minimum(q, 64),
        net.ReduceSum(x, [0]): p.sum(0, keepdims=True),
        net.ReduceProd(x, [1]): p.prod(1, keepdims=True),
        net.ReduceMin(x, [0]): p.min(0, keepdims=True),
        net.ReduceMean(y, [0]): q.sum(0, keepdims=True) // 2,
        net.MatMul(x, net.Transpose(y)): p @ q.T,
        net.Gemm(x, y, limit, transB=1): p @ q.T + big + 2,
        net.cast(net.cast(x, "uint64" if dtype == "int64" else "int64"), dtype): p,
        net.cast(net.Less(y, net.Add(y, np.array(1, dtype))), dtype): p**0,
        net.cast(net.Range(big, big + 7, 3), dtype): np.array([big, big + 3, big + 6], object),
    }
    want = {name: (value % 2**64).astype(np.uint64).view(dtype) for name, value in cases.items()}
    model, feeds = net.model(*cases), {x: a, y: b}
    assert_identical(kernweave.compile(model).run(feeds), want)
    assert_identical(interpret(graph_of(model), feeds), want)


def test_products_keep_float64():
    net = Net()
    x, y = net.input(["m", 40], "float64"), net.input([40, 5], "float64")
    a, b = net.feeds(m=3).values()
    plain, scaled = run(net, [net.MatMul(x, y), net.Gemm(x, y, np.ones(5), alpha=0.5)], a, b)
    np.testing.assert_allclose([plain, scaled], [a @ b, a @ b / 2 + 1], rtol=0, atol=1e-13)


def test_rows_times_the_matrices_picked_for_them():
    net = Net(29)
    x, picks = net.input(["m", 40]), net.input(["m", 2], "int64")
    weights, bias = (net.rng.standard_normal(shape, np.float32) for shape in [(5, 70, 40), (5, 70)])
    y = net.GroupedMatMul(x, weights, picks, bias, transB=1)
    compiled = kernweave.compile(net.model(y))
    for rows in (0, 1, 33):
        a, chosen = net.feeds(m=rows)[x], net.rng.integers(0, 5, (rows, 2))
        want = np.einsum("mk,msnk->msn", a, weights[chosen]) + bias[chosen]
        assert_close(compiled.run({x: a, picks: chosen}), {y: want})
    with pytest.raises(InputError, match="GroupedMatMul"):
        compiled.run({x: a, picks: chosen + 1})


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def transforms(length):
    net = Net(20)
    real, both = net.input([2, length, 1]), net.input([2, length, 2])
    outputs = [net.DFT(real, onesided=1), net.DFT(both), net.DFT(both, inverse=1)]
    return net, [*outputs, net.DFT(both, 9, inverse=1, onesided=1)]


def check_transforms(execute, feeds):
    x, z = (array.astype(np.float64) for array in feeds.values())
    x, z = x[..., 0], z[..., 0] + 1j * z[..., 1]
    want = [np.fft.rfft(x), np.fft.fft(z), np.fft.ifft(z), np.fft.irfft(z, 9)]
    for got, expected in zip(execute(feeds).values(), want, strict=True):
        expected = parts(expected)[..., : 1 + np.iscomplexobj(expected)]
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("length", [1, 400, 2053, 48000])
def test_fourier_transforms_direct_factored_and_of_prime_length(length):
    net, outputs = transforms(length)
    check_transforms(kernweave.compile(net.model(*outputs)).run, net.feeds())


def test_fourier_transforms_of_an_open_length():
    net, outputs = transforms("n")
    compiled = kernweave.compile(net.model(*outputs))
    for length in (1, 6, 513, 5001):
        check_transforms(compiled.run, net.feeds(n=length))


def test_a_mel_spectrogram():
    net = Net(20)
    window = net.HannWindow(400)
    spectrum = net.STFT(net.input([2, "n", 1]), 160, window, 400)
    power = net.ReduceSumSquare(spectrum, [3], keepdims=0)
    model = net.model(
        spectrum, net.MatMul(power, net.MelWeightMatrix(40, 400, 16000, 20.0, 7600.0))
    )
    compiled, peer = kernweave.compile(model), onnxruntime_of(model)
    for feeds in (net.feeds(n=400), net.feeds(n=1500)):
        assert_close(compiled.run(feeds), peer(feeds), 1e-4)


def test_determinants_that_need_pivots():
    net = Net()
    x = net.rng.standard_normal((4, 5, 5)).astype(np.float32)
    x[0], x[1, :, 2], x[2, 0, 0] = np.eye(5)[[1, 0, 3, 4, 2]], 0, 1e-20
    (got,) = run(net, [net.Det(net.input(["n", 5, 5]))], x)
    np.testing.assert_allclose(got, np.linalg.det(x.astype(np.float64)), rtol=1e-5)


def test_the_smallest_types_convert_as_in_ml_dtypes():
    net = Net(25)
    x = np.concatenate([np.arange(-8, 8, 0.125), [-0.0, np.inf, -np.inf, np.nan]]).astype("float32")
    types = [ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn]
    data, whole = net.input(["n"]), net.input([16], "int32")
    narrow = [net.cast(source, dtype) for source in (data, whole) for dtype in types]
    powers = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)
    widened = net.cast(net.input([256], powers.dtype), "float32")
    outputs = [*narrow, *(net.cast(y, "float32") for y in narrow), widened]
    with np.errstate(invalid="ignore"):
        integers = np.arange(-8, 8, dtype=np.int32)
        want = [source.astype(dtype) for source in (x, integers) for dtype in types]
    want += [y.astype(np.float32) for y in (*want, powers)]
    for got, expected in zip(run(net, outputs, x, integers, powers), want, strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_rounding_to_powers_of_two():
    net, to = Net(25), onnx.TensorProto.FLOAT8E8M0
    data = net.input([7])
    modes = [("up", 1), ("down", 1), ("nearest", 0)]
    outputs = [net.Cast(data, to=to, round_mode=mode, saturate=flag) for mode, flag in modes]
    found = run(net, outputs, np.array([0, 1, 1.25, 1.5, 3e38, np.inf, np.nan], np.float32))
    assert [codes.view(np.uint8).tolist() for codes in found] == [
        [0, 127, 128, 128, 254, 254, 255],
        [0, 127, 127, 127, 254, 254, 255],
        [255, 127, 127, 128, 255, 255, 255],
    ]


def test_two_bit_weights_from_an_external_file(tmp_path):
    net = Net(25)
    codes = net.rng.integers(-2, 2, (129, 67)).astype(ml_dtypes.int2)
    weights = net.DequantizeLinear(codes, 0.5, np.array(-1, ml_dtypes.int2))
    y, path = net.MatMul(net.input([2, 129]), weights), tmp_path / "model.onnx"
    onnx.save(net.model(y), path, save_as_external_data=True)
    feeds = net.feeds()
    want = feeds["x0"] @ ((codes.astype(np.float32) + 1) / 2)
    assert_close(kernweave.compile(path).run(feeds), {y: want})


def test_blocks_of_packed_weights():
    net = Net(29)
    sizes = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17}
    blocks = {name: 16 * size for name, size in sizes.items()} | {"q2_k": 2 * 84}
    outputs = [
        net.DequantizePacked(net.input([size], "uint8"), format=f"gguf:{name}", shape=[2, 256])
        for name, size in blocks.items()
    ]
    # Bytes that, as the top of a scale, make it neither tiny nor infinite.
    plain = [byte for byte in range(16, 240) if byte & 0x7C != 0x7C]
    arrays = [net.rng.choice(plain, size).astype(np.uint8) for size in blocks.values()]
    want = ReferenceEvaluator(net.model(*outputs)).run(
        None, dict(zip(net.inputs, arrays, strict=True))
    )
    np.testing.assert_allclose(run(net, outputs, *arrays), want, rtol=1e-6)


def test_random_numbers_have_their_distributions():
    net, count = Net(), 100_000
    x = net.input(["n"])
    odds = np.array([[0.1, 0.2, 0.7, 0.0]], np.float32)
    with np.errstate(divide="ignore"):
        logits = net.constant(np.log(odds))
    outputs = [
        net.RandomUniformLike(x, low=2.0, high=6.0, seed=1.0),
        net.RandomNormalLike(x, mean=1.0, scale=3.0, seed=2.0),
        net.RandomNormal(shape=[count], dtype=code_of("float64"), seed=3.0),
        net.Bernoulli(x, seed=4.0),
        net.Multinomial(logits, sample_size=count, seed=5.0),
    ]
    flat, bell, wide, coins, picks = run(net, outputs, np.full(count, 0.3, "float32"))
    assert flat.min() >= 2 and flat.max() <= 6
    np.testing.assert_allclose(np.histogram(flat, 8)[0] / count, 1 / 8, atol=0.005)
    for z in ((bell - 1) / 3, wide):
        below = [(z < edge).mean() for edge in (-2, -1, 0, 1, 2)]
        np.testing.assert_allclose(below, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.005)
    assert np.abs(np.corrcoef([flat, bell, wide, np.roll(flat, 1)]) - np.eye(4)).max() < 0.015
    np.testing.assert_allclose(coins.mean(), 0.3, atol=0.005)
    np.testing.assert_allclose(np.bincount(picks[0]) / count, odds[0, :3], atol=0.005)


def test_only_a_seed_repeats_random_numbers():
    net = Net()
    outputs = [net.RandomUniform(shape=[64], **seed) for seed in ({"seed": 7.0}, {}, {})]
    compiled = kernweave.compile(net.model(*outputs))
    (seeded, *fresh), (again, *later) = (compiled.run({}).values() for _ in range(2))
    np.testing.assert_array_equal(seeded, again)
    for one, other in itertools.combinations([*fresh, *later], 2):
        assert (one != other).mean() > 0.9


def test_a_shape_that_arrives_with_the_call():
    net = Net()
    x, shape, floats = net.input(["n", 6]), net.input([3], "int64"), net.input([1])
    partly = net.Concat(net.cast(floats, "int64"), [1, -1], axis=0)
    outputs = [net.Reshape(x, shape), net.Add(net.Reshape(x, partly), net.weight(2, 1))]
    model = net.model(*outputs)
    compiled, peer = kernweave.compile(model), onnxruntime_of(model)
    for sizes, first in [([2, 3, 4], 3), ([0, -1, 2], 0), ([-1, 0, 1], 24)]:
        feeds = net.feeds(n=4) | {shape: np.array(sizes), floats: np.array([first], np.float32)}
        assert_close(compiled.run(feeds), peer(feeds))
    for sizes in ([5, -1, 1], [-1, -1, 24], [-2, -3, 4], [4, 6, 0]):
        with pytest.raises(InputError, match="Reshape"):
            compiled.run(feeds | {shape: np.array(sizes)})


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_range_whose_limits_are_data(dtype):
    net = Net()
    limits = net.cast(net.input([3], "float64"), dtype)
    compiled = kernweave.compile(net.model(net.Range(*(net.Gather(limits, n) for n in range(3)))))
    for given in ([-4.5, 7, 2.25], [5, -6, -3], [5, 1, 1], [2**60, 2**60 + 1024, 255]):
        start, limit, step = np.array(given).astype(dtype).tolist()
        count = max(int(-((start - limit) // step)), 0)
        got = only(compiled.run({"x0": np.array(given, np.float64)}))
        assert got.tolist() == [start + n * step for n in range(count)]
    with pytest.raises(InputError, match="Range"):
        compiled.run({"x0": np.array([0.0, 1.0, 0.0])})


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_forms_before_opset_11(opset):
    net = Net(opset)
    x = net.input(["n", 4, "m"])
    outputs = [
        net.Clip(x, min=-0.5),
        net.Pad(x, pads=[0, 1, 2, 1, 0, 3], value=7.0),
        net.Slice(x, starts=[1], ends=[-1], axes=[1]) if opset < 10 else net.Slice(x, [1], [3]),
        net.BatchNormalization(x, *(net.weight(4) for _ in range(3)), np.ones(4, np.float32)),
        net.Dropout(x, ratio=0.3),
        *(net.node(op, x) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    ]
    model, feeds = net.model(*outputs), net.feeds(n=3, m=5)
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


def test_forms_of_the_first_opset():
    net = Net(1)
    x, y = net.input([2, 3, 3]), net.input([3])
    a, b = (feeds := net.feeds()).values()
    want = {
        net.Add(x, y, broadcast=1, axis=1, consumed_inputs=[0, 0]): a + b[:, None],
        net.Mul(x, y, broadcast=1): a * b,
        net.PRelu(x, y): np.where(a < 0, a * b[:, None], a),
        net.Reshape(x, shape=[0, -1]): a.reshape(2, 9),
        net.Tile(x, 2, 1): np.tile(a, (1, 2, 1)),
        net.Concat(x, x): np.concatenate([a, a], 1),
        net.Cast(x, to="DOUBLE"): a.astype(np.float64),
        net.Dropout(x, is_test=1): a,
    }
    assert_close(interpret(graph_of(net.model(*want)), feeds), want)
    with pytest.raises(UnsupportedError, match="Pad with 'paddings'"):
        graph_of(net.model(net.Pad(y, paddings=[1, 1])))
