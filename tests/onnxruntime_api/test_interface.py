"""Names, defaults and errors, against those of the installed ONNX Runtime."""

import inspect
import pickle

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as their_state

import kernweave
from tests.onnxruntime_api.engines import NEGATION, TWO_HEADS, X, both_engines, session_of

our_state = kernweave.capi.onnxruntime_pybind11_state
# These are the names that docs/onnxruntime.md lists as missing, by a word in each.
MISSING = ("ModelPackage", "EpContext", "ep_context", "SyncStream", "sync_stream", "ortvaluevector")
MISSING += ("OrtExternalInitializerInfo",)
INCIDENTAL = {"contextlib", "import_capi_exception"}  # of the way the package is written


def public(owner):
    names = {x for x in dir(owner) if not x.startswith("_")} - INCIDENTAL
    return {x for x in names if not any(word in x for word in MISSING)}


def classes(test):
    return [x for x, y in vars(their_state).items() if isinstance(y, type) and test(y)]


def test_the_package_has_every_name():
    wanted = {x for x in public(onnxruntime) if not inspect.ismodule(getattr(onnxruntime, x))}
    assert len(wanted) > 50 and {x for x in wanted if not hasattr(kernweave, x)} == set()
    assert wanted <= set(dir(kernweave))


@pytest.mark.parametrize(
    "make",
    [
        lambda ort: ort.SessionOptions(),
        lambda ort: ort.RunOptions(),
        lambda ort: ort.OrtArenaCfg({"max_mem": 5}),
        lambda ort: ort.OrtArenaCfg(1, 0, 3, 4),
        lambda ort: ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType(1), 0, ort.OrtMemType.DEFAULT),
        lambda ort: ort.OrtDevice.make("cpu", 0),
        lambda ort: ort.OrtValue.ortvalue_from_numpy(X),
        lambda ort: session_of(ort, NEGATION),
        lambda ort: session_of(ort, NEGATION).io_binding(),
        lambda ort: session_of(ort, NEGATION).get_inputs()[0],
    ],
)
def test_an_object_has_every_member_with_its_default_and_its_keywords(make):
    ours, theirs = make(kernweave), make(onnxruntime)
    for name in public(theirs):
        got, want = getattr(ours, name), getattr(theirs, name)
        if not callable(want):
            assert str(got) == str(want), name
        elif inspect.isfunction(getattr(want, "__func__", None)):  # Native ones take no keywords.
            names = [list(inspect.signature(x).parameters) for x in (got, want)]
            assert names[0] == names[1] or names[0][0] == "arguments", name


def test_the_enumerations_have_the_same_members():
    names = [x for x in classes(lambda x: hasattr(x, "__members__")) if x in public(onnxruntime)]
    assert len(names) > 10
    for name in [*names, "OrtDeviceVendorId"]:
        ours, theirs = (getattr(x, name).__members__ for x in (kernweave, onnxruntime))
        assert ours == {key: int(value) for key, value in theirs.items()}


def test_every_exception_class_is_there_as_a_kernweave_error():
    names = classes(lambda x: issubclass(x, Exception))
    assert "Fail" in names
    assert all(issubclass(getattr(our_state, x), kernweave.KernweaveError) for x in names)


def bound(ort, name="y", shape=(4,), dtype=np.float32, x=X):
    session, y = session_of(ort, NEGATION), np.zeros(shape, dtype)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output(name, "cpu", 0, dtype, shape, y.ctypes.data)
    session.run_with_iobinding(binding)


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    session_of(ort, NEGATION).run(None, {"x": X}, options)


SUM = "g (float[n] a, float[m] b) => (float[k] c) { c = Add(a, b) }"
MISTAKES = {
    "no file": lambda ort: ort.InferenceSession("no such model.onnx"),
    "junk": lambda ort: ort.InferenceSession(b"no model at all"),
    "no model": lambda ort: ort.InferenceSession(3),
    "bad graph": lambda ort: session_of(ort, "g (uint8 x) => (uint8 y) { y = Neg(x) }"),
    "bad providers": lambda ort: session_of(ort, NEGATION).set_providers([3]),
    "no input": lambda ort: session_of(ort, NEGATION).run(None, {}),
    "unknown input": lambda ort: session_of(ort, NEGATION).run(None, {"x": X, "z": X}),
    "unknown output": lambda ort: session_of(ort, NEGATION).run(["z"], {"x": X}),
    "no list": lambda ort: session_of(ort, NEGATION).run("y", {"x": X}),
    "no options": lambda ort: session_of(ort, NEGATION).run(None, {"x": X}, 3),
    "dtype": lambda ort: session_of(ort, NEGATION).run(None, {"x": X.astype(float)}),
    "rank": lambda ort: session_of(ort, NEGATION).run(None, {"x": X[None]}),
    "size": lambda ort: session_of(ort, TWO_HEADS).run(None, {"x": X[:2], "i": [0]}),
    "sizes": lambda ort: session_of(ort, SUM).run(None, {"a": X, "b": X[:2]}),
    "index": lambda ort: session_of(ort, TWO_HEADS).run(None, {"x": X, "i": [9]}),
    "terminate": terminated,
    "entry": lambda ort: ort.SessionOptions().get_session_config_entry("a"),
    "run entry": lambda ort: ort.RunOptions().get_run_config_entry("a"),
    "gpu": lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "update": lambda ort: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[:2]),
    "bound name": lambda ort: bound(ort, "z"),
    "bound shape": lambda ort: bound(ort, shape=(5,)),
    "bound dtype": lambda ort: bound(ort, dtype=np.int32),
    "bound input": lambda ort: bound(ort, x=X.astype(float)),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_an_error_is_caught_as_onnx_runtimes_and_as_kernweaves(mistake):
    with pytest.raises(Exception) as theirs:
        mistake(onnxruntime)
    with pytest.raises(kernweave.KernweaveError) as ours:
        mistake(kernweave)
    for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
        assert isinstance(error, theirs.type) and str(error) == str(ours.value)
        assert isinstance(error, getattr(our_state, theirs.typename, theirs.type))


@both_engines
def test_the_usual_set_up(ort):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode, options.intra_op_num_threads = ort.ExecutionMode.ORT_SEQUENTIAL, -1
    options.add_provider_for_devices(ort.get_ep_devices()[:1], {})
    session = session_of(ort, NEGATION, options)
    assert options.has_providers() and ort.get_device() == "CPU"
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert set(session.get_providers()) <= set(ort.get_available_providers())
    assert (session.run(None, {"x": X}, ort.RunOptions())[0] == -X).all()
    assert session._model_path is None and isinstance(session._model_bytes, bytes)


@both_engines
@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": {"CPUExecutionProvider"}},
        {"providers": ["CPUExecutionProvider"], "provider_options": [{"device_id": 0}, {}]},
        {"providers": ["CPUExecutionProvider"], "provider_options": [None]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*the model runs on the CPU")
def test_a_malformed_list_of_providers_falls_back_to_the_cpu(ort, arguments):
    model = session_of(ort, NEGATION)._model_bytes
    assert (ort.InferenceSession(model, **arguments).run(None, {"x": X})[0] == -X).all()
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(model, enable_fallback=False, **arguments)


@both_engines
def test_a_program_may_change_the_shape_that_it_has_read(ort):
    (port,) = session_of(ort, "g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }").get_inputs()
    port.shape[0] = 1
    assert port.shape == ["n", 4]


def test_the_providers_that_programs_may_name():
    assert set(kernweave.get_all_providers()) >= {"CUDAExecutionProvider", "CPUExecutionProvider"}
    assert kernweave.get_available_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("name", ["LoraAdapter", "AdapterFormat", "SparseTensor"])
def test_what_is_lacking_says_so(name):
    with pytest.raises(our_state.NotImplemented, match="Kernweave does not support"):
        getattr(kernweave, name)()


def test_the_type_helpers_agree_with_onnx_runtimes():
    torch = pytest.importorskip("torch")
    from onnxruntime.transformers import io_binding_helper as theirs

    from kernweave.onnxruntime_api import type_helper as ours

    session = session_of(
        kernweave, "g (int64[n] input_ids) => (bool[n] y) { y = Cast<to=9>(input_ids) }"
    )
    texts = [f"tensor({x})" for x in ("float", "double", "float16", "int64", "uint8", "bool")]

    def answers(module):
        types, helper, shapes = module.TypeHelper, module.IOBindingHelper, {"y": [3]}
        found = [getattr(types, x)(session) for x in dir(types) if x.startswith("get_io_")]
        found += [getattr(types, x)(y) for x in dir(types) if x.startswith("ort_") for y in texts]
        found += [types.get_input_type(session, "input_ids"), types.get_output_type(session, "y")]
        found += [
            types.numpy_type_to_torch_type(np.int32),
            types.torch_type_to_numpy_type(torch.half),
        ]
        buffers, ids = helper.get_output_buffers(session, {"y": [5]}, "cpu"), torch.arange(3)
        binding = helper.prepare_io_binding(session, ids, None, None, None, buffers, shapes)
        session.run_with_iobinding(binding)
        return found, helper.get_outputs_from_io_binding_buffer(session, buffers, shapes)[
            0
        ].tolist()

    assert answers(ours) == answers(theirs)
