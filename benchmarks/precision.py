"""Speed, size and error of each number format, beside ONNX Runtime and OpenVINO's default."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.arguments import named_rows, positive
from benchmarks.measure import REFERENCE, compile_cold, onnx_file
from benchmarks.models import MINILM, Row
from benchmarks.quantised import ROWS, answers_of, dynamic_file
from kernweave.passes.precision.request import BITS
from kernweave.reports.display import duration, table
from kernweave.support.difference import cosine, relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

PUBLISHED = "onnx/model_quantized.onnx"
BASE, OPENVINO = "ORT f32", "OpenVINO default"
HEADS = ["row", "format", "time", "vs ORT f32", "spread", "vs f32", "vs OpenVINO default"]
HEADS += ["file MB", "peak MB", "error", "least cosine", "compile"]


@dataclass(frozen=True)
class Line:
    format: str
    speeds: dict[str, float]  # over each of the entrants that the means compare with
    cells: list[str]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default=ROWS, help="any of the main rows, or siglip-tower")
    add("--formats", default=",".join(BITS), help="comma-separated; f32 is always one")
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    add("--rounds", type=positive, default=11, help="alternating rounds a row (default: 11)")
    add("--no-files", action="store_true", help="race no float16 or int8 ONNX file of the model")
    return parser.parse_args()


def _in_float16(model: Path, path: Path) -> Path:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    warnings.simplefilter("ignore")  # of each tiny weight that it rounds
    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), path)
    return path


def _measure(row: Row, arguments: argparse.Namespace, folder: Path) -> list[Line]:
    model, threads = onnx_file(row, "torchscript", folder), arguments.threads
    entrants, compiles = {BASE: Entrant(REFERENCE, model, threads)}, {}
    entrants[OPENVINO] = Entrant("openvino-default", model, threads)
    sources = {name: (model, name) for name in ("f32", *arguments.formats.split(","))}
    if not arguments.no_files:
        sources["f16 file"] = _in_float16(model, folder / "f16.onnx"), "f32"
        quantised = dynamic_file(model, folder / "int8.onnx")
        entrants["ORT dynamic int8"] = Entrant(REFERENCE, quantised, threads)
    if row.model == "minilm" and not arguments.no_files:
        published = Path(hf_hub_download(MINILM[0], PUBLISHED))
        entrants["ORT int8 file"] = Entrant(REFERENCE, published, threads)
        sources["int8 file"] = published, "f32"
    for name, (source, precision) in sources.items():
        entrants[name] = Entrant("kernweave", folder / f"{name}.kw", threads)
        compiles[name] = compile_cold(source, entrants[name].model, [f"--precision={precision}"])
    results = race(entrants, row.feeds(), arguments.rounds)
    answers = {name: answers_of(row, entrant) for name, entrant in entrants.items()}
    lines = []
    for name, result in results.items():
        speed, pairs = result.speed_over(results[BASE]), (answers[name], answers[BASE])
        speeds = {x: result.speed_over(results[x]).median for x in (BASE, "f32", OPENVINO)}
        cells = [
            duration(result.seconds.median),
            f"{speed.median:.2f}x",
            f"{speed.spread:.0%}",
            f"{speeds['f32']:.2f}x",
            f"{speeds[OPENVINO]:.2f}x",
            f"{entrants[name].model.stat().st_size / 1e6:.0f}",
            f"{result.peak_bytes / 1e6:.0f}",
            f"{relative_error(*map(np.array, pairs)):.1e}",
            f"{min(map(cosine, *pairs)):.4f}",
            duration(compiles[name]) if name in compiles else "",
        ]
        lines.append(Line(name, speeds, [row.name, name, *cells]))
    if "int8 file" in results:
        speed = results["int8 file"].speed_over(results["ORT int8 file"])
        print(f"{row.name}: the int8 file runs at {speed.median:.2f}x its speed in ONNX Runtime")
    return lines


def main() -> None:
    arguments, lines = _parse(), []
    for row in arguments.rows:
        print(f"measuring {row.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines += _measure(row, arguments, Path(folder))
    print(
        table([HEADS, *(line.cells for line in lines)], "<<" + ">" * (len(HEADS) - 2)), end="\n\n"
    )
    for name in dict.fromkeys(line.format for line in lines):
        rows = [line.speeds for line in lines if line.format == name]
        if len(rows) == len(arguments.rows) and name != BASE:
            means = {x: statistics.geometric_mean(row[x] for row in rows) for x in rows[0]}
            ratios = (f"{mean:.2f}x {other}" for other, mean in means.items() if other != name)
            print(f"geometric mean of {name}: {', '.join(ratios)}")


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
