"""Export the benchmark set, and race Kernweave against ONNX Runtime and OpenVINO on it."""

from __future__ import annotations

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

import llvmlite.binding as llvm

from benchmarks import report
from benchmarks.arguments import BY_NAME, named_rows, positive, prefixed
from benchmarks.measure import REFERENCE, RowFigures, Settings, measure
from benchmarks.models import EXTRA_ROWS, ROWS
from kernweave.backend.peaks import measure_peaks
from kernweave.cli.destination import check_destination
from kernweave.machine.target import resolve_target
from kernweave.reports.display import counted, duration, progress_bar, to_json
from kernweave.support.errors import KernweaveError
from kernweave.support.output_files import atomic_write
from kernweave.timing.race import PEERS, check_peers


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--rows", type=named_rows, default=ROWS, help=f"comma-separated, from: {', '.join(BY_NAME)}"
    )
    add("--extra", action="store_true", help="add other sizes, other networks and call cost")
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    add("--rounds", type=positive, default=15, help="alternating rounds a row (default: 15)")
    add("--loads", type=positive, default=3, help="processes that time loading (default: 3)")
    add("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    add("--against", default=",".join(PEERS), help="the peers; ONNX Runtime is always one")
    add("--json", type=Path, metavar="FILE", help="also write every figure and sample here")
    return parser.parse_args()


def _publish(rows: list[RowFigures], settings: Settings, peak: float, path: Path | None) -> None:
    main_names = {row.name for row in ROWS}
    sets = {
        "main": [row for row in rows if row.name in main_names],
        "extra": [row for row in rows if row.name not in main_names],
    }
    target, processor = resolve_target("cpu").name, llvm.get_host_cpu_name()
    ran = {name: x for row in rows for name, x in row.engines.items() if name in settings.peers}
    versions = ", ".join(f"{peer} {x.version}" for peer, x in ran.items())
    print(
        f"{processor} ({target}), {counted(settings.threads, 'thread')}, FMA peak "
        f"{peak / 1e9:.0f} GFLOP/s; {counted(settings.rounds, 'round')}; {versions}\n"
    )
    print(report.speed_table(rows, settings.peers, peak), end="\n\n")
    means = [report.means_line(f"{name} row", chosen) for name, chosen in sets.items() if chosen]
    print(*means, *report.fixed_size_lines(rows), sep="\n", end="\n\n")
    print(report.cost_table(rows, settings.peers))
    if path:
        content = {
            **asdict(settings),
            "processor": processor,
            "target": target,
            "peak_flops_per_second": peak,
            "rows": [asdict(row) | {"peak_share": report.peak_share(row, peak)} for row in rows],
            "geometric_means": {name: report.geometric_means(x) for name, x in sets.items() if x},
        }
        with atomic_write(path) as file:
            file.write(to_json(content).encode())


def main() -> int:
    arguments = _parse()
    peers = list(dict.fromkeys([REFERENCE, *arguments.against.replace(",", " ").split()]))
    check_peers(peers)
    if arguments.json:
        check_destination(arguments.json, "")
    settings = Settings(
        arguments.threads, arguments.rounds, arguments.loads, arguments.exporter, peers
    )
    chosen = list(dict.fromkeys([*arguments.rows, *(EXTRA_ROWS if arguments.extra else [])]))
    rows, peak = [], 0.0
    for row in chosen:
        # The best of several tries: a busy moment can only lower a peak.
        peak = max(peak, measure_peaks(settings.threads)[0])
        try:
            with progress_bar() as progress:
                figures = measure(row, settings, prefixed(row.name, progress))
        except KernweaveError as error:
            print(f"{row.name} failed: {error}", file=sys.stderr)
            continue
        rows.append(figures)
        times = (f"{name} {duration(x.seconds.median)}" for name, x in figures.engines.items())
        print(f"{row.name}: {', '.join(times)}", file=sys.stderr)
    if rows:
        _publish(rows, settings, peak, arguments.json)
    return int(len(rows) < len(chosen))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
