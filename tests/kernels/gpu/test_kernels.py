"""GPU kernels against the interpreter. Without a GPU, their PTX runs in the emulator."""

import inspect
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernweave
from kernweave.backend.emit import write_programs
from kernweave.ir.interpreter import interpret
from kernweave.kernels.gpu import staging, team
from kernweave.loopir.grid import GridFunction
from kernweave.machine.target import GPUS
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import Precision
from kernweave.plan.program import Planner
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.difference import relative_error
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers import layers
from tests.helpers.checks import assert_close, check_compiled, compile_afresh, only, onnxruntime_of
from tests.helpers.emulator import Fault
from tests.helpers.nets import Net, graph_of
from tests.helpers.random_graphs import RandomGraph

pytestmark = pytest.mark.usefixtures("gpu")
TARGET = GPUS["cuda:sm_80"]


def check_scheduled(model, feeds, schedule, precision=None, tolerance=1e-5, scale=lambda feed: 0):
    """Every kernel gets the schedule. The interpreter rounds operands where the GPU does."""
    graph = optimise(graph_of(model), TARGET, Precision.of(precision))
    program = Planner(graph, TARGET).plan(lambda group, digest: schedule)
    compiled = model_of(uncached(lambda file: write_programs([program], file)), 1)
    for feed in feeds:
        assert_close(
            compiled.run(feed),
            interpret(graph, feed),
            tolerance,
            str(schedule),
            partial(scale, feed),
        )
    return [step.kernel for step in program.steps]


def knobs(**options):
    return st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in options.items()})


LAUNCHES = {
    "threads_x": [1, 7, 32, 48, 64, 256],
    "threads_y": [1, 2, 3, 4],
    "threads_z": [1, 2],
    "blocks_x": [1, 3, 50],
    "blocks_y": [1, 2],
    "vector_bytes": [4, 8, 16],
}
SIZES = st.sampled_from([1, 3, 8, 20, 33, 64, 72, 130])


@pytest.mark.parametrize("seed", range(48))
def test_random_graph(seed):
    sample = RandomGraph(seed, products=seed % 3 == 0)
    check_compiled(sample.model, sample.feeds(), "cuda", sample.tolerance, sample.cancelled)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.integers(0, 10_000),
    knobs(**LAUNCHES, tile_0=[1, 4, 24], tile_1=[1, 5], rows=[1, 5, 64], shared=[0, 1]),
)
def test_random_graph_under_any_launch(seed, schedule):
    sample = RandomGraph(seed, steps=8, products=seed % 3 == 0)
    check_scheduled(
        sample.model, sample.feeds()[-3:], schedule, None, sample.tolerance, sample.cancelled
    )


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.tuples(SIZES, SIZES, SIZES | st.just(1104)),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from(["f32", "f16", "bf16"]),
    knobs(
        **LAUNCHES,
        **dict.fromkeys(["rows", "columns", "depth"], (16, 32, 64, 128)),
        stages=[2, 3, 5],
        parts=[1, 2, 4],
        tensor_core=[0, 1, 1],
        shared=[0, 1, 1, 1],
    ),
)
def test_matmul_in_any_layout_and_schedule(sizes, flags, precision, schedule):
    (m, n, k), (flip_left, flip_right, is_open), net = sizes, flags, Net()
    rows, depth = ("m", "k") if is_open else (m, k)

    def operand(name, shape, is_flipped):
        x = net.input([2, *shape[:: -1 if is_flipped else 1]], name=name)
        return net.Transpose(x, perm=[0, 2, 1]) if is_flipped else x

    product = net.MatMul(
        operand("a", [rows, depth], flip_left), operand("b", [depth, n], flip_right)
    )
    model = net.model(net.Relu(net.Add(product, net.weight(n))))
    check_scheduled(model, [net.feeds(m=m, k=k), net.feeds(m=2, k=0)], schedule, precision)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from([(3, 8, 1), (8, 24, 1), (24, 10, 2), (6, 6, 6), (16, 16, 16), (5, 7, 1)]),
    st.sampled_from([(1, 1), (3, 3), (2, 5), (3,)]),
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.booleans()),
    st.sampled_from(["f32", "f16"]),
    knobs(rows=[16, 64], depth=[16, 64], shared=[0, 1, 1], vector_bytes=[4, 16]),
)
def test_convolution(channels, window, steps, precision, schedule):
    (inputs, filters, groups), (stride, dilation, is_open), net = channels, steps, Net()
    x = net.input([2, inputs, *(["h", "w"] if is_open else [9, 11])[-len(window) :]])
    spacing = {"strides": [stride] * len(window), "dilations": [dilation] * len(window)}
    y = net.Relu(layers.conv(net, x, inputs, filters, window, groups, **spacing))
    check_scheduled(net.model(y), [net.feeds(h=9, w=11)], schedule, precision)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from([(8, 8), (5, 3), (72, 72), (64, 24), (128, 128)]),
    st.tuples(SIZES, SIZES, st.booleans()),
    st.sampled_from(["f32", "f16", "bf16"]),
    knobs(threads_x=[32, 64, 128], keys=[16, 32, 64], blocks_x=[1, 5], vector_bytes=[4, 16]),
)
def test_attention(widths, lengths, precision, schedule):
    (depth, width), (queries, keys, is_open), net = widths, lengths, Net()
    q, k = ("q", "k") if is_open else (queries, keys)
    raw = layers.scores(net, net.input([2, q, depth]), net.input([2, k, depth]), 3)
    allowed = net.input([q, k], "bool", name="allowed")
    weights = net.Softmax(net.Where(allowed, net.Mul(raw, depth**-0.5), -np.inf))
    model = net.model(net.MatMul(weights, net.input([2, k, width])))
    feeds = net.feeds(q=queries, k=keys)
    feeds["allowed"][0] = False  # a row of NaN
    feeds["allowed"][1:, -1] = True
    tolerance = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}[precision]
    kernels = check_scheduled(model, [feeds], schedule, precision, tolerance)
    assert "attention" in [kernel.kind for kernel in kernels] or 1 in (queries, keys)


@settings(max_examples=40)
@given(
    st.sampled_from([[5, 4100], [4100, 12], [3, 70, 40], [1, 20000], [70, 3, 33]]),
    st.sampled_from([[0], [-1], [0, -1]]),
    st.sampled_from([("Sum", "float32"), ("Max", "float16"), ("Sum", "int64"), ("Min", "uint8")]),
    knobs(**LAUNCHES, parts=[1, 2, 16], atomic=[0, 1], rows=[1, 3]),
)
def test_long_reductions(shape, axes, how, schedule):
    (kind, dtype), net = how, Net()
    x = net.input(shape, dtype)
    model = net.model(net.Abs(net.node(f"Reduce{kind}", x, axes)))
    check_scheduled(model, [net.feeds()], schedule, None, 2e-5)


def test_atomic_sums_start_from_zero_in_each_call():
    net = Net()
    model = net.model(net.ReduceSum(net.input([9000, 8]), [0]))
    kernels = check_scheduled(model, [net.feeds(), net.feeds()], {"atomic": 1, "parts": 4})
    assert [kernel.kind for kernel in kernels] == ["fill", "reduce", "combine"]


@pytest.mark.parametrize("precision, error", [("f32", 1e-5), ("f16", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("network", [layers.encoder, layers.residual_network])
def test_networks_match_onnx_runtime(network, precision, error):
    net = Net()
    model = net.model(network(net))
    compiled, reference = compile_afresh(model, "cuda", precision), onnxruntime_of(model)
    for feeds in (net.feeds(b=1, s=1, h=9, w=9), net.feeds(b=2, s=37, h=30, w=21)):
        found = relative_error(only(compiled.run(feeds)), only(reference(feeds)))
        assert error / 300 < found < error or found < error == 1e-5


def test_wide_heads_and_integer_products():
    net = Net()
    q, k = net.input([2, 9, 160]), net.input([2, 5, 160])
    attended = net.MatMul(net.Softmax(net.Mul(layers.scores(net, q, k, 3), 0.1)), k)
    weights = net.rng.integers(-128, 128, (50, 17)).astype(np.int8)
    sums = net.MatMulInteger(net.input([6, 50], "uint8"), weights, np.uint8(7))
    check_compiled(net.model(attended, sums), net.feeds(), "cuda")


def test_only_a_model_that_declares_float16_rounds_its_operands():
    def operands(dtype):
        net = Net()
        weights = net.constant(net.rng.normal(size=(128, 128)).astype(np.float16))
        x = net.Tanh(net.input([4, 128], dtype))
        graph = optimise(graph_of(net.model(net.MatMul(x, net.cast(weights, dtype)))), TARGET)
        return {x.dtype.name for node in graph.nodes if node.op == "matmul" for x in node.inputs}

    assert (operands("float32"), operands("float16")) == ({"float32"}, {"float16"})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Pow", "Mod"])
def test_functions_without_a_c_library(op, dtype, rng):
    limits, net = np.finfo(dtype), Net()
    special = [0, -0.0, 1, -1, 0.5, 2, -2, 3, -3, 65, -65, np.inf, -np.inf, np.nan, np.pi, 1e22]
    special += [limits.max, limits.smallest_subnormal, limits.tiny]
    wide = rng.normal(size=300) * 10.0 ** rng.uniform(-30, 30, 300)
    x = np.concatenate([np.repeat(special, len(special)), wide, rng.normal(size=900) * 4])
    y = np.concatenate([np.tile(special, len(special)), rng.normal(size=1200) * 3])
    feeds = {"x0": x.astype(dtype)} | ({"x1": y.astype(dtype)} if op in ("Pow", "Mod") else {})
    inputs = [net.input([len(x)], dtype) for _ in feeds]
    model = net.model(net.node(op, *inputs, **{"fmod": 1} if op == "Mod" else {}))
    found = only(kernweave.compile(model, target="cuda").run(feeds))
    expected = only(interpret(graph_of(model), feeds))
    steps = {"Mod": 0, "Pow": 1024 if dtype == "float64" else 2}.get(op, 16)
    np.testing.assert_allclose(found, expected, steps * limits.eps, limits.tiny * (steps > 0))
    assert np.array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_narrow_casts_give_numpys_bits(dtype, rng):
    dtype, net = np.dtype(getattr(ml_dtypes, dtype, dtype)), Net()
    x = (rng.normal(size=4096) * 10.0 ** rng.uniform(-9, 1.5, 4096)).astype(np.float32)
    model = net.model(net.cast(net.cast(net.input([4096]), dtype), "float32"))
    found = only(kernweave.compile(model, target="cuda").run({"x0": x}))
    assert found.tobytes() == x.astype(dtype).astype(np.float32).tobytes()


def test_a_bad_index_names_its_node():
    net = Net()
    rows = net.Gather(net.weight(9, 8), net.input([40], "int64"), name="lookup")
    model, indices = kernweave.compile(net.model(rows), target="cuda"), np.arange(40) % 9
    with pytest.raises(InputError, match="lookup.*-10"):
        model(x0=np.where(np.arange(40) == 33, -10, indices))
    assert only(model(x0=indices)).shape == (40, 8)


def test_a_window_that_reaches_beyond_32_bits_is_refused():
    net = Net()
    y = net.Conv(net.input([1, 4, 9]), net.weight(4, 4, 2), dilations=[2**32], pads=[0, 2**32])
    with pytest.raises(InputError, match="Conv.*can index at most"):
        compile_afresh(net.model(y), "cuda").run(net.feeds())


def test_other_precisions_are_refused():
    net = Net()
    with pytest.raises(UnsupportedError, match="f32, f16 and bf16, not int8"):
        compile_afresh(net.model(layers.encoder(net)), "cuda", "int8")


@pytest.mark.parametrize("module", [staging, team])
@pytest.mark.parametrize("missing", [0, 1])
def test_a_missing_barrier_is_noticed(emulated_gpu, monkeypatch, module, missing):
    lines = [n for n, x in enumerate(inspect.getsourcelines(module)[0], 1) if "f.barrier()" in x]
    barrier = GridFunction.barrier

    def all_but_one(f):
        caller = inspect.currentframe().f_back
        if (caller.f_code.co_filename, caller.f_lineno) != (module.__file__, lines[missing]):
            barrier(f)

    net = Net()
    model = net.model(net.Softmax(layers.dense(net, net.input([64, 256]), 256, 512)))
    schedule = {"rows": 64, "columns": 64, "threads_x": 128, "stages": 2}
    check_scheduled(model, [net.feeds()], schedule)
    monkeypatch.setattr(GridFunction, "barrier", all_but_one)
    with pytest.raises(Fault, match="race|cp.async"):
        check_scheduled(model, [net.feeds()], schedule)


def test_a_convolution_with_open_filters_and_channels():
    net = Net()
    y = net.Conv(net.input([1, "c", 4, 3]), net.input(["k", "c", 2, 2]), pads=[1, 0, 0, 1])
    check_scheduled(net.model(y), [net.feeds(c=3, k=5), net.feeds(c=9, k=1)], {})


def test_true_places_are_listed_by_a_scan_and_a_scatter():
    net = Net()
    model = net.model(net.NonZero(net.input([3, "n"], "bool")))
    check_compiled(model, [net.feeds(n=n) for n in (1, 14)], TARGET.name)


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_pads_that_repeat_elements(mode):
    net = Net()
    y = net.Pad(net.input([2, "h", 12]), np.array([0, 2, 4, 0, 1, 4]), mode=mode)
    check_scheduled(net.model(y), [net.feeds(h=5)], {})
