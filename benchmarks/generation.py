"""Prefill and decode against llama.cpp, whose `llama-bench` has to be installed."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.arguments import positive
from benchmarks.llama_cpp import LlamaBench, write_gguf
from kernweave import Decoder, KernweaveError
from kernweave.backend.peaks import measure_peaks
from kernweave.frontends.decoder.model import CONFIG, DecoderModel, locate_config
from kernweave.reports.display import table
from kernweave.timing.race import Estimate

# Each mode's type in our checkpoint, our precision and llama.cpp's format.
MODES = {
    "f32": (np.float32, None, "F32"),
    "bf16": (ml_dtypes.bfloat16, None, "BF16"),
    "int8": (np.float32, "int8", "Q8_0"),
}
HEADS = ["mode", "stage", "tokens/s", "llama.cpp", "ratio", "spread", "GB/s", "of the peak"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the type llama")
    add("--llama-bench", default="llama-bench", metavar="PROGRAM")
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--prompt", type=positive, default=512, help="tokens of prefill (default: 512)")
    add("--generate", type=positive, default=128, help="tokens of decode (default: 128)")
    add("--depth", type=int, default=0, help="tokens of context before either (default: 0)")
    add("--threads", type=positive, default=2, help="for both engines (default: 2)")
    add("--rounds", type=positive, default=7, help="alternating rounds a row (default: 7)")
    return parser.parse_args()


def _decoder(model: DecoderModel, mode: str, folder: Path, threads: int) -> Decoder:
    """Narrow weights are read as they are, so the checkpoint is stored in the mode's type."""
    (dtype, precision, _), checkpoint = MODES[mode], model.checkpoint
    shutil.copy(model.folder / CONFIG, folder)
    weights = {name: checkpoint.read(name).astype(dtype) for name in checkpoint.shapes}
    save_file(weights, folder / "model.safetensors")
    return Decoder(folder, precision=precision, threads=threads)


def _our_rate(decoder: Decoder, prompt: int, generated: int, depth: int) -> Callable[[], float]:
    """As `llama-bench` does it: random tokens, no sampling or speculation, one cache reused."""
    state, count = decoder.start(), prompt + generated
    tokens = np.random.default_rng(0).integers(0, 1000, depth + count).tolist()
    steps = [tokens[depth:]] if prompt else [[token] for token in tokens[depth:]]
    state.feed(tokens)

    def rate() -> float:
        state.trim(count)
        start = time.perf_counter()
        for step in steps:
            state.feed(step)
        return count / (time.perf_counter() - start)

    return rate


def _step_bytes(model: DecoderModel, mode: str, context: float) -> float:
    """The weights that one step of decoding has to read, and the cache."""
    config, shapes = model.config, model.checkpoint.shapes
    layers = sum(np.prod(shape) for name, shape in shapes.items() if ".layers." in name)
    each = 1 if MODES[mode][1] else np.dtype(MODES[mode][0]).itemsize
    cached = 2 * sum(x.kv_heads * x.width for x in config.attentions) * context
    return float((layers + config.vocabulary * config.width) * each + 4 * cached)


def _rows(
    model: DecoderModel, mode: str, given: argparse.Namespace, folder: Path
) -> list[list[str]]:
    decoder, rows = _decoder(model, mode, folder, given.threads), []
    write_gguf(model, folder / "model.gguf", MODES[mode][2])
    peer = LlamaBench(given.llama_bench, folder / "model.gguf", given.threads)
    for stage, prompt, generated in (("prefill", given.prompt, 0), ("decode", 0, given.generate)):
        counts = prompt, generated, given.depth
        rates = [_our_rate(decoder, *counts)]
        rates += [partial(peer.rate, *counts, flash) for flash in (False, True)]
        rounds = np.array([[rate() for rate in rates] for _ in range(given.rounds)])
        medians = np.median(rounds, 0)
        best = 1 + medians[1:].argmax()  # llama.cpp with or without flash attention
        ratio = Estimate.of(rounds[:, 0] / rounds[:, best])
        row = [mode, stage, f"{medians[0]:.0f}", f"{medians[best]:.0f}"]
        row += [f"{ratio.median:.2f}x", f"{ratio.spread:.0%}"]
        traffic = medians[0] * _step_bytes(model, mode, given.depth + given.generate / 2)
        if stage == "decode":
            row += [f"{traffic / 1e9:.1f}", f"{traffic / measure_peaks(given.threads)[1]:.0%}"]
        rows.append(row + [""] * (len(HEADS) - len(row)))
        print(*row, sep="  ", file=sys.stderr)
    return rows


def main() -> None:
    given, lines = _parse(), []
    if not shutil.which(given.llama_bench):
        raise KernweaveError(f"{given.llama_bench} was not found; it comes with llama.cpp")
    model = DecoderModel(locate_config(given.model))
    for mode in given.modes:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines += _rows(model, mode, given, Path(folder))
    print(table([HEADS, *lines], "<<" + ">" * (len(HEADS) - 2)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks.generation: {error}")
