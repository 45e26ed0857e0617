"""Checks scans and scatters against NumPy and plain loops."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.mesh.preparing import prepared_forms
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import assert_close, assert_identical, check_compiled, only
from tests.helpers.nets import Net, graph_of


def expect(net, wanted, feeds, tolerance=1e-5):
    """`wanted` has a function of the inputs for each output."""
    model = net.model(*wanted)
    graph, compiled = graph_of(model), kernweave.compile(model, threads=3)
    for feed in feeds:
        want = {name: oracle(*feed.values()) for name, oracle in wanted.items()}
        assert_close(interpret(graph, feed), want, tolerance)
        assert_close(compiled.run(feed), want, tolerance)


def test_running_sums_with_a_prologue_and_an_epilogue():
    net, wanted = Net(), {}
    x = net.input(["a", "b", "c"])
    for axis, exclusive, reverse in [(0, 0, 1), (1, 1, 0), (2, 1, 1), (-1, 0, 0)]:

        def oracle(x, axis=axis, exclusive=exclusive, reverse=reverse):
            x = np.flip(x * x, axis) if reverse else x * x
            sums = x.cumsum(axis) - x * exclusive
            return -(np.flip(sums, axis) if reverse else sums)

        sums = net.CumSum(net.Mul(x, x), axis, exclusive=exclusive, reverse=reverse)
        wanted[net.Neg(sums)] = oracle
    shapes = [(3, 12, 1101), (1, 1, 1), (2, 0, 5), (2, 3, 0)]
    expect(net, wanted, [net.feeds(a=a, b=b, c=c) for a, b, c in shapes])


@pytest.mark.parametrize("dtype", ["int64", "uint32"])
def test_integer_totals_are_exact(dtype, rng):
    net = Net(opset=26)
    x = net.input([5, 19], dtype)
    wanted = {
        net.CumSum(x, 1): lambda x: x.cumsum(1, dtype),
        net.CumProd(x, 0): lambda x: x.cumprod(0, dtype),
    }
    expect(net, wanted, [{x: rng.integers(0, np.iinfo(dtype).max, (5, 19), dtype)}])


def test_log_sums_keep_small_terms_and_infinities():
    net, inf = Net(opset=29), np.inf
    x = net.input([3, 4])
    rows = np.float32([[0, -30, 1000, 1000], [-inf, -inf, 2, inf], [inf, inf, np.nan, 0]])
    got = only(kernweave.compile(net.model(net.LogCumSumExp(x, axis=1))).run({x: rows}))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, np.logaddexp.accumulate(rows.astype("f8"), 1), 1e-6)


STEPS = {"none": lambda old, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum}


@pytest.mark.parametrize(
    ("reduction", "dtype", "axis"),
    [("none", "bool", 1), ("add", "float32", 0), ("mul", "int64", 1), ("max", "float16", 0)],
)
def test_duplicates_apply_in_order(reduction, dtype, axis, rng):
    net, step = Net(), STEPS[reduction]
    x, updates = net.input([6, "n"], dtype), net.input([5, "n"], dtype)
    places, rows = net.input([5, "n"], "int32"), net.input([5, 1], "int64")

    def by_elements(x, updates, places, _):
        x = x.copy()
        for i, j in np.ndindex(places.shape):
            where = (i, places[i, j]) if axis else (places[i, j], j)
            x[where] = step(x[where], updates[i, j])
        return x

    def by_rows(x, updates, _, rows):
        x = x.copy()
        for (row,), update in zip(rows, updates, strict=True):
            x[row] = step(x[row], update)
        return x

    wanted = {
        net.ScatterElements(x, places, updates, axis=axis, reduction=reduction): by_elements,
        net.ScatterND(x, rows, updates, reduction=reduction): by_rows,
    }
    feeds = [net.feeds(n=n) for n in (0, 3, 531)]
    for feed in feeds:
        feed[places] = rng.integers(-3, 3, feed[places].shape, "int32")
        feed[rows] = np.array([[1], [-5], [5], [1], [-1]])
    expect(net, wanted, feeds, tolerance=0)


def test_an_integer_mean_rounds_down_without_overflow():
    net, top = Net(opset=29), 2**63 - 1
    x, updates = net.input([3], "int64"), net.input([4], "int64")
    y = net.ScatterElements(x, [0, 0, 1, 1], updates, reduction="mean")
    feed = {x: np.array([top, -top, -7]), updates: np.array([top, top - 1, -top, 1])}
    expect(net, {y: lambda *_: np.array([top - 1, (1 - 2 * top) // 3, -7])}, [feed])


def test_results_do_not_depend_on_threads(rng):
    net = Net()
    x, places = net.input([40, 2000]), net.input([40, 2000], "int64")
    model = net.model(net.CumSum(net.ScatterElements(x, places, x, reduction="add"), 1))
    feed = net.feeds()
    assert_identical(*(kernweave.compile(model, threads=n).run(feed) for n in (1, 8)))


def scatter_then_scan():
    net = Net()
    x, rows, updates = net.input([4, "n"]), net.input([3, 1], "int64"), net.input([3, "n"])
    y = net.ScatterND(x, rows, updates, reduction="add", name="write")
    feed = net.feeds(n=37) | {rows: np.array([[3], [0], [-1]])}
    return net.model(y, net.CumSum(y, 0, reverse=1), net.CumSum(y, 1, exclusive=1)), feed


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_an_index_out_of_range_names_the_node(target, request):
    if target != "cpu":
        request.getfixturevalue("gpu")
    model, feed = scatter_then_scan()
    compiled = check_compiled(model, feed, target)
    runs = (compiled.run, lambda feed: interpret(graph_of(model), feed))
    for run, wrong in itertools.product(runs, (4, -5, 1 << 40)):
        with pytest.raises(InputError, match=f"write.*{wrong}"):
            run(feed | {"x1": np.array([[0], [wrong], [1]])})


def test_tile_machines_refuse_by_name():
    with pytest.raises(UnsupportedError, match=r"(?s)(?=.*scan on a tile)(?=.*scatter on a tile)"):
        prepared_forms(graph_of(scatter_then_scan()[0]), False)


@pytest.mark.parametrize("reverse", [0, 1])
def test_a_scan_in_two_parts_rounds_as_on_one_thread(reverse):
    net = Net()
    y = net.CumSum(net.input([1501, 99]), np.int64(0), reverse=reverse)
    feeds, order = net.feeds(), slice(None, None, -1 if reverse else 1)
    want = np.cumsum(feeds["x0"][order], 0)[order]
    for threads in (1, 2):
        np.testing.assert_array_equal(
            kernweave.compile(net.model(y), threads=threads)(**feeds)[y], want
        )
