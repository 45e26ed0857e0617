"""Small inputs on which other engines have given wrong answers."""

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError
from tests.helpers import layers
from tests.helpers.checks import only
from tests.helpers.nets import Net, graph_of

INF, NAN, INT64_MAX = np.inf, np.nan, 2**63 - 1


@pytest.fixture(params=["compiled", "interpreted"])
def engine(request):
    """Turns a model into a function of its inputs, in order, that returns its one output."""

    def prepare(model):
        names = [x.name for x in model.graph.input]
        if request.param == "compiled":
            run = kernweave.compile(model).run
            return lambda *values: only(run(dict(zip(names, values, strict=True))))
        graph = graph_of(model)
        return lambda *values: only(interpret(graph, dict(zip(names, values, strict=True))))

    return prepare


def test_lossy_casts_are_kept(engine):
    net = Net()
    x = net.input(["n"])
    run = engine(net.model(net.cast(net.cast(x, "int32"), "bool")))
    assert run([-0.2, 0, 0.9, 1.5]).tolist() == [False, False, False, True]
    run = engine(net.model(net.cast(net.cast(x, "float16"), "float32")))
    assert run([1e-12, 123456.7]).tolist() == [0, INF]


def test_a_transpose_that_moves_nothing(engine):
    net = Net()
    x = net.Transpose(net.input([2, 2]), perm=[0, 1])
    run = engine(net.model(net.Add(net.MatMul(x, np.eye(2, dtype="f")), [10.0, 20.0])))
    assert run([[1, 2], [3, 4]]).tolist() == [[11, 22], [13, 24]]


def test_attention_with_a_softmax_over_the_batch(engine, rng):
    net = Net()
    q, k, v = (net.input([4, 4, rows, 8]) for rows in (2, 3, 3))
    run = engine(net.model(net.MatMul(net.Softmax(layers.scores(net, q, k), axis=0), v)))
    keys = rng.standard_normal((4, 4, 3, 8), "f")
    y = run(np.zeros((4, 4, 2, 8), "f"), keys, np.ones_like(keys))
    np.testing.assert_allclose(y, np.full((4, 4, 2, 8), 0.75, "f"), strict=True)


def test_an_epilogue_that_enlarges_the_result(engine):
    net = Net()
    product = net.MatMul(net.input([3, 3]), [[1.0], [2.0], [3.0]])
    y = engine(net.model(net.Add(product, [[0.0, 10.0, 20.0, 30.0]])))(np.eye(3, dtype="f"))
    assert y.tolist() == [[1, 11, 21, 31], [2, 12, 22, 32], [3, 13, 23, 33]]


def test_algebra_neither_hides_nor_makes_nan(engine):
    net = Net()
    x = net.input([3])
    for y in (net.Mul(x, 0.0), net.Sub(x, x)):
        np.testing.assert_array_equal(engine(net.model(y))([1, INF, NAN]), [0, NAN, NAN])
    assert engine(net.model(net.GatherElements(x, [1, 2])))([-INF, 2, 3]).tolist() == [2, 3]


def test_variance_does_not_cancel(engine):
    net = Net()
    run = engine(net.model(net.LayerNormalization(net.input([4]), np.ones(4, "f"))))
    y = run([40000, 40001, 40002, 40003])
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_a_fully_masked_row(engine):
    net = Net(23)
    x, mask = net.input([1, 1, 2, 4]), net.input([2, 2], "bool")
    plain = net.MatMul(net.Softmax(net.Where(mask, layers.scores(net, x, x), -INF)), x)
    feeds = np.ones((1, 1, 2, 4), "f"), np.array([[False, False], [True, False]])
    for y, blind in [(net.Attention(x, x, x, mask), 0), (plain, NAN)]:
        np.testing.assert_array_equal(engine(net.model(y))(*feeds)[0, 0], [[blind] * 4, [1] * 4])
    net = Net()
    assert np.isnan(engine(net.model(net.Softmax(net.input([2]))))([-INF, -INF])).all()


def test_negative_indices_at_run_time(engine):
    net = Net()
    x, indices = net.input([5]), net.input([3], "int64")
    assert engine(net.model(net.Gather(x, indices)))([1, 2, 3, 4, 5], [-1, -3, 0]).tolist() == [
        5,
        3,
        1,
    ]
    net = Net()
    run = engine(net.model(net.Slice(net.input([5]), *(net.input([1], "int64") for _ in "ab"))))
    assert run([1, 2, 3, 4, 5], [-2], [INT64_MAX]).tolist() == [4, 5]


def test_an_index_out_of_range(engine):
    net = Net()
    run = engine(net.model(net.Gather(net.input([5]), net.input(["n"], "int64"), name="pick")))
    for index in (5, -6, 2**32, INT64_MAX, -INT64_MAX - 1):
        for before in (0, 21):
            with pytest.raises(InputError, match=f"'pick'.* index {index} .* size 5"):
                run([1, 2, 3, 4, 5], [0] * before + [index])
    assert run([1, 2, 3, 4, 5], [4, -5]).tolist() == [5, 1]


def test_a_token_past_the_vocabulary(engine):
    net = Net()
    words = net.Gather(net.weight(1000, 24), net.input([1, "s"], "int64"), name="words")
    run = engine(net.model(layers.dense(net, layers.layer_norm(net, words, 24), 24, 8)))
    with pytest.raises(InputError, match=r"'words'.* index 1000 "):
        run([[3, 1000, 5]])


def test_declared_shapes_are_not_trusted(engine):
    net = Net()
    model = net.model(net.Add(*(net.input(["batch", "seq", 4]) for _ in "ab")))
    wrong = onnx.helper.make_tensor_value_info("t0", 1, ["batch", "seq", "other"])
    model.graph.output[0].CopyFrom(wrong)
    assert engine(model)(*net.feeds(batch=2, seq=3).values()).shape == (2, 3, 4)
    assert kernweave.compile(model).outputs[0].shape == ("batch", "seq", 4)
    net = Net()
    run = engine(net.model(net.Concat(net.input(["n", 4]), net.input(["n", 4]), axis=0)))
    assert run(np.ones((0, 4), "f"), np.ones((1, 4), "f")).tolist() == [[1] * 4]


def test_pads_that_arrive_as_an_input(engine):
    net = Net()
    run = engine(net.model(net.Pad(net.input([2, 3, 4, 5]), net.input([8], "int64"))))
    x = np.arange(120, dtype="f").reshape(2, 3, 4, 5)
    expected = np.pad(x[:, 1:, :, :-2], [(0, 1), (0, 2), (3, 0), (1, 0)])
    np.testing.assert_array_equal(run(x, [0, -1, 3, 1, 1, 2, 0, -2]), expected)
