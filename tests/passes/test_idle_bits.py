"""Float32 weights that fit 16 bits exactly are stored in 16 bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.helpers.checks import check_compiled, optimised, products_in
from tests.helpers.nets import Net


def weights(dtype):
    values = np.random.default_rng(0).normal(size=(515, 257)).astype(dtype).astype(np.float32)
    values[0, :3] = -0.0, ml_dtypes.finfo(dtype).smallest_subnormal, -1000
    return values


def product(values, rows="n"):
    net = Net()
    return net, net.model(net.Gemm(net.input([rows, 257]), values, transB=1))


def stored_type(model, target="x86-64-v3"):
    (node,) = products_in(optimised(model, target))
    return node.inputs[1].dtype


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_result_keeps_float32s_accuracy(dtype, width):
    net, model = product(weights(dtype))
    assert stored_type(model) == dtype
    check_compiled(model, [net.feeds(n=n) for n in (1, 40)], width)


@pytest.mark.parametrize("odd_one", [1 + 2.0**-12, 1e-9, 70001, np.nan])
def test_one_weight_that_does_not_fit_keeps_all_in_float32(odd_one):
    values = weights(np.float16)
    values[-1, -2] = odd_one
    assert stored_type(product(values)[1]) == np.float32


def test_many_rows_keep_float32():
    assert stored_type(product(weights(np.float16), rows=200)[1]) == np.float32
