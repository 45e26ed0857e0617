"""The command line, and a choice that is stored and used again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernweave
from kernweave import KernweaveError
from kernweave.machine.target import resolve_target
from tests.budget.models import (
    FAINT,
    LOUD,
    MIXTURE,
    QUIET,
    loud_and_quiet,
    outputs,
    rows,
    worst_error,
)


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(loud_and_quiet(), "m.onnx")
    np.savez("s.npz", **rows(8))


def stored(layers=MIXTURE, **changes):
    fields = {"kind": "kernweave precision choice", "version": 1, "layers": layers}
    fields["target"] = resolve_target("cpu").name
    Path("c.json").write_text(json.dumps(fields | changes))
    return "c.json"


def test_the_command_searches_stores_and_reuses(cli, costs, cache_dir):
    text = cli("compile m.onnx --max-error 1e-3 -i s.npz -o m.kw --save-choice c.json")
    assert "quiet  int8" in text and "on 2 held-out samples" in text and "2.25x float32" in text
    report = cli("compile m.onnx --max-error 1e-3 -i s.npz --json")["choice"]
    assert report["layers"] == json.loads(Path("c.json").read_text())["layers"] == MIXTURE
    cli("compile m.onnx --precision c.json -o again.kw")
    assert Path("again.kw").read_bytes() == Path("m.kw").read_bytes()
    assert worst_error(kernweave.load("m.kw"), rows(20, seed=3)) < 1e-3
    layers = cli("verify m.onnx --precision c.json --json")["layers"]
    assert layers[0]["error"] < 1e-3 < layers[1]["error"]


def test_the_real_clock_times_the_formats(cli, monkeypatch):
    monkeypatch.setattr("kernweave.budget.search.BITS", ["f32", "int16"])
    choice = cli("compile m.onnx --max-error 2e-3 -i s.npz --json")["choice"]
    times = {x["format"]: x["seconds"] for x in choice["candidates"]}
    assert times["f32"] == choice["float32_seconds"] and times["int16"] > 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--max-error 1e-3", 2, "needs samples"),
        ("--max-error much -i s.npz", 2, "Invalid value for '--max-error'"),
        ("--max-error nan -i s.npz", 1, "above 0 and below 1"),
        ("-o m.kw -i s.npz", 2, "needs --max-error"),
        ("-o m.kw --save-choice c.json", 2, "needs --max-error"),
        ("--max-error 1e-3 -i s.npz --precision int8", 1, "only one of them"),
        ("--max-error 1e-3 -i s.npz --save-choice s.npz", 1, "holds the samples"),
        ("--max-error 1e-3 -i s.npz --save-choice a -o a", 2, "the same file"),
        ("-o m.kw --precision absent.json", 1, "absent.json: No such file"),
    ],
)
def test_bad_command_lines(cli, line, status, message):
    assert message in cli(f"compile m.onnx {line}", status)


def test_each_layer_gets_its_own_format():
    feeds = rows(3) | {"z": rows(3)["z"] * 100}
    path = stored({"loud": "f32", "quiet": "f16"})
    found = outputs(kernweave.compile("m.onnx", precision=path), feeds)
    rounded = (QUIET * FAINT).astype(np.float16).astype(float)
    np.testing.assert_allclose(found, feeds["x"] @ LOUD + feeds["z"] @ rounded, atol=2e-5)
    kept = kernweave.compile("m.onnx", precision=Path(path), keep_float=["quiet"])
    assert worst_error(kept, feeds) < 1e-6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": MIXTURE | {"other": "int8"}}, "c.json: the model has no layer 'other'"),
        ({"layers": {"loud": "int8"}}, "c.json: the layer 'quiet' has no format"),
        ({"layers": {"loud": "int3"}}, "c.json: layers.loud: expected one of f32"),
        ({"layers": []}, "c.json: layers: expected an object"),
        ({"version": 2}, "c.json: version: this release reads version 1, not 2"),
        ({"kind": "table"}, "c.json is not a stored choice"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(KernweaveError, match=message):
        kernweave.compile("m.onnx", precision=stored(**changes))


def test_another_target_brings_a_warning_and_a_gpu_a_refusal(cli):
    with pytest.warns(RuntimeWarning, match="c.json was checked on elsewhere"):
        kernweave.compile("m.onnx", precision=stored(target="elsewhere"))
    assert "a GPU takes one format" in cli(
        "compile m.onnx --precision c.json --target cuda -o m", 1
    )
