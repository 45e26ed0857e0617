"""The commands that take any model, on a kernel description."""

import json

import numpy as np
import pytest

from tests.helpers.descriptions import Builder


@pytest.fixture
def command(tmp_path, cli):
    b = Builder()
    x, z = b.input("x", [3, 4]), b.input("z", [5], "complex64")
    description = b.finish(b.store(x, b.op("Neg", x)), b.op("Mul", z, z))
    (tmp_path / "k.info").write_text(json.dumps(description))
    (tmp_path / "t.json").write_text("{}")
    return cli


def test_an_artifact_runs_and_its_updates_are_written(command):
    x, z = np.arange(12, dtype="f4").reshape(3, 4), np.full(5, 2j, "c8")
    np.savez("in.npz", x=x, z=z)
    assert "nothing for this model" in command("compile k.info -o k.kw --table t.json")
    report = command("run k.kw -i in.npz -o out.npz --json")
    assert report["outputs"][1]["first_values"][0] == [-4, 0]
    assert [entry["name"] for entry in report["updated"]] == ["x"]
    with np.load("out.npz") as arrays:
        np.testing.assert_array_equal(arrays["x"], -x)
    assert "already compiled" in command("run k.kw --table t.json", 1)


def test_verify_compares_updates_too(command):
    report = command("verify k.info --json")
    assert report["agrees"] and report["outputs"][-1]["tensor"] == "x"


def test_bench_times_it_alone(command):
    assert command("bench k.info --rounds 1 --json")["engines"]["kernweave"]["seconds"]["median"]
    pytest.importorskip("onnxruntime")
    assert "only ONNX" in command("bench k.info --against onnxruntime", 1)


def test_lookup_says_what_becomes_of_each_attr(command):
    report = command("table lookup t.json k.info --attr use_shared_memory=true --json")
    assert report["notes"][0].startswith("use_shared_memory: dropped, since")
