"""What a session's calls accept and compute: subsets, shapes, artifacts, threads and profiles."""

import json
import pickle
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import kernweave
from kernweave import KernweaveError
from kernweave.onnxruntime_api import variants
from kernweave.onnxruntime_api.recipes import Recipe
from kernweave.runtime import interrupts, routine
from tests.onnxruntime_api.engines import (
    BRANCH,
    NEGATION,
    TWO_HEADS,
    X,
    assert_same,
    both_engines,
    parsed,
    ports,
    session_of,
)
from tests.onnxruntime_api.test_options import affine, saved_apart

INSIDE, OUTSIDE = ({"x": X, "i": np.int64([n])} for n in (1, 9))


@pytest.fixture
def compiles(monkeypatch, cache_dir):
    """The outputs of each model that a session compiles."""
    seen, compile = [], Recipe.compiled

    def counted(recipe, variant, threads, file):
        model = compile(recipe, variant, threads, file)
        seen.append([x.name for x in file.proto.graph.output])
        return model

    monkeypatch.setattr(Recipe, "compiled", counted)
    return seen


def test_only_the_named_outputs_are_computed_and_equal_work_is_compiled_once(compiles):
    session = session_of(kernweave, TWO_HEADS)
    for _ in range(3):
        assert_same(session.run(["near"], OUTSIDE), [-X])
        assert_same(session.run(["same", "near", "same"], OUTSIDE), [-X] * 3)
        assert_same(session.run(["far", "near"], INSIDE), [X[1:2], -X])
        with pytest.raises(KernweaveError, match="index 9"):
            session.run(None, OUTSIDE)
    assert compiles == [["near", "far", "same"], ["near", "same"]]
    assert_same(pickle.loads(pickle.dumps(session)).run(["near"], OUTSIDE), [-X])


def test_past_the_limit_a_subset_takes_the_smallest_model_that_has_it(compiles, monkeypatch):
    monkeypatch.setattr(variants, "_MOST_SUBSETS", 1)
    text = "g (float[4] x) => (float[4] a, float[4] b, float[4] c) {a=Neg(x) b=Abs(x) c=Relu(x)}"
    session, wanted = session_of(kernweave, text), {"a": -X, "b": abs(X), "c": X * (X > 0)}
    for names in ("ab", "a", "c", "b", "bc"):
        assert_same(session.run(list(names), {"x": X}), [wanted[x] for x in names])
    assert compiles == [list("abc"), list("ab")]


@pytest.mark.parametrize("change", ["none", "replaced", "deleted"])
def test_a_subset_never_comes_from_a_changed_file(cache_dir, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(TWO_HEADS), "m.onnx")
    session = kernweave.InferenceSession("m.onnx")
    if change == "replaced":
        onnx.save(parsed(TWO_HEADS.replace("Neg", "Abs")), "m.onnx")
    elif change == "deleted":
        (tmp_path / "m.onnx").unlink()
    monkeypatch.chdir("/")
    assert_same(session.run(["near"], OUTSIDE if change == "none" else INSIDE), [-X])


SCALED = "g (float[n] x, float gain) => (float[n] y, float z) { y = Mul(x, gain) z = Neg(gain) }"
GAIN = np.array(2, np.float32)


@pytest.mark.parametrize(
    "feed",
    [
        {"x": X, "gain": GAIN[None]},
        {"x": X, "gain": GAIN[None, None]},
        {"x": X, "gain": X},
        {"x": X, "gain": [2]},
        {"x": [True, 2, 3.5], "gain": GAIN},
        {"x": [np.float64(1), np.array(2)], "gain": GAIN},
        {"x": [], "gain": GAIN},
        {"x": X[::-2], "gain": GAIN},
        {"x": np.broadcast_to(GAIN, 3), "gain": GAIN},
        {"x": np.frombuffer(bytes(9), np.float32, offset=1), "gain": GAIN},
        {"x": X, "gain": GAIN, "unknown": None},
    ],
)
def test_it_accepts_what_onnx_runtime_accepts(feed):
    ours, theirs = (session_of(ort, SCALED) for ort in (kernweave, onnxruntime))
    for _ in range(2):  # After one call, the next ones try a quicker way first.
        for given in (feed, {"x": X, "gain": GAIN}):
            assert_same(ours.run(None, given), theirs.run(None, given))


def test_a_list_of_floats_is_cut_to_integers_as_in_onnx_runtime():
    feed, sessions = (
        {"x": X, "i": [1.5]},
        [session_of(x, TWO_HEADS) for x in (kernweave, onnxruntime)],
    )
    for _ in range(2):
        assert_same(*(session.run(None, feed) for session in sessions))


@both_engines
def test_free_dimension_overrides(ort):
    model = parsed("g (float[n, m, k] x) => (float[n, m, k] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("not in this model", 2)
    options.add_free_dimension_override_by_denotation("data_channel", 1)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert [x.shape for x in session.get_inputs() + session.get_outputs()] == [[2, 1, "k"]] * 2
    assert_same(session.run(None, {"x": X.reshape(2, 1, 2)}), [-X.reshape(2, 1, 2)])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X.reshape(1, 1, 4)})


STRUCTURED = """g (seq(float[2]) items, optional(float[2]) extra) => (seq(float[2]) y, bool has) {
    y = SequenceErase(items)
    has = OptionalHasElement(extra)
}"""


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (SCALED, {"x": X, "gain": GAIN}),
        (BRANCH, {"x": X, "flag": np.array([True])}),
        (STRUCTURED, {"items": [X[:2], X[2:]]}),
    ],
)
def test_a_session_opens_an_artifact(tmp_path, text, feed):
    kernweave.compile(parsed(text)).save(path := tmp_path / "m.kw")
    theirs = session_of(onnxruntime, text)
    for source in (path, path.read_bytes()):
        session = pickle.loads(pickle.dumps(kernweave.InferenceSession(source)))
        assert ports(session.get_inputs()) == ports(theirs.get_inputs())
        assert ports(session.get_outputs()) == ports(theirs.get_outputs())
        assert_same(session.run(None, feed), theirs.run(None, feed))
        assert_same(session.run(["y"], feed), theirs.run(["y"], feed))
    (options := kernweave.SessionOptions()).add_initializer("w", X)
    with pytest.raises(KernweaveError, match="already compiled"):
        kernweave.InferenceSession(path, options)


CLASSICAL = """g (map(string, float) row, string[n] words)
=> (seq(map(string, float)) named, seq(map(int64, float)) numbered, string[n] same) {
    x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(row)
    named = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
    numbered = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x)
    same = Identity(words)
}"""


@pytest.mark.parametrize("is_compiled", [False, True])
def test_strings_and_maps_are_described_and_run_as_in_onnx_runtime(tmp_path, is_compiled):
    model = parsed(CLASSICAL)
    for port in (
        model.graph.input[0].type,
        *(x.type.sequence_type.elem_type for x in model.graph.output[:2]),
    ):
        port.map_type.value_type.tensor_type.ClearField("shape")
    theirs = onnxruntime.InferenceSession(source := model.SerializeToString())
    if is_compiled:
        kernweave.compile(source).save(source := tmp_path / "m.kw")
    ours = kernweave.InferenceSession(source)
    assert ports(ours.get_inputs()) == ports(theirs.get_inputs())
    assert ports(ours.get_outputs()) == ports(theirs.get_outputs())
    for words in (["é", "long"], np.array(["é"]), np.array(["x", "y"], object)):
        for names in (None, ["same"], ["numbered", "named"]):
            found, wanted = (
                x.run(names, {"row": {"b": 2.0}, "words": words}) for x in (ours, theirs)
            )
            assert list(map(list, found)) == list(map(list, wanted))


def test_the_model_compiler_writes_what_a_session_opens(tmp_path, compiles):
    onnx.save(parsed(NEGATION), path := tmp_path / "m.onnx")
    flags = kernweave.OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS
    compiler = kernweave.ModelCompiler(kernweave.SessionOptions(), path, flags=flags)
    compiler.compile_to_file()
    sources = tmp_path / "m_ctx.onnx", compiler.compile_to_bytes()
    compiles.clear()
    for source in sources:
        assert_same(kernweave.InferenceSession(source).run(None, {"x": X}), [-X])
    assert not compiles
    with pytest.raises(KernweaveError, match="exists already"):
        compiler.compile_to_file()


def test_the_saved_model_runs_in_onnx_runtime_without_the_original(tmp_path):
    path, options = saved_apart(tmp_path / "m"), kernweave.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_initializer("c1", X[:3])
    kernweave.InferenceSession(path, options)
    path.with_name("w.bin").unlink()
    saved = onnxruntime.InferenceSession(options.optimized_model_filepath)
    assert_same(saved.run(None, {"x0": X[None, 1:]}), [X[None, 1:] * 2 + X[:3]])
    options.optimized_model_filepath = str(tmp_path / "saved.ort")
    with pytest.raises(KernweaveError, match="ORT format"):
        kernweave.InferenceSession(affine(), options)


@pytest.mark.parametrize(
    ("level", "disabled", "operators"),
    [
        ("ORT_ENABLE_BASIC", [], ["Gemm"]),
        ("ORT_ENABLE_BASIC", ["MatMulAddFusion"], ["MatMul", "Add"]),
        ("ORT_ENABLE_ALL", [], ["MatMul", "Add"]),
    ],
)
def test_a_tool_gets_the_rewrites_that_it_asks_for(tmp_path, level, disabled, operators):
    model = parsed("g(float[2,32] x) => (float[2,32] y) { p = MatMul(x, w) y = Add(p, b) }")
    w, b, x = (np.random.default_rng(0).random(s, "f") for s in [(32, 32), 32, (2, 32)])
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, b), "wb"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (folder := tmp_path / "déjà vu").mkdir()
    options = kernweave.SessionOptions()
    options.optimized_model_filepath = path = str(folder / "saved.onnx")
    options.graph_optimization_level = getattr(kernweave.GraphOptimizationLevel, level)
    kernweave.InferenceSession(tmp_path / "m.onnx", options, disabled_optimizers=disabled)
    assert [node.op_type for node in onnx.load(path).graph.node] == operators
    assert sorted(file.name for file in folder.iterdir()) == ["saved.onnx", "saved.onnx.data"]
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ w + b, rtol=1e-5)


def test_a_file_in_the_ort_format_is_named_as_such(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    session_of(onnxruntime, NEGATION, options)
    with pytest.raises(KernweaveError, match="in the ORT format"):
        kernweave.InferenceSession(tmp_path / "m.ort")


ENDLESS = """g (float[4] x, int64 turns) => (float[4] y) {
    y = Loop(turns, , x) <body = turn (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
        on = Identity(go)
        b = Sin(a)
    }>
}"""


@pytest.mark.timeout(60)
@pytest.mark.parametrize("on_main_thread", [True, False])
@both_engines
def test_another_thread_terminates_a_run(ort, on_main_thread):
    """`ort` is where the options come from."""
    session, options = session_of(kernweave, ENDLESS), ort.RunOptions()

    def run(turns):
        return session.run(None, {"x": X, "turns": np.array(turns)}, options)

    def terminate():
        while not interrupts._stoppable:  # The native code has not been reached yet.
            time.sleep(0.001)
        options.terminate = True

    with ThreadPoolExecutor(1) as executor:
        for _ in range(2):
            threading.Thread(target=terminate, daemon=True).start()
            with pytest.raises(kernweave.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
                run(2**62) if on_main_thread else executor.submit(run, 2**62).result()
            options.terminate = False
            np.testing.assert_allclose(run(2)[0], np.sin(np.sin(X)), 1e-6)


@both_engines
def test_run_async_reports_results_and_errors_to_its_callback(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2  # ONNX Runtime needs a pool for this.
    session = session_of(ort, NEGATION, options)

    def answer(x):
        session.run_async(None, {"x": x}, lambda *all: answers.put(all), "mine")
        return answers.get(timeout=30)

    results, data, error = answer(X)
    assert_same(results, [-X])
    assert (data, error) == ("mine", "")
    results, data, error = answer(X.astype(float))
    assert (results, data) == ([], "mine") and "float" in error


@pytest.mark.parametrize("text", [SCALED, BRANCH])
@both_engines
def test_a_profile_has_the_runs_and_their_nodes(ort, text, tmp_path):
    options, before = ort.SessionOptions(), time.time_ns()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session = session_of(ort, text, options)
    for _ in range(3):
        session.run(
            None, {"x": X} | ({"gain": GAIN} if text == SCALED else {"flag": np.array(True)})
        )
    with open(session.end_profiling()) as file:
        events = json.load(file)
    assert [x["name"] for x in events].count("model_run") == 3
    nodes = [x for x in events if x["cat"] == "Node"]
    assert len(nodes) >= 3 and all(x["name"].endswith("_kernel_time") for x in nodes)
    assert all(x["args"]["op_name"] and x["dur"] >= 0 and x["ph"] == "X" for x in nodes)
    assert session.end_profiling() == "" and session.get_profiling_start_time_ns() >= before


def test_a_profile_is_written_when_its_session_ends(tmp_path):
    options = kernweave.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session_of(kernweave, NEGATION, options).run(None, {"x": X})
    (path,) = tmp_path.glob("p_*.json")
    assert json.loads(path.read_text())[-1]["name"] == "model_run"


def test_set_seed_repeats_random_numbers(monkeypatch):
    monkeypatch.setattr(routine, "_seeds", routine._seeds)
    session, draws = session_of(kernweave, NEGATION.replace("Neg", "RandomUniformLike")), []
    for seed in (1, 1, 2):
        kernweave.set_seed(seed)
        draws.append([session.run(None, {"x": X})[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_a_session_keeps_no_copy_of_large_weights_wherever_they_lie():
    model = parsed(BRANCH.replace("a = Neg(x)", "w = Constant<value_int=0>() a = Mul(x, w)"))
    (inner,) = (x.g for x in model.graph.node[0].attribute if x.name == "then_branch")
    weight = onnx.numpy_helper.from_array(np.ones(5000, np.float32))
    inner.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("value", weight))
    session = kernweave.InferenceSession(model)
    assert session._description.outline.ByteSize() < 1000
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    assert ports(session.get_inputs()) == ports(theirs.get_inputs())
