"""What a graph ten times as deep costs to compile."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnx

from benchmarks import networks
from benchmarks.arguments import positive
from kernweave.driver.compiling import build_artifact
from kernweave.machine.system import peak_bytes
from kernweave.reports.display import duration, table

# Each with the lesser of its depths. They are narrow, so that weights do not hide the compiler.
FAMILIES: dict[str, tuple[Callable[[int], onnx.ModelProto], int]] = {
    "dense": (networks.dense_chain, 1000),
    "transformer": (networks.small_encoder, 100),
    "convolutional": (networks.residual_blocks, 200),
    "hourglass": (networks.hourglass, 500),
    "unrolled": (networks.unrolled, 500),
    "SAME pools": (partial(networks.shrinking, layers=["pool"]), 8),
    "SAME convolutions": (partial(networks.shrinking, layers=["conv"]), 8),
    "crops": (partial(networks.shrinking, layers=["crop"]), 8),
    "mixed sizes": (networks.shrinking, 8),
}


def _cost(path: Path) -> tuple[float, int]:
    """Seconds, and how far the peak memory rose."""
    before, start = peak_bytes(), time.perf_counter()
    build_artifact(path, path.with_suffix(".kw"))
    return time.perf_counter() - start, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.depth", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    rounds = parser.parse_args().rounds
    rows = [["graph", "blocks", "time", "ratio", "added MB", "ratio"]]
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for name, (build, depth) in FAMILIES.items():
            paths = {n: Path(folder, f"{n}.onnx") for n in (depth, 10 * depth)}
            for blocks, path in paths.items():
                path.write_bytes(build(blocks).SerializeToString())
            costs = list(fresh.map(_cost, [*paths.values()] * rounds))
            times, sizes = (
                [statistics.median(cost[n] for cost in costs[side::2]) for side in (0, 1)]
                for n in (0, 1)
            )
            row = [name, " to ".join(f"{blocks:,}" for blocks in paths)]
            row += [" to ".join(map(duration, times)), f"{times[1] / times[0]:.1f}x"]
            row += [" to ".join(f"{x / 1e6:.0f}" for x in sizes), f"{sizes[1] / sizes[0]:.1f}x"]
            rows.append(row)
    print(table(rows, "<>>>>>"))


if __name__ == "__main__":
    main()
