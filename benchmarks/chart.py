"""The charts. Draw the speed chart with `python -m benchmarks.chart CHART.svg FIGURES.json...`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.models import ROWS
from kernweave.reports.display import counted
from kernweave.support.output_files import atomic_write

COLOURS = ("#1f6fb2", "#e08e2b", "#4c9a5b", "#8a62b0")
LEFT, TOP, BAR, GAP, PIXELS_PER_RATIO = 100, 64, 13, 10, 280
_CENTRED = 'text-anchor="middle"'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{content}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def chart(runs: list[dict[str, Any]]) -> str:
    """One bar for each row of the benchmark set in each run."""
    names, band = [row.name for row in ROWS], BAR * len(runs) + GAP
    title = "Speed over the faster of ONNX Runtime and OpenVINO"
    parts, widest = [_text(LEFT, 22, title, 'font-size="14" font-weight="bold"')], 0.0
    for number, (run, colour) in enumerate(zip(runs, COLOURS, strict=False)):
        parts.append(_box(LEFT + 110 * number, 34, 11, 11, colour))
        parts.append(_text(LEFT + 110 * number + 16, 44, counted(run["threads"], "thread")))
        for row in (row for row in run["rows"] if row["name"] in names):
            ratio = row["engines"][row["faster_peer"]]["our_speed"]["median"]
            y, length = (
                TOP + band * names.index(row["name"]) + BAR * number,
                ratio * PIXELS_PER_RATIO,
            )
            parts.append(_box(LEFT, y, length, BAR - 1, colour))
            parts.append(_text(LEFT + length + 5, y + BAR - 3, f"{ratio:.2f}x"))
            widest = max(widest, length)
    for place, name in enumerate(names):
        parts.append(_text(LEFT - 8, TOP + band * place + band / 2, name, 'text-anchor="end"'))
    bottom, parity = TOP + band * len(names), LEFT + PIXELS_PER_RATIO
    parts.append(_box(parity, TOP - 6, 1, bottom - TOP + 2, "#222"))
    parts.append(_text(parity, bottom + 10, "the faster peer", _CENTRED))
    return _drawing(round(LEFT + max(widest + 60, 420)), bottom + 22, parts)


def curves(title: str, lines: Mapping[str, Mapping[int, float]]) -> str:
    """Seconds against tokens of context, both on logarithmic axes."""
    lengths = sorted({length for line in lines.values() for length in line})
    powers = [math.log10(seconds) for line in lines.values() for seconds in line.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def place(length: int, power: float) -> tuple[int, int]:
        across = 70 + 56 * math.log2(length / lengths[0])
        return round(across), round(44 + 240 * (high - power) / (high - low))

    (left, bottom), (right, _) = place(lengths[0], low), place(lengths[-1], low)
    parts = [_text(left, 22, title, 'font-size="14" font-weight="bold"')]
    for power in range(low, high + 1):
        y = place(lengths[0], power)[1]
        parts.append(_box(left, y, right - left, 1, "#ddd"))
        parts.append(_text(left - 8, y + 4, f"{10.0 ** (power + 3):g} ms", 'text-anchor="end"'))
    parts += [_text(place(n, low)[0], bottom + 18, f"{n:,}", _CENTRED) for n in lengths]
    parts.append(_text((left + right) / 2, bottom + 38, "tokens of context", _CENTRED))
    for (name, line), colour in zip(lines.items(), COLOURS, strict=False):
        points = [place(length, math.log10(seconds)) for length, seconds in line.items()]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [_box(x - 3, y - 3, 6, 6, colour) for x, y in points]
        parts.append(_text(points[-1][0] + 10, points[-1][1] + 4, name, f'fill="{colour}"'))
    return _drawing(right + 70, bottom + 50, parts)


def _drawing(width: int, height: int, parts: list[str]) -> str:
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([opening, _box(0, 0, width, height, "#fff"), *parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    drawing = chart([json.loads(Path(name).read_text()) for name in sys.argv[2:]])
    with atomic_write(Path(sys.argv[1])) as file:
        file.write(drawing.encode())
