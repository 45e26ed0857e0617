"""Each pass keeps results and leaves a valid graph. Patterns fire only where they should."""

import numpy as np
import pytest

from kernweave.fusion.fuser import fuse
from kernweave.ir.inspect import format_graph, verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import passes_for
from tests.helpers import layers
from tests.helpers.checks import assert_close
from tests.helpers.nets import Net, graph_of
from tests.helpers.random_graphs import RandomGraph


def optimised(model, feeds, tolerance=1e-5):
    """The graph after all passes, with each one checked on the way."""
    graph = graph_of(model)
    expected = [interpret(graph, feed) for feed in feeds]
    for transform in passes_for(resolve_target("cpu")):
        graph = transform(graph)
        verify_graph(graph)
        for feed, want in zip(feeds, expected, strict=True):
            assert_close(interpret(graph, feed), want, tolerance, f"after {transform}")
    return graph


def kernels_of(net, *outputs, **sizes):
    """The structured op of each kernel, or else "reduce" or "map"."""
    groups = fuse(optimised(net.model(*outputs), [net.feeds(**sizes)]))
    return [g.anchor.op if g.anchor else "reduce" if g.axes else "map" for g in groups]


@pytest.mark.parametrize("seed", range(5000, 5060))
def test_passes_keep_the_results_of_random_graphs(seed):
    sample = RandomGraph(seed, steps=8, products=True)
    graph = optimised(sample.model, sample.feeds()[:4], sample.tolerance)
    stored = [node for group in fuse(graph) for node in group.stored]
    assert len(stored) == len(set(stored)) and set(graph.outputs.values()) <= set(stored)


def test_the_builder_shares_folds_and_drops():
    net = Net()
    x = net.input(["n", 4])
    net.Erf(x)
    twice = net.Add(net.Exp(net.Transpose(net.Transpose(x))), net.Exp(net.Identity(x)))
    graph = graph_of(net.model(net.Mul(twice, net.Sqrt(net.Add(net.weight(4), 9.0)))))
    computed = [node.op for node in graph.nodes if not node.static and node.op != "broadcast"]
    assert computed == ["input", "exp", "add", "mul"]
    assert "sqrt" not in format_graph(graph)


def test_the_verifier_notices_a_wrong_shape():
    net = Net()
    graph = graph_of(net.model(net.Neg(net.input([3]))))
    graph.nodes[-1].shape = (4,)
    with pytest.raises(AssertionError, match="should be"):
        verify_graph(graph)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda n, x: layers.layer_norm(n, n.Add(x, n.Tanh(x)), 24), ["reduce"]),
        (lambda n, x: n.LayerNormalization(x, n.weight(24), n.weight(24)), ["reduce"]),
        (lambda n, x: n.Softmax(n.Mul(x, 3.0), axis=1), ["reduce"]),
        (lambda n, x: n.Exp(n.Transpose(n.Slice(n.Neg(x), [1], [9], [2]))), ["map"]),
        (lambda n, x: n.Concat(n.Neg(x), n.Pad(x, [0, 0, 1, 0, 0, 1]), axis=2), ["map"]),
        (lambda n, x: n.Add(layers.gelu(n, layers.dense(n, x, 24, 24)), x), ["matmul"]),
        (lambda n, x: n.Transpose(layers.dense(n, x, 24, 40), perm=[1, 0, 2]), ["matmul"]),
    ],
    ids=["layer norm", "its operator", "softmax", "views", "joins", "epilogue", "transposed store"],
)
def test_what_should_be_one_kernel(build, expected):
    net = Net()
    assert kernels_of(net, build(net, net.input(["b", "s", 24])), b=2, s=5) == expected


def test_one_kernel_can_have_several_outputs():
    net = Net()
    outputs = net.LayerNormalization(net.input(["n", 24]), net.weight(24), outputs=3)
    assert kernels_of(net, *outputs, n=3) == ["reduce"]


def test_an_encoder_layer_is_seven_kernels():
    net = Net()
    kinds = kernels_of(net, layers.encoder(net), b=2, s=7)
    assert kinds == ["matmul", "attention", "matmul", "reduce", "matmul", "matmul", "reduce"]


def test_batch_norm_folds_into_the_convolution():
    net = Net()
    x = net.input([1, 8, 6, 6])
    y = layers.batch_norm(net, layers.conv(net, x, 8, 8, strides=[2, 2]), 8)
    graph = optimised(net.model(y), [net.feeds()])
    ops = [node.op for node in graph.nodes if not node.static]
    assert (ops.count("mul"), ops.count("add")) == (0, 1)


def test_a_residual_network_keeps_one_layout():
    net = Net()
    kinds = kernels_of(net, layers.residual_network(net, 8), b=2, h=17, w=12)
    assert kinds.count("map") <= 3, kinds


def test_scales_that_must_not_fold():
    net = Net()
    x = net.input([4, 4])
    shared = layers.dense(net, x, 4, 4)
    outputs = [shared, net.Mul(shared, net.weight(4))]
    outputs += [net.Mul(layers.dense(net, x, 4, 4), s) for s in (net.weight(4, 1), np.inf)]
    graph = optimised(net.model(*outputs), [net.feeds()])
    assert sum(node.op == "mul" and not node.static for node in graph.nodes) == 3


def test_projections_merge_with_and_without_biases():
    net = Net()
    x = net.input(["n", 8])
    products = [layers.dense(net, x, 8, 4), net.MatMul(x, net.weight(8, 6))]
    products.append(net.Add(net.MatMul(x, net.weight(8, 2)), 0.5))
    outputs = [net.Reshape(y, [0, 2, -1]) for y in products]
    assert kernels_of(net, *outputs, n=5).count("matmul") == 1


def test_a_quotient_that_is_floored_stays_a_quotient():
    net = Net()
    y = net.Floor(net.Div(net.input(["n"]), 41.0))
    graph = optimised(net.model(y), [{"x0": np.arange(0, 41000, 41, dtype=np.float32)}])
    assert "div" in [node.op for node in graph.nodes]


def softmax_by_hand(net, s, peak_axis=-1, sum_axis=-1):
    powers = net.Exp(net.Sub(s, net.ReduceMax(s, [peak_axis])))
    return net.Div(powers, net.ReduceSum(powers, [sum_axis]))


def guarded(net, weights, fill):
    return net.Where(net.IsNaN(weights), fill, weights)


WEIGHTS = {
    "plain": lambda n, s: n.Softmax(s),
    "scaled and masked": lambda n, s: n.Softmax(n.Add(n.input([6, 6]), n.Div(s, 3.0))),
    "selected": lambda n, s: n.Softmax(n.Where(n.input([6, 1, 1, 6], "bool"), s, -1e4)),
    "capped": lambda n, s: n.Softmax(n.Mul(n.Tanh(n.Mul(s, 0.1)), 10.0)),
    "negated": lambda n, s: n.Softmax(n.Sub(1.0, s)),
    "by hand": softmax_by_hand,
    "guarded": lambda n, s: guarded(n, n.Softmax(s), 0.0),
}
NEAR_MISSES = {
    "over the batch": lambda n, s: n.Softmax(s, axis=0),
    "over the queries": lambda n, s: n.Softmax(s, axis=2),
    "logarithmic": lambda n, s: n.LogSoftmax(s),
    "peak over queries": lambda n, s: softmax_by_hand(n, s, peak_axis=2),
    "sum over queries": lambda n, s: softmax_by_hand(n, s, sum_axis=2),
    "transposed weights": lambda n, s: n.Transpose(n.Softmax(s), perm=[0, 1, 3, 2]),
    "scaled weights": lambda n, s: n.Mul(n.Softmax(s), n.input([6, 6])),
    "guarded with one": lambda n, s: guarded(n, n.Softmax(s), 1.0),
    "rounded scores": lambda n, s: n.Softmax(n.cast(n.cast(s, "int32"), "float32")),
}


def attend(net, weigh):
    """Every size is 6, so that no shape gives a wrong axis away."""
    q, k, v = (net.input([6] * 4) for _ in "qkv")
    scores = layers.scores(net, q, k)
    weights = weigh(net, scores)
    return net.MatMul(weights, v), weights, scores


@pytest.mark.parametrize("name", [*WEIGHTS, *NEAR_MISSES])
def test_attention_is_found_and_its_near_misses_are_not(name):
    net = Net()
    kinds = kernels_of(net, attend(net, (WEIGHTS | NEAR_MISSES)[name])[0])
    assert (kinds.count("attention"), kinds.count("matmul")) == (
        (1, 0) if name in WEIGHTS else (0, 2)
    )


@pytest.mark.parametrize("also", [1, 2], ids=["weights", "scores"])
def test_attention_whose_insides_are_needed_stays_apart(also):
    net = Net()
    results = attend(net, WEIGHTS["plain"])
    assert "attention" not in kernels_of(net, results[0], results[also])


def test_softmax_over_two_axes_in_an_old_opset_is_not_attention():
    net = Net(opset=12)
    assert "attention" not in kernels_of(net, attend(net, lambda n, s: n.Softmax(s, axis=2))[0])
