"""Files that ONNX Runtime's quantisers and optimiser write, in both engines."""

# mypy: allow-untyped-calls

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from benchmarks.arguments import positive
from benchmarks.measure import REFERENCE, compile_cold
from benchmarks.models import Feeds
from kernweave.reports.display import duration, table
from kernweave.timing.race import Entrant, race
from tests.helpers import ort_tools
from tests.helpers.nets import Net

# The expansion, the filters and the stride of each block.
_BLOCKS = [(1, 16, 1), (6, 24, 2), (6, 24, 1), (6, 32, 2), (6, 32, 1), (6, 64, 2), (6, 64, 1)]
_BLOCKS += [(6, 96, 1), (6, 160, 2), (6, 160, 1)]


def _mobile_network() -> tuple[onnx.ModelProto, Feeds]:
    net: Any = Net(opset=17)

    def conv(x: str, filters: int, depth: int, size: int, **attributes: Any) -> Any:
        w = net.weight(filters, depth, size, size, scale=1.4 / size / depth**0.5)
        return net.Conv(x, w, net.weight(filters, scale=0.1), pads=[size // 2] * 4, **attributes)

    x, width = net.Relu(conv(net.input([1, 3, 224, 224]), 32, 3, 3, strides=[2, 2])), 32
    for times, filters, stride in _BLOCKS:
        wide = width * times
        y = net.Relu(conv(x, wide, width, 1)) if times > 1 else x
        y = conv(net.Relu(conv(y, wide, 1, 3, group=wide, strides=[stride] * 2)), filters, wide, 1)
        x, width = net.Add(x, y) if (stride, width) == (1, filters) else y, filters
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weight(width, 1000), net.weight(1000))
    return net.model(y), net.feeds()


def _files() -> Iterator[tuple[str, onnx.ModelProto, Feeds]]:
    model, feeds = _mobile_network()
    for form in ("QOperator", "QDQ"):
        yield (
            f"mobile network, {form}",
            ort_tools.static(model, [feeds], form, per_channel=True),
            feeds,
        )
    yield "mobile network, saved at the highest level", ort_tools.saved(model, "ALL"), feeds

    net: Any = Net()
    weights = (net.weight(2, 1024, n, scale=0.04) for n in (640, 256))
    y = net.LSTM(net.input(["t", 1, 640]), *weights, hidden_size=256, direction="bidirectional")
    yield "LSTM, dynamic int8", ort_tools.dynamic(net.model(y)), net.feeds(t=200)

    net = Net()
    y = net.Conv(net.input([1, 128, "t"]), net.weight(128, 128, 11), dilations=[5], pads=[25, 25])
    yield (
        "dilated convolution, dynamic uint8",
        ort_tools.dynamic(net.model(y), "QUInt8"),
        net.feeds(t=8000),
    )

    net = Net()
    y = net.MatMul(
        net.MatMul(net.input([1, "t", 1024]), net.weight(1024, 4096)), net.weight(4096, 1024)
    )
    for level in (1, 4):
        model = ort_tools.in_blocks(net.model(y), block_size=32, accuracy_level=level)
        for tokens in (1, 64):
            yield f"4-bit MLP, accuracy level {level}, batch {tokens}", model, net.feeds(t=tokens)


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
