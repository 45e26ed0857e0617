"""Plans for small meshes, simulated and compared with the interpreter."""

import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.networks import siglip_layers
from kernweave.mesh.planner import plan_mesh
from kernweave.mesh.simulator import Simulator
from kernweave.support.difference import relative_error
from kernweave.support.errors import InputError, UnsupportedError
from kernweave.support.splitting import even_edges, useful_grids
from tests.helpers import layers
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.mesh_machines import IPU21, check_plan, small_mesh
from tests.helpers.nets import Net, graph_of
from tests.helpers.random_graphs import RandomGraph

TOLERANCES = {"f32": 1e-5, "f16": 5e-3, "fp8": 6e-2}


def fixed(model, feeds):
    return graph_of(model, {name: x.shape for name, x in feeds.items()})


def small_layers(count=1, tokens=13, width=24):
    x = np.random.default_rng(0).normal(size=(tokens, width)).astype(np.float32)
    return graph_of(siglip_layers(count, tokens, width, 3, 40)), {"x": x}


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 17))
def test_even_blocks_cover_an_axis_in_whole_grains(extent, parts, grain):
    edges = even_edges(extent, parts, grain)
    assert len(edges) == parts + 1 and (edges[0], edges[-1]) == (0, extent)
    assert all(edge % grain == 0 or edge == extent for edge in edges)
    assert np.diff(edges).max() <= -(-extent // (parts * grain)) * grain


def test_no_grid_left_out_has_a_smaller_largest_block():
    def largest(parts):
        return tuple(-(-n // p) for n, p in zip((11, 7), parts, strict=True))

    every = {largest((a, b)) for a in range(1, 13) for b in range(1, 13) if a * b <= 12}
    useful = [largest(parts) for parts in useful_grids((11, 7), (1, 1), 12).tolist()]
    assert sorted(useful) == sorted(every)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    sample = RandomGraph(seed, products=seed % 3 == 0)
    feeds = sample.feeds()[3 if sample.open else 0]
    graph = fixed(sample.model, feeds)
    mesh = small_mesh(random.Random(seed).choice([1, 2, 3, 7, 12, 30]))
    if any(node.size == 0 and not node.static for node in graph.nodes):
        with pytest.raises(UnsupportedError, match="empty tensors on a tile machine"):
            plan_mesh(graph, mesh)
    else:
        check_plan(
            plan_mesh(graph, mesh),
            graph,
            feeds,
            sample.tolerance,
            lambda: sample.cancelled(feeds),
        )


@settings(max_examples=40)
@given(st.data(), st.tuples(*[st.integers(1, 70)] * 3), st.sampled_from(list(TOLERANCES)))
def test_a_product_on_any_grid_rounds_as_its_precision_says(data, sizes, precision):
    (rows, columns, depth), net = sizes, Net()
    assume(columns * depth > 1)  # a single weight becomes a number in the kernel, and stays exact
    weights = net.rng.normal(size=(depth, columns)).astype(np.float32)
    model, feeds = net.model(net.MatMul(net.input([rows, depth]), weights)), net.feeds()
    grains = {"f32": (1, 4, 2), "f16": (1, 4, 4), "fp8": (2, 4, 8)}[precision]
    most = [min(-(-size // grain), 4) for size, grain in zip(sizes, grains, strict=True)]
    pin = data.draw(st.none() | st.tuples(*(st.integers(1, n) for n in most)))
    plan = plan_mesh(graph_of(model), small_mesh(64), precision, pin and {sizes: pin})
    x, w = feeds["x0"], weights
    if precision != "f32":
        x, w = x.astype(np.float16), w.astype(np.float16 if precision == "f16" else np.float32)
    if precision == "fp8":
        scale = 2 ** np.ceil(np.log2(np.abs(w).max() / 240))
        x, w = (
            (y / s).astype(ml_dtypes.float8_e4m3fnuz).astype(float) * s
            for y, s in [(x.astype(float), 2), (w, scale)]
        )
    found = only(Simulator(plan).run(feeds))
    error = np.abs(found - x.astype(float) @ w).max() / (np.abs(x.astype(float)) @ np.abs(w)).max()
    assert error < (1e-6 if precision == "f32" else 2e-3)


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 50), st.sampled_from(list(TOLERANCES)))
def test_masked_encoder(batch, length, cores, precision):
    net = Net()
    model, feeds = net.model(layers.encoder(net)), net.feeds(b=batch, s=length)
    feeds["x1"][..., length // 2 + 1 :] = -np.inf
    graph = fixed(model, feeds)
    plan = plan_mesh(graph, small_mesh(cores), precision)
    found = check_plan(plan, graph, feeds, TOLERANCES[precision])
    if precision == "f32":
        assert_close(found, onnxruntime_of(model)(feeds))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_convolutions_and_pooling(precision):
    net = Net()
    model, feeds = net.model(layers.residual_network(net, 8)), net.feeds(b=2, h=17, w=12)
    graph = fixed(model, feeds)
    plan = plan_mesh(graph, small_mesh(9), precision)
    found = check_plan(plan, graph, feeds, TOLERANCES[precision])
    assert_close(found, onnxruntime_of(model)(feeds), 2 * TOLERANCES[precision])


def test_attention_runs_both_fused_and_in_stages():
    (graph, feeds), mesh = small_layers(tokens=33), small_mesh(48, barrier_cycles=30)
    fused, staged = (plan_mesh(graph, mesh, pins=x) for x in ({}, {(33, 33, 8): (2, 3, 2)}))
    (attention,) = (step for step in fused.steps if step.kind == "attention")
    assert not attention.schedule["grid"].endswith("x1"), "the keys should be split too"
    assert "attention" not in [step.kind for step in staged.steps]
    for plan in (fused, staged):
        check_plan(plan, graph, feeds, 1e-5)


def test_dropping_any_exchange_breaks_the_result():
    graph, feeds = small_layers()
    plan = plan_mesh(graph, small_mesh(12))
    right = only(check_plan(plan, graph, feeds, 1e-5))
    exchanging = [phase for phase in plan.phases if phase.exchange_cycles]
    assert len(exchanging) > 5
    for phase in exchanging:
        cycles, phase.exchange_cycles = phase.exchange_cycles, 0
        assert relative_error(only(Simulator(plan).run(feeds)), right) > 0.01
        phase.exchange_cycles = cycles


def test_buffers_that_overlap_break_the_result():
    graph, feeds = small_layers()
    plan = plan_mesh(graph, small_mesh(12))
    right = only(Simulator(plan).run(feeds))
    for buffer in plan.phases[0].results:
        buffer.offsets = next(x for t, x in plan.homes.items() if t.name == "x").offsets
    assert relative_error(only(Simulator(plan).run(feeds)), right) > 0.01


def test_weights_stay_whole_between_calls():
    graph, feeds = small_layers(2)
    simulator = Simulator(plan_mesh(graph, small_mesh(7), "fp8"))
    first = only(simulator.run(feeds))
    assert not np.array_equal(only(simulator.run({"x": feeds["x"][::-1]})), first)
    np.testing.assert_array_equal(only(simulator.run(feeds)), first)


def test_less_memory_costs_cycles_until_the_model_is_refused():
    graph, feeds = small_layers(4, tokens=40)
    roomy = plan_mesh(graph, small_mesh(16))
    tight = plan_mesh(graph, small_mesh(16, roomy.max_core_bytes * 6 // 10))
    assert tight.predicted_cycles > roomy.predicted_cycles
    check_plan(tight, graph, feeds, 1e-5)
    size = 1000
    for words in ("it is at least ", "it is "):  # from a bound, and then from a search
        with pytest.raises(UnsupportedError, match=words + r"[\d,]+ bytes a tile short") as refusal:
            plan_mesh(graph, small_mesh(16, size))
        size += int(str(refusal.value).split(words)[1].split()[0].replace(",", ""))
    check_plan(plan_mesh(graph, small_mesh(16, size)), graph, feeds, 1e-5)


def test_a_tensor_larger_than_the_mesh_is_refused_without_a_search():
    net = Net()
    hidden = net.Relu(layers.dense(net, net.input([1 << 40, 16]), 16, 16))
    with pytest.raises(UnsupportedError, match="at least .* bytes a tile short"):
        plan_mesh(graph_of(net.model(layers.dense(net, hidden, 16, 16))), IPU21)


def test_an_empty_output_is_refused_even_if_it_is_constant():
    net = Net()
    model = net.model(net.Relu(net.input([3])), net.Relu(net.weight(0, 8)))
    with pytest.raises(UnsupportedError, match="empty tensors"):
        plan_mesh(graph_of(model), small_mesh(4))


def test_neighbours_are_placed_so_that_nothing_moves_between_them():
    net = Net()
    hidden = net.Relu(layers.dense(net, net.input([256, 16]), 16, 16))
    plan = plan_mesh(graph_of(net.model(layers.dense(net, hidden, 16, 16))), small_mesh(8))
    assert [phase.exchange_cycles for phase in plan.phases[1:]] == [0]
    assert all(phase.core_cycles.all() for phase in plan.phases)


def test_an_index_out_of_range_is_reported():
    net = Net()
    graph = graph_of(net.model(net.Gather(net.weight(9, 4), net.input([3], "int64"))))
    plan = plan_mesh(graph, small_mesh(4))
    check_plan(plan, graph, {"x0": np.array([8, -9, 2])}, 0)
    with pytest.raises(InputError, match="Gather.*9"):
        Simulator(plan).run({"x0": np.array([8, 9, 2])})


@pytest.mark.parametrize(
    "format, rows, columns, depth, measured",
    [
        ("fp8", 244, 64, 128, 18_822),
        ("f16", 92, 80, 80, 13_572),
        ("f16", 92, 80, 96, 16_194),
        ("fp8", 146, 48, 96, 7_248),
        ("fp8", 82, 160, 192, 30_510),
        ("fp8", 122, 128, 160, 26_886),
    ],
)
def test_the_cost_model_is_near_the_published_kernel_times(format, rows, columns, depth, measured):
    predicted = IPU21.gemm_cycles(IPU21.formats[format], rows, columns, depth)
    assert predicted == pytest.approx(measured, rel=0.04)
