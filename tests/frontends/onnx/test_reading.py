"""Sources, external data, `shapes=` and refusals."""

import random

import numpy as np
import onnx
import pytest

from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, KernweaveError, ModelError, UnsupportedError
from tests.helpers.checks import assert_close, only
from tests.helpers.nets import Net, graph_of

X = {"x0": np.ones((2, 128), np.float32)}


def dense():
    net = Net()
    return net.model(net.MatMul(net.input(["n", 128]), net.weight(128, 96)))


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(dense(), folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def set_external(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(model.SerializeToString())


def assert_is_dense(source):
    assert_close(interpret(graph_of(source), X), interpret(graph_of(dense()), X))


def shapes_of(model, shapes=None):
    return [port.spec.shape for port in graph_of(model, shapes).signature.inputs]


def test_every_kind_of_source(tmp_path):
    content, path = dense().SerializeToString(), tmp_path / "no suffix"
    path.write_bytes(content)
    for source in (content, bytearray(content), path, str(path), save_external(tmp_path)):
        assert_is_dense(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (bytes(range(256)), "not an ONNX model"),
        (dense().SerializeToString()[:1000], "truncated"),
    ],
    ids=["empty", "pointer", "page", "noise", "truncated"],
)
def test_a_bad_file_is_named_and_explained(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"bad\.onnx: .*{message}"):
        graph_of(tmp_path / "bad.onnx")


def test_sources_that_are_not_models(tmp_path):
    for source, message in [
        (tmp_path / "absent.onnx", r"absent\.onnx: No such file"),
        (tmp_path, "directory"),
        ("a\0b", "null"),
        (42, "not int"),
        ("hf://owner/repo", "hf://owner/repo/file"),
    ]:
        with pytest.raises(ModelError, match=message):
            graph_of(source)


def test_one_refusal_lists_everything_unsupported():
    net = Net()
    x = net.input([1, 1, 4, 4])
    chain = net.Riddle(net.Relu(net.Mystery(net.Mystery(x))))
    custom = net.node("Fancy", x, domain="com.example")
    pooled = net.Neg(x, outputs=2)
    narrow = net.Cast(x, to=onnx.TensorProto.COMPLEX128)
    with pytest.raises(UnsupportedError) as refusal:
        graph_of(net.model(chain, custom, *pooled, narrow, net.Relu(x, leak=1.0)))
    assert str(refusal.value).splitlines()[1:] == [
        "  Mystery: 't0' and 1 more",
        "  Riddle: 't3'",
        "  com.example.Fancy: 't4'",
        "  Neg with more than 1 outputs: 't5'",
        "  Cast with element type COMPLEX128: 't6'",
        "  Relu with the attribute 'leak': 't7'",
    ]


def test_an_unsupported_operator_that_nothing_needs_is_no_obstacle():
    net = Net()
    net.Mystery(net.input([2, 2]))
    assert [node.op for node in graph_of(net.model(net.Neg("x0"))).nodes] == ["input", "neg"]


@pytest.mark.parametrize("opset", [0, 99])
def test_opsets_out_of_range(opset):
    net = Net(opset)
    with pytest.raises(UnsupportedError, match=f"opset {opset}"):
        graph_of(net.model(net.Relu(net.input([2]))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n, x: n.Add(x, n.weight(4)), r"Add node 't0'.*\[2, 3\] with \[4\]"),
        (lambda n, x: n.Add(x, [1]), "float32 and int64"),
        (lambda n, x: n.MatMul(x, x), "cannot multiply"),
        (lambda n, x: n.Reshape(x, [4, -1]), "cannot reshape"),
        (lambda n, x: n.Transpose(x, perm=[0, 0]), "does not permute"),
        (lambda n, x: n.Softmax(x, axis=2), "axis 2 is out of range"),
        (lambda n, x: n.Softmax(x, axis="last"), "schema"),
        (lambda n, x: n.Concat(x, x), "'axis' is missing"),
        (lambda n, x: n.Gather(x, 2), "index 2 is out of range"),
        (lambda n, x: n.Add(x, "ghost"), "nothing defines the tensor 'ghost'"),
        (lambda n, x: n.Add(x, "t0"), "depends on itself"),
        (lambda n, x: n.Einsum(x, equation="ijk->i"), "does not fit"),
        (lambda n, x: n.Unsqueeze(x, [1, 1]), "twice"),
        (lambda n, x: n.Slice(x, [0, 0], [1, 1], [1, -1]), "twice"),
    ],
)
def test_a_malformed_model_names_its_node(build, message):
    net = Net()
    with pytest.raises(ModelError, match=message):
        graph_of(net.model(build(net, net.input([2, 3]))))


def test_damaged_models_never_raise_anything_but_our_errors():
    net, rng = Net(), random.Random(0)
    x = net.Conv(net.input(["n", 2, 5, 5]), net.weight(2, 2, 1, 1), pads=[1] * 4, strides=[2, 2])
    x = net.Reshape(net.AveragePool(x, kernel_shape=[2, 2]), [0, -1])
    x = net.Slice(net.Concat(x, net.Softmax(x, axis=1), axis=-1), [1], [9], [1], [2])
    content = net.model(net.Gather(net.Pad(x, [0, 1, 0, 1], mode="edge"), [1, 0], axis=1))
    content, refused = content.SerializeToString(), 0
    for _ in range(1000):
        damaged = bytearray(content)
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 2, 3, 7, 127, rng.randrange(256)])
        try:
            verify_graph(graph_of(damaged))
        except KernweaveError:
            refused += 1
    assert 500 < refused < 1000


def test_nodes_in_any_order_and_local_functions():
    net = Net()
    model = net.model(net.Neg(net.node("Twice", net.input([2]), domain="local")))
    body = [onnx.helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        onnx.helper.make_function("local", "Twice", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    model.graph.node.reverse()
    assert only(interpret(graph_of(model), {"x0": [1.0, 2.0]})).tolist() == [-2, -4]


def test_external_data_linked_into_a_hub_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    save_external(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "11"), ("weights.bin", "22")]:
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_is_dense(snapshot / "model.onnx")


def test_external_data_that_is_truncated_or_missing(tmp_path):
    path, data = save_external(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"tensor 'c0' needs 49152 bytes .*weights\.bin"):
        graph_of(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"tensor 'c0'.*weights\.bin' is missing"):
        graph_of(path)
    with pytest.raises(ModelError, match="pass the model's path"):
        graph_of(path.read_bytes())


def test_external_data_outside_the_folder(tmp_path):
    path = save_external(tmp_path / "model")
    outside = (tmp_path / "model" / "weights.bin").rename(tmp_path / "weights.bin")
    (tmp_path / "model" / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        set_external(path, "location", location)
        with pytest.raises(ModelError, match=r"tensor 'c0': '.*\.bin' is .*outside"):
            graph_of(path)


@pytest.mark.parametrize(
    ("key", "value"), [("offset", "-1"), ("offset", "4"), ("offset", "x"), ("length", "8")]
)
def test_external_data_with_a_wrong_extent(tmp_path, key, value):
    path = save_external(tmp_path)
    set_external(path, key, value)
    with pytest.raises(ModelError, match="tensor 'c0'"):
        graph_of(path)


def two_inputs():
    net = Net()
    return net.model(net.Add(net.input(["batch", "seq", 4]), net.input(["batch", None, 4])))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, ("batch", "seq", 4)),
        ({"x0": (2, 3, 4)}, (2, 3, 4)),
        ({"x0": [None, np.int64(3), None]}, ("batch", 3, 4)),
        ({"x0": ("rows", None, 4)}, ("rows", "seq", 4)),
        ({"batch": 5}, (5, "seq", 4)),
    ],
)
def test_shapes_fix_and_name_axes(shapes, expected):
    assert shapes_of(two_inputs(), shapes) == [expected] * 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x9": (1,)}, r"names \['x9'\], but the inputs are \['x0', 'x1'\]"),
        ({"x0": (1, 2)}, "does not fit the declared"),
        ({"x0": (1, 2, 5)}, "does not fit the declared"),
        ({"x0": (1, -2, 4)}, "is not a shape"),
        ({"x0": "1x2x4"}, "is not a shape"),
        ({"batch": -1}, "is not a shape"),
        ({"x0": (1, 2, 4), "x1": (1, 3, 4)}, "cannot broadcast"),
        ([(1, 2, 4)], "mapping"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(ModelError, match=message):
        graph_of(two_inputs(), shapes)


def test_an_open_axis_is_refused_where_it_would_have_to_stretch():
    net = Net()
    model = net.model(net.Add(net.input(["n"]), net.input(["m"])))
    with pytest.raises(InputError, match="must agree"):
        interpret(graph_of(model), net.feeds(n=3, m=1))
    assert only(interpret(graph_of(model, {"m": 1}), net.feeds(n=3, m=1))).shape == (3,)
