"""Lines, tables and JSON for standard output, and the progress bar for standard error."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, TextIO

from kernweave.support.printable import lines, printable
from kernweave.support.progress import progress_bar as progress_bar


def say(*parts: str, file: TextIO | None = None) -> None:
    """Prints each line, table or JSON report. All of the commands' output goes through here."""
    print(lines(*parts), file=file)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, complex):
        return _finite([value.real, value.imag])
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(report: Any) -> str:
    """Formats a report as strict JSON, in which NaN and infinity become null. Names stay exact."""
    return lines(*json.dumps(_finite(report), indent=2, allow_nan=False).splitlines())


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Formats rows as columns that are never wrapped or cut. `align` has a "<" or ">" for each."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, align, widths, strict=True) for row in rows)
    return lines(*("  ".join(f"{c:{a}{w}}" for c, a, w in row).rstrip() for row in cells))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
