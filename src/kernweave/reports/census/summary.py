"""Sums up a census, and compares two summaries."""

from __future__ import annotations

from collections import Counter
from typing import Any

from kernweave.reports.census.file import Census, Line

KINDS = ("movement", "cast", "gemm", "arithmetic")
_MOVING = ("copy", "static_copy", "fill", "rearrange")


def kind_of(kernel: str) -> str:
    if kernel.startswith(_MOVING):
        return "movement"
    return next((kind for kind in ("cast", "gemm") if kernel.startswith(kind)), "arithmetic")


def _by_kernel(*lines: Line) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        for name, count in line.counts.items():
            counts[name.partition(" ")[2]] += count
    return counts


def _by_kind(kernels: Counter[str]) -> dict[str, int]:
    return {kind: sum(n for x, n in kernels.items() if kind_of(x) == kind) for kind in KINDS}


def _phase(line: Line, workers: int) -> dict[str, Any]:
    assert line.key is not None
    kernels = _by_kernel(line)
    records, moving = kernels.total(), _by_kind(kernels)["movement"]
    # A worker that computes leaves a record, so a file's counts bound their number.
    busy = min(records - moving or records, workers) if line.busy is None else line.busy
    return {
        "epoch": line.key[0],
        "phase": line.key[1],
        "runs": line.runs,
        "records": records,
        "movement_records": moving,
        "busy_at_most": busy,
        "only_moves": line.runs > 0 and records == moving,
        "mostly_idle": line.runs > 0 and 2 * busy < workers,
        "kernels": dict(kernels),
    }


def summarise(census: Census) -> dict[str, Any]:
    """Returns the report on a census. Records outside any phase count towards the totals."""
    phases = [_phase(line, census.workers) for line in census.lines if line.key]
    kernels = _by_kernel(*census.lines)
    kinds = _by_kind(kernels)
    return {
        "phases": len(phases),
        "records": kernels.total(),
        "movement_records": kinds["movement"],
        "movement_only_phases": [x["phase"] for x in phases if x["only_moves"]],
        "mostly_idle_phases": [x["phase"] for x in phases if x["mostly_idle"]],
        "worker": census.worker,
        "workers": census.workers,
        "kinds": kinds,
        "kernels": dict(kernels.most_common()),
        "by_phase": phases,
    }


def totals(summary: dict[str, Any]) -> dict[str, int]:
    return {
        "phases": summary["phases"],
        "movement_only_phases": len(summary["movement_only_phases"]),
        "mostly_idle_phases": len(summary["mostly_idle_phases"]),
        "records": summary["records"],
        **{f"{kind}_records": count for kind, count in summary["kinds"].items()},
    }


def changes(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Returns the second summary minus the first, without the kernels whose counts are equal."""
    before, after = totals(first), totals(second)
    kernels = Counter(second["kernels"])
    kernels.subtract(first["kernels"])
    ranked = sorted(kernels.items(), key=lambda item: (-abs(item[1]), item[0]))
    return {name: after[name] - before[name] for name in before} | {
        "kernels": {name: change for name, change in ranked if change}
    }
