"""What a call with sizes that the model has never seen costs, beyond a repeated call."""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download

import kernweave
from benchmarks import networks
from benchmarks.arguments import positive
from benchmarks.models import MINILM, Feeds, noise, tokens
from kernweave.reports.display import duration, table
from kernweave.runtime.model import Model


def _cases(threads: int) -> Iterator[tuple[str, Model, list[Feeds]]]:
    """The inputs are small, so that the noise in a call's time stays below what is measured."""
    images = [noise("x", 1, 4, *size) for size in itertools.product(range(30, 50), repeat=2)]
    for name, network in [
        ("14 SAME convolutions", networks.shrinking(14, ["conv"])),
        ("40 mixed layers", networks.shrinking(40)),
    ]:
        yield name, kernweave.compile(network, threads=threads), images
    texts = [tokens(length, batch) for length in range(1, 17) for batch in range(1, 4)]
    yield "minilm", kernweave.compile(hf_hub_download(*MINILM), threads=threads), texts


def _seconds(model: Model, feeds: Feeds) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def _row(name: str, model: Model, calls: list[Feeds]) -> list[str]:
    first = _seconds(model, calls[-1])  # the largest, which also starts the pool and maps the arena
    order = np.random.default_rng(0).permutation(len(calls) - 1)
    new, again = np.transpose([[_seconds(model, calls[n]) for _ in range(2)] for n in order])
    extra = np.percentile(new - again, [50, 90]) * 1e6
    times = (duration(first), duration(float(np.median(again))))
    return [name, str(len(order)), *times, *(f"{x:.0f} us" for x in extra)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_sizes", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="(default: 2)")
    heads = ["model", "sizes", "first call", "repeated call", "extra, median", "90th percentile"]
    rows = [_row(*case) for case in _cases(parser.parse_args().threads)]
    print(table([heads, *rows], "<>>>>>"))


if __name__ == "__main__":
    main()
