"""Meshes in the commands, and users' descriptions of them."""

import json
from pathlib import Path

import onnx
import pytest

from benchmarks.networks import siglip_layers
from kernweave.mesh.simulator import Simulator
from tests import ROOT
from tests.helpers.descriptions import Builder
from tests.helpers.dispatch_files import every_op
from tests.helpers.nets import Net

LIKE = 'like = "ipu21"\ntiles = 12\n'


@pytest.fixture(autouse=True)
def _files(cli):
    onnx.save(siglip_layers(1, 40, 48, 3, 64), "m.onnx")
    Path("mine.toml").write_text(LIKE)


def test_plan_reports_predicted_cycles(cli):
    report = cli("plan m.onnx --target ipu21 --precision fp8 --json")
    steps = report["steps"]
    assert report["phases"] == sum(step["phases"] for step in steps)
    assert report["predicted_cycles"] == sum(
        step["predicted_exchange_cycles"] + step["predicted_compute_cycles"] for step in steps
    )
    assert 0 < report["constant_tile_bytes"] < report["max_tile_bytes"] <= 537_808
    text = cli("plan m.onnx --target ipu21 --precision fp8")
    assert f"{report['predicted_cycles']:,} predicted cycles" in text


def test_a_description_changes_the_prediction(cli):
    def planned(text):
        Path("mine.toml").write_text(LIKE + text)
        return cli("plan m.onnx --target mine.toml --precision f16 --json")

    base = planned("")
    assert (base["target"], base["tiles"]) == ("mine", 12)
    for slower in ("barrier_cycles = 5000", "[formats.f16]\nflops_per_cycle = 8"):
        assert planned(slower)["predicted_cycles"] > base["predicted_cycles"]


def test_the_manuals_description_stands_alone(cli):
    manual = (ROOT / "docs/tiles.md").read_text()
    whole = next(x for x in manual.split("```toml\n")[1:] if "like =" not in x.split("```")[0])
    Path("whole.toml").write_text(whole.split("```")[0])
    assert cli("verify m.onnx --target whole.toml --precision f16 --json")["agrees"]
    assert "no precision 'fp8'" in cli("plan m.onnx --target whole.toml --precision fp8", 1)


@pytest.mark.parametrize("precision", ["f32", "f16", "fp8"])
def test_verify_simulates_and_notices_a_lost_exchange(cli, precision, monkeypatch):
    command = f"verify m.onnx --target mine.toml --precision {precision}"
    assert f"the simulated mine agrees with the interpreter in {precision}" in cli(command)
    monkeypatch.setattr(Simulator, "_exchange", lambda self, phase: None)
    assert "differs from" in cli(command, 3)


def test_verify_fails_a_model_that_overflows_the_precision(cli):
    net = Net()
    large = net.Mul(net.input([8, 64]), 1e5)
    onnx.save(net.model(net.Mul(net.MatMul(large, net.weight(64, 16)), 1e-5)), "large.onnx")
    assert "beyond the range of f16" in cli("verify large.onnx --target ipu21 --precision f16", 3)
    assert cli("verify large.onnx --target ipu21 --json")["agrees"]


def test_other_frontends_run_on_a_mesh(cli):
    b = Builder()
    x, total = b.input("x", [6, 40]), b.input("total", [6, 1])
    stored = b.store(total, b.op("Add", total, b.sum(x, [1], True)))
    Path("k.json").write_text(json.dumps(b.finish(stored)))
    assert cli("verify k.json --target mine.toml --json")["agrees"]
    graph = f"{every_op().save()} --random-weights"
    assert cli(f"verify {graph} --target ipu21 --json")["agrees"]
    assert cli(f"plan {graph} --target ipu21 --json")["predicted_cycles"] > 0


@pytest.mark.parametrize(
    "text, message",
    [
        ("tiles = ", "not a machine description in TOML"),
        ("tiles = 4", "'formats' is missing"),
        ('like = "ipu99"', "like: expected one of ['ipu21']"),
        (LIKE + "tile_byte = 9", "tile_byte: unknown; is it tile_bytes?"),
        (LIKE + "tile_bytes = 0", "tile_bytes: expected a whole number of 1 or more"),
        (LIKE + "tile_bytes = 2026-01-01", "tile_bytes: expected a whole number"),
        (LIKE + "copy_bytes_per_cycle = nan", "copy_bytes_per_cycle: expected a positive"),
        (LIKE + "version = 2", "version: this release reads version 1"),
        (LIKE + '[formats.fp8]\ndtype = "int8"', "formats.fp8.dtype: expected one of"),
        ('like = "ipu21"\ntiles = 1000000', "tiles: expected at most 65536"),
    ],
)
def test_a_bad_description_is_named(cli, text, message):
    Path("bad.toml").write_text(text)
    assert f"bad.toml: {message}" in cli("plan m.onnx --target bad.toml", 1).replace(
        "the top level: ", ""
    )


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("plan m.onnx --target absent.toml", 1, "absent.toml: No such file"),
        ("plan m.onnx --target ipu22", 1, "to plan for many tiles, ipu21"),
        ("plan m.onnx --target ipu21 --precision int8", 1, "choose from f32, f16, fp8"),
        ("plan m.onnx --target ipu21 --grid 4x4x4=1x1x1", 1, "no matmul is 4x4x4"),
        ("plan m.onnx --target ipu21 --grid 40x64x48=1x9x1", 1, "40x4x6 is the finest"),
        ("plan m.onnx --target mine.toml --grid 40x64x48=13x1x1", 1, "the machine's 12 tiles"),
        ("plan m.onnx --target ipu21 --grid 40x64=1x1x1", 2, "should be a matmul's MxNxK"),
        ("plan m.onnx --grid 40x64x48=1x1x1", 2, "needs a tile machine"),
        ("verify m.onnx --target ipu21 --threads 2", 2, "does not apply to a tile machine"),
        ("run m.onnx --target ipu21", 1, "ipu21 is a tile machine, for which no code is made"),
    ],
)
def test_mistakes(cli, line, status, message):
    assert message in cli(line, status)


def test_open_sizes_have_to_be_given(cli):
    net = Net()
    onnx.save(net.model(net.Relu(net.input(["n", 4]))), "open.onnx")
    assert "--shape x0=1x4" in cli("plan open.onnx --target ipu21", 1)
    assert cli("verify open.onnx --target ipu21 --shape n=3 --json")["agrees"]
