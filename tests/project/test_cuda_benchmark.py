"""The GPU benchmark on tiny networks, with PyTorch on the CPU and a scripted clock."""

import json
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import replace

import ml_dtypes
import pytest
import torch

from benchmarks.akg import corpus
from benchmarks.akg.kernel import Kernel
from benchmarks.akg.torch_source import torch_function
from benchmarks.cuda import __main__ as command
from benchmarks.cuda import cases, measure
from benchmarks.cuda.networks import NETWORKS
from benchmarks.models import noise, tokens
from kernweave.runtime.cuda.model import CudaModel
from kernweave.support.errors import KernweaveError, UnsupportedError
from tests.frontends.akg.test_corpus import FILES
from tests.helpers.descriptions import Builder

LAYER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
PATCHES = {**LAYER, "image_size": 16, "patch_size": 8}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
TINY = {"bert": LAYER, "vit": PATCHES, "resnet50": STAGES, "siglip": PATCHES}
SECONDS = {"kernweave": 2.0, "eager": 8.0, "default": 5.0, "reduce-overhead": 3.0}


class Inline(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


class Bench:
    def __init__(self, folder):
        self.folder, self.seconds, self.timed, self.workers = folder, dict(SECONDS), [], 0

    def worker(self):
        self.workers += 1
        return Inline()

    def round_seconds(self, engine, synchronise):
        self.timed.append(
            "kernweave" if engine.model else getattr(engine.call.func, "mode", "eager")
        )
        return self.seconds[self.timed[-1]]

    def run(self, options, status=0):
        out = self.folder / "figures.json"
        assert command.main([*options.split(), f"--json={out}"]) == status
        return json.loads(out.read_text())


def pretend_to_compile(function, mode, **options):
    def compiled(*inputs):
        return function(*inputs)

    compiled.mode = mode
    return compiled


def run_on_host_tensors(model, feeds, run=CudaModel.run):
    def shared(x):
        is_bfloat = x.dtype == torch.bfloat16
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else x.numpy()

    return run(model, {name: shared(x) for name, x in feeds.items()})


def write_kernels(folder):
    b = Builder()
    x, total = b.input("x", [4, 8], "float16"), b.input("total", [4, 8], "float16")
    added = b.op("Add", total, x)
    update = b.finish(
        b.op("Abs", x), b.op("InplaceAssign", total, added, added, to=[4, 8], fake_output=True)
    )
    b = Builder()
    z = b.input("z", [4, 8], "complex64")
    pairs = b.finish(b.op("Complex", b.op("CImag", z), b.op("CReal", z), dtype="complex64"))
    folder.mkdir()
    for name, description in (("update", update), ("pairs", pairs)):
        (folder / f"{name}.json").write_text(json.dumps(description))


@pytest.fixture
def bench(emulated_gpu, tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    for name, network in NETWORKS.items():
        feeds = tokens(8, mask=False) if name == "bert" else noise("pixel_values", 1, 3, 16, 16)
        tiny = replace(network, config={**network.config, **TINY[name]}, feeds=feeds.copy)
        monkeypatch.setitem(NETWORKS, name, tiny)
    write_kernels(tmp_path / "akg")
    monkeypatch.setattr(corpus, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(command, "CORPUS", tmp_path / "akg")
    monkeypatch.setattr(command, "_torch_device", lambda: "cpu")
    monkeypatch.setattr(command, "_new_worker", bench.worker)
    monkeypatch.setattr(measure, "_round_seconds", bench.round_seconds)
    monkeypatch.setattr(CudaModel, "run", run_on_host_tensors)
    monkeypatch.setattr(torch, "compile", pretend_to_compile)
    with torch.backends.cudnn.flags():  # which the benchmark sets for its whole process
        yield bench


def test_every_row_is_checked_and_scored(bench, capsys):
    figures = bench.run("--rounds 1")
    assert [row["name"] for row in figures["rows"]] == [*NETWORKS, "pairs", "update"]
    for row in figures["rows"]:
        assert (row["over_compile"]["median"], row["over_eager"]["median"]) == (1.5, 4)
        assert len(row["engines"]) == (7 if row["name"] == "pairs" else 4)
        assert all((x["error"] > 0) == row["is_network"] for x in row["engines"])
    assert "networks (4 of 4 rows): 1.50x torch.compile" in capsys.readouterr().out
    assert bench.workers == 1


def test_engines_take_turns_and_the_faster_mode_counts(bench):
    bench.seconds["default"] = 1.0
    (row,) = bench.run("--rows akg:update --rounds 4")["rows"]
    assert row["over_compile"]["median"] == 0.5
    assert bench.timed[:4] == bench.timed[::4] == list(SECONDS)


def test_float32_with_each_kernel(bench, monkeypatch, capsys):
    monkeypatch.setattr(measure, "_PROFILED_CALLS", 2)
    (row,) = bench.run("--rows vit --dtype f32 --kernels")["rows"]
    assert row["engines"][0]["error"] < 1e-5
    assert {"attention", "matmul"} <= {kernel["kind"] for kernel in row["kernels"]}
    assert "vit, each kernel" in capsys.readouterr().out


def test_bfloat16(bench):
    (row,) = bench.run("--rows resnet50 --dtype bf16 --exporter torchscript")["rows"]
    assert 1e-3 < row["engines"][0]["error"] < 2e-2


def test_a_wrong_result_is_not_timed_and_the_rest_go_on(bench, monkeypatch, capsys):
    compile_rightly = cases.kernweave.compile

    def compile_wrongly(path, target):
        return compile_rightly(path.read_bytes().replace(b'"CImag"', b'"CReal"'), target=target)

    monkeypatch.setattr(cases.kernweave, "compile", compile_wrongly)
    wrong, right = bench.run("--rows akg", status=1)["rows"]
    assert not wrong["engines"][0]["round_seconds"] and not wrong["over_compile"]
    assert right["over_compile"] and bench.workers == 2
    out = capsys.readouterr().out
    assert "failed: pairs: kernweave differs from the reference" in out
    assert "AKG (1 of 2 rows)" in out


def test_there_is_no_score_without_both_modes(bench, monkeypatch):
    def no_graphs(function, mode, **options):
        if mode == "reduce-overhead":
            raise RuntimeError("no graphs")
        return pretend_to_compile(function, mode)

    monkeypatch.setattr(torch, "compile", no_graphs)
    (row,) = bench.run("--rows akg:update", status=1)["rows"]
    assert row["failures"] == ["compile+graphs cannot run it: RuntimeError: no graphs"]
    assert row["over_eager"] and not row["over_compile"]


def test_a_crash_costs_one_row(bench, monkeypatch):
    def crash_on_bert(name, *rest):
        if name == "bert":
            raise BrokenExecutor
        return measure.measure(name, *rest)

    monkeypatch.setattr(command, "measure", crash_on_bert)
    rows = bench.run("--rows bert,akg:update", status=1)["rows"]
    assert [row["failures"] for row in rows] == [["its process crashed"], []]


def test_a_round_waits_for_every_call_and_starts_from_the_same_inputs(monkeypatch):
    events, total = [], torch.zeros(1)
    engine = measure.Engine(
        lambda: events.append(total.add_(1).item()), {"total": total}, {"total": torch.zeros(1)}
    )
    monkeypatch.setattr(measure, "median_seconds", lambda call, duration: call())
    measure._round_seconds(engine, lambda: events.append("wait"))
    assert events == ["wait", 1, "wait"] * 2


def test_a_missing_corpus_is_an_error_only_if_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "CORPUS", tmp_path / "absent")
    assert [name for name, _ in command._jobs(None, None)] == list(NETWORKS)
    assert "skipping AKG" in capsys.readouterr().err
    for names, folder in ((["akg"], None), (None, tmp_path)):
        with pytest.raises(KernweaveError, match="has no kernel"):
            command._jobs(names, folder)


def test_no_gpu_is_one_message(emulated_gpu, monkeypatch):
    def no_library(flags):
        raise RuntimeError("libcuda.so.1 is missing")

    monkeypatch.setattr(emulated_gpu, "cuInit", no_library)
    with pytest.raises(UnsupportedError, match="needs an NVIDIA GPU"):
        command.main([])


@pytest.mark.skipif(not FILES, reason="AKG's kernels are not in ../shared/corpus/akg")
def test_pytorch_keeps_every_tensor_of_a_kernel_on_the_device():
    """One tensor on the host would cost torch.compile its CUDA graph."""

    class OnlyMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert not isinstance(result, torch.Tensor) or result.is_meta, function
            return result

    for path in corpus.large_kernels(corpus.CORPUS, None):
        kernel = Kernel.read(path)
        types = (getattr(torch, x.dtype.name.replace("uint32", "int32")) for x in kernel.inputs)
        inputs = [
            torch.empty(x.shape, dtype=dtype, device="meta")
            for x, dtype in zip(kernel.inputs, types, strict=True)
        ]
        with OnlyMeta():
            torch_function(kernel, plain=False, device="meta")(*inputs)
