"""Transposes and strided reads, which move whole vectors and shuffle them."""

import numpy as np
import pytest

from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("side", [2, 3, 19, "m"])
def test_transposes_in_both_directions(dtype, side):
    net = Net()
    tall, wide = net.input(["n", side], dtype), net.input([side, 45], dtype)
    outputs = net.Transpose(tall), net.Transpose(wide), net.Transpose(net.Abs(wide))
    sizes = [(0, 1), (5, 37), (275, 16)]
    check_compiled(net.model(*outputs), [net.feeds(n=n, m=m) for n, m in sizes], "cpu")


def test_tiles_of_open_sizes():
    net = Net()
    y = net.Tile(net.input(["n", "m"]), [2, 3])
    sizes = [(0, 5), (2, 0), (3, 1), (2, 37)]
    check_compiled(
        net.model(y, net.ReduceSum(y, [1])), [net.feeds(n=n, m=m) for n, m in sizes], "cpu"
    )


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_short_steps_and_squares_on_every_width(dtype, width):
    net = Net()
    x, square = net.input([2, 131], dtype), net.input([35, 50], dtype)
    ends = {step: ([0], [131]) if step > 0 else ([-1], [-132]) for step in (2, 3, 4, -1, -3)}
    outputs = [net.Slice(x, start, end, [1], [step]) for step, (start, end) in ends.items()]
    repeated = net.Resize(x, "", np.array([1, 3], "f4"))
    model = net.model(*outputs, repeated, net.Transpose(square))
    check_compiled(model, [net.feeds()], width)
