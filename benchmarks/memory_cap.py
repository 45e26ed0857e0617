"""Compiles and runs a model whose n-gram tables and experts are each larger than a memory cap."""

from __future__ import annotations

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import kernweave
from benchmarks.arguments import positive
from kernweave.machine.system import CGROUPS, PROC, peak_bytes
from kernweave.reports.display import table

MB = 10**6
COLUMNS = ["run", "start", "prefill tokens/s", "decode tokens/s", "peak resident", "peak charged"]
COLUMNS += ["read from disk", "cache"]
# For each version of control groups: its folder, and the files of the limit and of the peak.
_GROUP_FILES = {
    "memory": (CGROUPS / "memory", "memory.limit_in_bytes", "memory.max_usage_in_bytes"),
    "": (CGROUPS, "memory.max", "memory.peak"),
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_cap", description=__doc__)
    add = parser.add_argument
    add("--cap", type=positive, default=500, metavar="MB")
    add("--precision")
    add("--threads", type=positive, default=2)
    add("--tokens", type=positive, default=64, help="in the prompt, and in the reply")
    add("--folder", type=Path, help="where the 4 GB of files go for a while; it must be on a disk")
    add("--child", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def _generate(given: argparse.Namespace) -> dict[str, Any]:
    """Runs in a process of its own. Sampling keeps the reply from repeating a few experts."""
    folder, cap = given.child
    if cap.isdecimal():
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
    start = time.perf_counter()
    decoder = kernweave.Decoder(folder, precision=given.precision, threads=given.threads)
    ready = time.perf_counter() - start
    prompt = np.random.default_rng(0).integers(1, 1000, given.tokens).tolist()
    reply = decoder.generate(
        prompt, max_tokens=given.tokens, temperature=1.0, seed=0, speculate=False
    )
    reply.read()
    speeds = [reply.report[f"{stage}_tokens_per_second"] for stage in ("prefill", "decode")]
    read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512
    return {"tokens": reply.tokens, "start": ready, "speeds": speeds, "sizes": [peak_bytes(), read]}


@contextmanager
def _memory_group(cap: int) -> Iterator[Path | None]:
    """Makes a control group beneath this process's own. Yields its peak's file, or else None."""
    lines = (line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines())
    own = {kind: path for _, kind, path in lines}
    top, limit, peak = _GROUP_FILES[kind := "memory" if "memory" in own else ""]
    group, made = top / own.get(kind, "").lstrip("/") / f"kernweave-{os.getpid()}", None
    try:
        try:
            group.mkdir()
            (group / limit).write_text(str(cap))
            made = group / peak
        except OSError as error:
            print(f"No memory cgroup ({error}), so mapped pages are not capped.", file=sys.stderr)
        yield made
    finally:
        if group.exists():
            group.rmdir()


def _make_cold(*folders: Path) -> None:
    """Drops the files' pages from the system's cache."""
    for path in (x for folder in folders for x in folder.glob("*") if x.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run(model: Path, cache: Path, cap: str = "", group: Path | None = None) -> dict[str, Any]:
    def join() -> None:
        if group:
            (group / "cgroup.procs").write_text("0")  # 0 stands for the process that writes.

    command = [sys.executable, "-m", "benchmarks.memory_cap", *sys.argv[1:], "--child"]
    command += [str(model), cap]
    environment = os.environ | {"KERNWEAVE_CACHE_DIR": str(cache)}
    done = subprocess.run(command, env=environment, preexec_fn=join, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"The run ended with the status {done.returncode}.")
    return dict(json.loads(done.stdout))


def _capped(model: Path, cache: Path, cap: int) -> dict[str, Any]:
    _make_cold(model, cache)
    with _memory_group(cap) as peak:
        if peak is None:
            return _run(model, cache, str(cap))
        return _run(model, cache, group=peak.parent) | {"charged": int(peak.read_text())}


def _row(name: str, run: dict[str, Any], cache: Path) -> list[str]:
    (resident, read), stored = run["sizes"], sum(x.stat().st_size for x in cache.iterdir())
    sizes = (resident, run.get("charged"), read, stored)
    cells = [f"{run['start']:.1f} s", *(f"{speed:.0f}" for speed in run["speeds"])]
    return [name, *cells, *("" if size is None else f"{size / MB:,.0f} MB" for size in sizes)]


def main() -> None:
    if (given := _parse()).child:
        return print(json.dumps(_generate(given)))
    from benchmarks.flash_model import CONFIG, write_model  # A capped process has no use for it.

    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        (model := Path(folder, "model")).mkdir()
        shapes, cache = write_model(model, CONFIG).items(), Path(folder, "cache")
        in_layers = [(name, shape) for name, shape in shapes if name.startswith("layers.")]
        for kind in ("ngram_embedding", "experts"):
            size = sum(2 * math.prod(shape) for name, shape in in_layers if f".{kind}." in name)
            print(f"{kind}: {size / MB:,.0f} MB, and the cap is {given.cap:,} MB")
        runs = {x: _capped(model, cache, given.cap * MB) for x in ("cap, compiling", "cap, cached")}
        _make_cold(model, cache)
        runs["no cap, cold"] = _run(model, cache)
        runs["no cap, warm"] = _run(model, cache)
        rows = [_row(name, run, cache) for name, run in runs.items()]
    print(table([COLUMNS, *rows], "<" + ">" * (len(COLUMNS) - 1)))
    replies = {tuple(run["tokens"]) for run in runs.values()}
    if len(replies) > 1:
        sys.exit("The replies differ.")
    print(f"All the runs gave the same {len(replies.pop())} tokens.")


if __name__ == "__main__":
    main()
