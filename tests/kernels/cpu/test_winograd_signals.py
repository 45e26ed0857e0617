"""Winograd's algorithm for long filters on one axis, for dilated ones and for large images."""

import numpy as np
import pytest

from kernweave.ir.interpreter import interpret
from kernweave.support.difference import relative_error
from tests.helpers import layers
from tests.helpers.checks import check_compiled, compile_afresh, only, optimised
from tests.helpers.nets import Net, graph_of


def tiled(model, precision=None):
    return "from_tiles" in {node.op for node in optimised(model, precision=precision).nodes}


def check_both_meanings(model, feeds, target):
    """The compiled code, and the interpreter on the rewritten graph, match a direct convolution."""
    assert tiled(model)
    check_compiled(model, feeds, target, tolerance=2e-5)
    direct, rewritten = (only(interpret(x, feeds[-1])) for x in (graph_of(model), optimised(model)))
    assert relative_error(rewritten, direct) < 1e-5


@pytest.mark.parametrize(
    ("taps", "dilation", "pads"),
    [(3, 2, [2, 2]), (4, 1, [3, 0]), (7, 3, [9, 9]), (11, 5, [50, 0]), (17, 1, [8, 9])],
)
def test_signals_of_any_length(taps, dilation, pads):
    net, channels = Net(), 211
    x = net.input(["batch", channels, "n"])
    y = layers.conv(net, x, channels, channels, (taps,), dilations=[dilation], pads=pads)
    feeds = [net.feeds(batch=b, n=n) for b, n in [(0, 5), (1, 1), (1, 4), (3, 21), (2, 61)]]
    check_both_meanings(net.model(net.LeakyRelu(y)), feeds, "cpu")


def test_an_infinity_reaches_only_the_outputs_whose_taps_see_it(width):
    """The filter is padded with a tap of 0, which must not turn the infinity into a NaN."""
    net = Net()
    y = layers.conv(net, net.input([1, 130, 300]), 130, 133, (7,), dilations=[2], pads=[0, 1])
    feeds = net.feeds()
    feeds["x0"][0, 3, 100], feeds["x0"][0, 129, 299] = np.inf, np.nan
    check_both_meanings(net.model(y), [feeds], width)


def test_a_dilated_image_filter():
    net = Net()
    y = layers.conv(net, net.input([1, 67, "h", "w"]), 67, 65, dilations=[2, 3], pads=[2, 3, 1, 4])
    feeds = [net.feeds(h=h, w=w) for h, w in [(2, 1), (8, 12), (19, 27)]]
    check_both_meanings(net.model(y), feeds, "cpu")


def test_a_large_image_of_few_channels_stays_direct():
    def model(side):
        net = Net()
        return net.model(layers.conv(net, net.input([1, 32, side, side]), 32, 32))

    assert tiled(model(56))
    assert not tiled(model(512))


def test_the_tiles_of_a_large_image_are_stored_product_by_product():
    net = Net()
    model = net.model(layers.conv(net, net.input([2, 80, "h", "w"]), 80, 72))
    (product,) = (x for x in optimised(model).nodes if x.op == "matmul" and not x.static)
    assert product.inputs[0].op == "copy"
    check_both_meanings(model, [net.feeds(h=h, w=w) for h, w in [(3, 3), (19, 27)]], "cpu")


def test_16_bit_weights_keep_their_accuracy():
    net = Net()
    model = net.model(layers.conv(net, net.input([1, 128, 200]), 128, 144, (11,)))
    assert tiled(model, "f16")
    feeds = net.feeds()
    found = only(compile_afresh(model, precision="f16").run(feeds))
    assert relative_error(found, only(interpret(graph_of(model), feeds))) < 1e-3


@pytest.mark.parametrize("case", ["few channels", "strided", "compared"])
def test_signals_that_stay_direct(case):
    net, channels = Net(), 32 if case == "few channels" else 256
    strides = [2 if case == "strided" else 1]
    y = layers.conv(net, net.input([1, channels, 400]), channels, channels, (7,), strides=strides)
    assert not tiled(net.model(net.Sign(y) if case == "compared" else y))


def test_a_long_filter_needs_no_constant_that_grows_with_the_square_of_its_length():
    net, taps = Net(), 1023
    model = net.model(net.Conv(net.input([1, 16, 1500]), net.weight(16, 16, taps)))
    assert tiled(model)
    assert max(x.size for x in optimised(model).nodes if x.op == "constant") == 16 * 16 * taps
