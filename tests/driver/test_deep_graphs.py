"""Depth costs neither recursion nor more than linear work."""

import cProfile
import pstats

import numpy as np
import pytest

from kernweave.driver.compiling import compile_graph
from kernweave.passes import operands
from kernweave.plan import arena
from tests.helpers import layers
from tests.helpers.checks import check_compiled, only, optimised
from tests.helpers.nets import Net, graph_of


def chain(blocks):
    """Each block rotates the columns by one, so none can go missing unnoticed."""
    net = Net()
    x, rotate = net.input(["n", 7]), net.constant(np.roll(np.eye(7, dtype="f"), 1, 1))
    for _ in range(blocks):
        x = net.Relu(net.MatMul(x, rotate))
    return net.model(x)


@pytest.mark.slow
def test_ten_thousand_blocks_need_no_more_code_than_ten():
    x, objects = np.arange(14, dtype="f").reshape(2, 7), []
    for blocks in (10, 10_000):
        model = compile_graph(graph_of(chain(blocks)))
        np.testing.assert_array_equal(only(model(x0=x)), np.roll(x, blocks, 1))
        objects.append(len(model.artifact.objects))
    assert objects[0] == objects[1]


def own_weights(blocks):
    net = Net()
    x = net.input(["n", 7])
    for _ in range(blocks):
        x = net.Relu(layers.dense(net, x, 7, 7))
    return net.model(x)


def test_more_live_tensors_than_are_stacked_and_than_one_kernel_joins(monkeypatch):
    monkeypatch.setattr(arena, "_MOST_RIVALS", 20)
    monkeypatch.setattr(operands, "_MOST_JOINED", 4)
    net = Net()
    x, steps = net.input(["n", 7]), []
    for _ in range(50):
        steps.append(x := net.Tanh(layers.dense(net, x, 7, 7)))
    model = net.model(net.Concat(*steps, axis=1))
    assert max(len(node.inputs) for node in optimised(model, "cuda").nodes) == 4
    check_compiled(model, [net.feeds(n=1), net.feeds(n=33)], tolerance=1e-4)


@pytest.mark.slow
def test_compiling_makes_linearly_many_calls():
    def calls(blocks):
        model = own_weights(blocks)
        with cProfile.Profile() as profile:
            compile_graph(graph_of(model))
        return pstats.Stats(profile).total_calls

    calls(10)  # fills the compiler's own memos
    small, medium, large = map(calls, (10, 100, 1000))
    assert (large - medium) / 900 < 1.2 * (medium - small) / 90


def test_long_chains_of_element_wise_ops():
    net = Net()
    x = net.input([3, 5])
    for _ in range(1000):
        x = net.Transpose(net.Add(x, 1.0))
    y = only(compile_graph(graph_of(net.model(x)))(x0=np.eye(3, 5, dtype="f")))
    np.testing.assert_array_equal(y, np.eye(3, 5) + 1000)


@pytest.mark.parametrize(
    "between",
    [lambda net, x: x, lambda net, x: net.Neg(x), lambda net, x: net.Pad(x, [0, 1, 0, -1])],
    ids=["nothing", "element-wise", "pad"],
)
def test_long_chains_of_shuffles(between):
    """Folded into one address, each shuffle would double its size."""
    net = Net()
    x = net.input([30, 50])
    for _ in range(40):
        x = between(net, net.Reshape(net.Transpose(x), [30, 50]))
    check_compiled(net.model(x), net.feeds())
