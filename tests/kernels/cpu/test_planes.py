"""Convolutions and pools that run channels first, and the choice of layout."""

import itertools

import numpy as np
import pytest

from kernweave.fusion.fuser import fuse
from kernweave.ir.interpreter import interpret
from kernweave.passes import channels_first
from kernweave.passes.min_cut import best_to_move
from tests.helpers import layers
from tests.helpers.checks import assert_close, compile_afresh, onnxruntime_of, optimised
from tests.helpers.nets import Net, graph_of


@pytest.fixture
def layout():
    """Here the cost model decides."""


@pytest.fixture
def all_planes(monkeypatch):
    """Moves every layer that can move. The disk cache does not know, so compile afresh."""
    monkeypatch.setattr(channels_first, "_saving", lambda node, lanes: 1 << 60)


def anchors(model):
    return [group.anchor.op if group.anchor else "map" for group in fuse(optimised(model))]


def random_window(net, seed):
    rng, rank = net.rng, (2, 1, 2, 3)[seed % 4]
    kernel, strides, dilations = (rng.integers(1, n, rank).tolist() for n in (5, 4, 3))
    if rank == 1:
        kernel, strides = [(2, 13, 9)[seed % 3]], [(5, 1, 4)[seed % 3]]
    pads = [int(rng.integers(k)) for k in kernel * 2]
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return kernel, {"strides": strides, "dilations": dilations, "pads": pads}, reach


@pytest.mark.parametrize("seed", range(12))
def test_random_windows_at_open_sizes(seed, all_planes):
    net = Net(seed=seed)
    kernel, attributes, reach = random_window(net, seed)
    groups, depth, filters = [(3, 1, 1), (2, 1, 2), (2, 3, 7), (1, 2, 67)][seed // 3]
    names = "dhw"[-len(kernel) :]
    x = net.input(["batch", groups * depth, *names])
    y = layers.conv(net, x, groups * depth, groups * filters, kernel, groups, **attributes)
    model = net.model(net.Relu(y), net.MaxPool(x, kernel_shape=kernel, **attributes))
    assert {"conv_planes", "pool_planes"} <= set(anchors(model))
    compiled, peer = compile_afresh(model), onnxruntime_of(model)
    for batch, extra in [(1, (0, 0, 0)), (2, (3, 5, 9)), (1, (1, 47, 30)), (1, (0, 9, 2500))]:
        sizes = zip(names, reach, extra[-len(kernel) :], strict=True)
        feeds = net.feeds(batch=batch, **{name: least + more for name, least, more in sizes})
        assert_close(compiled.run(feeds), peer(feeds), note=f"at {feeds['x0'].shape}")


def test_pointwise_layers_with_a_residual(all_planes):
    net = Net()
    x = net.input([2, 5, "h", "w"])
    y = layers.conv(net, net.Relu(layers.conv(net, x, 5, 13, (1, 1))), 13, 5, (1, 1))
    model = net.model(net.Sigmoid(net.Add(y, x)))
    assert anchors(model) == ["conv_planes"] * 2
    compiled, peer = compile_afresh(model), onnxruntime_of(model)
    for feeds in (net.feeds(h=h, w=w) for h, w in [(1, 1), (4, 12), (7, 5), (51, 47)]):
        assert_close(compiled.run(feeds), peer(feeds))


def test_nan_and_infinity_reach_only_the_windows_that_hold_them(width, all_planes):
    net = Net()
    x = net.input([1, 4, 21, 19])
    largest = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    model = net.model(largest, layers.conv(net, x, 4, 6, group=2))
    feeds = net.feeds()
    feeds["x0"][0, 0, 4, 18], feeds["x0"][0, 1, 9, 0], feeds["x0"][0, 3] = np.nan, np.inf, -np.inf
    want = interpret(graph_of(model), feeds)
    assert_close(compile_afresh(model, width).run(feeds), want)
    assert_close(interpret(optimised(model), feeds), want)


@pytest.mark.parametrize(("op", "size", "stride"), [("MaxPool", 9, 1), ("AveragePool", 8, 8)])
def test_a_large_pool_takes_one_axis_at_a_time(op, size, stride):
    net = Net()
    window = {"kernel_shape": [size, size + 1], "strides": [stride] * 2, "pads": [4, 3, 2, 1]}
    model = net.model(getattr(net, op)(net.input([2, 3, 25, 42]), **window))
    assert sum(x.startswith("pool") for x in anchors(model)) == 2
    feeds = net.feeds()
    assert_close(compile_afresh(model).run(feeds), onnxruntime_of(model)(feeds))


def test_a_lone_depthwise_layer_needs_no_transposition():
    net = Net()
    y = layers.conv(net, net.input([1, 48, 40, 40]), 48, 48, group=48)
    assert anchors(net.model(net.Relu(y))) == ["conv_planes"]


def test_a_depthwise_layer_between_wide_products_stays_channels_last():
    net = Net()
    x = layers.conv(net, net.input([1, 256, 14, 14]), 256, 512, (1, 1))
    x = layers.conv(net, net.Relu(layers.conv(net, x, 512, 512, group=512)), 512, 256, (1, 1))
    assert anchors(net.model(x)) == ["map", "matmul", "conv", "matmul", "map"]


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    gains = dict(enumerate(rng.integers(-9, 10, 7).tolist()))
    pairs = [pair for pair in itertools.combinations(gains, 2) if rng.random() < 0.35]
    ties = {pair: int(rng.integers(7)) for pair in pairs}

    def worth(moved):
        cut = sum(n for (a, b), n in ties.items() if (a in moved) != (b in moved))
        return sum(gains[x] for x in moved) - cut

    subsets = (set(x) for size in range(8) for x in itertools.combinations(gains, size))
    assert best_to_move(gains, ties) == max(subsets, key=worth)
