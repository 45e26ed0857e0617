"""Files that ONNX Runtime's quantisers and optimiser write, in both engines."""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from benchmarks import networks, ort_tools
from benchmarks.arguments import positive
from benchmarks.measure import REFERENCE, compile_cold
from benchmarks.models import Feeds, noise
from kernweave.reports.display import duration, table
from kernweave.timing.race import Entrant, race


def _files() -> Iterator[tuple[str, onnx.ModelProto, Feeds]]:
    model, feeds = networks.mobilenet(), noise("x", 1, 3, 224, 224)
    for form in ("QOperator", "QDQ"):
        yield f"mobilenet, {form}", ort_tools.static(model, [feeds], form, per_channel=True), feeds
    yield "mobilenet, saved at the highest level", ort_tools.saved(model, "ALL"), feeds
    yield "lstm, dynamic int8", ort_tools.dynamic(networks.lstm()), noise("x", 1, 200, 80)
    model = ort_tools.dynamic(networks.dilated_filter(), "QUInt8")
    yield "dilated convolution, dynamic uint8", model, noise("x", 1, 128, 8000)
    for level in (1, 4):
        model = ort_tools.in_blocks(networks.feed_forward(), block_size=32, accuracy_level=level)
        for rows in (1, 64):
            yield f"4-bit MLP, accuracy level {level}, batch {rows}", model, noise("x", rows, 1024)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tool_files", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="for both (default: 2)")
    parser.add_argument("--rounds", type=positive, default=11, help="alternating (default: 11)")
    arguments, rows = parser.parse_args(), [["file", "time", "vs ONNX Runtime", "spread"]]
    logging.disable(logging.WARNING)  # the tools advise on every run
    for name, model, feeds in _files():
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            source, artifact = Path(folder, "model.onnx"), Path(folder, "model.kw")
            onnx.save(model, source)
            compile_cold(source, artifact, [])
            paths = {"kernweave": artifact, REFERENCE: source}
            entrants = {x: Entrant(x, path, arguments.threads) for x, path in paths.items()}
            ours, theirs = map(race(entrants, feeds, arguments.rounds).__getitem__, paths)
        speed = ours.speed_over(theirs)
        rows.append(
            [name, duration(ours.seconds.median), f"{speed.median:.2f}x", f"{speed.spread:.0%}"]
        )
    print(table(rows, "<>>>"))


if __name__ == "__main__":
    main()
