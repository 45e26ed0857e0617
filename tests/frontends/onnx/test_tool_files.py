"""Files that ONNX Runtime's quantisers and optimisers write, against ONNX Runtime."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import kernweave
from benchmarks import ort_tools
from benchmarks.ort_tools import operators
from kernweave.frontends.onnx import block_size
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import UnsupportedError
from tests.helpers.checks import (
    assert_close,
    only,
    onnxruntime_of,
    optimised,
    products_in,
    stored_bytes,
)
from tests.helpers.nets import Net, graph_of, random_array


def conv(net, x, filters, depth, size=3, **attributes):
    w = net.weight(filters, depth, size, size, scale=1.4 * (depth * size * size) ** -0.5)
    return net.Conv(x, w, net.weight(filters, scale=0.1), pads=[size // 2] * 4, **attributes)


def image_model():
    """It has each layer that one of the tools rewrites."""
    net = Net(opset=17)
    x = net.MaxPool(
        net.Relu(conv(net, net.input(["n", 3, "h", 12]), 32, 3)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    y = net.Clip(conv(net, x, 32, 1, group=32), np.float32(0), np.float32(6))
    x = net.Relu(net.Add(conv(net, y, 32, 32, 1), x))
    x = net.Mul(x, net.Sigmoid(conv(net, net.GlobalAveragePool(x), 32, 32, 1)))
    sides = [
        net.LeakyRelu(conv(net, x, 32, 16, group=2), alpha=0.2),
        net.HardSigmoid(conv(net, x, 16, 32)),
    ]
    x = net.AveragePool(net.Concat(*sides, axis=1), kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Resize(conv(net, x, 20, 48, 1), None, np.float32([1, 1, 2, 2]), mode="linear")
    x = net.Tanh(conv(net, net.Add(x, net.GlobalMaxPool(x)), 24, 20))
    features = net.Flatten(net.GlobalAveragePool(x))
    hidden = net.Elu(net.Gemm(features, net.weight(16, 24), net.weight(16), transB=1), alpha=0.5)
    model = net.model(x, net.Softmax(net.MatMul(hidden, net.weight(16, 20, scale=0.1))))
    return model, [net.feeds(n=2, h=8), net.feeds(n=1, h=14)]


def check(model, samples, tolerance, compiled=False):
    """Returns the optimised graph."""
    graph, reference = optimised(model), onnxruntime_of(model)
    run = kernweave.compile(model).run if compiled else lambda feed: interpret(graph, feed)
    for feed in samples:
        assert_close(run(feed), reference(feed), tolerance)
    return graph


def check_each_node(model, feed):
    """Gives each node ONNX Runtime's own operands. Then only ties may differ, by one step."""
    names = [x.output[0] for x in model.graph.node]
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    del opened.graph.output[:], opened.graph.value_info[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    want = onnxruntime_of(opened)(feed)
    for node in opened.graph.node:
        node.input[:] = [f"given {x}" if x in want else x for x in node.input]
    opened.graph.initializer.extend(from_array(x, f"given {name}") for name, x in want.items())
    got = interpret(graph_of(opened), feed)
    for node, name in zip(model.graph.node, names, strict=True):
        if want[name].dtype.itemsize > 1:
            assert_close({name: got[name]}, {name: want[name]})
            continue
        gaps = np.abs(got[name].astype(int) - want[name])
        has_ties = "AveragePool" in node.op_type or node.op_type == "Resize"
        assert got[name].dtype == want[name].dtype and gaps.max() <= 1, node.op_type
        assert gaps.mean() <= (0.05 if has_ties else 0.002), node.op_type


def float_layers(graph):
    """Depthwise convolutions are left out: their integers add up exactly in float32."""
    dense = (x for x in products_in(graph) if x.op != "conv" or x.attrs["groups"] != x.shape[-1])
    return [x for x in dense if x.inputs[0].dtype == np.float32]


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED", "ALL"])
def test_an_image_model_saved_after_optimising(level):
    plain, samples = image_model()
    model = ort_tools.saved(plain, level)
    assert level != "EXTENDED" or {"FusedConv", "FusedGemm"} <= operators(model)
    check(model, samples, 1e-5, compiled=level == "ALL")


def test_blocked_channels_leave_no_reordering_behind():
    net = Net(opset=17)
    x = conv(net, net.input([1, 3, "h", 9]), 24, 3)
    x = net.Concat(conv(net, net.Mul(x, net.Sigmoid(x)), 16, 24), conv(net, x, 16, 24), axis=1)
    model = ort_tools.saved(net.model(conv(net, x, 5, 32)), "ALL")
    if "nchwc.Conv" not in operators(model):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    graph = check(model, [net.feeds(h=4)], 1e-5)
    assert not [x for x in graph.nodes if x.rank > 4 and not x.static]


def blocked_layers(block, channels):
    """Returns two convolutions, and the same as ONNX Runtime saves them with this block."""
    plain, net, how = Net(), Net(), {"domain": "com.microsoft.nchwc"}
    y, x = (n.input([1, channels[0], 4, 5]) for n in (plain, net))
    x = x if channels[0] < block else net.ReorderInput(x, **how)
    for depth, count in pairwise(channels):
        w = random_array(plain.rng, (count, depth, 3, 3))
        y, inner = plain.Conv(y, w, pads=[1] * 4), 1 if depth < block else block
        w = np.pad(w, [(0, -count % block), (0, -depth % inner), (0, 0), (0, 0)])
        split = w.reshape(len(w) // block, block, -1, inner, 3, 3)
        x = net.Conv(x, split.transpose(0, 2, 4, 5, 3, 1).reshape(w.shape), pads=[1] * 4, **how)
    return plain.model(y), net.model(net.ReorderOutput(x, channels=count, **how)), net.feeds()


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize(
    "channels", [(3, 24, 32), (3, 28, 32), (8, 32, 32), (28, 32, 32), (32, 32, 12)], ids=str
)
def test_a_file_from_another_processor_shows_its_block(block, channels, monkeypatch):
    monkeypatch.setattr(block_size, "host_features", lambda: {"avx512f"} if block == 8 else set())
    plain, model, feed = blocked_layers(block, channels)
    (want,) = onnxruntime_of(plain)(feed).values()
    assert_close({"y": only(interpret(graph_of(model), feed))}, {"y": want})


def test_blocks_of_an_input_with_an_open_number_of_channels():
    plain, model, feed = blocked_layers(16, (28, 32, 32))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "c"
    (want,) = onnxruntime_of(plain)(feed).values()
    assert_close({"y": only(kernweave.compile(model).run(feed))}, {"y": want})


def test_a_refusal_does_not_list_the_blocked_layers_behind_it():
    model = blocked_layers(16, (28, 32, 32))[1]
    model.graph.node[0].op_type = "Unknown"
    with pytest.raises(UnsupportedError, match=r"support\n.*Unknown: 't0'$"):
        graph_of(model)


def test_a_file_that_does_not_show_its_block_needs_an_x86(monkeypatch):
    monkeypatch.setattr(block_size, "host_architecture", lambda: "aarch64")
    with pytest.raises(UnsupportedError, match="laid out for another processor"):
        graph_of(blocked_layers(16, (32, 32, 32))[1])


@pytest.mark.parametrize(
    ("form", "activations", "weights", "level"),
    [
        ("QOperator", "QUInt8", "QUInt8", None),
        ("QOperator", "QUInt8", "QInt8", "ALL"),
        ("QOperator", "QInt8", "QInt8", None),
        ("QDQ", "QInt8", "QInt8", None),
        ("QDQ", "QUInt8", "QInt8", "ALL"),
    ],
)
def test_an_image_model_quantised_statically(form, activations, weights, level):
    plain, samples = image_model()
    options = {"per_channel": weights == "QInt8", "reduce_range": True}
    model = ort_tools.static(plain, samples, form, activations, weights, **options)
    model = ort_tools.saved(model, level) if level else model
    if form == "QOperator" or level:
        names = ["Add", "Mul", "Sigmoid", "Softmax", "Concat", "AveragePool", "GlobalAveragePool"]
        assert {"QGemm", *(f"QLinear{name}" for name in names)} <= operators(model)
    check_each_node(model, samples[0])
    # A tie that rounds the other way moves a code by one step, and later layers spread that.
    graph = check(model, samples, 0.15, compiled=(form, level) == ("QOperator", "ALL"))
    assert not float_layers(graph)


@pytest.mark.parametrize("level", [None, "EXTENDED"])
@pytest.mark.parametrize("weights", ["QUInt8", "QInt8"])
def test_a_signal_model_quantised_dynamically(weights, level):
    net = Net()
    x = net.Conv(
        net.input([1, 6, "t"]), net.weight(10, 6, 5), net.weight(10), dilations=[3], pads=[6, 6]
    )
    x = net.Transpose(x, perm=[0, 2, 1])
    first = net.Add(net.MatMul(x, net.weight(10, 9)), net.weight(9))
    y = net.MatMul(net.Mul(first, net.MatMul(x, net.weight(10, 9))), net.weight(9, 7))
    model = ort_tools.dynamic(net.model(y), weights, per_channel=True, reduce_range=True)
    if level:
        model = ort_tools.saved(model, level)
        assert {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"} <= operators(model)
    assert not float_layers(
        check(model, [net.feeds(t=5), net.feeds(t=20)], 1e-5, compiled=bool(level))
    )


def test_a_product_of_two_quantised_activations():
    net = Net()
    y = net.MatMul(net.input([2, "t", "k"]), net.input([2, "k", 5]))
    samples = [net.feeds(t=3, k=37), net.feeds(t=1, k=2)]
    model = ort_tools.static(net.model(y), samples, "QDQ")
    assert not float_layers(check(model, [*samples, net.feeds(t=2, k=0)], 0.01, compiled=True))


def language_model(depth=72):
    net = Net()
    x = net.Gather(net.weight(150, depth), net.input([1, "t"], "int64"))
    model = net.model(net.MatMul(net.MatMul(x, net.weight(depth, 130)), net.weight(130, 5)))
    return model, [{"x0": np.int64([[7, 0, 149, -2]])}]


@pytest.mark.parametrize(
    "options",
    [
        {"is_symmetric": True, "op_types_to_quantize": ("MatMul", "Gather")},
        {"is_symmetric": False, "op_types_to_quantize": ("MatMul", "Gather")},
        {"is_symmetric": False, "bits": 8},
        {"is_symmetric": True, "form": "QDQ"},
    ],
    ids=["symmetric", "zero points", "8 bits", "QDQ"],
)
def test_weights_quantised_in_blocks(options):
    plain, samples = language_model()
    model = ort_tools.in_blocks(plain, block_size=32, **options)
    assert ("GatherBlockQuantized" in operators(model)) == ("op_types_to_quantize" in options)
    check(model, samples, 1e-5, compiled="bits" in options)
    if "op_types_to_quantize" in options:
        assert stored_bytes(model) < stored_bytes(plain) / 3


@pytest.mark.parametrize("kind", [0, 1], ids=["FP4", "NF4"])
def test_weights_in_the_formats_of_bitsandbytes(kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    plain, samples = language_model(depth=33)
    quantiser = MatMulBnb4Quantizer(plain, kind, 64)
    quantiser.process()
    assert "MatMulBnb4" in operators(quantiser.model.model)
    check(quantiser.model.model, samples, 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the exporter warns of its age and of traced sizes
def test_a_bert_that_is_fused_and_then_quantised(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
    config = transformers.BertConfig(
        vocab_size=100, num_hidden_layers=1, **sizes, attn_implementation="eager"
    )
    ids, mask = torch.randint(100, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.BertModel(config)

        def forward(self, *arrays):
            return self.bert(**dict(zip(inputs, arrays, strict=True)))[0]

    path, axes = tmp_path / "bert.onnx", {name: {0: "n", 1: "t"} for name in inputs}
    how = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(Encoder().eval(), tuple(inputs.values()), path, **how)
    samples = [{name: x.numpy() for name, x in inputs.items()}]
    model = ort_tools.fused(onnx.load(path), "bert", 4, 64)
    assert {"Attention", "EmbedLayerNormalization", "BiasGelu"} <= operators(model)
    check(model, samples, 1e-5)

    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    model = ort_tools.saved(ort_tools.dynamic(model, per_channel=True, **options))
    assert {"QAttention", "QEmbedLayerNormalization", "DynamicQuantizeMatMul"} <= operators(model)
    graph = check(model, samples, 2e-3, compiled=True)
    assert not float_layers(graph) and sum(x.op == "attention" for x in graph.nodes) == 1
