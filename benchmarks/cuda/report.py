"""The benchmark's tables, means and JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from benchmarks.cuda.engines import COMPILE_MODES, EAGER, OURS
from benchmarks.cuda.measure import Figures
from kernweave.reports.display import counted, duration, table

AIM = 1.2  # times torch.compile's speed, for the networks in float16
_KINDS = (OURS, EAGER, *COMPILE_MODES)
NOTES = """\
A time is one call from Python, on tensors already on the GPU, until the GPU is idle.
compile is torch.compile's default mode, and compile+graphs its "reduce-overhead".
vs compile is against the faster of the two; spread is that ratio's interquartile range.
Errors are relative L2: against float32 eager for networks, and NumPy for AKG's kernels."""


def _times(row: Figures) -> list[str]:
    return [duration(x.seconds.median) if (x := row.fastest(kind)) else "-" for kind in _KINDS]


def _worst_error(row: Figures, *kinds: str) -> str:
    errors = [x.error for x in row.engines if x.kind in kinds and x.error is not None]
    return f"{max(errors):.0e}" if errors else "-"


def progress_line(row: Figures) -> str:
    times = (f"{kind} {time}" for kind, time in zip(_KINDS, _times(row), strict=True))
    return "\n  ".join([f"{row.name}: {', '.join(times)}", *row.failures])


def speed_table(rows: Sequence[Figures]) -> str:
    lines = [["row", *_KINDS, "vs compile", "spread", "vs eager", "error", "torch's error"]]
    for row in rows:
        compiled, eager = row.speed_over(*COMPILE_MODES), row.speed_over(EAGER)
        ratios = [f"{compiled.median:.2f}x", f"{compiled.spread:.0%}"] if compiled else ["-", "-"]
        ratios.append(f"{eager.median:.2f}x" if eager else "-")
        errors = _worst_error(row, OURS), _worst_error(row, EAGER, *COMPILE_MODES)
        lines.append([row.name, *_times(row), *ratios, *errors])
    return table(lines, "<" + ">" * (len(lines[0]) - 1))


def kernel_table(row: Figures) -> str:
    lines = [["step", "kind", "time", "blocks", "TFLOP/s", "GB/s", "first node"]]
    for number, x in enumerate(row.kernels):
        amounts = x.flops / 1e12, x.bytes / 1e9
        rates = [f"{amount / x.seconds:.1f}" if x.seconds else "-" for amount in amounts]
        source = x.sources[0] if x.sources else ""
        lines.append([str(number), x.kind, duration(x.seconds), str(x.blocks), *rates, source])
    return f"{row.name}, each kernel between CUDA events:\n{table(lines, '><>>>><')}"


def geometric_means(rows: Sequence[Figures]) -> dict[str, dict[str, float]]:
    means = {}
    for label, is_network in (("networks", True), ("AKG", False)):
        chosen = [row for row in rows if row.is_network == is_network]
        if speeds := [x.median for row in chosen if (x := row.speed_over(*COMPILE_MODES))]:
            counts = {"rows": len(chosen), "scored": len(speeds)}
            means[label] = {**counts, "over_compile": geometric_mean(speeds)}
    return means


def summary_lines(rows: Sequence[Figures], dtype: str) -> list[str]:
    lines = [
        f"geometric mean, {label} ({x['scored']} of {counted(int(x['rows']), 'row')}): "
        f"{x['over_compile']:.2f}x torch.compile"
        + f"; the aim is {AIM}x"
        * (label == "networks" and dtype == "f16")
        for label, x in geometric_means(rows).items()
    ]
    return lines + [f"failed: {row.name}: {failure}" for row in rows for failure in row.failures]


def as_json(rows: Sequence[Figures]) -> dict[str, Any]:
    def described(row: Figures) -> dict[str, Any]:
        speeds = {
            "over_compile": row.speed_over(*COMPILE_MODES),
            "over_eager": row.speed_over(EAGER),
        }
        return asdict(row) | {name: asdict(x) if x else None for name, x in speeds.items()}

    return {"rows": list(map(described, rows)), "geometric_means": geometric_means(rows)}
