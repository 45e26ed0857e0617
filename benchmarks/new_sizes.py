"""What a call with sizes that the model has never seen costs, beyond a repeated call."""

from __future__ import annotations

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import kernweave
from benchmarks import networks
from benchmarks.arguments import positive
from benchmarks.models import MINILM, Feeds, noise, tokens
from kernweave.reports.display import duration, table
from kernweave.runtime.model import Model

_ROUNDS = 9


def _cases() -> Iterator[tuple[str, Any, list[Feeds]]]:
    """The inputs are small, so that the noise in a call's time stays below what is measured."""
    images = [noise("x", 1, 4, *size) for size in itertools.product(range(30, 45), repeat=2)]
    yield "14 SAME convolutions", networks.shrinking(14, ["conv"]), images
    yield "40 mixed layers", networks.shrinking(40), images
    sizes = sorted(itertools.product(range(1, 25), range(1, 9)), key=math.prod)[:80]
    yield "minilm", hf_hub_download(*MINILM), [tokens(*size) for size in sizes]


def _seconds(model: Model, feeds: Feeds) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def _extra_seconds(model: Model, calls: list[Feeds]) -> tuple[float, float]:
    """Makes each call twice. Returns the second's median time, and what the first takes more."""
    first, second = np.transpose([[_seconds(model, feeds) for _ in range(2)] for feeds in calls])
    return float(np.median(second)), float(np.median(first - second))


def _round(model: Model, calls: list[Feeds]) -> list[float]:
    first = _seconds(model, calls[-1])  # the largest, which also starts the pool and maps the arena
    shuffled = [calls[n] for n in np.random.default_rng(0).permutation(len(calls) - 1)]
    # Any change of sizes disturbs the processor's caches. The second pass shows that by itself.
    (repeated, new), (_, seen) = (_extra_seconds(model, shuffled) for _ in range(2))
    return [first, repeated, new, seen]


def _row(name: str, source: Any, calls: list[Feeds], threads: int) -> list[str]:
    """Each round loads the model afresh, so that it has seen no sizes."""
    rounds = [_round(kernweave.compile(source, threads=threads), calls) for _ in range(_ROUNDS)]
    first, repeated, *extras = np.median(rounds, 0)
    times = [duration(first), duration(repeated), *(f"{x * 1e6:.0f} us" for x in extras)]
    return [name, str(len(calls) - 1), *times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_sizes", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="(default: 2)")
    heads = ["model", "sizes", "first call", "repeated call", "new sizes add", "known sizes add"]
    rows = [_row(*case, parser.parse_args().threads) for case in _cases()]
    print(table([heads, *rows], "<>>>>>"))


if __name__ == "__main__":
    main()
