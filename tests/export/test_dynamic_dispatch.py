"""`kernweave export --format dispatch`: what it writes loads back to the same results."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import kernweave
from kernweave.support.difference import relative_error
from tests.helpers.checks import assert_close, assert_identical, only, onnxruntime_of
from tests.helpers.dispatch_files import BFP16, Graph, evaluate, every_op
from tests.helpers.layers import batch_norm, conv, dense, encoder_layer, gelu, layer_norm, scores
from tests.helpers.nets import Net
from tests.ir.test_bfp16 import decode_blocks, encode_block

EXPORT = "export --format dispatch -o out.json"


def exported(cli, g, options=""):
    save_file(g.state, "w.safetensors")
    return cli(f"{EXPORT} {g.save()} --weights w.safetensors {options} --json")


def op_types():
    return [
        x["type"].removesuffix("_noqdq")
        for x in json.loads(Path("out.json").read_text())["op_list"]
    ]


@pytest.mark.slow
def test_a_graph_keeps_its_types_parameters_and_results(cli):
    g = every_op()
    exported(cli, g, "--set head_size=32 --set rounding=floor")
    feeds, parameters = g.feeds(), {"head_size": 32, "rounding": "floor"}
    expected = kernweave.compile(g.bytes(), weights=g.state, parameters=parameters).run(feeds)
    assert_identical(kernweave.compile("out.json").run(feeds), expected)
    report = cli("plan out.json --json")
    assert report["stated_scratch_bytes"] == report["scratch_bytes"]
    first = Path("out.json").read_bytes()
    os.rename("out.json", "first.json")
    cli(f"{EXPORT} first.json")
    assert Path("out.json").read_bytes() == first


def test_a_graph_in_float32_is_the_reference(cli):
    exported(cli, g := every_op(), "--precision f32")
    feeds = g.feeds()
    assert_close(kernweave.compile("out.json").run(feeds), evaluate(g, feeds))


def test_blocks_lie_in_the_documented_order(cli):
    g = Graph()
    g.dense(g.input(1, 1, 20), 3, result="y", label="out")
    data = Path(exported(cli, g)["constants"]).read_bytes()
    blocks = np.pad(g.state["c1"], [(0, 0), (0, 4)]).reshape(-1, 8)
    assert list(data[:81]) == [byte for block in blocks for byte in encode_block(block, "even")]
    assert data[84:] == g.state["c2"].tobytes()
    g.state["c1"] = decode_blocks(np.frombuffer(data[:81], np.uint8).reshape(3, 3, 9))[:, :20]
    feeds = g.feeds()
    assert_close(kernweave.compile("out.json", precision="f32").run(feeds), evaluate(g, feeds))


def test_a_failed_export_leaves_the_old_one_whole(cli):
    exported(cli, g := every_op())
    before = {path: path.read_bytes() for path in Path().glob("out*")}
    last = [name for name in g.state if g.tensors[name]["dtype"] == BFP16][-1]
    g.state[last][0, 0] = np.nan
    save_file(g.state, "w.safetensors")
    assert f"{last!r} is not finite" in cli(f"{EXPORT} meta.json --weights w.safetensors", status=1)
    assert {path: path.read_bytes() for path in Path().glob("out*")} == before
    assert not list(Path().glob(".*"))


def test_a_newer_version_is_refused(cli):
    exported(cli, every_op())
    Path("out.json").write_text(Path("out.json").read_text().replace('"version":1', '"version":2'))
    assert "upgrade Kernweave" in cli("run out.json", status=1)


def silu(net, x):
    return net.Mul(net.Sigmoid(x), x)


def mlp(net):
    x = gelu(net, dense(net, layer_norm(net, net.input([5, 24]), 24), 24, 40))
    x = net.Gelu(net.Gemm(x, net.weight(16, 40), net.weight(16), transB=1), approximate="tanh")
    return [x, x := net.LayerNormalization(silu(net, x), net.weight(16), net.weight(16))]


def attention(net):
    x = net.input([2, 7, 24])
    q, k, v = net.Split(dense(net, x, 24, 72), outputs=3, num_outputs=3, axis=2)
    q, k, v = (net.Transpose(net.Reshape(t, [2, 7, 3, 8]), perm=[0, 2, 1, 3]) for t in (q, k, v))
    mixed = net.MatMul(net.Softmax(net.Mul(scores(net, q, k), 0.2)), v)
    return [net.Add(x, net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 7, 24]))]


def images(net):
    x = net.input([1, 8, 6, 4])
    y = batch_norm(net, conv(net, x, 8, 16, strides=[2, 2]), 16)
    y = net.Add(y, net.Reshape(dense(net, net.input([1, 5]), 5, 16), [1, 16, 1, 1]))
    y = silu(net, net.GroupNormalization(y, net.weight(16), net.weight(16), num_groups=4))
    y = net.Concat(net.Resize(y, None, [1.0, 1.0, 2.0, 2.0]), x, axis=1)
    y = conv(net, y, 24, 3, (1, 1))
    return [y, dense(net, net.Flatten(y), 72, 10)]


@pytest.mark.parametrize(
    "build, kinds",
    [
        (mlp, "LayerNorm MatMul GELU MatMul GELU SILU LayerNorm"),
        (attention, "MatMul MatMul MatMul_Transpose MHA ElwAdd"),
        (images, "IConv MatMul BroadcastAdd GroupNorm SILU NNI Concat Conv1x1 Conv1x1 MatMul"),
    ],
)
def test_an_onnx_model_matches_onnxruntime(cli, build, kinds):
    net = Net()
    onnx.save(model := net.model(*build(net)), "m.onnx")
    feeds = net.feeds()
    expected = onnxruntime_of(model)(feeds)
    cli(f"{EXPORT} m.onnx")
    assert op_types() == kinds.split()
    assert_close(kernweave.compile("out.json").run(feeds), expected)
    cli(f"{EXPORT} m.onnx --precision bfp16")
    for name, found in kernweave.compile("out.json").run(feeds).items():
        assert 1e-4 < relative_error(found, expected[name]) < 0.05


NEAR_MISSES = {
    "Relu": lambda net, x: net.Relu(x),
    "Sigmoid": lambda net, x: net.Mul(x, net.Sigmoid(net.Mul(x, 1.702))),
    "Erf": lambda net, x: net.Mul(net.Mul(x, net.Add(net.Erf(x), 1.0)), 0.5),
    "Add": lambda net, x: net.Add(x, net.weight(1, 4, 8)),
    "Transpose": lambda net, x: dense(net, net.Transpose(x, perm=[0, 2, 1]), 4, 4),
    "RMS": lambda net, x: net.Div(x, net.Sqrt(net.ReduceMean(net.Mul(x, x), [-1]))),
    "mask": lambda net, x: encoder_layer(net, x, net.input([1, 1, 1, 4]), 2, 4),
    "rows": lambda net, x: net.Concat(x, net.Slice(x, [0], [2], [1]), axis=1),
    "slice": lambda net, x: net.Slice(x, [1], [3], [1]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_the_ops_cannot_express_is_refused(cli, name):
    net = Net()
    onnx.save(net.model(NEAR_MISSES[name](net, dense(net, net.input([1, 4, 8]), 8, 8))), "m.onnx")
    error = cli(f"{EXPORT} m.onnx", status=1)
    assert "no DynamicDispatch op" in error or "no op yields" in error
    assert "m.onnx" in error and os.listdir() == ["m.onnx"]


@pytest.mark.slow
def test_the_commands_take_weights_and_report_the_declared_types_error(cli):
    g = every_op()
    save_file(g.state, "w.safetensors")
    np.savez("x.npz", **(feeds := g.feeds()))
    model = f"{g.save()} --weights w.safetensors"
    cli(f"compile {model} --precision f32 -o m.kw")
    assert_close(kernweave.load("m.kw").run(feeds), exact := evaluate(g, feeds))
    report = cli(f"verify {model} -i x.npz --json")
    error = relative_error(only(evaluate(g, feeds, declared=True)), only(exact))
    assert report["agrees"] and report["declared_types"][0]["error"] == pytest.approx(
        error, rel=0.2
    )
    assert "holds its own weights" in cli("run m.kw --random-weights", status=1)
    assert "excludes" in cli(f"run {model} --random-weights", status=2)
