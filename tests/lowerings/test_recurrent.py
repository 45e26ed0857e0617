"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import kernweave
from benchmarks import ort_tools
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import (
    THREAD_COUNTS,
    assert_close,
    assert_identical,
    compile_afresh,
    onnxruntime_of,
    optimised,
    products_in,
)
from tests.helpers.nets import Net, graph_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH_WAYS = {"direction": "bidirectional"}


def layer(op, hidden, **attributes):
    """With every optional input, and a function that makes feeds."""
    net, sides = Net(), 2 if attributes.get("direction") == "bidirectional" else 1
    x, lengths, rows = net.input(["t", "b", 5]), net.input(["b"], "int32"), GATES[op] * hidden
    weights = [net.weight(sides, rows, n, scale=0.7 * n**-0.5) for n in (5, hidden)]
    states = [net.input([sides, "b", hidden]) for _ in range(1 + (op == "LSTM"))]
    peepholes = [net.weight(sides, 3 * hidden, scale=0.3)] * (op == "LSTM")
    operands = (x, *weights, net.weight(sides, 2 * rows), lengths, *states, *peepholes)
    outputs = net.node(op, *operands, outputs=1 + len(states), hidden_size=hidden, **attributes)

    def feeds(steps, batch):
        given = (steps - np.arange(batch, dtype="int32")) % (steps + 1)
        return net.feeds(t=steps, b=batch) | {lengths: given}

    return net.model(*outputs), feeds


def check(model, feeds, target="cpu"):
    graph, reference = graph_of(model), onnxruntime_of(model)
    compiled = kernweave.compile(model, threads=2, target=target)
    for feed in (feeds(5, 1), feeds(4, 53)):
        assert_close(interpret(graph, feed), reference(feed))
        assert_close(compiled.run(feed), reference(feed))
    for feed in (feeds(0, 2), feeds(3, 0)):
        assert_close(compiled.run(feed), interpret(graph, feed))
    return compiled


def test_lstm_on_each_vector_width(width):
    check(*layer("LSTM", 70, **BOTH_WAYS), width)


UNUSUAL = {
    "activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "LeakyRelu"],
    "activation_alpha": [0.3, 0.8, 0.9, 0.1],
    "activation_beta": [0.4, 0.6],
}


@pytest.mark.parametrize(
    ("op", "hidden", "attributes"),
    [
        ("LSTM", 9, {"input_forget": 1, **UNUSUAL, **BOTH_WAYS}),
        ("GRU", 33, {"linear_before_reset": 1, "direction": "reverse", "clip": 0.7}),
        ("RNN", 1, {"activations": ["Softplus", "Relu"], **BOTH_WAYS}),
    ],
)
def test_attributes(op, hidden, attributes):
    check(*layer(op, hidden, **attributes))


def test_threads_that_share_a_step_change_nothing():
    model, feeds = layer("GRU", 200, **BOTH_WAYS)
    compiled = check(model, feeds)
    for feed in (feeds(30, 1), feeds(9, 14)):
        for threads in THREAD_COUNTS:
            assert_identical(
                kernweave.compile(model, threads=threads).run(feed), compiled.run(feed)
            )
    for wrong in (-1, 4):
        with pytest.raises(InputError, match=r"GRU.*out of range"):
            compiled.run(feeds(3, 1) | {"x1": np.int32([wrong])})


def test_clip_bounds_the_argument_of_every_activation():
    """The cell's too, as the standard says. ONNX Runtime leaves that one alone."""
    net, ones = Net(), np.ones((1, 4, 1), "f4")
    x, cell = net.input([1, 1, 1]), np.float32([[[8]]])
    y = net.LSTM(x, ones, ones, None, None, None, cell, clip=0.5, hidden_size=1)
    got = interpret(graph_of(net.model(y)), {x: np.float32([[[3]]])})[y]
    np.testing.assert_allclose(got.item(), np.tanh(0.5) / (1 + np.exp(-0.5)), 1e-6)


def test_float64_is_refused():
    net, ones = Net(), np.ones((1, 1, 1))
    with pytest.raises(UnsupportedError, match="RNN with float64"):
        graph_of(net.model(net.RNN(net.input([1, 1, 1], "float64"), ones, ones)))


def quantised_layer(hidden, weights, per_channel):
    """Its range is reduced, because ONNX Runtime's sums saturate on processors without VNNI."""
    model, feeds = layer("LSTM", hidden, **BOTH_WAYS)
    model = ort_tools.dynamic(model, weights, per_channel=per_channel, reduce_range=True)
    assert "DynamicQuantizeLSTM" in ort_tools.operators(model)
    return model, feeds


@pytest.mark.parametrize(
    ("hidden", "weights", "per_channel"), [(70, "QUInt8", False), (9, "QInt8", True)]
)
def test_quantised_lstm_multiplies_integers(integer_form, hidden, weights, per_channel):
    model, feeds = quantised_layer(hidden, weights, per_channel)
    graph, compiled, reference = optimised(model), compile_afresh(model), onnxruntime_of(model)
    assert {x.dtype.name for x in products_in(graph)} == {"int32"}
    assert [x.inputs[1].dtype.name for x in graph.nodes if x.op == "recurrence"] == ["int8"]
    for feed in (feeds(6, 1), feeds(6, 1) | {"x1": np.int32([2])}):
        assert_close(compiled.run(feed), reference(feed))
    # ONNX Runtime shares one scale among the rows that a thread has, so a batch rounds otherwise.
    feed = feeds(3, 11)
    assert_close(compiled.run(feed), reference(feed), 0.03)
    assert_close(compiled.run(feed), interpret(graph, feed))


def test_quantised_lstm_with_threads_nan_and_fed_weights():
    model, feeds = quantised_layer(400, "QInt8", False)
    feed = feeds(5, 3)
    feed["x2"][0, 1, 7] = np.nan
    results = [kernweave.compile(model, threads=n).run(feed) for n in THREAD_COUNTS]
    for result in results:
        assert_identical(result, results[0])
    assert np.isnan(results[0]["t0_1"]).all(-1).tolist() == [[False, True, False], [False] * 3]

    model, feeds = quantised_layer(9, "QUInt8", False)
    (codes,) = (x for x in model.graph.initializer if list(x.dims) == [2, 9, 36])
    feed = feeds(4, 1) | {codes.name: onnx.numpy_helper.to_array(codes)}
    model.graph.input.append(
        onnx.helper.make_tensor_value_info(codes.name, codes.data_type, codes.dims)
    )
    model.graph.initializer.remove(codes)
    assert_close(kernweave.compile(model).run(feed), onnxruntime_of(model)(feed), 0.02)
