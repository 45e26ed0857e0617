"""Transposed convolution, and the variants of convolution and pooling."""

import numpy as np
import pytest
import torch

import kernweave
from kernweave.fusion.fuser import fuse
from kernweave.ir.interpreter import interpret
from tests.helpers.checks import assert_close, only, onnxruntime_of, optimised
from tests.helpers.nets import Net, graph_of


def random_transposed(seed):
    """A layer, and PyTorch's function for it."""
    net = Net(seed=seed)
    count, groups, depth, filters = (int(n) for n in net.rng.integers(1, 4, 4))
    sizes, strides, dilations = (net.rng.integers(1, top, count).tolist() for top in (5, 5, 4))
    pads = net.rng.integers(0, 3, count).tolist()
    extra = [int(net.rng.integers(stride)) for stride in strides]
    w = net.rng.standard_normal((groups * depth, filters, *sizes), np.float32)
    bias = net.rng.standard_normal(groups * filters, np.float32)
    x = net.input(["n", groups * depth, *"abc"[:count]])
    window = {"strides": strides, "dilations": dilations, "pads": pads * 2}
    y = net.ConvTranspose(x, w, bias, group=groups, output_padding=extra, **window)
    function = getattr(torch.nn.functional, f"conv_transpose{count}d")
    rest = (torch.tensor(w), torch.tensor(bias), strides, pads, extra, groups, dilations)
    return net, y, lambda x: {y: function(torch.tensor(x), *rest).numpy()}


@pytest.mark.parametrize("seed", range(30))
def test_transposed_convolution_matches_pytorch(seed):
    net, y, expected = random_transposed(seed)
    graph, feeds = graph_of(net.model(y)), net.feeds(n=2, a=5, b=7, c=6)
    assert_close(interpret(graph, feeds), expected(feeds["x0"]))
    if seed < 2:
        compiled = kernweave.compile(net.model(y))
        assert_close(compiled.run(feeds), expected(feeds["x0"]))
        assert only(compiled.run(net.feeds(n=0, a=5, b=7, c=6))).size == 0


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID", "output_padding": [1, 0]},
        {"output_shape": [8, 11]},
        {"output_shape": [10, 14], "output_padding": [1, 1]},
        {"output_shape": [8, 13], "auto_pad": "SAME_UPPER"},
        {"pads": [3, 0, 1, 4]},
    ],
    ids=str,
)
def test_transposed_convolution_pads_as_onnxruntime_does(attributes):
    net = Net()
    y = net.ConvTranspose(
        net.input([1, 2, "h", "w"]), net.weight(2, 3, 3, 4), strides=[2, 3], **attributes
    )
    model, feeds = net.model(y), net.feeds(h=4, w=4)
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


def test_same_padding_that_would_be_negative_is_refused():
    net = Net()
    y = net.ConvTranspose(
        net.input([1, 1, 4]), net.weight(1, 1, 1), strides=[2], auto_pad="SAME_UPPER"
    )
    with pytest.raises(kernweave.KernweaveError, match="stride beyond the kernel"):
        graph_of(net.model(y))


def test_an_infinity_reaches_only_the_outputs_under_its_taps():
    net = Net()
    y = net.ConvTranspose(net.input([1, 1, 3]), np.ones((1, 2, 3), "f4"), strides=[2])
    got = only(kernweave.compile(net.model(y)).run({"x0": np.array([[[1, np.inf, 2]]], "f4")}))
    assert got[0, 0].tolist() == [1, 1, np.inf, np.inf, np.inf, 2, 2]


@pytest.mark.parametrize("spatial", [["t"], ["h", "w"]], ids=len)
def test_upsampling_between_convolutions_is_all_products(spatial):
    net, count = Net(), len(spatial)
    x = net.Conv(net.input([1, 16, *spatial]), net.weight(32, 16, *[1] * count))
    window = {"strides": [2] * count, "pads": [1] * 2 * count}
    x = net.ConvTranspose(x, net.weight(32, 16, *[4] * count), net.weight(16), **window)
    y = net.Conv(net.LeakyRelu(x), net.weight(16, 16, *[2] * count))
    model, feeds = net.model(y), net.feeds(t=37, h=5, w=6)
    graph = optimised(model)
    (phases,) = [x for x in graph.nodes if x.op == "conv" and x.inputs[0].shape[-1] == 32]
    assert phases.inputs[1].size == 32 * 16 * 4**count
    assert sum(group.anchor is None for group in fuse(graph)) == 2  # the two ends' layouts
    assert_close(kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_max_pool_indices(dtype, order):
    net = Net()
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 0, 1], "dilations": [2, 1]}
    x = net.input(["n", 3, "h", "w"], dtype)
    model = net.model(*net.MaxPool(x, outputs=2, storage_order=order, ceil_mode=1, **window))
    feeds = net.feeds(n=2, h=7, w=6)
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


def test_float64_convolution():
    net = Net()
    w = net.rng.standard_normal((6, 2, 3, 2))
    y = net.Conv(net.input([2, 4, "h", 6], "float64"), w, group=2, strides=[2, 1], pads=[1, 0] * 2)
    feeds = net.feeds(h=7)
    want = torch.conv2d(torch.tensor(feeds["x0"]), torch.tensor(w), None, (2, 1), (1, 0), 1, 2)
    assert_close(kernweave.compile(net.model(y)).run(feeds), {y: want.numpy()}, 1e-13)
