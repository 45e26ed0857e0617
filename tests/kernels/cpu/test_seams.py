"""A concat or a pad along the vectorised axis is computed piece by piece."""

import numpy as np
import pytest

import kernweave
from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net


@pytest.mark.parametrize("widths", [(24, 24, 24), (1, 37, 0, 16, 5), (3,) * 12, (13,) * 9], ids=str)
def test_operands_that_end_inside_a_vector(widths, width):
    net = Net()
    parts = [net.Mul(net.input(["n", size]), net.weight(size)) for size in widths]
    joined = net.Concat(*parts, axis=1)
    # A second concat has its seams elsewhere, and a slice moves them.
    shifted = net.Concat(net.Slice(joined, [5], [sum(widths)], [1]), net.input(["n", 5]), axis=1)
    y = net.Add(shifted, net.weight(sum(widths)))
    check_compiled(net.model(y), [net.feeds(n=n) for n in (0, 1, 67)], width)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_operands_of_open_lengths_that_take_several_runs(dtype):
    net = Net()
    y = net.Concat(*(net.input([2, size], dtype) for size in ("n", 3, "m")), axis=1)
    sizes = [(0, 0), (1, 40), (2500, 7), (33, 4200)]
    check_compiled(net.model(y), [net.feeds(n=n, m=m) for n, m in sizes], "cpu")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("channels", [1, 3, 16])
def test_pads_of_open_images(mode, channels):
    net, pads = Net(), [(2, 1), (3, 19), (0, 0)]
    x = net.input(["h", "w", channels], "uint8" if channels == 3 else "float32")
    y = net.Pad(x, np.array(pads).T.ravel(), mode=mode)
    model = kernweave.compile(net.model(y))
    for height, width in [(2, 2), (3, 21), (2, 2100)]:
        feeds = net.feeds(h=height, w=width)
        np.testing.assert_array_equal(model.run(feeds)[y], np.pad(feeds[x], pads, mode))
