"""Checks long float32 sums against float64. The terms have one sign, so rounding errors pile up."""

import numpy as np
import pytest

import kernweave
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.ops.caches import BLOCK
from tests.helpers.checks import THREAD_COUNTS, only
from tests.helpers.nets import Net

OPEN_OR_FIXED = pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
TOLERANCE = 1e-4


def tenths(*shape):
    """Returns terms so nearly equal that they round alike, but which still differ by position."""
    steps = np.random.default_rng(sum(shape)).integers(0, 3, shape, np.uint8)
    return np.float32(0.1) + steps * np.float32(1e-4)


def wide(x):
    return x.astype(np.float64)


def run(build, arrays, is_open, target, threads=2):
    """`build` gets the net and an input for each array. Axes of over 1,000 may be left open."""
    net = Net()
    shapes = [[f"n{n}" if is_open and n > 1000 else n for n in x.shape] for x in arrays]
    model = net.model(build(net, *map(net.input, shapes)))
    compiled = kernweave.compile(model, threads=threads, target=target)
    return only(compiled.run(dict(zip(net.inputs, arrays, strict=True))))


def assert_accurate(got, want):
    np.testing.assert_allclose(got, want, rtol=TOLERANCE)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@OPEN_OR_FIXED
def test_dot_product(is_open, width):
    x = np.full(1_000_000, 0.1, np.float32)
    assert_accurate(run(lambda net, x: net.MatMul(x, x), [x], is_open, width), wide(x) @ wide(x))


@pytest.mark.parametrize("form", ["input", "transposed", "constant", "float16"])
def test_matmul_with_each_form_of_right_operand(form):
    a, b = tenths(13, 100_003), tenths(100_003, 20)
    a *= np.arange(1, 14, dtype="f")[:, None]
    b = (b * np.linspace(1, 2, 20, dtype="f")).astype("e" if form == "float16" else "f")
    build, arrays = {
        "input": (lambda net, a, b: net.MatMul(a, b), [a, b]),
        "transposed": (lambda net, a, b: net.Einsum(a, b, equation="ik,jk->ij"), [a, b.T.copy()]),
        "constant": (lambda net, a: net.MatMul(a, b), [a]),
        "float16": (lambda net, a: net.MatMul(a, net.cast(b, "float32")), [a]),
    }[form]
    assert_accurate(run(build, arrays, form == "input", "cpu"), wide(a) @ wide(b))


def test_every_depth_around_the_ends_of_blocks_counts_each_term_once(rng):
    net = Net()
    model = net.model(net.MatMul(net.input([2, 7, "k"]), net.input([2, "k", 19])))
    compiled = kernweave.compile(model)
    for depth in (0, 1, 4096, 8192, 8193, 12288, 12289, 20001):
        a, b = (rng.integers(-3, 4, shape).astype("f") for shape in [(2, 7, depth), (2, depth, 19)])
        np.testing.assert_array_equal(only(compiled(x0=a, x1=b)), a @ b)


def test_deep_products_keep_infinity_and_do_not_depend_on_the_threads(rng):
    a, b = rng.random((40, 50_000), "f"), rng.random((50_000, 70), "f")
    a[1, 5], a[2, -1], a[3, 9000] = np.inf, -np.inf, np.nan
    first, *others = (
        run(lambda n, a, b: n.MatMul(a, b), [a, b], True, "cpu", n) for n in THREAD_COUNTS
    )
    np.testing.assert_allclose(first, wide(a) @ wide(b), rtol=1e-6)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_deep_convolution():
    x, w = tenths(1, 12_000, 3, 4), tenths(5, 12_000, 3, 3)
    want = [np.einsum("chw,fchw->f", wide(x[0, :, :, n : n + 3]), wide(w)) for n in (0, 1)]
    got = run(lambda net, x: net.Conv(x, w), [x], False, "cpu")
    assert_accurate(got[0, :, 0], np.transpose(want))


def check_huge_window(op, target):
    x, w = np.full((1, 2, 256, 257), 0.1, "f"), np.ones((2, 1, 256, 256), "f")
    x[:, 1] *= 7
    weights, attributes = ([w], {"group": 2}) if op == "Conv" else ([], {"kernel_shape": [256] * 2})
    got = run(lambda net, x: net.node(op, x, *weights, **attributes), [x], False, target)
    assert_accurate(got, wide(x[:, :, :1, :2]) * (256**2 if op == "Conv" else 1))


@pytest.mark.parametrize("op", ["Conv", "AveragePool"])
def test_huge_windows(op, width):
    check_huge_window(op, width)


def check_attention(keys, is_open, target):
    """The first keys are masked, and the scores of one query rise to the end."""
    q, k, v = np.float32([[[0, 0], [1, 0], [-1, 1]]]), tenths(1, keys, 2), tenths(1, keys, 3)
    k[0, :, 0], v[0, :, 0] = np.linspace(0, 3, keys), np.linspace(1, 2, keys)
    mask = np.where(np.arange(keys) < 5000, -np.inf, 0).astype("f")

    def build(net, q, k, v, mask):
        scores = net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), mask)
        return net.MatMul(net.Softmax(scores), v)

    want = softmax(wide(q) @ wide(k).swapaxes(1, 2) + mask) @ v
    assert_accurate(run(build, [q, k, v, mask], is_open, target), want)


def test_attention_over_many_keys(width):
    check_attention(500_000, True, width)


def test_attention_with_deep_scores():
    q, k, v = tenths(1, 2, 200_000) / 20, tenths(1, 3, 200_000), np.eye(3, dtype="f")[None]
    k[0, 1] *= 1.01

    def build(net, q, k, v):
        return net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)

    want = softmax(wide(q) @ wide(k).swapaxes(1, 2))
    np.testing.assert_allclose(run(build, [q, k, v], False, "cpu"), want, rtol=5e-3)


def test_causal_attention_over_many_keys():
    keys, b = 64_000, Builder()
    q, k, v = np.zeros((2, 4, 2), "f"), tenths(1, keys, 2), np.full((1, keys, 2), 0.1, "f")
    q[:, 1, 0], k[0, :, 0], v[0, :, 0] = 1, np.linspace(0, 3, keys), np.linspace(1, 2, keys)
    feeds = {"q": q, "k": k.reshape(-1, 1, BLOCK, 2), "v": v.reshape(-1, 1, BLOCK, 2)}
    feeds |= {"table": np.arange(0, keys, BLOCK)[None] * 8, "sequences": np.zeros(2, int)}
    feeds["positions"] = np.array([5000, keys - 1])
    operands = (b.input(name, x.dtype, x.shape) for name, x in feeds.items())
    y = b.emit("causal_attention", *operands, longest=keys, scale=2**-0.5)
    got = only(compile_graph(b.graph({"y": y}), CompileOptions(threads=2)).run(feeds))
    for token, seen in enumerate(feeds["positions"] + 1):
        weights = softmax(wide(q[token]) @ wide(k[0, :seen]).T / np.sqrt(2))
        assert_accurate(got[token], weights @ v[0, :seen])


REDUCTIONS = {
    "columns": ((2_000_000, 3), [0]),
    "wide columns": ((600_000, 17), [0]),
    "planes": ((1001, 2, 2000), [0, 2]),
}


@pytest.mark.parametrize("case", REDUCTIONS)
def test_sums_of_open_length(case, width):
    shape, axes = REDUCTIONS[case]
    x = np.full(shape, 0.1, "f")
    got = run(lambda net, x: net.ReduceSum(x, axes, keepdims=0), [x], True, width)
    assert_accurate(got, wide(x).sum(tuple(axes)))


@OPEN_OR_FIXED
def test_softmax_and_variance_down_long_columns(is_open):
    x = np.tile(np.float32([[0.1, 0.3, 0.2], [0.7, 0.2, 1.3]]), (1_000_000, 1))

    def build(net, x):
        return net.Concat(
            net.Softmax(x, axis=0), net.MeanVarianceNormalization(x, axes=[0]), axis=0
        )

    got = run(build, [x], is_open, "cpu")
    assert_accurate(got[:2], softmax(wide(x), 0)[:2])
    assert_accurate(got[-2:], ((x - wide(x).mean(0)) / wide(x).std(0))[-2:])


@OPEN_OR_FIXED
@pytest.mark.parametrize("shape", [(500_000,), (500_000, 3)], ids=["rows", "columns"])
def test_running_sums(shape, is_open):
    x = tenths(*shape)
    got = run(lambda net, x: net.CumSum(x, np.int64(0)), [x], is_open, "cpu")
    np.testing.assert_allclose(got, wide(x).cumsum(0), rtol=1e-7)


def test_running_log_sum_exp():
    x, b = np.zeros(3_000_000, "f"), Builder()
    order = {"axis": 0, "exclusive": False, "reverse": False}
    y = b.emit("scan", b.input("x", FLOAT32, x.shape), kind="logsumexp", **order)
    got = only(compile_graph(b.graph({"y": y}), CompileOptions(threads=2)).run({"x": x}))
    np.testing.assert_allclose(got, np.log(np.arange(1, x.size + 1)), rtol=1e-6)


def test_deep_integer_products_stay_exact(width):
    net = Net()
    a, b = np.full((2, 60_000), 255, np.uint8), np.full((60_000, 3), 127, np.int8)
    model = net.model(net.MatMulInteger(net.input([2, "k"], "uint8"), net.input(["k", 3], "int8")))
    assert (only(kernweave.compile(model, target=width)(x0=a, x1=b)) == 60_000 * 255 * 127).all()


@pytest.mark.usefixtures("gpu")
class TestOnGpu:
    def test_product(self):
        a, b = np.full((2, 40_000), 0.1, "f"), np.full((40_000, 3), 0.1, "f")
        a[1] *= 3
        got = run(lambda net, a, b: net.MatMul(a, b), [a, b], True, "cuda")
        assert_accurate(got, wide(a) @ wide(b))

    def test_each_tile_of_a_product_has_totals_of_its_own(self, rng):
        a, b = (rng.integers(-3, 4, shape).astype("f") for shape in [(2, 17, 8300), (2, 8300, 18)])
        np.testing.assert_array_equal(
            run(lambda n, a, b: n.MatMul(a, b), [a, b], True, "cuda"), a @ b
        )

    def test_attention(self):
        check_attention(100_000, True, "cuda")

    def test_huge_window(self):
        check_huge_window("AveragePool", "cuda")

    def test_column_sums(self):
        x = np.full((1_500_000, 3), 0.1, "f")
        got = run(lambda net, x: net.ReduceSum(x, [0], keepdims=0), [x], True, "cuda")
        assert_accurate(got, wide(x).sum(0))

    def test_running_sum(self):
        x = tenths(50_000)
        got = run(lambda net, x: net.CumSum(x, np.int64(0)), [x], True, "cuda")
        np.testing.assert_allclose(got, wide(x).cumsum(0), rtol=1e-7)
