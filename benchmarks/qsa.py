"""One decode step of sparse attention against dense attention, at Qwen3.8-Flash-Next's sizes."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.arguments import positive
from benchmarks.chart import curves
from kernweave import QSACache
from kernweave.backend.peaks import measure_peaks
from kernweave.contract.signature import cache_dtype_named
from kernweave.contract.symbolic import Symbol
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.frontends.decoder.sequences import PAST, TOKENS, chosen_blocks, declare_counts
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, DType
from kernweave.reports.display import duration, table
from kernweave.runtime.resident import ResidentCall
from kernweave.runtime.single_call import SingleCallModel
from kernweave.support.output_files import atomic_write
from kernweave.timing.race import Estimate

HEADS, KV_HEADS, WIDTH, INDEXER = (
    24,
    2,
    256,
    SimpleNamespace(heads=4, width=128, ratio=4, budget=2048),
)
COLUMNS = ["tokens", "dense", "QSA", "ratio", "spread", "dense GFLOP/s", "of the peak"]
_PIECE = 4096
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


def step_model(dtype: DType, sparse: bool, threads: int) -> SingleCallModel:
    """The decoder frontend's own ops, on a cache that already holds the new token."""
    b, end, room = Builder(), PAST + TOKENS, Symbol("room").expr
    queries = b.input("queries", FLOAT32, (TOKENS, HEADS, WIDTH))
    declare_counts(b)
    b.require(room, ">=", end, "the cache is too short")
    cached = [b.input(name, dtype, (KV_HEADS, room, WIDTH)) for name in ("keys", "values")]
    operands = [queries, *(b.narrow(x, 1, 0, end) for x in cached)]
    if sparse:
        index_queries = b.input("index_queries", FLOAT32, (TOKENS, INDEXER.heads, INDEXER.width))
        pooled = b.input("pooled", dtype, (Symbol("pooled_room").expr, INDEXER.width))
        whole = b.narrow(pooled, 0, 0, end // INDEXER.ratio)
        operands.append(chosen_blocks(b, index_queries, whole, INDEXER.ratio, INDEXER.budget))
    result = b.emit("causal_attention", *operands, ratio=INDEXER.ratio)
    model = compile_graph(b.graph({"result": result}), CompileOptions(threads=threads))
    assert isinstance(model, SingleCallModel)
    return model


def _timer(
    model: SingleCallModel, cache: QSACache, rng: np.random.Generator
) -> Callable[[], float]:
    names = [spec.name for spec in model.inputs]
    call = ResidentCall(model, {k: x for k, x in cache._storage().items() if k in names})
    shapes = {"queries": (HEADS, WIDTH), "index_queries": (INDEXER.heads, INDEXER.width)}
    others = np.ones(_FLUSHED_BYTES // 4, np.float32)

    def seconds() -> float:
        feeds = {k: rng.standard_normal((1, *x), FLOAT32) for k, x in shapes.items() if k in names}
        # In a model, the other layers' weights pass through the caches between two steps.
        others.max()
        call(feeds | {"counts": np.array([63, 1])})  # wakes the workers, as those layers would
        start = time.perf_counter()
        call(feeds | {"counts": np.array([cache.offset - 1, 1])})
        return time.perf_counter() - start

    return seconds


def main() -> None:
    given, rng = _parse(), np.random.default_rng(0)
    dtype, rows, times = cache_dtype_named(given.dtype), [], {}
    models = [step_model(dtype, sparse, given.threads) for sparse in (False, True)]
    sizes = {"index_dim": INDEXER.width, "ratio": INDEXER.ratio}
    cache = QSACache(kv_heads=KV_HEADS, head_dim=WIDTH, **sizes, dtype=dtype)
    peak = measure_peaks(given.threads)[0]
    for length in sorted(max(length, 64) for length in given.lengths):
        while count := min(length - cache.offset, _PIECE):
            keys, values = rng.standard_normal((2, 1, KV_HEADS, count, WIDTH), FLOAT32)
            cache.append(keys, values, rng.standard_normal((1, count, INDEXER.width), FLOAT32))
        timers = [_timer(model, cache, rng) for model in models]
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
