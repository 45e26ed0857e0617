"""The benchmark's table and means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.akg.limits import Peaks
from benchmarks.akg.measure import NUMPY_ROUNDS, OURS, Figures
from kernweave.reports.display import counted, duration, table

NOTES = f"""\
GB/s counts the bytes that must move: inputs read, real outputs and updates. A kernel's limit is
memory or arithmetic, whichever takes longer at its peak; each instruction counts as a multiply-add.
A share passes 100% where data stays in the caches, or where additions have units of their own.
torch is torch.compile on the same ops; where it can do them in two ways, the faster counts.
Times include the call from Python and new outputs; with glibc, every engine reuses freed memory.
NumPy runs in the first {NUMPY_ROUNDS} rounds, and uses threads only for products.
Every engine's results matched the reference."""


def short_name(name: str) -> str:
    """The ops' names, cut short, and enough of the hash to tell kernels apart."""
    digits = re.search(r"\d{8,}", name)
    words = re.sub(r"^Fused_|_(split|fusion)(?=_)|_+\d{8,}", "", name)[:36].rstrip("_")
    return f"{words} {digits[0][:4]}" if digits else words


def speed_table(rows: Sequence[Figures], peaks: Peaks) -> str:
    heads = ["kernel", OURS, "torch", "numpy", "vs torch", "spread", "vs numpy", "GB/s"]
    lines = [[*heads, "of its limit", "error", "torch uses"]]
    lines += [
        [
            short_name(row.name),
            *(duration(seconds.median) for seconds in row.seconds.values()),
            f"{row.over_torch.median:.2f}x",
            f"{row.over_torch.spread:.0%}",
            f"{row.over_numpy.median:.1f}x",
            f"{row.bytes_per_second / 1e9:.1f}",
            "{1:.0%} of {0}".format(*row.share_of_limit(peaks)),
            f"{row.errors[OURS]:.0e}",
            row.torch_form,
        ]
        for row in rows
    ]
    return table(lines, "<" + ">" * (len(lines[0]) - 2) + "<")


def geometric_means(rows: Sequence[Figures]) -> dict[str, dict[str, float]]:
    sets = {"all": rows, "without MatMul and Conv2D": [x for x in rows if not x.has_product]}
    return {
        label: {
            "kernels": len(chosen),
            "over_torch": geometric_mean(x.over_torch.median for x in chosen),
            "over_numpy": geometric_mean(x.over_numpy.median for x in chosen),
        }
        for label, chosen in sets.items()
        if chosen
    }


def means_lines(rows: Sequence[Figures]) -> list[str]:
    return [
        f"geometric mean, {label} ({counted(int(means['kernels']), 'kernel')}): "
        f"{means['over_torch']:.2f}x torch.compile, {means['over_numpy']:.1f}x NumPy"
        for label, means in geometric_means(rows).items()
    ]
