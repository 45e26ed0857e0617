"""Prefill and decoding against llama.cpp, on the same GGUF files.

The first run builds llama.cpp for this processor, which needs CMake and a C++ compiler, and makes
the files. `LLAMA_CPP_BUILD` may name a build folder of the same release instead.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks import llama_cpp
from benchmarks.arguments import positive
from benchmarks.gguf_files import MODELS, gguf_file
from kernweave import Decoder, KernweaveError
from kernweave.backend.peaks import Peaks
from kernweave.reports.display import table
from kernweave.timing.race import Estimate

HEADS = ["model", "type", "stage", "tokens/s", "llama.cpp", "flash", "ratio", "spread"]
HEADS += ["GB/s", "peak GB/s", "of the peak"]
_TOKENS_BELOW = 32768  # the smallest vocabulary
# A setting of the peer is dropped if its first turn is this much slower than the other's, and takes
# more than this many seconds.
_SLOWER, _LONG_TURN = 1.1, 2.0
_REST = 0.05  # seconds between turns, in which the last engine's threads go to sleep

Timer = Callable[[], float]
_timers: dict[tuple[str, bool], Timer] = {}  # of the engine in this process, by stage and setting


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["smollm2-135m", "dense-1b", "moe"])
    add("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"], help="of llama-quantize")
    add("--stages", nargs="+", choices=["prefill", "decode"], default=["prefill", "decode"])
    add("--prompt", type=positive, default=512, help="tokens of prefill (default: 512)")
    add("--generate", type=positive, default=32, help="tokens of decoding (default: 32)")
    add("--depth", type=int, default=0, help="tokens of context before either (default: 0)")
    add("--threads", type=positive, default=2, help="for both engines (default: 2)")
    add("--rounds", type=positive, default=9, help="the most alternating rounds (default: 9)")
    add("--seconds", type=float, default=8, help="ends a row that has 3 rounds (default: 8)")
    return parser.parse_args()


@cache
def _decoder(path: Path, threads: int) -> Decoder:
    return Decoder(path, threads=threads)


def _our_timer(
    path: Path, threads: int, before: list[int], steps: Sequence[list[int]], _: bool
) -> Timer:
    """As `llama-bench` does it: random tokens, no sampling or speculation, one cache reused."""
    state = _decoder(path, threads).start()
    if before:
        state.feed(before)

    def seconds() -> float:
        state.trim(len(state) - len(before))
        start = time.perf_counter()
        for step in steps:
            state.feed(step)
        return time.perf_counter() - start

    return seconds


def _prepare(key: tuple[str, bool], make: Callable[..., Timer], *arguments: Any) -> None:
    _timers[key] = make(*arguments, key[1])


def _seconds(key: tuple[str, bool]) -> float:
    time.sleep(_REST)
    return _timers[key]()


def token_bytes(path: Path, context: float) -> float:
    """The bytes of the file that one step of decoding reads, and of a float32 KV cache."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    architecture = reader.fields["general.architecture"].contents()
    total = 0.0
    for name, tensor in tensors.items():
        share = 1.0
        if name == "token_embd.weight" and "output.weight" in tensors:
            share = 1 / int(tensor.shape[1])
        elif "_exps." in name:
            chosen = reader.fields[f"{architecture}.expert_used_count"].contents()
            share = chosen / int(tensor.shape[2])
        elif name.endswith((".attn_k.weight", ".attn_v.weight")):
            total += 4 * int(tensor.shape[1]) * context
        total += share * tensor.n_bytes
    return total


def _race(
    ours: ProcessPoolExecutor,
    peer: ProcessPoolExecutor,
    stage: str,
    given: argparse.Namespace,
    before_round: Callable[[], None],
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each round's seconds for us and for the peer, and the peer's faster setting.

    The first round shows whether one of the peer's settings is clearly slower. It only warms up,
    unless it is so long that a cold start makes no difference.
    """

    def turn(engine: ProcessPoolExecutor, flash: bool = False) -> float:
        return engine.submit(_seconds, (stage, flash)).result()

    own_first, first = turn(ours), {flash: turn(peer, flash) for flash in (False, True)}
    settings = [x for x in first if first[x] < max(_SLOWER * min(first.values()), _LONG_TURN)]
    rounds = [[own_first, *(first[x] for x in settings)]] if own_first > _LONG_TURN else []
    while len(rounds) < given.rounds and (len(rounds) < 3 or np.sum(rounds) < given.seconds):
        before_round()
        rounds.append([turn(ours), *(turn(peer, flash) for flash in settings)])
    own, *others = np.transpose(rounds)
    best = int(np.median(others, 1).argmin())
    return own, others[best], settings[best]


def _rows(model: str, type: str, given: argparse.Namespace) -> list[list[str]]:
    path, rows, rng = gguf_file(model, type), [], np.random.default_rng(0)
    before = rng.integers(_TOKENS_BELOW, size=given.depth).tolist()
    shapes = {"prefill": (1, given.prompt), "decode": (given.generate, 1)}
    spawn, peaks = multiprocessing.get_context("spawn"), Peaks(given.threads)
    readings: list[float] = []

    def read_memory() -> None:
        """A shared machine's bandwidth drifts within seconds, so it takes turns like an engine."""
        if stage == "decode":
            time.sleep(_REST)
            readings.append(np.median(peaks.bandwidths(), 1).max())

    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as peer:
        for stage in sorted(given.stages):  # Decoding comes first, and pages the weights in.
            steps = rng.integers(_TOKENS_BELOW, size=shapes[stage])
            work = path, given.threads, before, steps.tolist()
            loads = [ours.submit(_prepare, (stage, False), _our_timer, *work)]
            loads += [
                peer.submit(_prepare, (stage, flash), llama_cpp.timer, *work)
                for flash in (False, True)
            ]
            for load in loads:
                load.result()
            own, other, flash = _race(ours, peer, stage, given, read_memory)
            rate, ratio = steps.size / np.median(own), Estimate.of(other / own)
            row = [model, type, stage, f"{rate:.1f}", f"{steps.size / np.median(other):.1f}"]
            row += ["on" if flash else "off", f"{ratio.median:.2f}x", f"{ratio.spread:.0%}"]
            if stage == "decode":
                peak = np.median(readings)
                traffic = rate * token_bytes(path, given.depth + given.generate / 2)
                row += [f"{traffic / 1e9:.1f}", f"{peak / 1e9:.1f}", f"{traffic / peak:.0%}"]
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row + [""] * (len(HEADS) - len(row)))
    return rows[::-1]


def main() -> None:
    given = _parse()
    llama_cpp.build()
    rows = [row for x in given.models for type in given.types for row in _rows(x, type, given)]
    print(table([HEADS, *rows], "<<<" + ">" * (len(HEADS) - 3)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks.generation: {error}")
