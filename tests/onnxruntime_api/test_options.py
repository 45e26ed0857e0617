"""Options that change a session's results, in our `SessionOptions` and in ONNX Runtime's."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import kernweave
from kernweave import KernweaveError
from tests.frontends.onnx.test_control_flow import branch
from tests.helpers.nets import Net

X = {"x0": np.arange(6, dtype=np.float32).reshape(2, 3)}
FIVES, ZEROS = np.full(3, 5, np.float32), np.zeros(3, np.float32)
FOLDER = "session.model_external_initializers_file_folder_path"
value_of = onnxruntime.OrtValue.ortvalue_from_numpy


@pytest.fixture(params=[kernweave, onnxruntime], ids=["ours", "theirs"])
def options(request):
    return request.param.SessionOptions()


def affine(scale=2):
    """x0 * c0 + c1"""
    net = Net()
    scaled = net.Mul(net.input(["n", 3]), np.full(3, scale, np.float32))
    return net.model(net.Add(scaled, np.ones(3, np.float32)))


def saved_apart(folder, scale=2):
    folder.mkdir()
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(affine(scale), folder / "m.onnx", **external)
    return folder / "m.onnx"


def check(source, options, expected, feeds=X):
    """ONNX Runtime agrees, whenever it can take the options."""
    is_theirs = isinstance(options, onnxruntime.SessionOptions)
    for engine in [kernweave, *[onnxruntime] * is_theirs]:
        (found,) = engine.InferenceSession(source, options).run(None, feeds)
        np.testing.assert_array_equal(found, expected, engine.__name__)


def test_an_added_initializer_replaces_a_weight_for_that_session_alone(options):
    source, value = affine().SerializeToString(), value_of(FIVES)
    check(source, options, X["x0"] * 2 + 1)
    options.add_initializer("c0", value)
    options.add_initializer("not in this model", value)
    check(source, options, X["x0"] * 5 + 1)
    check(source, None, X["x0"] * 2 + 1)


def test_it_holds_when_the_session_compiles_again(options):
    net, fives = Net(), FIVES.copy()
    x = net.Add(net.input(["n", 3]), net.input(["m", 3]))
    scaled = net.Mul(x, np.ones(3, np.float32))
    model = net.model(net.Add(scaled, net.input([3], name=net.constant(ZEROS))))
    options.add_initializer("c0", value := value_of(fives))
    session = kernweave.InferenceSession(model, options)
    value.update_inplace(ZEROS)
    for more, expected in [({"x1": ZEROS[None]}, 0), ({"x1": X["x0"] * 0, "c1": FIVES}, 5)]:
        np.testing.assert_array_equal(session.run(None, X | more)[0], X["x0"] * 5 + expected)


def test_a_constant_in_a_branch(options):
    net = Net()
    x, ones = net.input([2, 3]), onnx.numpy_helper.from_array(np.ones(3, np.float32))
    flag = net.input([], "bool")
    choice = branch(net, flag, lambda: [net.Mul(x, net.Constant(value=ones))], lambda: [net.Neg(x)])
    model = net.model(choice)
    (inner,) = (x.g for x in model.graph.node[-1].attribute if x.name == "then_branch")
    options.add_initializer(inner.node[0].output[0], value := value_of(FIVES))
    check(model.SerializeToString(), options, X["x0"] * value.numpy(), X | {flag: np.array(True)})


def test_a_type_that_numpy_lacks(options):
    net, fives = Net(), FIVES.astype(ml_dtypes.bfloat16)
    weight = net.cast(np.ones(3, ml_dtypes.bfloat16), "float32")
    model = net.model(net.Mul(net.input([2, 3]), weight))
    bits = fives.view(np.uint16)
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    options.add_initializer("c0", value)
    (found,) = kernweave.InferenceSession(model, options).run(None, X)
    np.testing.assert_array_equal(found, X["x0"] * 5)


@pytest.mark.parametrize("wrong", [np.ones(4, np.float32), np.ones(3, np.int64)])
def test_an_initializer_that_does_not_fit(options, wrong):
    options.add_initializer("c0", value := value_of(wrong))
    with pytest.raises(KernweaveError, match=rf"'c0' is float32\[3\], so {value.numpy().dtype}"):
        kernweave.InferenceSession(affine(), options)


@pytest.mark.parametrize("replacement", [FIVES, ZEROS])
def test_one_external_initializer_among_others_on_disk(options, tmp_path, replacement):
    options.add_external_initializers(["c0"], [value := value_of(replacement)])
    check(saved_apart(tmp_path / "m"), options, X["x0"] * value.numpy() + 1)


def test_an_external_initializer_that_the_model_lacks(options, tmp_path):
    options.add_external_initializers(["c9"], values := [value_of(FIVES)])
    with pytest.raises(KernweaveError, match="c9"):
        kernweave.InferenceSession(saved_apart(tmp_path / "m"), options)
    del values


@pytest.mark.parametrize("from_bytes", [False, True])
def test_data_files_in_memory(options, tmp_path, from_bytes):
    path = saved_apart(tmp_path / "m")
    data = saved_apart(tmp_path / "other", 7).with_name("w.bin").read_bytes()
    options.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    check(path.read_bytes() if from_bytes else path, options, X["x0"] * 7 + 1)


@pytest.mark.parametrize("from_bytes", [False, True])
def test_data_files_in_another_folder(options, tmp_path, from_bytes):
    path = saved_apart(tmp_path / "m")
    options.add_session_config_entry(FOLDER, str(saved_apart(tmp_path / "other", 7).parent))
    check(path.read_bytes() if from_bytes else path, options, X["x0"] * 7 + 1)
    options.add_initializer("c1", value := value_of(FIVES))
    check(path.read_bytes() if from_bytes else path, options, X["x0"] * 7 + value.numpy())


def test_an_entry_that_would_change_the_inputs_meaning_is_refused(options):
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    check(affine().SerializeToString(), options, X["x0"] * 2 + 1)
    options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.raises(KernweaveError, match=r"session\.gqa_value_layout=BNHS"):
        kernweave.InferenceSession(affine(), options)


def test_reading_their_options_changes_nothing_and_writes_no_probe(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling = "optimised.onnx", True
    profile = kernweave.InferenceSession(affine(), options).end_profiling()
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimised.onnx", True)
    assert {x.name for x in tmp_path.iterdir()} == {profile, "optimised.onnx"}
    assert onnx.load("optimised.onnx") == affine() and capfd.readouterr() == ("", "")


def test_run_options_that_change_a_result_are_refused(tmp_path):
    session, options = kernweave.InferenceSession(affine()), onnxruntime.RunOptions()
    np.testing.assert_array_equal(session.run(None, X, options)[0], X["x0"] * 2 + 1)
    options.terminate = True
    with pytest.raises(KernweaveError, match="terminate"):
        session.run(None, X, options)
    options.terminate = False
    stored, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    stored.set_parameters({"c0": value_of(FIVES)})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(adapter)
    with pytest.raises(KernweaveError, match="add_active_adapter"):
        session.run(None, X, options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ep.context_enable", "1"),
        ("session.disable_cpu_ep_fallback", "1"),
        ("session.collect_node_memory_stats_to_file", "stats.csv"),
    ],
)
def test_entries_about_onnxruntimes_own_work_are_ignored(tmp_path, monkeypatch, key, value):
    monkeypatch.chdir(tmp_path)
    options, fives = onnxruntime.SessionOptions(), value_of(FIVES)
    options.add_session_config_entry(key, value)
    options.add_initializer("c0", fives)
    (found,) = kernweave.InferenceSession(affine().SerializeToString(), options).run(None, X)
    np.testing.assert_array_equal(found, X["x0"] * 5 + 1)
    assert options.get_session_config_entry(key) == value and not list(tmp_path.iterdir())
