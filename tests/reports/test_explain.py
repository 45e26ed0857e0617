"""`kernweave explain`: the data behind the page, for each frontend, and its errors."""

import json
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from kernweave.driver import pipeline
from kernweave.machine.target import host_architecture, host_processor, resolve_target
from kernweave.plan.program import plan_program
from kernweave.reports.explain import language_model
from kernweave.tuning.tables.kernel_keys import kernel_keys
from kernweave.tuning.tables.measurement import Measurement
from kernweave.tuning.tables.table import editing
from tests import ROOT
from tests.helpers.checks import optimised
from tests.helpers.descriptions import Builder
from tests.helpers.dispatch_files import every_op
from tests.helpers.layers import dense, encoder
from tests.helpers.nets import Net

FOREIGN = "aarch64" if host_architecture() == "x86_64" else "x86-64-v3"
ENCODER = "encoder.onnx --shape b=1 --shape s=16"


@pytest.fixture
def explain(cli):
    net = Net()
    onnx.save(net.model(encoder(net, layers=2)), "encoder.onnx")
    shutil.copytree(ROOT / "tests" / "stored" / "hybrid", "hybrid")
    return lambda line: cli(f"explain {line} --json")


def dense_layer():
    net = Net()
    model = net.model(
        net.Relu(dense(net, net.Transpose(net.input([32, 4, 256]), perm=[1, 0, 2]), 256, 512))
    )
    onnx.save(model, "dense.onnx")
    return model


def test_a_layer_is_one_kernel_with_its_ops_its_work_and_its_time(explain):
    dense_layer()
    report = explain("dense.onnx --threads 2 --rounds 3")
    (kernel,) = report["kernels"]
    fusion = kernel["fusion"]
    assert fusion["sources"] == ["MatMul node 't1'", "Add node 't2'", "Relu node 't3'"]
    assert fusion["views"] == ["Transpose node 't0'"]
    assert [(op["op"], op["role"], op["stored"]) for op in fusion["ops"]] == [
        ("matmul", "anchor", False),
        ("add", "epilogue", False),
        ("max", "epilogue", False),
        ("copy", "epilogue", True),
    ]
    assert kernel["flops"] == 2 * 128 * 256 * 512
    unpadded = 4 * (128 * 256 + 256 * 512 + 512 + 128 * 512)
    assert unpadded <= kernel["bytes"] < 1.1 * unpadded
    assert report["timing"]["basis"] == "measured" and "3 calls" in report["timing"]["note"]
    assert report["timing"]["total"] == kernel["time"] > 0
    ((stage,),) = (phase["stages"] for phase in report["phases"])
    assert stage["time"] == kernel["time"]
    load = report["loads"][stage["loads"]]
    assert len(load) == 2 and 0 < max(load) <= stage["full_load"]


def test_boundaries_and_arena_blocks_agree_on_which_kernel_feeds_which(explain):
    report = explain(f"{ENCODER} --no-measure")
    kernels, blocks = report["kernels"], report["memory"]["blocks"]
    for number, kernel in enumerate(kernels):
        readers = [boundary["reader"] for boundary in kernel["fusion"]["boundaries"]]
        lasts = [block["last"] for block in blocks if block["first"] == number]
        assert max(readers, default=None) == max(lasts, default=None)
    assert len(blocks) > 10
    assert max(x["offset"] + x["bytes"] for x in blocks) == report["memory"]["arena_bytes"]
    assert len({kernel["first_alike"] for kernel in kernels}) < len(kernels)
    assert report["sizes"] == {"b": 1, "s": 16}


def test_merged_projections_are_not_views_of_the_attention_that_reads_them(explain):
    kernels = explain(f"{ENCODER} --no-measure")["kernels"]
    number = [kernel["kind"] for kernel in kernels].index("attention")
    merged, views = kernels[number - 1]["fusion"]["sources"], kernels[number]["fusion"]["views"]
    assert sum(name.startswith("MatMul") for name in merged) == 3
    assert views and not set(views) & set(merged)


def test_the_model_is_planned_once_and_shares_the_cache_with_run(explain, cli, cache_dir):
    dense_layer()
    with (
        mock.patch.object(pipeline, "plan_program", wraps=pipeline.plan_program) as plans,
        mock.patch.object(pipeline, "write_programs", wraps=pipeline.write_programs) as writes,
    ):
        explain("dense.onnx --rounds 1")
        cli("run dense.onnx")
    assert (plans.call_count, writes.call_count) == (1, 1)


@pytest.mark.parametrize(
    "option, why", [(f"--target {FOREIGN}", "lacks"), ("--no-measure", "--no")]
)
def test_a_model_that_is_not_run_has_no_times_and_packs_no_weights(explain, cache_dir, option, why):
    report = explain(f"{ENCODER} {option}")
    assert report["timing"]["basis"] == "none" and why in report["timing"]["note"]
    assert {kernel["time"] for kernel in report["kernels"]} == {None}
    assert not list(cache_dir.glob("*.kw"))


def test_equal_kernels_are_listed_once(explain):
    net = Net()
    x = net.input([4, 16])
    for _ in range(4):
        x = net.Relu(dense(net, x, 16, 16))
    onnx.save(net.model(x), "chain.onnx")
    report = explain("chain.onnx --no-measure -o page.html")
    kernels, listings = report["kernels"], report["listings"]
    assert kernels[2]["first_alike"] < 2
    assert len(set(listings)) == len(listings) > 0
    assert {place for x in kernels for place in x["code"]} == set(range(len(listings)))
    assert all(x["code"] == kernels[x["first_alike"]]["code"] for x in kernels)
    assert not explain("chain.onnx --no-measure --no-code -o page.html")["listings"]


@pytest.mark.parametrize("tuned", [{}, {"tile_rows": 3, "unheard_of": 1}])
def test_a_schedule_from_a_measurement(explain, tuned):
    target = resolve_target("cpu")
    (step,) = plan_program(optimised(dense_layer()), target).steps
    digest, cpu = step.generated.digest, host_processor()
    with editing(Path("table.json")) as table:
        entry = Measurement(digest, "matmul", cpu, target.name, 2, {}, tuned, 1.2, ())
        table.record(kernel_keys(step.group), entry)
    plain, taken = (
        explain(f"dense.onnx --no-measure {option}")["kernels"][0]["schedule"]
        for option in ("", "--table table.json")
    )
    assert (plain["origin"], taken["origin"]) == ("default model", "table measurement")
    changed = {x["name"]: x["value"] for x in taken["settings"] if x["value"] != x["default"]}
    assert changed == ({"tile_rows": 3} if tuned else {})
    assert any("unheard_of is dropped" in note for note in taken["notes"]) == bool(tuned)


def test_an_akg_description_with_hints(explain, cli):
    b = Builder()
    description = b.finish(b.sum(b.op("Mul", b.input("x", [4000, 200]), b.input("y", [200])), [0]))
    Path("sum.info").write_text(json.dumps(description))
    keys = cli("keys sum.info --json")
    leaf = {"dim": "0 0 64 64 0 1 16 1", "metadata": {"attrs": {}}}
    table = {keys["compute"]: {keys["shape"]: {keys["dtype"]: leaf}}}
    Path("table.json").write_text(json.dumps(table))
    report = explain("sum.info --table table.json --no-measure")
    assert report["kernels"][0]["schedule"]["origin"] == "table hints"
    assert [name.split()[0] for name in report["source_ops"]] == ["Mul", "ReduceSum"]
    assert [x["fusion"]["is_partial"] for x in report["kernels"]] == [True, False]
    assert any("run=64 is used" in note for note in report["table_notes"])


def test_a_dynamic_dispatch_graph(explain):
    graph = every_op()
    report = explain(f"{graph.save()} --random-weights --set head_size=32 --no-measure")
    assert len(report["source_ops"]) == len(graph.graph()["op_list"])
    assert {"attention", "conv", "matmul"} <= {kernel["kind"] for kernel in report["kernels"]}


@pytest.mark.slow
def test_a_language_model_takes_one_step_at_the_sizes_given(explain):
    decode = explain("hybrid --shape past=9 --rounds 1")
    prefill = explain("hybrid/config.json --shape tokens=8 --shape past=0 --no-measure")
    assert (decode["sizes"]["tokens"], decode["sizes"]["past"]) == (1, 9)
    assert decode["timing"]["total"] > 0 and "lm_head" in decode["source_ops"]
    work = [sum(kernel["flops"] for kernel in x["kernels"]) for x in (decode, prefill)]
    assert work[1] > 4 * work[0]


def test_the_default_context_is_one_that_the_model_can_hold(explain):
    config = json.loads(Path("hybrid/config.json").read_text())
    Path("hybrid/config.json").write_text(json.dumps(config | {"max_position_embeddings": 40}))
    assert explain("hybrid --no-measure")["sizes"]["past"] == 39


@pytest.mark.parametrize(
    "name, is_hub",
    [
        ("owner/model", True),
        ("hf://owner/model", True),
        ("hf://owner/model/model.onnx", False),
        ("absent/model.onnx", False),
        ("hybrid/absent", False),
        ("absent", False),
    ],
)
def test_only_a_repository_is_looked_for_on_the_hub(explain, name, is_hub):
    with mock.patch.object(language_model, "locate_config") as locate:
        language_model.model_file_of(name)
    assert locate.called == is_hub


@pytest.mark.parametrize(
    "line, message",
    [
        ("encoder.onnx -o page.html", "give its sizes, as in --shape x0="),
        (f"{ENCODER} -o encoder.onnx", "encoder.onnx: it is the model itself"),
        (f"{ENCODER} -o absent/page.html", "there is no folder absent"),
        (f"{ENCODER} -o page.html --target z80", "unknown target 'z80'"),
        (f"{ENCODER} -o page.html --table absent.json", "absent.json: No such file"),
        ("absent.onnx -o page.html", "absent.onnx: No such file"),
        ("hybrid -o hybrid/config.json", "it is the model itself"),
        ("hybrid -o page.html --shape batch=2", "is tokens, past or wanted"),
        ("hybrid -o page.html --shape tokens=2x3", "with one number"),
        ("hybrid -o page.html --shape wanted=2", "1 tokens cannot give 2 rows"),
        ("hybrid -o page.html --shape past=99999999", "tokens are more than the model's"),
        ("hybrid -o page.html --fixed", "hybrid/config.json is a language model"),
    ],
)
def test_a_mistake_is_named_and_leaves_an_older_page(explain, cli, line, message):
    Path("page.html").write_text("older")
    assert message in cli(f"explain {line}", status=1)
    assert Path("page.html").read_text() == "older"


def test_an_artifact_and_a_malformed_line_are_refused(explain, cli):
    dense_layer()
    cli("compile dense.onnx -o dense.kw")
    assert "dense.kw is already compiled" in cli("explain dense.kw -o page.html", status=1)
    assert "name the page to write" in cli("explain dense.onnx", status=2)
    assert "excludes" in cli("explain dense.onnx -o p.html --rounds 2 --no-measure", status=2)


def test_sizes_come_from_input_files_too(explain):
    np.savez("in.npz", x0=np.ones((2, 5, 24), "f4"), x1=np.ones((2, 1, 1, 5), "f4"))
    report = explain("encoder.onnx --input in.npz --no-measure")
    assert report["inputs"] == {"x0": "float32[2, 5, 24]", "x1": "float32[2, 1, 1, 5]"}


def test_the_pages_assets_are_package_data():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    package = ROOT / "src" / "kernweave"
    shipped = {
        x for pattern in settings["package-data"]["kernweave"] for x in package.glob(pattern)
    }
    assert set((package / "reports/explain/assets").iterdir()) <= shipped
