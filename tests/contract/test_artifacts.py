"""Saving and loading, on this machine and on one that the code was not built for."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import kernweave
from kernweave.contract.container import FORMAT_VERSION, MAGIC
from kernweave.driver.compiling import build_artifact
from kernweave.driver.options import CompileOptions
from kernweave.machine import target as targets
from kernweave.runtime import linking
from kernweave.runtime.copies import open_artifact
from kernweave.support.errors import ArtifactError, InputError, UnsupportedError
from tests import STORED
from tests.helpers import layers
from tests.helpers.checks import assert_identical
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated, run_script

FEEDS = {"x0": np.arange(5)}


def source():
    net = Net()
    rows = net.Gather(net.weight(9, 100), net.input(["n"], "int64"), name="rows")
    return net.model(layers.dense(net, rows, 100, 90))


@pytest.fixture
def saved(tmp_path):
    kernweave.compile(source()).save(tmp_path / "m.kw")
    return tmp_path / "m.kw"


def test_round_trip(saved):
    model, loaded = kernweave.compile(source()), kernweave.load(saved, threads=3)
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    assert (loaded.target, loaded.threads) == (model.target, 3)
    for other in (loaded, kernweave.compile(saved), kernweave.compile(saved.read_bytes())):
        assert_identical(other.run(FEEDS), model.run(FEEDS))
    with pytest.raises(InputError, match=r"'rows'.* index 9 "):
        loaded(x0=[9])


def test_a_loaded_model_outlives_its_file_and_other_models(saved):
    loaded = kernweave.load(saved)
    expected = kernweave.load(saved).run(FEEDS)
    loaded.save(saved)
    assert_identical(kernweave.load(saved).run(FEEDS), expected)
    saved.unlink()
    gc.collect()
    assert_identical(loaded.run(FEEDS), expected)


def test_a_truncated_or_extended_file(saved):
    content = saved.read_bytes()
    for end in (0, 3, 8, 12, 31, 32, 100, len(content) // 2, len(content) - 1, len(content) + 1):
        saved.write_bytes((content + b"\0")[:end])
        with pytest.raises(ArtifactError, match=r"m\.kw"):
            kernweave.load(saved)


def test_one_wrong_bit_anywhere(saved):
    content = saved.read_bytes()
    for place in [*range(40), *range(40, len(content), 997), len(content) - 1]:
        damaged = bytearray(content)
        damaged[place] ^= 1
        saved.write_bytes(damaged)
        with pytest.raises(ArtifactError, match=r"m\.kw"):
            kernweave.load(saved)


def test_a_newer_format(saved):
    content = saved.read_bytes()
    saved.write_bytes(MAGIC + (FORMAT_VERSION + 1).to_bytes(4, "little") + content[12:])
    with pytest.raises(ArtifactError, match=r"newer.*upgrade"):
        kernweave.load(saved)


def test_code_for_another_system_is_refused(saved, monkeypatch):
    target = kernweave.load(saved).artifact.manifest["target"]
    assert (target["system"], target["object_format"]) == ("linux", "elf")
    monkeypatch.setattr(targets, "sys", SimpleNamespace(platform="darwin"))
    for path in (saved, STORED / "plain-1.kw"):
        with pytest.raises(ArtifactError, match="lacks the system linux with elf code"):
            kernweave.load(path)


def test_paths_that_cannot_be_read_or_written(tmp_path):
    (tmp_path / "m.onnx").write_bytes(source().SerializeToString())
    (tmp_path / "folder").mkdir()
    for name, message in [
        ("m.onnx", "not a Kernweave"),
        ("no", "No such"),
        ("folder", "directory"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            kernweave.load(tmp_path / name)
    for name in ("no/m.kw", "folder"):
        with pytest.raises(ArtifactError, match="cannot write"):
            kernweave.compile(source()).save(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "m.onnx"]


def test_a_refused_build_keeps_the_older_file(saved):
    net, before = Net(), saved.read_bytes()
    with pytest.raises(UnsupportedError):
        build_artifact(net.model(net.Det(net.input(["n", "n"]))), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_code_for_a_wider_processor_is_refused_before_it_is_linked(tmp_path, monkeypatch):
    build_artifact(source(), tmp_path / "m.kw", CompileOptions(target="x86-64-v4"))
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets, "host_features", lambda: targets.TARGETS["x86-64-v3"].features)
    monkeypatch.delattr(linking, "Code")
    with pytest.raises(ArtifactError, match="lacks avx512f"):
        kernweave.load(tmp_path / "m.kw")
    with pytest.raises(UnsupportedError, match="lacks avx512f"):
        kernweave.compile(source(), target="x86-64-v4")


@pytest.mark.slow
def test_every_kind_of_kernel_builds_for_the_other_architecture(tmp_path):
    other, machine = (
        ("x86-64-v3", 62) if targets.host_architecture() == "aarch64" else ("aarch64", 183)
    )
    net = Net()
    outputs = layers.encoder(net), layers.residual_network(net)
    build_artifact(net.model(*outputs), tmp_path / "m.kw", CompileOptions(target=other))
    objects = open_artifact(tmp_path / "m.kw").objects
    assert {(code[:4], code[18]) for code in objects} == {(b"\x7fELF", machine)}
    with pytest.raises(ArtifactError, match="architecture"):
        kernweave.load(tmp_path / "m.kw")


def test_loading_imports_neither_onnx_nor_a_compiler_stage(saved):
    script = (
        "import json, sys, kernweave; kernweave.load(sys.argv[1])(x0=[1, 2]);"
        "print(json.dumps(list(sys.modules)))"
    )
    modules = set(run_script(script, saved))
    stages = ["driver", "frontends", "ir", "passes", "kernels", "plan", "backend"]
    assert "kernweave.runtime" in modules
    assert modules.isdisjoint(["onnx", "huggingface_hub", *(f"kernweave.{x}" for x in stages)])


def compiled_result():
    return [y.tolist() for y in kernweave.compile(source()).run(FEEDS).values()]


def test_compiling_needs_no_toolchain(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path), "KERNWEAVE_CACHE_DIR": str(tmp_path / "cache")}
    assert call_isolated(compiled_result, env=bare) == compiled_result()
