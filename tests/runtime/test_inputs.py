"""What a call accepts, what it refuses, and whose the returned arrays are."""

import numpy as np
import pytest

import kernweave
from kernweave.support.errors import InputError
from tests.helpers.checks import assert_identical
from tests.helpers.nets import Net

X, IDS = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(3)


@pytest.fixture(scope="module")
def model():
    net = Net()
    x, ids = net.input(["n", 4], name="x"), net.input(["n"], "int64", name="ids")
    shifted = net.Add(x, net.Unsqueeze(net.cast(ids, "float32"), [1]))
    return kernweave.compile(net.model(shifted, x, net.Identity(shifted), net.constant([7])))


def test_the_model_describes_itself(model):
    described = [(port.name, port.dtype, port.shape) for port in model.inputs]
    assert described == [("x", np.float32, ("n", 4)), ("ids", np.int64, ("n",))]
    assert (
        [port.name for port in model.outputs]
        == list(model(x=X, ids=IDS))
        == ["t2", "x", "t3", "c1"]
    )


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X}, "missing input 'ids'"),
        ({"x": X, "ids": IDS, "mask": IDS}, r"unknown input 'mask'.*\['x', 'ids'\]"),
        ({"x": X, "idz": IDS}, "missing input 'ids', unknown input 'idz'"),
        ({"x": X.astype("f8"), "ids": IDS}, "'x' must be float32, but is float64"),
        ({"x": X, "ids": IDS.astype("u8")}, "'ids' must be int64, but is uint64"),
        ({"x": X, "ids": [0.5, 1, 2]}, "'ids' must be int64"),
        ({"x": X, "ids": None}, "'ids' must be int64"),
        ({"x": X, "ids": [[1], [2, 3]]}, "'ids' is not an array"),
        ({"x": X[0], "ids": IDS}, r"'x' must have shape \[n, 4\], but has \[4\]"),
        ({"x": X[None], "ids": IDS}, "'x' must have shape"),
        ({"x": X[:, :3], "ids": IDS}, r"but has \[3, 3\]"),
        (
            {"x": X, "ids": IDS[:2]},
            r"Add node.*= 3 \(axis 0 of input 'x'.*= 2 \(axis 0 of input 'ids'",
        ),
        ([X, IDS], "mapping"),
    ],
)
def test_inputs_that_do_not_fit(model, feeds, message):
    model(x=X, ids=IDS)  # so that nothing remembered from a good call lets a bad one through
    with pytest.raises(InputError, match=message):
        model.run(feeds)


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        read_only,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.ndarray.tolist,
        memoryview,
    ],
    ids=["columns", "read-only", "strided", "reversed", "swapped", "unaligned", "list", "buffer"],
)
def test_any_layout_gives_the_same_result(model, disguise):
    want = model(x=X, ids=IDS)
    np.testing.assert_array_equal(want["t2"], X + IDS[:, None])
    assert_identical(model(x=disguise(X), ids=disguise(IDS)), want)


def test_a_broadcast_view(model):
    y = model(x=np.broadcast_to(np.float32(2), (3, 4)), ids=IDS)["t2"]
    assert y.tolist() == [[2] * 4, [3] * 4, [4] * 4]


def test_empty_tensors(model):
    outputs = model(x=X[:0], ids=IDS[:0])
    assert [y.shape for y in outputs.values()] == [(0, 4), (0, 4), (0, 4), (1,)]
    assert outputs["c1"].tolist() == [7]


def test_returned_arrays_belong_to_the_caller(model):
    x = X.copy()
    first = model(x=x, ids=IDS)
    kept = {name: y.copy() for name, y in first.items()}
    for y in model(x=x, ids=IDS).values():
        y[...] = -1
    model(x=x + 1, ids=IDS)
    assert_identical(first, kept)
    assert_identical(model(x=x, ids=IDS), kept)
    arrays = [x, *first.values()]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    np.testing.assert_array_equal(x, X)


def test_scalars_and_awkward_names():
    net = Net()
    y = net.Mul(net.input([], name="any/name:0"), net.input([], name="self"))
    model = kernweave.compile(net.model(y))
    for result in (
        model.run({"any/name:0": 3.0, "self": np.float32(2)}),
        model(**{"any/name:0": 3, "self": 2}),
    ):
        assert_identical(result, {y: np.array(6, np.float32)})


def test_a_model_with_no_inputs():
    net = Net()
    assert kernweave.compile(net.model(net.Range(0, 3, 1)))()["t0"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("size", [-1, 2**31, 2**62])
def test_a_size_that_no_memory_holds(size):
    net = Net()
    filled = net.ConstantOfShape(net.input([2], "int64"))
    for y in (filled, net.ReduceSum(net.MatMul(filled, filled))):
        model = kernweave.compile(net.model(y))
        with pytest.raises(InputError):
            model(x0=[size, size])
        assert not model(x0=[2, 2])[y].any()


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": -1}, {"threads": 1.5}, {"target": "abacus"}], ids=str
)
def test_options_that_make_no_sense(options):
    net = Net()
    with pytest.raises(kernweave.KernweaveError, match=next(iter(options))):
        kernweave.compile(net.model(net.Neg(net.input([1]))), **options)
