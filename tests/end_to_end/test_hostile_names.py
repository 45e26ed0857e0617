"""Names from a model never become code, symbols or paths."""

import json
import zipfile

import numpy as np
import pytest
import torch

import kernweave
from fuzz.mutators import zipped
from fuzz.readers import written
from fuzz.seeds import language_models
from fuzz.seeds.onnx_models import own_models, parsed
from fuzz.seeds.torch_programs import saved
from fuzz.values import HOSTILE_NAMES
from kernweave.backend import llvm_calls
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.support.errors import KernweaveError, ModelError
from kernweave.workload.array_files import read_arrays, write_arrays

MARK = "qz"  # in every hostile name, and in nothing that the compiler writes
EVERYTHING = "".join(HOSTILE_NAMES[2:] + HOSTILE_NAMES[:2])


def _renamed(text):
    model = parsed(text)
    graph = model.graph
    for named in (graph, *graph.input, *graph.output, *graph.initializer):
        named.name = EVERYTHING + named.name
    for axis in (axis for port in graph.input for axis in port.type.tensor_type.shape.dim):
        if axis.dim_param:
            axis.dim_param = EVERYTHING
    for number, node in enumerate(graph.node):
        node.name = f"{EVERYTHING}{number}"
        for names in (node.input, node.output):
            names[:] = [EVERYTHING + name for name in names]
    return model


def _model(rows="n"):
    return _renamed(f"""g (float[{rows}, 2] x, int64[1] i) => (float[] y)
        <float[2, 2] w = {{1, 2, 3, 4}}> {{ p = MatMul(x, w) y = Gather(p, i) }}""")


def _files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_names_reach_neither_llvm_nor_symbols_nor_the_cache_s_paths(cache_dir, monkeypatch):
    texts, parse = [], llvm_calls.parse
    monkeypatch.setattr(
        llvm_calls, "parse", lambda text, *rest: texts.append(text) or parse(text, *rest)
    )
    model = kernweave.compile(_model(), threads=1)
    feeds = {EVERYTHING + "x": np.eye(2, dtype=np.float32), EVERYTHING + "i": np.array([1])}
    assert model.run(feeds)[EVERYTHING + "y"].tolist() == [[3, 4]]
    assert texts and not any(MARK in text for text in [*texts, *_files_in(cache_dir)])


def test_names_reach_neither_ptx_nor_its_files(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(_model().SerializeToString())
    (folder := tmp_path / "a" / "b" / "ptx").mkdir(parents=True)
    cli("compile model.onnx --target cuda --emit-ptx a/b/ptx")
    texts = [path.read_text() for path in folder.iterdir()]
    assert texts and not any(MARK in text for text in [*texts, *_files_in(tmp_path)])


def test_an_export_names_no_file_after_a_tensor(cli, tmp_path):
    values = ", ".join(["1"] * 64)
    text = (
        f"g (float[1, 8, 8] x) => (float[] y) <float[8, 8] w = {{{values}}}> {{y = MatMul(x, w)}}"
    )
    (tmp_path / "model.onnx").write_bytes(_renamed(text).SerializeToString())
    (tmp_path / "a" / "b").mkdir(parents=True)
    cli("export model.onnx --format dispatch -o a/b/meta.json")
    assert [name[:8] for name in _files_in(tmp_path)] == ["a/b/meta", "a/b/meta", "model.on"]
    assert MARK not in "".join(_files_in(tmp_path))


def test_outputs_are_saved_under_names_that_unpack_in_one_folder(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(_model(2).SerializeToString())
    cli("run model.onnx -o out.npz")
    assert _files_in(tmp_path) == ["model.onnx", "out.npz"]
    assert list(read_arrays(tmp_path / "out.npz")) == [EVERYTHING + "y"]
    names = [*HOSTILE_NAMES, "..", "a/../../b", "%2F", "\\..\\b", "C:b", "/model/Add_output_0"]
    with (tmp_path / "all.npz").open("wb") as file:
        write_arrays(file, {name: np.zeros(1) for name in [*names, "layer/out:0"]})
    assert list(read_arrays(tmp_path / "all.npz")) == [*names, "layer/out:0"]
    with zipfile.ZipFile(tmp_path / "all.npz") as archive:
        assert not any(".." in x.replace("\\", "/").split("/") for x in archive.namelist())
    assert "layer/out:0" in np.load(tmp_path / "all.npz")


@pytest.mark.parametrize("location", ["../outside", "{root}/outside", "a\0b", "link"])
def test_no_data_is_read_from_outside_the_model_s_folder(tmp_path, location):
    location = location.format(root=tmp_path)
    (folder := tmp_path / "model").mkdir()

    def check_refused(files, content):
        (tmp_path / "outside").write_bytes(content)
        path = written(files, folder)
        (folder / "link").symlink_to(tmp_path / "outside")
        with pytest.raises(ModelError, match="outside the model's folder"):
            kernweave.compile(path)

    files = own_models()[-1]
    model = parsed("g () => () {}").FromString(files["model.onnx"])
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    check_refused({"model.onnx": model.SerializeToString()}, files["weights.bin"])
    files = language_models.decoders_and_weights()[1]
    index = json.dumps({"weight_map": {"model.norm.weight": location}}).encode()
    check_refused(files | {"model.safetensors.index.json": index}, files["model-0.safetensors"])


@pytest.fixture(scope="module")
def members():
    rows = torch.export.Dim("rows", min=3)
    return saved(torch.nn.Linear(4, 3), torch.zeros(5, 4), {0: rows})


RUN = "print('it ran')"
LINEAR = '"torch.ops.aten.linear.default"'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"input"', f"input={RUN}", "cannot be a name"),
        ('"linear"', f"{RUN};linear", "cannot be a name"),
        ('"bias"}', f'a", {RUN} or "b', "cannot be a name"),
        (LINEAR, "torch.os.getcwd", "is not an operator"),
        (LINEAR, "torch.ops.load_library", "is not an operator"),
        (LINEAR, "torch.ops.aten.from_file.default", "would open a file"),
        (LINEAR, "torch.ops.aten.embedding.default", "PyTorch"),
        ('"Symbol(', "Integer(9) ** 9 ** 99 + Symbol(", "is not a size"),
        ('"Symbol(', "Pow(Integer(9), Integer(99999999999)) + Symbol(", "is not a size"),
        ('"guards_code": [', RUN, "does not support the condition"),
        ('"guards_code": [', "9 ** 9 ** 9 ** 9 > 0", "does not support the condition"),
        ('{"as_int": 4}', None, "PyTorch cannot trace"),
    ],
)
def test_a_pt2_file_s_names_and_sizes_are_never_run(members, capfd, old, new, message):
    name, text = next(iter(members.items()))
    if new is None:
        changed = text.decode().replace('}}}, {"as_int": 4}]', '}}}, {"as_int": 9}]')
    else:
        quoted = json.dumps(new)
        piece = {"(": quoted[:-1], "[": old + quoted, "}": quoted + "}"}.get(old[-1], quoted)
        changed = text.decode().replace(old, piece)
    with pytest.raises(KernweaveError, match=message):
        open_model_file(locate(zipped(members | {name: changed.encode()}))).convert(None)
    assert "it ran" not in capfd.readouterr().out


def test_a_pt2_file_s_signature_has_to_fit_its_graph(members):
    name, text = next(iter(members.items()))
    program = json.loads(text)
    program["graph_module"]["signature"]["input_specs"][-1]["user_input"]["arg"] = {"as_ints": [2]}
    with pytest.raises(ModelError, match="its signature and its graph differ"):
        open_model_file(locate(zipped(members | {name: json.dumps(program).encode()}))).convert(
            None
        )


def test_a_pt2_file_s_weights_are_not_made_up(members):
    (name,) = (name for name in members if name.endswith("weight_0"))
    with pytest.raises(ModelError, match="'weight' has no data"):
        open_model_file(locate(zipped(members | {name: b""})))
