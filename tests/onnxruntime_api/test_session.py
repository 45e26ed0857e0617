"""`InferenceSession` against ONNX Runtime's, and the `onnx.backend` module."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import kernweave
from kernweave import onnx_backend
from kernweave.driver.compiling import build_artifact

FLOAT = onnx.TensorProto.FLOAT
X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)


def model(ir_version=8):
    weights = np.random.default_rng(1).standard_normal((3, 400), np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Add", ["x", "bias"], ["sum"]),
            helper.make_node("MatMul", ["sum", "w"], ["product"]),
            helper.make_node("Less", ["x", "sum"], ["less"]),
        ],
        "layer",
        [
            helper.make_tensor_value_info("x", FLOAT, ["batch", None, 3]),
            helper.make_tensor_value_info("bias", FLOAT, [3]),
            helper.make_tensor_value_info("w", FLOAT, [3, 400]),
        ],
        [
            helper.make_tensor_value_info("product", FLOAT, None),
            helper.make_tensor_value_info("less", onnx.TensorProto.BOOL, ["a", "b", "c"]),
        ],
        [numpy_helper.from_array(X[0, 0], "bias"), numpy_helper.from_array(weights, "w")],
        doc_string="about the graph",
    )
    opsets = [helper.make_opsetid("", 13)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
    proto.producer_name, proto.doc_string = "a test", "about the model"
    helper.set_model_props(proto, {"licence": "none"})
    return proto


def both(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    arguments = proto.SerializeToString(), options, ["CPUExecutionProvider"], [{}]
    return kernweave.InferenceSession(*arguments), onnxruntime.InferenceSession(*arguments)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_it_describes_a_model_as_onnx_runtime_does(ir_version, tmp_path):
    ours, theirs = both(model(ir_version))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = (
            [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)
        )
        assert got == want
    meta = theirs.get_modelmeta()
    fields = {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}
    assert vars(ours.get_modelmeta()) == fields
    build_artifact(model(ir_version), tmp_path / "built.kw")
    kernweave.compile(model(ir_version)).save(tmp_path / "saved.kw")
    for path in ("built.kw", "saved.kw"):
        assert vars(kernweave.InferenceSession(tmp_path / path).get_modelmeta()) == fields


@pytest.mark.parametrize("names", [None, [], ["less"], ["less", "product"]])
@pytest.mark.parametrize("feed", [{"x": X}, {"x": X.tolist()}, {"x": X, "bias": X[1, 1]}])
def test_it_runs_as_onnx_runtime_does(names, feed):
    ours, theirs = both(model())
    for got, want in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_options_providers_and_mistakes(tmp_path):
    onnx.save(model(), tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match="not on CUDAExecutionProvider"):
        session = kernweave.InferenceSession(
            tmp_path / "model.onnx", providers=[("CUDAExecutionProvider", {"device_id": 0})]
        )
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(kernweave.KernweaveError, match="unknown output 'sum'"):
        session.run(["sum"], {"x": X})
    with pytest.raises(kernweave.KernweaveError, match="missing input 'x'"):
        session.run(None, {})
    with pytest.raises(kernweave.KernweaveError, match="threads must be"):
        kernweave.InferenceSession(tmp_path / "model.onnx", kernweave.SessionOptions(1.5))


def test_the_standard_backend():
    want = both(model())[1].run(None, {"x": X})
    for inputs in (X, [X], {"x": X}):
        outputs = onnx_backend.run_model(model(), inputs)
        np.testing.assert_allclose(outputs["product"], want[0], atol=1e-5)
        np.testing.assert_array_equal(outputs[1], want[1])
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (clipped,) = onnx_backend.run_node(node, [X, np.float32(0.5)], opset_version=13)
    np.testing.assert_array_equal(clipped, np.minimum(X, 0.5))
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(kernweave.KernweaveError, match="not on CUDA"):
        onnx_backend.prepare(model(), "CUDA")


def test_an_open_axis_of_one_broadcasts_as_in_onnx_runtime():
    infos = [helper.make_tensor_value_info(name, FLOAT, ["n", "m"]) for name in "abc"]
    graph = helper.make_graph([helper.make_node("Add", "ab", "c")], "sum", infos[:2], infos[2:])
    session = kernweave.InferenceSession(helper.make_model(graph).SerializeToString())
    a = X[0]
    for b in (X[1], X[1, :1], X[1, :, :1]):
        np.testing.assert_array_equal(session.run(None, {"a": a, "b": b})[0], a + b)
    with pytest.raises(kernweave.KernweaveError, match="input 'b'"):
        session.run(None, {"a": a, "b": X[1, :2, :1]})
