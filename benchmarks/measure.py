"""Every figure of one benchmark row."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import onnx

import kernweave
from benchmarks import models
from benchmarks.models import Feeds, Row
from benchmarks.networks import NETWORKS
from kernweave.contract.symbolic import Dim, evaluate, product, total
from kernweave.frontends.onnx.importer import import_onnx
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.sources import locate
from kernweave.ir.control import is_segmented
from kernweave.runtime.base import RuntimeModel
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, Estimate, Result, race

OURS, FIXED, REFERENCE = "kernweave", "kernweave-fixed", "onnxruntime"


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    loads: int
    exporter: str
    peers: Sequence[str]


@dataclass(frozen=True)
class EngineFigures:
    version: str
    seconds: Estimate
    our_speed: Estimate  # over this engine's, round by round
    round_seconds: list[float]
    load_seconds: float
    import_and_load_seconds: float
    first_call_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class RowFigures:
    name: str
    flops: int
    error: float  # relative L2, against ONNX Runtime
    compile_seconds: float
    faster_peer: str
    engines: dict[str, EngineFigures]


def onnx_file(row: Row, exporter: str, scratch: Path) -> Path:
    if row.model in NETWORKS:
        path = scratch / "model.onnx"
        onnx.save(NETWORKS[row.model](), path)
        return path
    command = [sys.executable, "-m", models.__name__, row.model, exporter]
    root = Path(models.__file__).parents[1]
    export = subprocess.run(command, capture_output=True, text=True, cwd=root)
    if export.returncode:
        reason = export.stderr.strip().rpartition("\n")[2]
        raise KernweaveError(f"cannot download or export {row.model}: {reason}")
    return Path(export.stdout.splitlines()[-1])


def compile_cold(model: Path, artifact: Path, options: Sequence[str] = ()) -> float:
    """Seconds that the whole command takes, start-up included, with an empty cache."""
    command = [sys.executable, "-m", "kernweave", "compile", str(model), "-o", str(artifact)]
    with tempfile.TemporaryDirectory(dir=artifact.parent) as cache:
        environment = {**os.environ, "KERNWEAVE_CACHE_DIR": cache}
        start = time.perf_counter()
        done = subprocess.run([*command, *options], env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise KernweaveError(done.stderr.strip() or f"the compiler died with {done.returncode}")
    return seconds


def model_flops(model: Path, artifact: Path, feeds: Feeds) -> int:
    """Two for each multiply-add of the products and convolutions, as the file states them.

    Counting before any pass gives every engine the same numerator, whatever work it avoids.
    """
    graph = import_onnx(OnnxFile(locate(model))).graph
    if is_segmented(graph):  # only a call shows its path and its sizes
        steps = RuntimeModel.of(kernweave.load(artifact, 1)).profile(feeds)
        return sum(x.flops for x in steps if x.name in ("matmul", "conv", "attention"))
    terms: list[Dim] = []
    for node in graph.nodes:
        if node.op in ("matmul", "conv") and not node.static:
            terms.append(product((node.size, node.inputs[1].shape[-2])))
        elif node.op == "attention":
            queries, keys = node.inputs[:2]
            terms.append(product((total((queries.size, node.size)), keys.shape[-2])))
    sizes = graph.signature.bind(graph.signature.arrays(feeds))
    return 2 * evaluate(total(terms), sizes.__getitem__)


def _figures(result: Result, ours: Result, starts: list[Result]) -> EngineFigures:
    return EngineFigures(
        version=result.version,
        seconds=result.seconds,
        our_speed=ours.speed_over(result),
        round_seconds=result.rounds,
        load_seconds=median(x.load_seconds for x in starts),
        import_and_load_seconds=median(x.import_seconds + x.load_seconds for x in starts),
        first_call_seconds=median(x.first_call_seconds for x in starts),
        peak_bytes=result.peak_bytes,
    )


def measure(row: Row, settings: Settings, progress: Callable[[str, int, int], None]) -> RowFigures:
    feeds, threads = row.feeds(), settings.threads
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
        progress("exporting", 0, 1)
        model = onnx_file(row, settings.exporter, Path(folder))
        progress("compiling", 0, 1)
        entrants = {OURS: Entrant(OURS, Path(folder, "open.kw"), threads)}
        compile_seconds = compile_cold(model, entrants[OURS].model)
        peers = [peer for peer in settings.peers if peer not in row.refused_by]
        entrants |= {peer: Entrant(peer, model, threads) for peer in peers}
        if row.also_fixed:
            entrants[FIXED] = Entrant(OURS, Path(folder, "fixed.kw"), threads)
            shapes = [f"--shape={name}={list(array.shape)}" for name, array in feeds.items()]
            compile_cold(model, entrants[FIXED].model, shapes)
        # A process can load only once, so further samples of the load time need new processes.
        openers = {name: entrants[name] for name in (OURS, REFERENCE)}
        runs = [race(openers, feeds, 0, progress) for _ in range(settings.loads - 1)]
        results = race(entrants, feeds, settings.rounds, progress)
        flops = model_flops(model, entrants[OURS].model, feeds)
    engines = {
        name: _figures(
            result, results[OURS], [run[name] for run in (*runs, results) if name in run]
        )
        for name, result in results.items()
    }
    error = results[OURS].error_against(results[REFERENCE])
    faster = min(peers, key=lambda peer: engines[peer].our_speed.median)
    return RowFigures(row.name, flops, error, compile_seconds, faster, engines)
