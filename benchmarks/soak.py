"""A server's life in small: many threads call one model, and models come and go."""

from __future__ import annotations

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import kernweave
from benchmarks.arguments import positive
from benchmarks.networks import small_encoder
from kernweave.machine.system import resident_bytes
from kernweave.reports.display import table
from kernweave.runtime.model import Model

Cases = list[tuple[dict[str, np.ndarray], np.ndarray]]
PARTS = 5


def _result(model: Model, feeds: dict[str, np.ndarray]) -> np.ndarray:
    (result,) = model.run(feeds).values()
    return result


def checked_cases(source: bytes, model: Model, count: int) -> Cases:
    """Inputs of different sizes, with a lone call's results, which ONNX Runtime vouches for."""
    import onnxruntime

    oracle, rng, cases = onnxruntime.InferenceSession(source), np.random.default_rng(0), []
    for number in rng.permutation(count):
        shape = 1 + number % 4, 1 + number // 4, model.inputs[0].shape[-1]
        feeds = {"x": rng.standard_normal(list(map(int, shape)), np.float32)}
        cases.append((feeds, _result(model, feeds)))
        (expected,) = oracle.run(None, feeds)
        np.testing.assert_allclose(cases[-1][1], expected, atol=1e-4 * min(abs(expected).max(), 1))
    return cases


def wrong_calls(
    model: Model, cases: Cases, callers: ThreadPoolExecutor, shares: list[range]
) -> int:
    def call(numbers: range) -> int:
        picked = (cases[number % len(cases)] for number in numbers)
        return sum(not np.array_equal(_result(model, feeds), right) for feeds, right in picked)

    return sum(callers.map(call, shares))


def wrong_loads(path: Path, cases: Cases, count: int) -> int:
    picked = (cases[number % len(cases)] for number in range(count))
    return sum(not np.array_equal(_result(kernweave.load(path), x), right) for x, right in picked)


def soak(calls: int, threads: int, loads: int) -> dict[str, tuple[int, list[float]]]:
    """For calls and for loads: the wrong results, and the resident megabytes after each fifth."""
    source = small_encoder().SerializeToString()
    model = kernweave.compile(source)
    cases = checked_cases(source, model, 400)  # more sizes than a model remembers
    wrong = {"calls": 0, "loads": 0}
    held: dict[str, list[float]] = {"calls": [], "loads": []}
    with ThreadPoolExecutor(threads) as callers, tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.kw"))
        for part in range(PARTS):
            first, end = (calls * (part + n) // PARTS for n in (0, 1))
            shares = [range(first + n, end, threads) for n in range(threads)]
            wrong["calls"] += wrong_calls(model, cases, callers, shares)
            held["calls"].append(resident_bytes() / 1e6)
        for _ in range(PARTS):
            wrong["loads"] += wrong_loads(path, cases, loads // PARTS)
            held["loads"].append(resident_bytes() / 1e6)
    return {name: (wrong[name], held[name]) for name in wrong}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=positive, default=100_000)
    parser.add_argument("--threads", type=positive, default=8)
    parser.add_argument("--loads", type=positive, default=1000)
    given = parser.parse_args()
    results = soak(given.calls, given.threads, given.loads)
    rows = [["", "count", "wrong", *(f"MB at {n}/{PARTS}" for n in range(1, PARTS + 1))]]
    for name, (wrong, held) in results.items():
        rows.append([name, f"{vars(given)[name]:,}", str(wrong), *(f"{x:.1f}" for x in held)])
    print(table(rows, "<" + ">" * (PARTS + 2)))
    sys.exit(any(wrong for wrong, _ in results.values()))


if __name__ == "__main__":
    main()
