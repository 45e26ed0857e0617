"""Products and attention whose rows are so few that the other operand is read where it lies."""

import numpy as np
import pytest

from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_of_open_sizes(width, is_transposed):
    net = Net()
    left, right = (
        net.input([2, "m", "k"]),
        net.input([2, "n", "k"] if is_transposed else [2, "k", "n"]),
    )
    right = net.Transpose(right, perm=[0, 2, 1]) if is_transposed else right
    model = net.model(net.Relu(net.MatMul(left, right)))
    sizes = [
        (1, 64, 300),
        (1, 37, 17),
        (1, 1, 1),
        (1, 0, 5),
        (1, 1100, 65),
        (1, 20_000, 3),
        (2, 9, 70),
        (3, 70, 4200),
        (4, 4100, 33),
        (5, 40, 40),
    ]
    check_compiled(model, [net.feeds(m=m, k=k, n=n) for m, k, n in sizes], width)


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


def attention(net, queries, depth, features):
    q, k = net.input([2, queries, depth], name="q"), net.input([2, "k", depth], name="k")
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), np.float32(0.3))
    weights = net.Softmax(net.Add(scores, net.input([queries, "k"], name="bias")))
    return net.model(net.Neg(net.MatMul(weights, net.input([2, "k", features], name="v"))))


@pytest.mark.slow
def test_attention_of_few_queries(width):
    net = Net()
    model = attention(net, "q", 40, 70)
    calls = [net.feeds(q=q, k=k) for q, k in [(1, 1), (1, 1300), (2, 513), (2, 16), (3, 9), (1, 0)]]
    calls[1]["bias"][:, :600] = -np.inf  # The whole first block is masked.
    calls[2]["bias"][0, -1] = 60  # The peak comes last.
    calls[3]["bias"][0], calls[3]["bias"][1, 3] = -np.inf, np.nan
    check_compiled(model, calls, width)


def test_attention_of_one_query_adds_very_many_keys_accurately():
    net = Net()
    model, feeds = attention(net, 1, 3, 2), net.feeds(k=400_000)
    feeds["v"] += 5
    check_compiled(model, feeds, tolerance=2e-6)
