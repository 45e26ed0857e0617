"""What the benchmarks' command lines share."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from benchmarks.models import EXTRA_ROWS, ROWS, TOWER, Row

BY_NAME = {row.name: row for row in (*ROWS, *EXTRA_ROWS, TOWER)}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def named_rows(text: str) -> list[Row]:
    for name in text.split(","):
        if name not in BY_NAME:
            raise argparse.ArgumentTypeError(f"no row {name!r}; choose from {', '.join(BY_NAME)}")
    return [BY_NAME[name] for name in text.split(",")]


def prefixed(
    name: str, progress: Callable[[str, int, int], None]
) -> Callable[[str, int, int], None]:
    return lambda stage, done, total: progress(f"{name}: {stage}", done, total)
