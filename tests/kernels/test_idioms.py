"""Runs of ops that are computed as a whole keep float32's accuracy and its special values."""

import math

import numpy as np
import pytest

import kernweave
from kernweave.fusion.fuser import fuse
from kernweave.kernels.idioms import find_idioms
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net, graph_of

ENDS = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-30, -1e-30, 1e30, -1e30]
X = np.concatenate([np.linspace(-8, 8, 40_001), np.linspace(-110, 110, 9_001), ENDS], dtype="f4")
HALF, ONE, ZERO, ROOT = (np.float32(n) for n in (0.5, 1, 0, math.sqrt(2)))


def idioms(model):
    groups = fuse(optimise(graph_of(model), resolve_target("cpu")))
    return sorted(x.function.__name__ for group in groups for x in find_idioms(group).values())


def run(build, target, *expected):
    net = Net()
    y = build(net, net.input(["n"]))
    assert idioms(net.model(y)) == list(expected)
    return kernweave.compile(net.model(y), target=target)(x0=X)[y]


def curve(net, x, root=ROOT):
    return net.Add(net.Erf(net.Div(x, root)), ONE)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.Mul(net.Mul(x, curve(net, x)), HALF),
        lambda net, x: net.Mul(curve(net, x), net.Mul(HALF, x)),
        lambda net, x: net.Mul(x, net.Mul(curve(net, x), HALF)),
    ],
)
def test_gelu_in_any_order(build, target):
    got, x = run(build, target, "gelu"), X.astype("f8")
    with np.errstate(invalid="ignore"):
        want = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
    finite = np.isfinite(x)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - want[finite]) <= 2e-7 * np.abs(x[finite])).all()
    assert (np.signbit(got) == np.signbit(x))[finite].all() and not got[finite & (x < -6)].any()


def test_what_only_resembles_gelu_is_left_alone():
    net = Net()
    x, other = net.input(["n"]), net.input(["n"])
    wider = net.Mul(net.Mul(x, curve(net, x, np.float32(1.4143))), HALF)
    gated = net.Mul(net.Mul(other, curve(net, x)), HALF)
    assert idioms(net.model(wider, gated)) == []


def test_sigmoid_plain_and_stable(target):
    def stable(net, x):
        return net.Div(net.Exp(net.Min(x, ZERO)), net.Add(net.Exp(net.Neg(net.Abs(x))), ONE))

    with np.errstate(over="ignore"):
        want = 1 / (1 + np.exp(-X.astype("f8")))
    plain = run(lambda net, x: net.Sigmoid(x), target, "exp_plus_one")
    np.testing.assert_allclose(plain, want, rtol=3e-7, atol=3e-39)
    got = run(stable, target, "_exp_of_negative_part", "exp_of_negative")
    np.testing.assert_allclose(got, want, rtol=3e-7, atol=2e-45)


def test_only_its_own_maximum_keeps_an_exponent_negative():
    net = Net()
    x, other = net.input(["n", 40]), net.input(["n", 40])
    assert idioms(net.model(net.Softmax(x))) == ["exp_of_negative"]
    y = net.Exp(net.Sub(net.Mul(other, np.float32(25)), net.ReduceMax(x, [1])))
    assert idioms(net.model(y)) == []


def test_a_later_pass_reads_what_an_idiom_gave():
    net = Net()
    y = net.LayerNormalization(net.Gelu(net.input(["n", 70])), net.weight(70))
    assert idioms(net.model(y)) == ["gelu"]
    check_compiled(net.model(y), [net.feeds(n=5)], "cpu")
