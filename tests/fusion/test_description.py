"""Kernel digests stay as releases computed them, or users' tuning tables would stop applying."""

import ml_dtypes
import numpy as np
import pytest

from kernweave.contract.symbolic import Symbol, maximum
from kernweave.fusion.description import serialised
from kernweave.machine.target import resolve_target
from kernweave.passes import pipeline
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import Precision
from kernweave.plan.program import plan_program
from tests.helpers.nets import Net, graph_of


def windows(net):
    x = net.Conv(net.input(["n", 32, "h", 28]), net.weight(32, 32, 3, 3), pads=[1] * 4)
    return net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[0, 1, 1, 1])


def recurrent(net):
    weights = net.weight(1, 32, 4), net.weight(1, 32, 8)
    return net.LSTM(net.input(["steps", 2, 4]), *weights, hidden_size=8, clip=3.0)


def attention(net):
    q, k, v = net.input([2, "n", 16]), net.input([2, 16, "m"]), net.input([2, "m", 16])
    return net.MatMul(net.Softmax(net.Add(net.Mul(net.MatMul(q, k), 0.3), net.input(["m"]))), v)


def ordered(net):
    best, _ = net.TopK(net.input(["n", 50], "int32"), [3], outputs=2)
    return net.CumSum(best, np.int64(1))


def dense(net):
    return net.Relu(net.MatMul(net.input(["n", 64]), net.weight(64, 48), name="dense"))


def digests(build, precision):
    net, target = Net(), resolve_target("x86-64-v3")
    asked = precision if isinstance(precision, Precision) else Precision.of(precision)
    graph = optimise(graph_of(net.model(build(net))), target, asked)
    return list(dict.fromkeys(step.generated.digest for step in plan_program(graph, target).steps))


# The first half of each digest, as the first release computed it from `repr`.
RELEASED = [
    (
        windows,
        None,
        "1049e0fd f626c300 3b6007d9 a39cadff 82419062",
    ),
    (recurrent, None, "4ad44d42 21d51d22 40f7c633"),
    (attention, None, "93878458 fadb9d14"),
    (ordered, None, "e43cc411 38ca4957"),
    (dense, "bf16", "711454c9"),
    (dense, Precision.by_layer({"dense": "int4"}), "f3977ced 5fca875d"),
]


@pytest.mark.parametrize(("build", "precision", "released"), RELEASED)
def test_digests_are_those_of_the_first_release(build, precision, released, monkeypatch):
    """That release had neither of these passes, which lead to other kernels."""
    monkeypatch.setattr(pipeline, "use_channels_first", lambda graph, **_: graph)
    monkeypatch.setattr(pipeline, "keep_transposes_apart", lambda graph: graph)
    found = digests(build, precision)
    assert [digest[:8] for digest in found] == released.split()
    assert {len(digest) for digest in found} == {16}


N = Symbol("n").expr


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (((), (1,), (None, True, -0.0)), "((), (1,), (None, True, -0.0))"),
        (("it's", b"\0"), """("it's", b'\\x00')"""),
        ((np.dtype(bool), np.dtype(ml_dtypes.bfloat16)), "(dtype('bool'), dtype(bfloat16))"),
        ((np.float32(0.1), np.int64(-3), np.True_), "(np.float32(0.1), np.int64(-3), np.True_)"),
        (1 - 2 * N, "-2*n + 1"),
        (maximum((N + 1) // 3, 2), "max(((n + 1)//3), 2)"),
    ],
)
def test_each_kind_of_value_has_a_fixed_text(value, text):
    assert serialised(value) == text


def test_a_value_with_no_stored_form_is_refused():
    with pytest.raises(TypeError, match="frozenset"):
        serialised((frozenset([1]),))
