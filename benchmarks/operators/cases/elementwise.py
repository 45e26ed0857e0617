"""Element-wise operators."""

from __future__ import annotations

import numpy as np

from benchmarks.operators.net import Case, Net


def _masked_scores(n: Net) -> str:
    mask, scores = n.feed(n.numbers(1, 1, 256, 256) > 0), n.input(1, 12, 256, 256)
    return n.op("Where", mask, scores, n.constant(-1e4, np.float32))


def _sine_plus_cosine(n: Net) -> str:
    x = n.input(512, 1024)
    return n.op("Add", n.op("Sin", x), n.op("Cos", x))


CASES: dict[str, Case] = {
    "where": _masked_scores,
    "sin_cos": _sine_plus_cosine,
    "pow": lambda n: n.op("Pow", n.feed(abs(n.numbers(512, 1024))), n.constant(0.3, np.float32)),
}
