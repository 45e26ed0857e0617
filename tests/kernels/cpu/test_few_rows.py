"""Products and attention whose rows are so few that the other operand is read where it lies."""

import numpy as np
import pytest

from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_of_open_sizes(target, is_transposed):
    net = Net()
    left, right = (
        net.input([2, "m", "k"]),
        net.input([2, "n", "k"] if is_transposed else [2, "k", "n"]),
    )
    right = net.Transpose(right, perm=[0, 2, 1]) if is_transposed else right
    model = net.model(net.Relu(net.MatMul(left, right)))
    sizes = [
        (1, 64, 300),
        (2, 37, 17),
        (1, 1, 1),
        (1, 0, 5),
        (2, 1100, 65),
        (1, 20_000, 3),
        (3, 9, 70),
    ]
    check_compiled(model, [net.feeds(m=m, k=k, n=n) for m, k, n in sizes], target)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_of_one_row_leaves_the_neighbours_of_a_slice_alone(is_transposed):
    net = Net()
    right = net.Slice(net.input([90, 90], name="w"), [2, 2], [83, 83])
    model = net.model(
        net.MatMul(net.input([1, 81]), net.Transpose(right) if is_transposed else right)
    )
    feeds = net.feeds()
    feeds["w"][83:] = feeds["w"][:, 83:] = feeds["w"][:2] = feeds["w"][:, :2] = np.nan
    check_compiled(model, feeds)
