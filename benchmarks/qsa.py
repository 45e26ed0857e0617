"""One decode step of sparse attention against dense attention, at Qwen3.8-Flash-Next's sizes."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.arguments import positive
from benchmarks.chart import curves
from kernweave.backend.peaks import measure_peaks
from kernweave.contract.signature import cache_dtype_named
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.frontends.decoder.caches import blank_feeds
from kernweave.frontends.decoder.sequences import TOKENS, Index, Sequences
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, DType
from kernweave.reports.display import duration, table
from kernweave.runtime.model import Model
from kernweave.runtime.single_call import SingleCallModel
from kernweave.support.output_files import atomic_write
from kernweave.timing.race import Estimate

HEADS, KV_HEADS, WIDTH = 24, 2, 256
INDEX_HEADS, INDEX_WIDTH, RATIO, BUDGET = 4, 128, 4, 2048
COLUMNS = ["tokens", "dense", "QSA", "ratio", "spread", "dense GFLOP/s", "of the peak"]
_PIECE = 64  # blocks that are filled at once
_WAKING = 63  # the past tokens of a step that is not timed
_FLUSHED_BYTES = 256 << 20


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qsa", description=__doc__)
    add = parser.add_argument
    add("--lengths", nargs="+", type=positive, default=[1 << n for n in range(10, 19)])
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--threads", type=positive, default=2)
    add("--rounds", type=positive, default=31, help="alternating rounds a length (default: 31)")
    add("--chart", type=Path, metavar="FILE", help="draw both against the length, as SVG")
    return parser.parse_args()


def step_model(dtype: DType, sparse: bool, threads: int) -> Model:
    """One layer's step, as the decoder frontend builds it. It adds a token, and attends."""
    b = Builder()
    sequences, index = Sequences(b, dtype), None
    q = b.input("queries", FLOAT32, (TOKENS, HEADS, WIDTH))
    k, v = (b.input(name, FLOAT32, (TOKENS, KV_HEADS, WIDTH)) for name in ("key", "value"))
    if sparse:
        queries = b.input("index_queries", FLOAT32, (TOKENS, INDEX_HEADS, INDEX_WIDTH))
        raw = b.input("raw_key", FLOAT32, (TOKENS, INDEX_WIDTH))
        index = Index(queries, raw, lambda means, _: means, RATIO, BUDGET)
    graph = sequences.graph({"result": sequences.attend("layer", q, k, v, index=index)})
    return compile_graph(graph, CompileOptions(threads=threads))


def _timer(model: Model, length: int, rng: np.random.Generator) -> Callable[[], float]:
    assert isinstance(model, SingleCallModel)
    short, feeds = (blank_feeds(model.signature, [0], past, 1) for past in (_WAKING, length - 1))
    for cache in (feeds[name] for name in model.signature.updated):
        for start in range(0, len(cache), _PIECE):
            piece = cache[start : start + _PIECE]
            piece[...] = rng.standard_normal(piece.shape, FLOAT32)
    rows = [x for x in model.inputs if x.shape[0] == "tokens" and x.dtype == FLOAT32]
    others = np.ones(_FLUSHED_BYTES // 4, np.float32)

    def seconds() -> float:
        feeds.update({x.name: rng.standard_normal(feeds[x.name].shape, FLOAT32) for x in rows})
        # In a model, the other layers' weights pass through the caches between two steps.
        others.max()
        model.run(short)  # wakes the workers, as those layers would
        start = time.perf_counter()
        model.run(feeds)
        return time.perf_counter() - start

    return seconds


def main() -> None:
    given, rng = _parse(), np.random.default_rng(0)
    dtype, rows, times = cache_dtype_named(given.dtype), [], {}
    models = [step_model(dtype, sparse, given.threads) for sparse in (False, True)]
    peak = measure_peaks(given.threads)[0]
    for length in sorted(max(length, 64) for length in given.lengths):
        timers = [_timer(model, length, rng) for model in models]
        rounds = np.array([[timer() for timer in timers] for _ in range(given.rounds)])
        times[length] = dense, sparse = np.median(rounds, 0)
        ratio, flops = Estimate.of(rounds[:, 0] / rounds[:, 1]), 4 * HEADS * WIDTH * length / dense
        rows.append([f"{length:,}", duration(dense), duration(sparse), f"{ratio.median:.1f}x"])
        rows[-1] += [f"{ratio.spread:.0%}", f"{flops / 1e9:.0f}", f"{flops / peak:.0%}"]
        print(*rows[-1], sep="  ", file=sys.stderr)
    print(table([COLUMNS, *rows], ">" * len(COLUMNS)))
    if given.chart:
        lines = {name: {n: x[i] for n, x in times.items()} for i, name in enumerate(COLUMNS[1:3])}
        with atomic_write(given.chart) as file:
            file.write(curves("One decode step of one layer's attention", lines).encode())


if __name__ == "__main__":
    main()
