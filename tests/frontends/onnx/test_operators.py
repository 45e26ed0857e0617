"""What the node tests leave out, against ONNX Runtime: old opsets, open sizes, odd attributes."""

import itertools
import random

import numpy as np
import pytest
from onnx import numpy_helper

from kernweave.frontends.onnx.operator_table import with_current_table
from kernweave.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError
from tests import ROOT
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.nets import Net, graph_of

INT64_MAX = 2**63 - 1
F = np.float32
ONE = numpy_helper.from_array(np.ones(1, np.int64))


def agree(net, outputs, sizes=({},), tolerance=1e-5):
    model = net.model(*outputs)
    graph, peer = graph_of(model), onnxruntime_of(model)
    verify_graph(graph)
    for given in sizes:
        feeds = net.feeds(**given)
        assert_close(interpret(graph, feeds), peer(feeds), tolerance, f"{given} {net.nodes[-1]}")


def grid(**axes):
    return [dict(zip(axes, sizes, strict=True)) for sizes in itertools.product(*axes.values())]


def test_the_documented_operators_are_the_supported_ones():
    page = (ROOT / "docs" / "operators.md").read_text()
    command = "python -m kernweave.frontends.onnx.operator_table docs/operators.md"
    assert page == with_current_table(page), f"the table is stale; run `{command}`"
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in page


@pytest.mark.parametrize("opset", range(11, 24))
def test_operators_whose_form_changed_between_opsets(opset):
    net = Net(opset)
    x = net.input(["n", 6, "m"])

    def with_list(op, since, name, values, operand=x, **attributes):
        if opset >= since:
            return net.node(op, operand, values, **attributes)
        return net.node(op, operand, **{name: values}, **attributes)

    widened = with_list("Unsqueeze", 13, "axes", [-1, 1])
    outputs = [
        widened,
        with_list("Squeeze", 13, "axes", [1], widened),
        with_list("ReduceSum", 13, "axes", [0, -1], keepdims=0),
        *(with_list(f"Reduce{op}", 18, "axes", [1]) for op in ("Mean", "Max", "L2", "LogSumExp")),
        *with_list("Split", 13, "split", [1, 5], axis=1, outputs=2),
        *net.Split(x, axis=-2, outputs=3, **({"num_outputs": 3} if opset >= 18 else {})),
        *(net.node(op, x) for op in ("Softmax", "LogSoftmax", "ReduceMin", "Dropout", "Flatten")),
        net.Softmax(x, axis=0),
        net.Clip(x, None, 0.5),
        net.Pad(x, [0, 1, 2, 1, 0, 3], 7.0),
        net.ArgMax(x, axis=-1),
        net.BatchNormalization(x, *(net.weight(6) for _ in range(3)), np.arange(1, 7, dtype=F)),
        net.InstanceNormalization(x, net.weight(6), net.weight(6), epsilon=0.1),
        net.Resize(x, np.zeros(0, F), [1.0, 1.0, 2.0]),
    ]
    agree(net, outputs, grid(n=[1, 3], m=[1, 5]))


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2, INT64_MAX])
def test_every_slice_of_an_open_axis(step):
    net = Net()
    x = net.input(["n", 2])
    starts = [0, 1, 4, -1, -3, 100, -100, INT64_MAX, -INT64_MAX]
    # With a negative step ONNX Runtime reads the largest end as "before the first", unlike ONNX.
    ends = [end for end in starts if step > 0 or end != INT64_MAX]
    outputs = [net.Slice(x, [a], [b], [0], [step]) for a in starts for b in ends]
    agree(net, outputs, grid(n=[0, 1, 2, 3, 4, 5, 9] if step < INT64_MAX else [0, 1]))


def test_slice_bounds_and_pads_that_arrive_as_inputs():
    net = Net()
    x, bounds = net.input(["n"]), net.input([2], "int64")
    start, end = net.Split(bounds, num_outputs=2, outputs=2)
    outputs = [net.Slice(x, start, end, [0], [step]) for step in (1, 2, -1, -3)]
    agree(net, outputs, grid(n=[0, 1, 5, 8]) * 25)
    net = Net()
    agree(net, [net.Pad(net.input(["n"]), net.input([2], "int64"))], grid(n=[19, 25]) * 20)


def test_shape_arithmetic():
    net = Net()
    x = net.input(["n", "m", 6])
    shape = net.Shape(x)
    n, m = (net.Gather(shape, [axis]) for axis in (0, 1))
    gap = net.Sub(n, m)
    stretch = net.Concat([-1], m, [1], axis=0)
    stretch = net.Where(net.Equal(stretch, -1), net.ConstantOfShape([3], value=ONE), stretch)
    outputs = [
        *(net.node(op, gap, [3]) for op in ("Div", "Mod", "Max", "Min", "Less", "Equal")),
        net.Mod(gap, [3], fmod=1),
        net.Div(gap, [-2]),
        net.Abs(gap),
        net.cast(gap, "bool"),
        net.cast(net.ReduceProd(shape), "float32"),
        net.Xor(net.Greater(n, m), net.Not(net.LessOrEqual(n, [2]))),
        net.Reshape(x, net.Concat(net.Mul(n, m), [2, -1], axis=0)),
        net.Reshape(x, [0, -1]),
        net.Expand(net.ReduceMax(x, [1]), stretch),
        net.Tile(x, net.Concat([2], n, [1], axis=0)),
        net.Range(net.Squeeze(n), net.Squeeze(m), 2),
        net.Range(net.Squeeze(n), net.Squeeze(m), -3),
        net.Slice(x, gap, net.Div(net.Add(m, [1]), [2]), [1]),
        net.Gather(x, -1, axis=1),
        net.Trilu(net.ConstantOfShape(net.Concat(n, m, axis=0), value=ONE), net.Squeeze(gap)),
        net.Size(x),
    ]
    agree(net, outputs, grid(n=[1, 2, 7], m=[1, 2, 3, 11]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_open_axes(mode):
    net = Net()
    x = net.input(["n", "m"])
    pads = [[0, 0, 0, 0], [2, 0, 1, 2], [0, 2, 0, 0], [-1, 1, 2, -1]]
    agree(net, [net.Pad(x, pad, mode=mode) for pad in pads], grid(n=[4, 7], m=[4, 5]))


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_random_windows_over_open_sizes(op):
    rng = random.Random(op)
    for _ in range(60):
        net, rank = Net(), rng.randint(1, 3)
        kernel = rng.choices([1, 2, 3, 4], k=rank)
        attributes = {"kernel_shape": kernel, "strides": rng.choices([1, 2, 3], k=rank)}
        if rng.random() < 0.3:
            attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
            attributes["strides"] = list(map(min, kernel, attributes["strides"]))
        else:
            attributes["pads"] = [rng.randrange(size) for size in kernel * 2]
            attributes["dilations"] = rng.choices([1, 1, 2], k=rank)
            attributes |= {} if op == "Conv" else {"ceil_mode": rng.randint(0, 1)}
        operands = [net.input(["n", 6, *"hwd"[:rank]])]
        if op == "Conv":
            attributes["group"] = rng.choice([1, 2, 6])
            operands += [net.weight(12, 6 // attributes["group"], *kernel), net.weight(12)]
        elif op == "AveragePool":
            is_disputed = attributes.get("ceil_mode") and max(attributes["dilations"]) > 1
            attributes["count_include_pad"] = 0 if is_disputed else rng.randint(0, 1)
        sizes = [{"n": 2} | {axis: rng.randint(7, 12) for axis in "hwd"} for _ in range(3)]
        agree(net, [net.node(op, *operands, **attributes)], sizes)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_matmul_broadcasts_like_numpy(dtype):
    net = Net()
    lefts = [net.input(s, dtype) for s in (["k"], ["m", "k"], [3, "m", "k"], [2, 1, "m", "k"])]
    rights = [net.input(s, dtype) for s in (["k"], ["k", 5], [3, "k", 5], [1, 1, "k", 5])]
    agree(net, [net.MatMul(a, b) for a in lefts for b in rights], grid(m=[1, 4], k=[1, 7]))


@pytest.mark.parametrize(
    "equation",
    [
        "bhqd,bhkd->bhqk",
        "bhwc,hkc->bhwk",
        "bqc,bchw->bqhw",
        "i,j->ji",
        "ij,ij->",
        "ij,ij->ij",
        "ijk->ki",
        "ba,Ab",
        "ij,jk,kl->li",
        "...ij,jk->...ik",
        "i...,...j",
        "ii",
        "iji,jkk->ki",
    ],
)
def test_einsum_against_numpy(equation):
    net = Net()
    terms = equation.partition("->")[0].replace("...", "xy").split(",")
    y = net.Einsum(*map(net.input, terms), equation=equation)
    feeds = net.feeds(**{label: 2 + ord(label) % 4 for label in "".join(terms)})
    want = np.asarray(np.einsum(equation, *feeds.values()))
    assert_close(interpret(graph_of(net.model(y)), feeds), {y: want})


@pytest.mark.parametrize(
    "place", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize(
    "how", ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
)
def test_resize_over_open_sizes(place, how):
    net = Net(19)
    x = net.input([1, 2, "h", "w"])
    attributes = {"mode": how} if how == "linear" else {"nearest_mode": how}
    attributes["coordinate_transformation_mode"] = place
    outputs = [net.Resize(x, None, None, [1, 2, *size], **attributes) for size in ([8, 1], [2, 16])]
    scales = [[2.0, 4.0]] + [[0.5, 0.25]] * (place != "align_corners")
    outputs += [net.Resize(x, None, [1.0, 1.0, *scale], **attributes) for scale in scales]
    agree(net, outputs, grid(h=[4, 5], w=[4, 9]))


def test_attention_with_a_past_grouped_heads_and_a_mask():
    net = Net(23)
    q, k, v = (net.input(["b", "s", heads * 8]) for heads in (4, 2, 2))
    past = [net.input(["b", 2, "p", 8]) for _ in range(2)]
    outputs = net.Attention(
        q, k, v, net.input(["s", "t"]), *past, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3
    )
    agree(net, outputs, [{"b": 2, "s": s, "p": p, "t": s + p} for s, p in [(1, 5), (3, 1), (4, 4)]])


def test_a_size_that_an_operator_cannot_take_is_refused_at_the_call():
    net = Net()
    graph = graph_of(net.model(net.Reshape(net.input(["n"]), [-1, 4])))
    assert only(interpret(graph, net.feeds(n=8))).shape == (2, 4)
    with pytest.raises(InputError, match=r"Reshape node 't0'.*n = 7"):
        interpret(graph, net.feeds(n=7))
