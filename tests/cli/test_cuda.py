"""The commands, with a GPU as their target."""

from pathlib import Path

import onnx
import pytest

from kernweave.timing import roofs
from tests.helpers import layers
from tests.helpers.nets import Net

SIZES = "--shape b=1 --shape s=20"


@pytest.fixture(autouse=True)
def _model(cli, monkeypatch):
    net = Net()
    onnx.save(net.model(layers.encoder(net, layers=2)), "m.onnx")
    monkeypatch.setattr(roofs, "_SIDE", 64)
    monkeypatch.setattr(roofs, "_COPIED_BYTES", 1 << 12)


def test_ptx_is_written_with_no_gpu(cli):
    report = cli("compile m.onnx --target cuda:sm_90 --precision f16 --emit-ptx a/b -o m.kw --json")
    files = sorted(Path("a/b").iterdir())
    assert report["target"] == "cuda:sm_90" and report["bytes"] == Path("m.kw").stat().st_size
    assert {x.stem[5:] for x in files} >= {"matmul", "attention", "reduce"}
    assert (
        len({x.read_text() for x in files})
        == len(files)
        < cli("plan m.onnx --target cuda --json " + SIZES)["ops"]
    )
    assert "needs --target cuda" in cli("compile m.onnx --emit-ptx out", 2)
    assert "name the artifact" in cli("compile m.onnx --target cuda", 2)
    assert "cuda:sm_80" in cli("compile m.onnx --target cuda:sm_75 -o m.kw", 1)


def test_an_artifact_runs_and_verifies(gpu, cli):
    cli("compile m.onnx --target cuda:sm_80 -o m.kw")
    assert cli(f"run m.kw {SIZES} --json")["target"] == "cuda:sm_80"
    assert cli(f"verify m.onnx --target cuda {SIZES} --json")["agrees"]
    halved = cli(f"verify m.onnx --target cuda --precision f16 {SIZES} --json")
    assert 1e-5 < halved["outputs"][0]["error"] < 5e-3


def test_the_reports_take_a_gpu(gpu, cli):
    assert cli(f"census m.onnx --target cuda {SIZES} --json")["worker"] == "multiprocessor"
    report = cli(f"explain m.onnx --target cuda {SIZES} --rounds 1 -o page.html --json")
    assert (report["worker"], report["timing"]["basis"]) == ("GPU", "measured")
    assert "threads_x" in [x["name"] for x in report["kernels"][0]["schedule"]["settings"]]
    assert len(report["listings"]) < len(report["kernels"])


def test_a_language_model_is_refused(gpu, cli, tmp_path):
    Path("config.json").write_text('{"model_type": "llama"}')
    assert "only on CPUs" in cli(f"generate {tmp_path} --prompt a --target cuda", 1)
