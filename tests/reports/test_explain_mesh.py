"""`kernweave explain` for a mesh: the data behind the page, and its errors."""

import json
from pathlib import Path

import onnx
import pytest

from benchmarks.networks import siglip_layers
from tests.helpers.descriptions import Builder
from tests.helpers.nets import Net

LAYERS = "layers.onnx --target small.toml --precision fp8"


@pytest.fixture
def explain(cli):
    Path("small.toml").write_text('like = "ipu21"\ntiles = 12')
    onnx.save(siglip_layers(2, 24, 32, 2, 64), "layers.onnx")
    return lambda line: cli(f"explain {line} --json")


def test_kernels_and_phases_add_up_to_the_plan(explain, cli):
    report, plan = explain(LAYERS), cli(f"plan {LAYERS} --json")
    kernels, memory = report["kernels"], report["memory"]
    assert report["timing"]["basis"] == "predicted"
    assert report["timing"]["total"] == sum(x["time"] for x in kernels) == plan["predicted_cycles"]
    assert len(report["phases"]) == plan["phases"]
    assert memory["arena_bytes"] + memory["constant_bytes"] == plan["max_tile_bytes"]
    assert max(x["offset"] + x["bytes"] for x in memory["blocks"]) == memory["arena_bytes"]
    for number, kernel in enumerate(kernels):
        stages = [y for x in report["phases"] if x["kernel"] == number for y in x["stages"]]
        assert sum(stage["time"] for stage in stages) == kernel["time"]
        assert all(max(report["loads"][x["loads"]]) == x["full_load"] for x in stages)
        assert 0 < kernel["flops"] / kernel["time"] < report["timing"]["peak_flops"]
        assert kernel["bytes"] / kernel["time"] < report["timing"]["peak_bytes"]
    assert {len(load) for load in report["loads"]} == {12}
    assert len({kernel["first_alike"] for kernel in kernels}) < len(kernels)


def test_a_pinned_grid_is_told_from_a_searched_one(explain):
    kernels = explain(f"{LAYERS} --grid 24x64x32=3x2x1")["kernels"]
    pinned = [x for x in kernels if x["schedule"]["origin"] != "searched"]
    assert [(x["schedule"]["origin"], x["tasks"]) for x in pinned] == [("pinned", 6)] * 2
    settings = {x["name"]: x["value"] for x in pinned[0]["schedule"]["settings"]}
    assert settings["grid"].endswith("3x2x1")
    assert {"MatMul", "Tanh"} <= {name.split()[0] for name in pinned[0]["fusion"]["sources"]}


def test_tensors_between_kernels_have_the_types_that_the_cores_hold(explain):
    boundaries = [y for x in explain(LAYERS)["kernels"] for y in x["fusion"]["boundaries"]]
    types = {(x["reader_op"] == "matmul", x["tensor"].split("[")[0][:7]) for x in boundaries}
    assert types == {(True, "float8_"), (False, "float16")}
    assert all(boundary["joining"] for boundary in boundaries)


def test_an_akg_description(explain):
    b = Builder()
    description = b.finish(b.sum(b.op("Mul", b.input("x", [40, 20]), b.input("y", [20])), [1]))
    Path("sum.info").write_text(json.dumps(description))
    report = explain("sum.info --target small.toml")
    assert [x["fusion"]["sources"] for x in report["kernels"]] == [report["source_ops"]]


def test_the_summary_calls_its_cycles_predicted(explain, cli):
    net = Net()
    onnx.save(net.model(net.Exp(net.input([64]))), "exp.onnx")
    line = "exp.onnx --target small.toml -o page.html"
    report = explain(line)
    assert f"{report['timing']['total']:,} predicted cycles" in cli(f"explain {line}")
    assert report["listings"] and not explain(f"{line} --no-code")["listings"]


@pytest.mark.parametrize(
    "line, status, message",
    [
        (f"{LAYERS} --rounds 3", 2, "does not apply to a tile machine"),
        (f"{LAYERS} --threads 2", 2, "does not apply to a tile machine"),
        ("layers.onnx --grid 24x64x32=3x2x1", 2, "needs a tile machine"),
        ("layers.onnx --target absent.toml", 1, "absent.toml: No such file"),
    ],
)
def test_a_mistake_is_named(explain, cli, line, status, message):
    assert message in cli(f"explain {line} -o page.html", status=status)
    assert not Path("page.html").exists()
