"""The `kernweave` command, as a user types it."""

import importlib.util
import json
import os
import pty
import shlex
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.cli import main
from kernweave.machine.target import host_architecture, resolve_target
from kernweave.timing.kernel_report import report_kernels
from kernweave.timing.race import PEERS, Result

RNG = np.random.default_rng(0)
WEIGHTS = {
    "words": RNG.standard_normal((50, 8), np.float32),
    "kinds": RNG.standard_normal((2, 8), np.float32),
    "w": RNG.standard_normal((8, 8), np.float32),
}
MODELS = {
    "text.onnx": """
        g (int64[batch, length] ids, int64[batch, length] types, int64[batch, length] mask)
            => (float[batch, length, 8] states, int64[batch, length] file) {
            a = Gather(words, ids)
            b = Gather(kinds, types)
            c = Add(a, b)
            states = MatMul(c, w)
            file = Mul(ids, mask)
        }""",
    "dense.onnx": "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w) y = Relu(p) }",
    "unranked.onnx": "g (float[] x) => (float[] y) { y = Neg(x) }",
    "unsupported.onnx": "g (float[2] x) => (float[2] y) { y = custom.Mystery(x) }",
}
X = RNG.standard_normal((3, 8), np.float32)
Y = np.maximum(X @ WEIGHTS["w"], 0)
IDS = RNG.integers(0, 50, (2, 5))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
        used = {operand for node in model.graph.node for operand in node.input}
        weights = (onnx.numpy_helper.from_array(x, n) for n, x in WEIGHTS.items() if n in used)
        model.graph.initializer.extend(weights)
        onnx.save(model, name)
    np.save("x.npy", X)
    np.save("ids.npy", IDS)


@pytest.fixture
def command(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def report(command):
    def run(line):
        done = command(f"{line} --json")
        assert (done.status, done.err) == (0, "")
        return json.loads(done.out)

    return run


def saved(name, path="out.npz"):
    with np.load(path) as arrays:
        return arrays[name]


def test_run_reports_outputs_target_and_threads(command):
    done = command("run dense.onnx -i x.npy -o out.npz --threads 3")
    assert (done.status, done.err) == (0, "")
    assert "float32[3, 8]" in done.out
    assert f"{resolve_target('cpu').name}, 3 threads" in done.out
    np.testing.assert_allclose(saved("y"), Y, atol=1e-5)


@pytest.mark.parametrize(
    "argument",
    ["x=x.npy", "a=b.npy", "named.npz", "unnamed.npz", "x=two.npz", "zipped.npz", "odd.bin"],
)
def test_run_reads_every_form_of_input_file(report, argument):
    np.save("a=b.npy", X)
    np.savez_compressed("named.npz", x=X)
    np.savez("unnamed.npz", X)
    np.savez("two.npz", other=-X, x=X)
    with zipfile.ZipFile("zipped.npz", "w") as archive:
        archive.write("x.npy")
        archive.writestr("__MACOSX/._x.npy", "resource fork")
    with open("odd.bin", "wb") as file:
        np.save(file, np.asfortranarray(X.astype(">f4")))
    assert not report(f"run dense.onnx -i {argument} -o out.npz")["inputs"][0]["random"]
    np.testing.assert_allclose(saved("y"), Y, atol=1e-5)


@pytest.mark.parametrize("fixed", ["", "--fixed"])
@pytest.mark.parametrize(
    "shapes", ["--shape ids=2x7", "--shape 'ids=(2, 7)'", "--shape batch=2 --shape length=7"]
)
def test_sizes_given_once_reach_every_input(report, shapes, fixed):
    result = report(f"run text.onnx {shapes} {fixed}")
    assert [x["shape"] for x in result["inputs"]] == [[2, 7]] * 3
    assert [x["shape"] for x in result["outputs"]] == [[2, 7, 8], [2, 7]]


def test_random_integers_are_valid_seeded_and_bounded(report):
    def ids(options):
        report(f"run text.onnx --shape ids=4x64 -o out.npz {options}")
        return saved("file")  # the ids themselves, provided that the mask is full

    assert set(ids("").flat) == {0, 1}
    assert set(ids("--range ids=47:49").flat) == {47, 48, 49}
    assert np.array_equal(ids("--seed 1"), ids("--seed 1"))
    assert not np.array_equal(ids("--seed 1"), ids("--seed 2"))


def test_files_and_random_inputs_mix_on_request(report):
    result = report("run text.onnx -i ids.npy --shape mask=2x5 --range types=0:0 -o out.npz")
    assert [x["random"] for x in result["inputs"]] == [False, True, True]
    expected = (WEIGHTS["words"][IDS] + WEIGHTS["kinds"][0]) @ WEIGHTS["w"]
    np.testing.assert_allclose(saved("states"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options, shape", [("--shape x=5", [5]), ("--shape x=", []), ("-i x.npy", [3, 8])]
)
def test_an_undeclared_rank_comes_from_the_input(report, options, shape):
    assert report(f"run unranked.onnx {options}")["outputs"][0]["shape"] == shape


def test_json_stays_valid_for_values_that_are_not_finite(report):
    np.save("x.npy", np.float32([np.nan, np.inf, 2]))
    assert report("run unranked.onnx -i x.npy")["outputs"][0]["first_values"] == [None, None, -2]


def test_an_artifact_runs_without_the_model_or_the_compiler(report):
    assert report("compile dense.onnx -o m.kw")["bytes"] == Path("m.kw").stat().st_size
    os.remove("dense.onnx")
    python = sys.executable, "-X", "importtime", "-m", "kernweave"
    done = subprocess.run(
        [*python, "run", "m.kw", "-i", "x.npy", "-o", "out.npz"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(saved("y"), Y, atol=1e-5)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "kernweave.runtime" in modules
    assert not modules & {"onnx", "kernweave.driver.pipeline", "kernweave.ir"}


@pytest.mark.parametrize(
    "option, shape", [("ids=Nx7", ("N", 7)), ("ids=2,max", (2, "max")), ("batch=1", (1, "length"))]
)
def test_compile_fixes_and_opens_sizes(report, option, shape):
    report(f"compile text.onnx -o m.kw --shape {option}")
    assert [spec.shape for spec in kernweave.load("m.kw").inputs] == [shape] * 3


def test_an_artifact_for_another_processor_is_written_but_not_run(command, report):
    foreign = "x86-64" if host_architecture() == "aarch64" else "aarch64"
    assert report(f"compile dense.onnx -o m.kw --target {foreign}")["target"] == foreign
    done = command("run m.kw -i x.npy")
    assert done.status == 1 and "architecture" in done.err


@pytest.mark.parametrize(
    "line, message",
    [
        ("run absent.onnx", "absent.onnx: No such file"),
        ("run x.npy", "not an ONNX model"),
        ("run hf://owner", "hf://owner/repo/file"),
        ("run unsupported.onnx", "custom.Mystery"),
        ("run dense.onnx", "--shape x=1x8"),
        ("run dense.onnx --shape 1x8", "should look like"),
        ("run dense.onnx --shape x=-1x8", "should look like"),
        ("run dense.onnx --shape x=1x9", "must have shape ['n', 8]"),
        ("run dense.onnx --shape x=Nx8", "a number in place of 'N'"),
        ("run dense.onnx --shape z=1x8", "the inputs are ['x']"),
        ("run dense.onnx --shape z=1x8 --fixed", "the inputs are ['x']"),
        ("run dense.onnx --shape x=1x8 --shape x=2x8", "given twice"),
        ("run dense.onnx --shape x=99999999999999999999x8", "cannot make input 'x'"),
        ("run dense.onnx -i x.npy --shape x=1x8", "comes from a file"),
        ("run dense.onnx -i x.npy --threads 0", "--threads"),
        ("run dense.onnx -i x.npy --target z80", "unknown target 'z80'"),
        ("run dense.onnx -i absent.npy", "absent.npy: No such file"),
        ("run dense.onnx -i x.npy -i x=x.npy", "given twice"),
        ("run dense.onnx -i table.csv", "not a .npy or .npz file"),
        ("run dense.onnx -i short.npy", "damaged or cut short"),
        ("run dense.onnx -i short.npz", "damaged or cut short"),
        ("run dense.onnx -i double.npy", "must be float32, but is float64"),
        ("run dense.onnx -i x.npy -o absent/out.npz", "there is no folder absent"),
        ("run dense.onnx -i x.npy -o .", "not a regular file"),
        ("run text.onnx -i x.npy", "'x' is not an input"),
        ("run text.onnx -i ids.npy", "no --input holds ['types', 'mask']"),
        ("run text.onnx --shape ids=1x4 --shape mask=1x5", "both 4 and 5"),
        ("run text.onnx --shape ids=1x4 --range ids=9:1", "should look like"),
        ("run text.onnx --shape ids=1x4 --range ids=0:1.5", "whole numbers"),
        ("run text.onnx --shape ids=1x4 --range ids=50:50", "index 50 is out of range"),
        ("compile dense.onnx", "--output"),
        ("compile dense.onnx -o dense.onnx", "it is the model itself"),
        ("bench dense.onnx -i x.npy --against nothing", "unknown engine 'nothing'"),
        ("bench dense.onnx -i double.npy", "must be float32"),
    ],
)
def test_a_mistake_gives_one_message(command, line, message):
    Path("table.csv").write_text("1,2,3\n")
    np.save("double.npy", X.astype(np.float64))
    np.savez("whole.npz", x=X)
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("short.npz").write_bytes(Path("whole.npz").read_bytes()[:-40])
    done = command(line)
    assert done.status in (1, 2) and done.out == ""
    assert done.err.count(message) == 1, done.err


@pytest.mark.parametrize(
    "line", ["verify m.kw", "compile m.kw -o n.kw", "run m.kw --fixed", "run m.kw --target x86-64"]
)
def test_what_needs_the_source_model_refuses_an_artifact(command, report, line):
    report("compile dense.onnx -o m.kw")
    done = command(line)
    assert done.status == 1 and "m.kw is already compiled" in done.err


@pytest.mark.parametrize("save, name", [(np.save, "bad.npy"), (np.savez, "bad.npz")])
def test_a_pickle_is_never_loaded(command, save, name):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    save(name, np.array([Marker()]))
    done = command(f"run dense.onnx -i {name}")
    assert done.status == 1 and "pickled" in done.err
    assert not Path("unpickled").exists()


def test_a_failed_write_keeps_the_old_file(command, monkeypatch):
    def fill_the_disk(file, array, **options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("out.npz").write_bytes(b"old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    done = command("run dense.onnx -i x.npy -o out.npz")
    assert done.status == 1 and "out.npz: cannot write it: No space" in done.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_progress_bar_goes_to_the_terminal_and_not_into_the_result(tmp_path):
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "kernweave", "compile", "text.onnx", "-o", "m.kw", "--json"]
    environment = os.environ | {"TERM": "xterm", "KERNWEAVE_CACHE_DIR": str(tmp_path / "cache")}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=terminal, env=environment) as child:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):  # how Linux reports the end of a terminal
            while chunk := os.read(screen, 4096):
                drawn += chunk
        os.close(screen)
        assert json.load(child.stdout)["artifact"] == "m.kw"
    assert "━" in drawn.decode()


@pytest.mark.parametrize("fixed", ["", "--fixed"])
def test_bench_gives_every_engine_the_same_inputs(report, fixed):
    for peer in PEERS:
        if not importlib.util.find_spec(peer):
            pytest.skip(f"{peer} is not installed")
    line = "bench text.onnx --shape ids=2x5 --rounds 2 --threads 1 --against onnxruntime,openvino"
    engines = report(f"{line} {fixed}")["engines"]
    assert list(engines) == ["kernweave", *PEERS]
    assert all(len(x["round_seconds"]) == 2 and x["peak_bytes"] > 0 for x in engines.values())
    assert all(engines[peer]["error"] < 1e-5 for peer in PEERS)


def test_a_peer_that_refuses_the_model_is_named(command):
    pytest.importorskip("onnxruntime")
    model = onnx.load("dense.onnx")
    model.ir_version = 999
    onnx.save(model, "dense.onnx")
    done = command("bench dense.onnx -i x.npy --against onnxruntime")
    assert done.status == 1 and "onnxruntime cannot run the model" in done.err


def test_bench_profiles_and_traces_an_artifact(command, report):
    report("compile dense.onnx -o m.kw")
    line = "bench m.kw --shape x=100x8 --rounds 1 --profile --trace trace.json"
    kernels = report(line)["profile"]["kernels"]
    assert "MatMul node 'p'" in {x for k in kernels for step in k["sources"] for x in step}
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)
    events = [x for x in json.loads(Path("trace.json").read_text())["traceEvents"] if "dur" in x]
    assert sum(x["tid"] == 0 for x in events) == sum(k["count"] for k in kernels)
    assert sum(x["tid"] > 0 for x in events) == sum(k["count"] * k["tasks"] for k in kernels)
    text = command(line).out
    assert "MatMul node 'p'" in text and "lost at barriers" in text


def test_the_profile_groups_equal_steps_and_takes_medians():
    def step(number, name, flops, length, busy):
        spans = [(worker, worker, 0, end) for worker, end in enumerate(busy)]
        work = {"name": name, "sources": (name,), "flops": flops, "bytes": 1000}
        work |= {"number": number, "segment": 0}
        return SimpleNamespace(**work, start=0, end=length, tasks=len(busy), spans=spans)

    def call(length):
        products = (step(n, "matmul", 50_000, length, [length, 600]) for n in (1, 2))
        return [step(0, "map", 0, 500, [500]), *products]

    calls = [call(900), call(1000), call(90_000)]
    product, copy = report_kernels(calls, threads=2, peak_flops=100e9, peak_bytes=10e9)
    assert (product.name, product.count, product.bound) == ("matmul", 2, "compute")
    assert (product.seconds, product.share) == pytest.approx((2e-6, 0.8))
    assert (product.roofline_share, product.barrier_seconds) == pytest.approx((0.5, 400e-9))
    assert copy.bound == "memory"
    assert (copy.roofline_share, copy.barrier_seconds) == pytest.approx((0.2, 250e-9))


def test_ratios_are_taken_round_by_round_so_that_drift_cancels():
    ours, theirs = Result("", 0, 0, 0, [], [1, 2, 9]), Result("", 0, 0, 0, [], [2, 4, 18])
    speed = ours.speed_over(theirs)
    assert (speed.median, speed.spread) == (2, 0)
    assert (ours.seconds.median, ours.seconds.spread) == (2, 2)
