"""One artifact on several kinds of machine, in other processes, and on systems that tell less."""

import copy
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.driver.compiling import build_artifact
from kernweave.driver.options import CompileOptions
from kernweave.machine import system
from kernweave.machine import target as targets
from kernweave.support.errors import ArtifactError, UnsupportedError
from tests.conftest import RUNNABLE
from tests.frontends.onnx.test_control_flow import branch
from tests.helpers import layers
from tests.helpers.checks import assert_close, assert_identical, onnxruntime_of
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable

SEVERAL = "aarch64,x86-64-v2, x86-64-v4,x86-64-v3"
TABLE_BYTES = 4000 * 64 * 4
FEEDS = {"x0": np.array([3, 3999, 7]), "x1": np.array(True)}


def source(branching=False):
    net = Net()
    table, ids, which = net.weight(4000, 64), net.input(["n"], "int64"), net.input([], "bool")

    def rows():
        return [layers.dense(net, net.Gather(table, ids), 64, 40)]

    return net.model(
        branch(net, which, rows, rows) if branching else net.Where(which, *rows(), 0.0)
    )


def as_if_on(monkeypatch, name):
    monkeypatch.setattr(targets, "host_features", lambda: targets.TARGETS[name].features)


@pytest.mark.slow
@pytest.mark.skipif(
    "x86-64-v3" not in RUNNABLE, reason=unsuitable("stands in for lesser x86 processors")
)
@pytest.mark.parametrize("branching", [False, True])
def test_a_load_takes_the_widest_build_that_can_run(tmp_path, monkeypatch, branching):
    model, path = source(branching), tmp_path / "m.kw"
    build_artifact(model, path, CompileOptions(target=SEVERAL))
    assert TABLE_BYTES < path.stat().st_size < 1.5 * TABLE_BYTES  # held once, by all and by both
    for machine in (name for name in RUNNABLE if name != "x86-64"):
        as_if_on(monkeypatch, machine)
        loaded = kernweave.load(path)
        assert loaded.target == machine.partition("+")[0]
        assert_close(loaded.run(FEEDS), onnxruntime_of(model)(FEEDS))
    assert pickle.loads(pickle.dumps(loaded)).target == "x86-64-v2"
    loaded.save(tmp_path / "again.kw")
    assert (tmp_path / "again.kw").read_bytes() == path.read_bytes()
    as_if_on(monkeypatch, "x86-64")
    with pytest.raises(ArtifactError, match=r"m\.kw: .*x86-64-v2, but .* lacks sse3.*aarch64"):
        kernweave.load(path)


def test_several_targets_from_python_and_the_command(cli):
    both, model = f"aarch64,x86-64,{RUNNABLE[0]}", source()
    assert kernweave.compile(model, target=both).target == RUNNABLE[0]
    onnx.save(model, "m.onnx")
    report = cli(f"compile m.onnx -o m.kw --target {both} --json")
    assert set(report["target"].split(",")) == set(both.split(","))
    assert_close(kernweave.load("m.kw").run(FEEDS), onnxruntime_of(model)(FEEDS))
    for command in ("plan m.onnx", "explain m.onnx -o r.html", "tune m.onnx --table t.json"):
        assert "several targets" in cli(f"{command} --target {both} --shape x0=3", 1)


@pytest.mark.parametrize(
    ("target", "message"),
    [("x86-64,cuda", "only CPUs"), ("x86-64,", "unknown target ''"), (["x86-64"], "is text")],
)
def test_lists_of_targets_that_are_refused(target, message):
    with pytest.raises(UnsupportedError, match=message):
        kernweave.compile(source(), target=target)


@pytest.mark.parametrize("branching", [False, True])
def test_a_model_pickles(branching, monkeypatch):
    model = kernweave.compile(source(branching), threads=3)
    copies = [pickle.loads(pickle.dumps(model, protocol)) for protocol in (2, 4, 5)]
    for other in (*copies, copy.deepcopy(model)):
        assert other.threads == 3
        assert_identical(other.run(FEEDS), model.run(FEEDS))
    by_default = pickle.dumps(kernweave.compile(source(branching)))
    monkeypatch.setattr(system, "physical_cores", lambda: 7)
    monkeypatch.setattr(system, "cpu_quotas", list)
    assert pickle.loads(by_default).threads == 7


@pytest.mark.filterwarnings("ignore:going on without the cache")
def test_a_pickle_outlives_the_cache_and_shows_damage(cache_dir):
    stored = pickle.dumps(kernweave.compile(source()))
    for entry in cache_dir.iterdir():
        entry.unlink()
    assert_close(pickle.loads(stored).run(FEEDS), onnxruntime_of(source())(FEEDS))
    middle = len(stored) // 2
    with pytest.raises(ArtifactError, match="damaged"):
        pickle.loads(stored[:middle] + bytes(8) + stored[middle + 8 :])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_worker_processes(method):
    model = kernweave.compile(source(), threads=2)
    expected = model.run(FEEDS)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert_identical(pool.submit(model.run, FEEDS).result(120), expected)


def test_a_system_with_none_of_linuxs_files(tmp_path, monkeypatch):
    for name in ("PROC", "CPUS", "CGROUPS"):
        monkeypatch.setattr(system, name, tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(system.mmap, "MADV_HUGEPAGE", raising=False)
    model, feeds = kernweave.compile(source()), FEEDS | {"x0": np.arange(20_000) % 4000}
    assert model.threads == os.cpu_count()
    assert_close(model.run(feeds), onnxruntime_of(source())(feeds))
    assert 10e6 < system.resident_bytes() <= system.peak_bytes() < 100e9
