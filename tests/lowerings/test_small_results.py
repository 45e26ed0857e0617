"""Activations keep their relative accuracy where their results are tiny."""

import numpy as np
import pytest

import kernweave
from tests.helpers.checks import only
from tests.helpers.nets import Net

X = -np.logspace(-12, 1.5, 64, dtype=np.float32)
WIDE = X.astype(np.float64)
EXACT = {"Elu": np.expm1(WIDE), "Celu": np.expm1(WIDE), "Softplus": np.log1p(np.exp(WIDE))}
EXACT["Selu"] = EXACT["Elu"] * 1.6732632 * 1.050701


@pytest.mark.parametrize("op", EXACT)
def test_an_operator(op):
    net = Net()
    model = kernweave.compile(net.model(net.node(op, net.input(["n"]))))
    np.testing.assert_allclose(only(model(x0=X)), EXACT[op], rtol=1e-6)


@pytest.mark.parametrize("op", ["Elu", "Softplus"])
def test_the_activation_of_a_recurrent_cell(op):
    net, one = Net(), np.ones((1, 1, 1), np.float32)
    y = net.RNN(net.input([1, "n", 1]), one, 0 * one, hidden_size=1, activations=[op])
    found = only(kernweave.compile(net.model(y))(x0=X.reshape(1, -1, 1)))
    np.testing.assert_allclose(found.ravel(), EXACT[op], rtol=1e-6)
