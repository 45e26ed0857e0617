"""The benchmark's tables."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.measure import FIXED, OURS, REFERENCE, EngineFigures, RowFigures
from kernweave.reports.display import counted, duration, table


def peak_share(row: RowFigures, peak_flops: float) -> float:
    return row.flops / row.engines[OURS].seconds.median / peak_flops


def geometric_means(rows: Sequence[RowFigures]) -> dict[str, float]:
    return {
        "over_faster_peer": geometric_mean(r.engines[r.faster_peer].our_speed.median for r in rows),
        "over_onnxruntime": geometric_mean(r.engines[REFERENCE].our_speed.median for r in rows),
    }


def _engines(row: RowFigures, peers: Sequence[str]) -> list[EngineFigures | None]:
    return [row.engines.get(name) for name in (OURS, *peers)]


def speed_table(rows: Sequence[RowFigures], peers: Sequence[str], peak_flops: float) -> str:
    heads = ["model", OURS, *peers, "vs faster", "spread", "vs ORT", "of peak", "error"]
    lines = [heads]
    for row in rows:
        speed = row.engines[row.faster_peer].our_speed
        lines.append(
            [
                row.name,
                *(duration(x.seconds.median) if x else "-" for x in _engines(row, peers)),
                f"{speed.median:.2f}x",
                f"{speed.spread:.0%}",
                f"{row.engines[REFERENCE].our_speed.median:.2f}x",
                f"{peak_share(row, peak_flops):.0%}",
                f"{row.error:.1e}",
            ]
        )
    return table(lines, "<" + ">" * (len(heads) - 1))


def means_line(label: str, rows: Sequence[RowFigures]) -> str:
    means = geometric_means(rows)
    return (
        f"geometric mean of {counted(len(rows), label)}: {means['over_faster_peer']:.2f}x the "
        f"faster peer, {means['over_onnxruntime']:.2f}x ONNX Runtime"
    )


def fixed_size_lines(rows: Sequence[RowFigures]) -> list[str]:
    speeds = {row.name: row.engines[FIXED].our_speed for row in rows if FIXED in row.engines}
    return [
        f"{name}: symbolic sizes run at {speed.median:.2f}x the speed of fixed ones "
        f"(spread {speed.spread:.0%})"
        for name, speed in speeds.items()
    ]


def cost_table(rows: Sequence[RowFigures], peers: Sequence[str]) -> str:
    heads = ["model", "compile", "load", "ORT load", "import+load", "ORT import+load"]
    heads += [f"{name} MB" for name in (OURS, *peers)]
    lines = [
        [
            row.name,
            duration(row.compile_seconds),
            *(duration(row.engines[name].load_seconds) for name in (OURS, REFERENCE)),
            *(duration(row.engines[name].import_and_load_seconds) for name in (OURS, REFERENCE)),
            *(f"{x.peak_bytes / 1e6:.0f}" if x else "-" for x in _engines(row, peers)),
        ]
        for row in rows
    ]
    return table([heads, *lines], "<" + ">" * (len(heads) - 1))
