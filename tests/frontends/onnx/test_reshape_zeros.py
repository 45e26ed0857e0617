"""A computed 0 in a Reshape gives ONNX Runtime's shape or an error, and never another shape."""

import itertools

import pytest

import kernweave
from kernweave.support.errors import SizeError
from tests.helpers.checks import only, onnxruntime_of
from tests.helpers.nets import Net


def reshaping(entries, **attributes):
    """Of a tensor [a, b]. Each entry is a number, or a size of that tensor or of another, [c]."""
    net = Net()
    x, other = net.input(["a", "b"]), net.input(["c"])
    sizes = {"a": net.Shape(x, end=1), "b": net.Shape(x, start=1), "c": net.Shape(other)}
    shape = net.Concat(*(sizes.get(n, [n]) for n in entries), axis=0)
    return net, net.model(net.Reshape(x, shape, **attributes))


@pytest.mark.parametrize("entries", ["ba", "cb", "ac", "cc", "abc", ("c", -1), (-1, "c")])
def test_the_shape_is_the_standards_or_the_call_is_refused(entries):
    net, model = reshaping(entries)
    compiled, oracle, answered = kernweave.compile(model), onnxruntime_of(model), 0
    for a, b, c in itertools.product([0, 1, 2], repeat=3):
        feeds = net.feeds(a=a, b=b, c=c)
        try:
            found = only(compiled.run(feeds)).shape
        except SizeError:
            continue
        if -1 in list(entries) and c == 0 == (a, b)[entries.index("c")]:
            continue  # -1 beside a size of 0 could stand for anything
        assert found == only(oracle(feeds)).shape
        answered += 1
    assert answered


def test_the_error_names_the_node_and_fixed_sizes_follow_the_standard():
    net, model = reshaping("cb")
    feeds = net.feeds(a=3, b=0, c=0)
    with pytest.raises(SizeError, match="Reshape.*without allowzero.*c = 0"):
        kernweave.compile(model).run(feeds)
    assert only(kernweave.compile(model, shapes={"c": 0}).run(feeds)).shape == (3, 0)


@pytest.mark.parametrize(("entries", "allowzero", "shape"), [("ab", 0, (0, 3)), ("ba", 1, (3, 0))])
def test_an_empty_batch_runs_where_its_zero_is_a_zero(entries, allowzero, shape):
    net, model = reshaping(entries, allowzero=allowzero)
    assert only(kernweave.compile(model).run(net.feeds(a=0, b=3, c=1))).shape == shape
