"""A computed 0 in a Reshape stands for the input's size, as it does in ONNX Runtime."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave.contract.symbolic import Symbol
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.support.errors import SizeError
from tests.helpers.checks import assert_identical, only, onnxruntime_of
from tests.helpers.nets import Net


def reshaping(entries, **attributes):
    """Of a tensor [a, b]. Each entry is a number, or a size of that tensor or of another, [c]."""
    net = Net()
    x, other = net.input(["a", "b"]), net.input(["c"])
    sizes = {"a": net.Shape(x, end=1), "b": net.Shape(x, start=1), "c": net.Shape(other)}
    shape = net.Concat(*(sizes.get(n, [n]) for n in entries), axis=0)
    return net, net.model(net.Reshape(x, shape, **attributes))


@pytest.mark.parametrize("entries", ["ba", "cb", "ac", "cc", "abc", ("c", -1), (-1, "c")])
def test_the_result_or_the_refusal_is_the_standards(entries):
    net, model = reshaping(entries)
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for a, b, c in itertools.product([0, 1, 2], repeat=3):
        if -1 in list(entries) and c == 0 == (a, b)[entries.index("c")]:
            continue  # -1 beside a size of 0 could stand for anything
        feeds = net.feeds(a=a, b=b, c=c)
        try:
            want = oracle(feeds)
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            with pytest.raises(SizeError, match="Reshape"):
                compiled.run(feeds)
        else:
            assert_identical(compiled.run(feeds), want, f"{a} {b} {c}")


def test_a_count_of_0_from_data_copies_the_size():
    net = Net()
    hits = net.NonZero(net.input([4], "bool"))
    shape = net.Concat(net.Shape(hits, start=1), [-1], axis=0)
    model = net.model(net.Relu(net.Reshape(net.input([3, 4]), shape)))
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for count in range(5):
        feeds = net.feeds() | {"x0": np.arange(4) < count}
        assert_identical(compiled.run(feeds), oracle(feeds))


def test_a_transformers_reshapes_keep_plain_sizes_and_need_no_general_build():
    net = Net()
    x = net.input(["b", "n", 8])
    batch, length = net.Shape(x, end=1), net.Shape(x, start=1, end=2)
    heads = net.Reshape(x, net.Concat(batch, length, [-1, 4], axis=0))
    heads = net.Transpose(heads, perm=[0, 2, 1, 3])
    heads = net.Reshape(heads, net.Concat(net.Mul(batch, [2]), [-1, 4], axis=0))
    y = net.Reshape(net.Reshape(heads, [-1, 8]), net.Concat(batch, length, [8], axis=0))
    imported = open_model_file(locate(net.model(y))).convert(None)
    assert only(imported.graph.outputs).shape == (Symbol("b").expr, Symbol("n").expr, 8)
    assert imported.general is None


@pytest.mark.parametrize(("entries", "allowzero", "shape"), [("ab", 0, (0, 3)), ("ba", 1, (3, 0))])
def test_an_empty_batch_runs_where_its_zero_is_a_zero(entries, allowzero, shape):
    net, model = reshaping(entries, allowzero=allowzero)
    assert only(kernweave.compile(model).run(net.feeds(a=0, b=3, c=1))).shape == shape
