"""Sorting, and operators whose result's size depends on the data."""

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import assert_identical, compile_afresh, onnxruntime_of
from tests.helpers.nets import Net, graph_of


def awkward_numbers(rng, shape, dtype):
    """Many ties, and the type's extremes."""
    if np.dtype(dtype).kind == "f":
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0]
        return rng.choice(np.array([*special, *rng.standard_normal(200)], dtype), shape)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice(np.array([low, low + 1, high - 1, high, *range(100)], dtype), shape)


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("float32", 1), ("float64", 0), ("int64", 1), ("uint32", 0)],
)
def test_top_k_is_stable_with_k_at_run_time(dtype, largest, rng):
    net = Net()
    x, k = net.input(["n", 2], dtype), net.input([1], "int64")
    model = net.model(*net.TopK(x, k, axis=0, largest=largest, outputs=2))
    graph, compiled = graph_of(model), kernweave.compile(model, threads=2)
    for length, count in [
        (0, 0),
        (1, 1),
        (9, 0),
        (12, 12),
        (67, 67),
        (131, 50),
        (1500, 3),
        (1501, 40),
    ]:
        feed = {x: awkward_numbers(rng, (length, 2), dtype), k: np.array([count])}
        places = np.empty((count, 2), np.int64)
        for n, column in enumerate(feed[x].T.tolist()):
            keys = [(value != value, value if value == value else 0) for value in column]
            places[:, n] = sorted(range(length), key=keys.__getitem__, reverse=largest)[:count]
        want = dict(
            zip(graph.outputs, [np.take_along_axis(feed[x], places, 0), places], strict=True)
        )
        assert_identical(interpret(graph, feed), want)
        assert_identical(compiled.run(feed), want, f"{count} of {length}")
    for count in (-1, 1502):
        with pytest.raises(InputError, match="cannot take"):
            compiled.run(feed | {k: np.array([count])})


def agree(model, feeds, oracle):
    graph, compiled = graph_of(model), kernweave.compile(model, threads=2)
    for feed in feeds:
        want = dict(zip(graph.outputs, oracle(feed), strict=True))
        assert_identical(interpret(graph, feed), want)
        assert_identical(compiled.run(feed), want)


def test_non_zero_and_compress():
    net = Net()
    x, mask = net.input(["a", "b", 3], "int32"), net.input(["m"], "bool")
    model = net.model(net.NonZero(x), net.Compress(x, mask, axis=1))
    feeds = [net.feeds(a=a, b=b, m=m) for a, b, m in [(5, 40, 37), (0, 2, 2), (2, 1, 0)]]
    feeds.append({name: np.zeros_like(array) for name, array in feeds[0].items()})
    agree(model, feeds, lambda f: [np.array(np.nonzero(f[x])), np.compress(f[mask], f[x], 1)])


@pytest.mark.parametrize(("axis", "is_sorted"), [(None, 1), (1, 0)])
def test_unique(axis, is_sorted, rng):
    net = Net()
    x = net.input(["a", "b"])
    model = net.model(*net.Unique(x, axis=axis, sorted=is_sorted, outputs=4))

    def oracle(feed):
        values, firsts, inverse, counts = np.unique(feed[x], True, True, True, axis)
        order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
        inverse = np.argsort(order)[inverse.ravel()]
        return values.take(order, axis), firsts[order], inverse, counts[order]

    pool = np.float32([-1, 0, 2, np.nan if axis is None else np.inf])
    agree(model, [{x: rng.choice(pool, shape)} for shape in [(3, 150), (1, 1), (2, 0)]], oracle)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_matches_onnx_runtime(centred, rng):
    net = Net()
    boxes, scores, most = net.input([2, "n", 4]), net.input([2, 3, "n"]), net.input([1], "int64")
    limit = most if centred else [30]
    model = net.model(
        net.NonMaxSuppression(boxes, scores, limit, [0.3], [0.2], center_point_box=centred)
    )
    feeds = [
        {
            boxes: rng.random((2, n, 4), "f4"),
            scores: rng.random((2, 3, n), "f4").round(2),
            most: np.array([count]),
        }
        for n, count in [(203, 2**63 - 1), (203, 5), (1, 1), (7, 0), (0, 4)]
    ]
    reference = onnxruntime_of(model)
    agree(model, feeds, lambda feed: reference(feed).values())


def test_a_gpu_refuses_sorting_by_name(gpu):
    net = Net()
    model = net.model(*net.TopK(net.input([3, 9]), [2], outputs=2, name="best"))
    with pytest.raises(UnsupportedError, match=r"best.*top_k is not supported on a GPU"):
        compile_afresh(model, "cuda:sm_80")


@pytest.mark.parametrize("spread, most", [(3, 20), (12, 20), (40, 900)])
def test_suppression_that_needs_several_batches(spread, most, rng):
    corners = rng.uniform(0, spread, (1, 700, 2))
    boxes = np.concatenate([corners, corners + 8], 2, dtype=np.float32)
    scores = rng.integers(1, 200, (1, 2, 700)).astype(np.float32)  # with ties
    net = Net()
    names = net.input(boxes.shape), net.input(scores.shape)
    y = net.NonMaxSuppression(*names, np.array([most]), np.array([0.3], np.float32))
    model, feeds = net.model(y), dict(zip(names, (boxes, scores), strict=True))
    got, want = kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds)
    np.testing.assert_array_equal(got[y], want[y])
