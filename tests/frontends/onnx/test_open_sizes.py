"""Windows, crops and weights of open sizes, against ONNX Runtime and NumPy."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave.contract.signature import LARGEST_SIZE
from kernweave.contract.symbolic import Symbol, ceil_div, evaluate, maximum
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import SizeError
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.nets import Net, graph_of

n = Symbol("n").expr


def last_size(model):
    return only(graph_of(model).outputs).shape[-1]


@pytest.mark.parametrize(("taps", "stride"), [(1, 2), (2, 2), (3, 2), (3, 1), (2, 4), (5, 3)])
def test_same_padding_divides_the_size_by_the_stride(taps, stride):
    net = Net()
    x = net.input([1, 1, "n"])
    for mode in ["SAME_UPPER", "SAME_LOWER"] * 3:
        x = net.Conv(x, net.weight(1, 1, taps), strides=[stride], auto_pad=mode)
        x = net.MaxPool(x, kernel_shape=[taps], strides=[stride], auto_pad=mode, ceil_mode=1)
    assert last_size(net.model(x)) == ceil_div(n, stride**12)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_of_an_open_size_is_that_of_a_fixed_size(mode):
    for taps, stride, dilation in itertools.product([1, 2, 3], [1, 2, 5], [1, 2]):
        net, how = Net(), {"strides": [stride], "dilations": [dilation], "auto_pad": mode}
        x, w = net.input([1, 1, "n"]), net.rng.standard_normal(taps).astype(np.float32)
        model = net.model(net.Conv(x, w.reshape(1, 1, -1), **how))
        graph = graph_of(model)
        for size in range(1, 12):
            feeds, places = net.feeds(n=size), -(-size // stride)
            needed = max((places - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
            low = (needed + (mode == "SAME_LOWER")) // 2
            padded = np.pad(feeds[x].ravel(), (low, needed - low))
            want = [padded[p * stride :: dilation][:taps] @ w for p in range(places)]
            np.testing.assert_allclose(only(interpret(graph, feeds)).ravel(), want, atol=1e-5)


def test_eighty_halvings_do_not_overflow():
    size = n
    for _ in range(80):
        size = ceil_div(size, 2)
    assert size == ceil_div(ceil_div(n, 2**40), 2**40)


def test_crops_of_crops_collapse():
    net = Net()
    x = net.input(["n"])
    for _ in range(40):
        x = net.Slice(x, [1], [-1])
    for _ in range(10):
        x = net.Slice(net.Slice(x, [2], [2**63 - 1]), [0], [-1])
    assert last_size(net.model(x)) == maximum(n - 110, 0)


def test_the_parts_of_a_cut_add_up_to_the_whole():
    net = Net()
    x = net.input(["n"])
    parts = net.Slice(x, [3], [2**63 - 1]), net.Slice(x, [0], [3])
    assert last_size(net.model(net.Concat(*parts, axis=0))) == n


def test_slices_of_slices_against_numpy():
    bounds = [-(2**63), -LARGEST_SIZE, -7, -2, -1, 0, 1, 3, 8, LARGEST_SIZE, 2**63 - 1]
    for seed in range(300):
        net, cuts = Net(seed=seed), []
        x = y = net.input(["n"])
        for _ in range(3):
            start, end = (bounds[i] for i in net.rng.integers([0, 3], [9, len(bounds)]))
            start, end = (end, start) if net.rng.random() < 0.1 else (start, end)
            cuts.append(slice(start, end, int(net.rng.choice([1, 1, 2]))))
            y = net.Slice(y, [start], [end], [0], [cuts[-1].step])
        graph = graph_of(net.model(y))
        for size in (0, 1, 2, 5, 9, 20):
            feeds = net.feeds(n=size)
            want = feeds[x][cuts[0]][cuts[1]][cuts[2]]
            assert evaluate(only(graph.outputs).shape[0], {"n": size}.get) == len(want), cuts
            np.testing.assert_array_equal(only(interpret(graph, feeds)), want, str(cuts))


OPEN_WEIGHTS = {
    "filters": ("Conv", 4, ["k", 4, 3, 3], "k", {"pads": [1] * 4}),
    "pointwise": ("Conv", "c", ["k", "c", 1, 1], "k", {}),
    "channels": ("Conv", "c", ["k", "c", 3, 2], "k", {"pads": [1, 0, 0, 1], "strides": [2, 1]}),
    "groups": ("Conv", "2c", ["2k", "c", 2, 2], "2k", {"group": 2}),
    "depthwise": ("Conv", 2, ["2k", 1, 3, 3], "2k", {"group": 2}),
    "transposed": ("ConvTranspose", "c", ["c", "k", 3, 3], "k", {"strides": [2, 2]}),
    "transposed groups": ("ConvTranspose", "2c", ["2c", "k", 2, 2], "2k", {"group": 2}),
}


def open_feeds(net, c, k):
    return net.feeds(**{"c": c, "k": k, "2c": 2 * c, "2k": 2 * k})


@pytest.mark.parametrize("name", OPEN_WEIGHTS)
def test_weights_with_open_filters_and_channels(name):
    op, channels, weights, filters, how = OPEN_WEIGHTS[name]
    net = Net()
    inputs = net.input([2, channels, 6, 5]), net.input(weights), net.input([filters])
    model = net.model(net.Relu(net.node(op, *inputs, **how)))
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for c, k in [(1, 1), (3, 5), (20, 70), (300, 2)]:
        feeds = open_feeds(net, c, k)
        assert_close(compiled.run(feeds), oracle(feeds), note=f"{c} {k}")
    assert only(compiled.run(open_feeds(net, 3, 0))).shape[:2] == (2, 0)


@pytest.mark.parametrize("channels", [3, "c"])
def test_integer_weights_with_open_filters(channels):
    net = Net()
    x, w = net.input([1, channels, 5, 5], "uint8"), net.input(["k", channels, 2, 2], "uint8")
    model = net.model(net.ConvInteger(x, w, np.uint8(3), np.uint8(5), pads=[1] * 4))
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for c, k in [(1, 1), (6, 5), (21, 40)]:
        feeds = net.feeds(c=c, k=k)
        assert_close(compiled.run(feeds), oracle(feeds))


def test_weights_that_do_not_fit_are_refused_with_their_sizes():
    net = Net()
    y = net.Conv(net.input([1, "c", 3]), net.input(["k", "d", 2]), group=2)
    compiled = kernweave.compile(net.model(y))
    with pytest.raises(SizeError, match="Conv.*does not split into 2 groups.*k = 3"):
        compiled.run(net.feeds(c=4, d=2, k=3))
    with pytest.raises(SizeError, match="Conv.*does not fit the channels.*c = 5"):
        compiled.run(net.feeds(c=5, d=2, k=4))
