"""Race Kernweave against torch.compile and NumPy on AKG kernels of 100,000 elements or more."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from benchmarks.akg import report
from benchmarks.akg.corpus import CORPUS, large_kernels
from benchmarks.akg.limits import Peaks
from benchmarks.akg.measure import Figures, measure
from benchmarks.arguments import positive, prefixed
from kernweave.backend.peaks import measure_peaks
from kernweave.cli.destination import check_destination
from kernweave.machine.target import resolve_target
from kernweave.reports.display import counted, duration, progress_bar, to_json
from kernweave.support.errors import KernweaveError
from kernweave.support.output_files import atomic_write
from kernweave.timing.race import Processes


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.akg", description=__doc__)
    add = parser.add_argument
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    add("--rounds", type=positive, default=7, help="alternating rounds a kernel (default: 7)")
    add("--only", action="append", metavar="SUBSTRING", help="of a file's name; may be repeated")
    add("--corpus", type=Path, default=CORPUS, metavar="DIR", help="a folder of descriptions")
    add("--json", type=Path, metavar="FILE", help="also write every figure and sample here")
    return parser.parse_args()


def _check_tools() -> None:
    if importlib.util.find_spec("torch") is None:
        raise KernweaveError("torch is not installed; `make bench-akg` installs it")
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler) is None:
        raise KernweaveError(f"torch.compile needs {compiler}; install it, or name another in CXX")


def _publish(
    rows: list[Figures], failed: list[str], arguments: argparse.Namespace, peaks: Peaks
) -> None:
    target, processor = resolve_target("cpu").name, llvm.get_host_cpu_name()
    print(
        f"{processor} ({target}), {counted(arguments.threads, 'thread')}, memory bandwidth "
        f"{peaks.bandwidth / 1e9:.1f} GB/s, {peaks.flops / 1e9:.0f} GFLOP/s; "
        f"{counted(arguments.rounds, 'round')}; "
        f"torch {rows[0].torch_version}, NumPy {np.__version__}\n"
    )
    print(report.speed_table(rows, peaks), report.NOTES, sep="\n\n", end="\n\n")
    print(*report.means_lines(rows), *(f"failed, so left out: {x}" for x in failed), sep="\n")
    if arguments.json:
        content = {
            "threads": arguments.threads,
            "rounds": arguments.rounds,
            "processor": processor,
            "target": target,
            "memory_bytes_per_second": peaks.bandwidth,
            "flops_per_second": peaks.flops,
            "kernels": [
                asdict(row)
                | {"bandwidth_share": row.bytes_per_second / peaks.bandwidth}
                | dict(zip(("limit", "limit_share"), row.share_of_limit(peaks), strict=True))
                for row in rows
            ],
            "failed": failed,
            "geometric_means": report.geometric_means(rows),
        }
        with atomic_write(arguments.json) as file:
            file.write(to_json(content).encode())


def main() -> int:
    arguments = _parse()
    _check_tools()
    if arguments.json:
        check_destination(arguments.json, "")
    paths, threads = large_kernels(arguments.corpus, arguments.only), arguments.threads
    rows, failed, first_peaks = [], [], measure_peaks(threads)
    with closing(Processes()) as processes:
        for path in paths:
            name = report.short_name(path.stem)
            try:
                with progress_bar() as bar:
                    row = measure(path, threads, arguments.rounds, processes, prefixed(name, bar))
            except KernweaveError as error:
                print(f"{name} failed: {error}", file=sys.stderr)
                failed.append(path.name)
                processes.close()
                continue
            rows.append(row)
            times = (f"{engine} {duration(x.median)}" for engine, x in row.seconds.items())
            print(f"{name}: {', '.join(times)}", file=sys.stderr)
    if rows:
        # The better of two tries: a busy moment can only lower a peak.
        _publish(rows, failed, arguments, Peaks(*map(max, first_peaks, measure_peaks(threads))))
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
