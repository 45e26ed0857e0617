"""What concurrent callers of one model get from the workers that they share."""

from __future__ import annotations

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

import kernweave
from benchmarks.arguments import positive
from benchmarks.models import noise
from benchmarks.networks import small_encoder
from kernweave.reports.display import duration, table
from kernweave.runtime.model import Model

_ROUND_SECONDS = 0.3
_WIDTH = 256


def _round(model: Model, callers: int, tokens: int) -> tuple[float, list[list[float]]]:
    """Returns the calls a second of all the callers together, and the time of each one's calls."""
    feeds = noise("x", 1, tokens, _WIDTH)

    def keep_calling(_: int) -> list[float]:
        model.run(feeds)  # A new caller first has to map its arena.
        stamps = [time.perf_counter()]
        while stamps[-1] < stamps[0] + _ROUND_SECONDS:
            model.run(feeds)
            stamps.append(time.perf_counter())
        return list(np.diff(stamps))

    with ThreadPoolExecutor(callers) as executor:
        times = list(executor.map(keep_calling, range(callers)))
    return sum(len(x) / sum(x) for x in times), times


def _row(shared: Model, alone: Model, callers: int, tokens: int, rounds: int) -> list[str]:
    pairs = [[_round(x, callers, tokens) for x in (shared, alone)] for _ in range(rounds)]
    rates, times = zip(*(ours for ours, _ in pairs), strict=True)
    gains = [ours / single for (ours, _), (single, _) in pairs]
    evenness = statistics.median(min(map(len, x)) / max(map(len, x)) for x in times)
    middle, tail = np.percentile([*chain(*chain(*times))], [50, 99])
    return [
        str(callers),
        f"{statistics.median(rates):,.0f}",
        f"{statistics.median(gains):.2f}x",
        f"{min(gains):.2f} to {max(gains):.2f}",
        duration(middle),
        duration(tail),
        f"{evenness:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.callers", description=__doc__)
    parser.add_argument("--threads", type=positive, help="of the model; by default all the cores")
    parser.add_argument("--tokens", type=positive, default=128)
    parser.add_argument("--rounds", type=positive, default=7)
    given = parser.parse_args()
    source = small_encoder(layers=4, width=_WIDTH, heads=4).SerializeToString()
    shared, alone = (kernweave.compile(source, threads=x) for x in (given.threads, 1))
    rows = [["callers", "calls/s", "vs threads=1", "spread", "median", "99%", "fewest/most calls"]]
    for power in range(shared.threads.bit_length() + 1):
        rows.append(_row(shared, alone, 1 << power, given.tokens, given.rounds))
    print(table(rows, ">" * len(rows[0])))


if __name__ == "__main__":
    main()
