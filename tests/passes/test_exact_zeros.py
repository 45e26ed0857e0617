"""Shortcuts that blur a zero are not taken where it shows: Winograd, and flushing denormals."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import kernweave
from kernweave.driver.pipeline import Build, plan_graph
from kernweave.machine.target import resolve_target
from kernweave.passes.precision.request import FULL
from kernweave.plan.program import plan_program
from tests.helpers import layers
from tests.helpers.checks import assert_close, only, onnxruntime_of, optimised
from tests.helpers.nets import Net, graph_of

CHANNELS = 32
SHAPE, PADS = (1, CHANNELS, 24, 24), [1] * 4
ONES = np.ones((CHANNELS, CHANNELS, 1, 1), "f")
EYE = np.eye(CHANNELS, dtype="f")[:, :, None, None]
SOBEL, LAPLACIAN = np.outer([1, 2, 1], [1, 0, -1]), np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
_RNG = np.random.default_rng(0)
TRAINED = _RNG.standard_normal((CHANNELS, CHANNELS, 3, 3), "f") / 17
FILTERS = {
    "box": ONES * np.ones((3, 3)) / 9,
    "Sobel": ONES * SOBEL,
    "Sobel of weighted channels": _RNG.standard_normal(ONES.shape) * SOBEL,
    "Laplacian of each channel": EYE * LAPLACIAN,
    "Gaussian": ONES * np.exp(-np.add.outer([1, 0, 1], [1, 0, 1]) / 1.3),
    "identity": EYE * np.outer([0, 1, 0], [0, 1, 0]),
    "one-hot": np.eye(9 * CHANNELS)[::9].reshape(TRAINED.shape)[..., ::-1],
    "small integers": _RNG.integers(-9, 10, TRAINED.shape),
}


def spot():
    x = np.zeros(SHAPE, "f")
    x[0, :, 6, 6] = np.arange(1, CHANNELS + 1) * 37.3
    return x


def winograd_layers(model, precision=None):
    return sum(x.op == "from_tiles" for x in optimised(model, precision=precision).nodes)


def winograd_layers_in_segments(model):
    planned = plan_graph(graph_of(model), Build(resolve_target("cpu"), FULL))
    anchors = (step.group.anchor for part in planned.segments for step in part.steps)
    return sum(x is not None and x.op == "from_tiles" for x in anchors)


def trained(net, x=None):
    return net.Conv(x or net.input(SHAPE), TRAINED, pads=PADS)


def check_against_onnxruntime(model, **feeds):
    feeds["x0"] = spot()
    assert_close(kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds))


USES = {
    "Greater": lambda net, t: net.Greater(t, 0.0),
    "Equal": lambda net, t: net.Equal(t, 0.0),
    "Sign": lambda net, t: net.Sign(t),
    "Floor": lambda net, t: net.Floor(t),
    "Ceil": lambda net, t: net.Ceil(t),
    "Round": lambda net, t: net.Round(net.Add(t, 0.5)),
    "Cast to bool": lambda net, t: net.cast(t, "bool"),
    "Cast to int": lambda net, t: net.cast(net.Add(t, 1.0), "int32"),
    "Cast to float16": lambda net, t: net.cast(t, "float16"),
    "ArgMax": lambda net, t: net.ArgMax(t, axis=1),
    "TopK": lambda net, t: net.TopK(t, [2], axis=1, outputs=2)[1],
    "ThresholdedRelu": lambda net, t: net.ThresholdedRelu(t),
    "Where": lambda net, t: net.Where(net.Greater(t, 0.0), net.Add(t, 1.0), t),
    "Log": lambda net, t: net.Log(net.Abs(t)),
    "unit vectors": lambda net, t: net.Div(t, net.Max(net.ReduceL2(t, [1]), 1e-12)),
    "a gate of a layer": lambda net, t: layers.conv(net, net.Sign(t), CHANNELS, 4),
}
ROUTES = {
    "views": lambda net, t: net.Transpose(net.Reshape(t, [CHANNELS, -1])),
    "padding": lambda net, t: net.Concat(net.Pad(t, [0, 1, 0, 0] * 2), t, axis=1),
    "pooling": lambda net, t: net.MaxPool(t, kernel_shape=[2, 2]),
    "a sum": lambda net, t: net.ReduceSum(net.Abs(t), [1]),
    "bias and scale": lambda net, t: net.Sub(net.Mul(net.Add(t, 1.0), 3.0), 3.0),
    "a clip": lambda net, t: net.Clip(net.Relu(net.LeakyRelu(t)), 0.0, 1.0),
    "a fixed filter": lambda net, t: net.Conv(net.Abs(t), ONES),
}


@pytest.mark.parametrize("use", USES)
def test_a_result_that_is_compared_or_rounded_is_computed_directly(use):
    net = Net()
    model = net.model(USES[use](net, trained(net, trained(net))))
    assert winograd_layers(model) == 1  # the first layer's result is not the one in question


@pytest.mark.parametrize("route", ROUTES)
def test_a_mask_gains_no_false_pixels(route):
    net = Net()
    check_against_onnxruntime(net.model(net.Greater(ROUTES[route](net, trained(net)), 0.0)))


@pytest.mark.parametrize(
    ("whole", "weights"),
    [
        (lambda net, t: net.cast(net.cast(net.Add(t, 1.0), "int32"), "float32"), TRAINED[:2]),
        (lambda net, t: net.Round(net.Add(t, 0.5)), ONES),
    ],
    ids=["truncated before a trained layer", "rounded before a fixed filter"],
)
def test_whole_numbers_that_feed_another_layer_are_exact(whole, weights):
    net = Net()
    check_against_onnxruntime(net.model(net.Conv(whole(net, trained(net)), weights)))


@pytest.mark.parametrize("is_scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_fixed_filter_is_applied_directly(name, is_scaled):
    net = Net()
    y = net.Conv(net.input(SHAPE), FILTERS[name].astype("f"), pads=PADS)
    assert not winograd_layers(net.model(layers.batch_norm(net, y, CHANNELS) if is_scaled else y))


@pytest.mark.parametrize("precision", [None, "f16"])
def test_a_box_filter_leaves_exact_zeros(precision):
    net = Net()
    model = net.model(net.Conv(net.input(SHAPE), FILTERS["box"].astype("f"), pads=PADS))
    y = only(kernweave.compile(model, precision=precision)(x0=spot()))
    assert np.count_nonzero(y) == np.count_nonzero(y[..., 5:8, 5:8]) == 9 * CHANNELS


def subgraph(net, inputs, outputs):
    """Takes the net's nodes so far. Its constants stay outside."""
    described = (helper.make_tensor_value_info(*x) for x in inputs)
    results = [helper.make_empty_tensor_value_info(x) for x in outputs]
    graph = helper.make_graph(net.nodes[net.first :], "inner", list(described), results)
    # Placeholders keep the names of later tensors apart from those inside.
    net.nodes[net.first :] = [
        helper.make_node("Constant", [], [f"unused{n}"], value_int=0)
        for n in range(net.first, len(net.nodes))
    ]
    return graph


def in_a_branch(net, x, body):
    branches = {}
    for name, build in {"then_branch": body, "else_branch": net.Neg}.items():
        net.first = len(net.nodes)
        branches[name] = subgraph(net, [], [build(x)])
    return net.If(net.input([], "bool", "flag"), **branches)


def in_a_loop(net, x, body):
    """The carried value is given to `body` in the next turn, and its result is stacked."""
    net.first = len(net.nodes)
    kinds = [("turn", TensorProto.INT64, []), ("on", TensorProto.BOOL, [])]
    results = [net.Identity("on"), trained(net, x), body("carried")]
    inner = subgraph(net, [*kinds, ("carried", TensorProto.FLOAT, SHAPE)], results)
    return net.Loop(net.input([], "int64", "turns"), np.array(True), x, body=inner, outputs=2)[1]


def after_a_measured_size(net, x, use):
    t = trained(net, x)
    places = net.NonZero(net.Greater(layers.conv(net, t, CHANNELS, 1, (1, 1)), -1e9))
    return use(net.Gather(t, net.Gather(places, np.int64(2)), axis=2))


SEGMENTED = {
    "out of a branch": lambda net, x, use: use(in_a_branch(net, x, lambda x: trained(net, x))),
    "into a branch": lambda net, x, use: in_a_branch(net, trained(net, x), use),
    "round a loop": in_a_loop,
    "past a measured size": after_a_measured_size,
}


@pytest.mark.parametrize("case", SEGMENTED)
@pytest.mark.parametrize(("op", "expected"), [("Sign", 0), ("Relu", 1)])
def test_uses_are_followed_across_segments(case, op, expected):
    net = Net()
    y = SEGMENTED[case](net, net.input(SHAPE), lambda t: net.node(op, t))
    assert winograd_layers_in_segments(net.model(y)) == expected


def test_non_zero_finds_only_the_true_places():
    net = Net()
    check_against_onnxruntime(net.model(net.NonZero(trained(net))))


ACTIVATIONS = ["Relu", "LeakyRelu", "Elu", "Sigmoid", "Mish", "Gelu", "HardSwish"]
BETWEEN_LAYERS = {
    **{op: lambda net, t, op=op: net.node(op, t) for op in [*ACTIVATIONS, "Celu", "Softsign"]},
    "PRelu": lambda net, t: net.PRelu(t, net.weight(CHANNELS, 1, 1)),
    "a norm": lambda net, t: net.InstanceNormalization(t, *(net.weight(CHANNELS) for _ in "ab")),
    "a NaN guard": lambda net, t: net.Where(net.Or(net.IsNaN(t), net.IsInf(t)), 0.0, t),
    "bfloat16": lambda net, t: net.cast(net.cast(t, "bfloat16"), "float32"),
    "8 bits": lambda net, t: net.DequantizeLinear(net.QuantizeLinear(t, 0.1), 0.1),
}


@pytest.mark.parametrize("between", BETWEEN_LAYERS)
def test_a_trained_classifier_keeps_winograd(between):
    net = Net()
    x = net.input(SHAPE)
    for _ in range(2):
        x = net.Add(BETWEEN_LAYERS[between](net, trained(net, x)), x)
    logits = layers.dense(net, net.Flatten(net.GlobalAveragePool(x)), CHANNELS, 10)
    assert winograd_layers(net.model(net.ArgMax(logits, axis=1))) == 2


@pytest.mark.parametrize("activation", ["PReLU", "CELU", "Softplus", "Mish"])
def test_pytorchs_activations_keep_winograd(activation):
    between = getattr(torch.nn, activation)()
    network = torch.nn.Sequential(torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), between)
    assert winograd_layers(torch.export.export(network.eval(), (torch.zeros(SHAPE),))) == 1


def test_a_network_that_declares_bfloat16_results_keeps_winograd():
    net = Net()
    assert winograd_layers(net.model(net.cast(trained(net), "bfloat16"))) == 1


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "int8", "int4"])
def test_trained_weights_keep_winograd_when_they_are_narrow(stored):
    """A large layer follows, since narrow weights may grow only by a share of the model's."""
    net, largest = Net(), {"int8": 127, "int4": 7}.get(stored)
    if largest:
        scale = np.abs(TRAINED).max((1, 2, 3)) / largest
        codes = np.rint(TRAINED / scale[:, None, None, None]).astype(stored)
        w = net.DequantizeLinear(codes, scale, axis=0)
    else:
        w = net.cast(TRAINED.astype(stored), "float32")
    y = net.Flatten(net.Conv(net.input(SHAPE), w, pads=PADS))
    assert winograd_layers(net.model(net.MatMul(y, net.weight(np.prod(SHAPE), 16)))) == 1


MAGNIFIERS = {
    "log of a sigmoid": (lambda net, t: net.Log(net.Sigmoid(t)), lambda t: t),
    "log of exp": (lambda net, t: net.Log(net.Exp(t)), lambda t: t),
    "comparison": (lambda net, t: net.Greater(net.Exp(t), 0.0), lambda t: t < 0),
    "quotient": (
        lambda net, t: net.Div(net.Exp(net.Add(t, 1.0)), net.Exp(t)),
        lambda t: t * 0 + np.e,
    ),
    "later kernel": (
        lambda net, t: net.ReduceLogSum(net.Exp(t), [1]),
        lambda t: t[:, :1] + np.log(16),
    ),
}


@pytest.mark.parametrize("group", [1, 16], ids=["product", "depthwise"])
@pytest.mark.parametrize("case", MAGNIFIERS)
def test_fused_ops_keep_the_denormals_that_they_make_from_ordinary_numbers(case, group):
    net, (build, expected) = Net(), MAGNIFIERS[case]
    x, w = np.full((1, 16, 4, 4), -88, "f"), np.full((16, 16 // group, 2, 2), group / 64, "f")
    model = net.model(build(net, net.Conv(net.input(x.shape), w, group=group)))
    got = only(kernweave.compile(model)(x0=x))
    np.testing.assert_allclose(got, expected(x[..., :3, :3]), rtol=1e-4)


def test_a_product_that_underflows_is_still_above_zero():
    net, x = Net(), np.full((2, 2), 1e-20, "f")
    model = net.model(net.Greater(net.MatMul(net.input(x.shape), x), 0.0))
    assert only(kernweave.compile(model)(x0=x)).all()


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_layers_with_the_usual_activations_still_flush_denormals(op):
    net = Net()
    model = net.model(net.node(op, layers.dense(net, net.input([4, 8]), 8, 8)))
    (step,) = plan_program(optimised(model), resolve_target("cpu")).steps
    assert "flush_denormals" in [item.op for item in step.kernel.function.body]
