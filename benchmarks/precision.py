"""Speed, size and error of each number format, beside ONNX Runtime in float32 and int8."""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import kernweave
from benchmarks.arguments import BY_NAME, named_rows, positive
from benchmarks.measure import REFERENCE, compile_cold, onnx_file
from benchmarks.models import MINILM, Feeds, Row
from benchmarks.samples import answer, samples
from kernweave.passes.precision.rounding import BITS
from kernweave.reports.display import duration, table
from kernweave.support.difference import cosine, relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

ROWS = [BY_NAME[name] for name in ("minilm-128", "bert", "vit", "resnet50")]
PUBLISHED = "onnx/model_quantized.onnx"
BASE = "ORT f32"
HEADS = ["row", "format", "time", "vs ORT f32", "spread", "vs f32", "file MB", "peak MB"]
HEADS += ["error", "least cosine", "compile"]


@dataclass(frozen=True)
class Line:
    format: str
    speed: float
    cells: list[str]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default=ROWS, help="BERT-style or image rows; also siglip-tower")
    add("--formats", default=",".join(BITS), help="comma-separated; f32 is always one")
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    add("--rounds", type=positive, default=11, help="alternating rounds a row (default: 11)")
    add("--no-files", action="store_true", help="make no float16 or int8 ONNX file of the model")
    return parser.parse_args()


def _quantised_by_onnxruntime(model: Path, path: Path) -> Path:
    """Its defaults, but for convolutions, which it can run only with unsigned weights."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)  # it advises on every run
    ops = {node.op_type for node in onnx.load(model, load_external_data=False).graph.node}
    if "Softmax" in ops:
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"])
    else:
        quantize_dynamic(model, path, weight_type=QuantType.QUInt8)
    return path


def _in_float16(model: Path, path: Path) -> Path:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    warnings.simplefilter("ignore")  # of each tiny weight that it rounds
    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), path)
    return path


def _caller(entrant: Entrant) -> Callable[[Feeds], np.ndarray]:
    if entrant.engine != REFERENCE:
        model = kernweave.load(entrant.model)
        return lambda feeds: next(iter(model.run(feeds).values()))
    import onnxruntime

    session = onnxruntime.InferenceSession(entrant.model)
    return lambda feeds: session.run(None, feeds)[0]


def _measure(row: Row, arguments: argparse.Namespace, folder: Path) -> list[Line]:
    model, threads = onnx_file(row, "torchscript", folder), arguments.threads
    entrants, compiles = {BASE: Entrant(REFERENCE, model, threads)}, {}
    sources = {name: (model, name) for name in ("f32", *arguments.formats.split(","))}
    if not arguments.no_files:
        sources["f16 file"] = _in_float16(model, folder / "f16.onnx"), "f32"
        quantised = _quantised_by_onnxruntime(model, folder / "int8.onnx")
        entrants["ORT dynamic int8"] = Entrant(REFERENCE, quantised, threads)
    if row.model == "minilm":
        published = Path(hf_hub_download(MINILM[0], PUBLISHED))
        entrants["ORT int8 file"] = Entrant(REFERENCE, published, threads)
        sources["int8 file"] = published, "f32"
    for name, (source, precision) in sources.items():
        entrants[name] = Entrant("kernweave", folder / f"{name}.kw", threads)
        compiles[name] = compile_cold(source, entrants[name].model, [f"--precision={precision}"])
    results = race(entrants, row.feeds(), arguments.rounds)
    feeds = samples(row)
    answers = {
        name: [answer(row, y) for y in map(_caller(x), feeds)] for name, x in entrants.items()
    }
    lines = []
    for name, result in results.items():
        speed, pairs = result.speed_over(results[BASE]), (answers[name], answers[BASE])
        cells = [
            duration(result.seconds.median),
            f"{speed.median:.2f}x",
            f"{speed.spread:.0%}",
            f"{result.speed_over(results['f32']).median:.2f}x",
            f"{entrants[name].model.stat().st_size / 1e6:.0f}",
            f"{result.peak_bytes / 1e6:.0f}",
            f"{relative_error(*map(np.array, pairs)):.1e}",
            f"{min(map(cosine, *pairs)):.4f}",
            duration(compiles[name]) if name in compiles else "",
        ]
        lines.append(Line(name, speed.median, [row.name, name, *cells]))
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
    print(table([HEADS, *(line.cells for line in lines)], "<<" + ">" * 9), end="\n\n")
    for name in dict.fromkeys(line.format for line in lines):
        speeds = [line.speed for line in lines if line.format == name]
        if len(speeds) == len(arguments.rows) and name != BASE:
            print(f"geometric mean of {name}: {statistics.geometric_mean(speeds):.2f}x {BASE}")


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
