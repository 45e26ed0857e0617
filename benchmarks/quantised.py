"""8-bit models against the peers' 8-bit models: `precision="int8"`, and QDQ files as they are."""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import ort_tools
from benchmarks.arguments import BY_NAME, named_rows, positive
from benchmarks.measure import OURS, REFERENCE, compile_cold, onnx_file
from benchmarks.models import Feeds, Row
from benchmarks.samples import answer, samples
from kernweave.reports.display import duration, table
from kernweave.support.difference import relative_error
from kernweave.timing.engine_process import ENGINES
from kernweave.timing.race import Entrant, race

ROWS = [BY_NAME[name] for name in ("minilm-128", "bert", "vit", "resnet50")]
PEERS = (REFERENCE, "openvino-default")
HEADS = ["row", "ours", "time", "faster peer", "its time", "speed", "spread"]
HEADS += ["our error", "its error", "compile"]
_PER_CHANNEL_OPSET = 13


def _is_transformer(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "Softmax" for node in model.graph.node)


def dynamic_file(model: Path, path: Path) -> Path:
    """Uses ONNX Runtime's defaults, but it can run convolutions only with unsigned weights."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)  # it advises on every run
    if _is_transformer(onnx.load(model, load_external_data=False)):
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"])
    else:
        quantize_dynamic(model, path, weight_type=QuantType.QUInt8)
    return path


def _qdq_file(row: Row, source: Path, path: Path, per_channel: bool) -> Path:
    """Activations are uint8, with which ONNX Runtime is fastest on x86.

    Of a transformer only the products are quantised, since the rest would ruin its answers.
    """
    model = onnx.load(source)
    if model.opset_import[0].version < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    ops = ["MatMul", "Gemm", "Conv"] if _is_transformer(model) else None
    options = {"per_channel": per_channel, "op_types_to_quantize": ops}
    onnx.save(ort_tools.static(model, samples(row), "QDQ", "QUInt8", "QInt8", **options), path)
    return path


def answers_of(row: Row, entrant: Entrant) -> list[np.ndarray]:
    feeds: Feeds = {}  # the engine's call reads whatever this holds at the time
    _, open_model = ENGINES[entrant.engine]({**vars(entrant), "model": str(entrant.model)}, feeds)
    call, answers = open_model(), []
    for sample in samples(row):
        feeds |= sample
        outputs = call()
        first, *_ = outputs if isinstance(outputs, list) else outputs.values()
        answers.append(answer(row, first))
    return answers


def _measure(
    row: Row, threads: int, rounds: int, folder: Path
) -> dict[str, tuple[float, list[str]]]:
    """Returns our speed over the faster peer's, and the table's cells, for each of our entrants."""
    model = onnx_file(row, "torchscript", folder)
    files = {"dynamic": dynamic_file(model, folder / "dynamic.onnx")}
    for name in ("QDQ per tensor", "QDQ per channel"):
        files[name] = _qdq_file(row, model, folder / f"{name}.onnx", name.endswith("channel"))
    entrants = {
        f"{peer}, {name}": Entrant(peer, path, threads)
        for name, path in files.items()
        for peer in PEERS
    }
    rivals = {"int8": list(entrants)} | {x: [f"{peer}, {x}" for peer in PEERS] for x in files}
    compiles = {}
    for name in rivals:
        entrants[name] = Entrant(OURS, folder / f"{name}.kw", threads)
        options = [] if name in files else [f"--precision={name}"]
        compiles[name] = compile_cold(files.get(name, model), entrants[name].model, options)
    results = race(entrants, row.feeds(), rounds)
    exact, lines = np.array(answers_of(row, Entrant(REFERENCE, model, threads))), {}
    for name, peers in rivals.items():
        peer = min(peers, key=lambda x: results[x].seconds.median)
        speed = results[name].speed_over(results[peer])
        errors = (
            relative_error(np.array(answers_of(row, entrants[x])), exact) for x in (name, peer)
        )
        ours, theirs = (duration(results[x].seconds.median) for x in (name, peer))
        cells = [row.name, name, ours, peer, theirs, f"{speed.median:.2f}x", f"{speed.spread:.0%}"]
        lines[name] = (
            speed.median,
            [*cells, *(f"{x:.1e}" for x in errors), duration(compiles[name])],
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default=ROWS, help="any of the main rows")
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    add("--rounds", type=positive, default=11, help="alternating rounds a row (default: 11)")
    arguments, rows = parser.parse_args(), []
    for row in arguments.rows:
        print(f"measuring {row.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            rows.append(_measure(row, arguments.threads, arguments.rounds, Path(folder)))
    print(table([HEADS, *(row[name][1] for name in rows[0] for row in rows)], "<<><>>>>>>"))
    for name in rows[0]:
        speeds = [row[name][0] for row in rows]
        mean = statistics.geometric_mean(speeds)
        print(f"{name}: geometric mean {mean:.2f}x, lowest {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
