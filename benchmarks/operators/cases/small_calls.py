"""Graphs whose time is the fixed cost of a call, or of a step of control flow."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from benchmarks.operators.net import Case, Net, subgraph

_STEPS = 1000
_LOOP_BODY = """body (int64 step, bool goes_on, float[1, 32] state)
=> (bool still_goes_on, float[1, 32] next) {
    mixed = MatMul(state, weights)
    next = Tanh(mixed)
    still_goes_on = Identity(goes_on)
}"""
_SCAN_BODY = """body (float[64] state, float[64] item) => (float[64] next, float[64] seen) {
    total = Add(state, item)
    next = Tanh(total)
    seen = Identity(next)
}"""


def _perceptron(n: Net) -> str:
    x = n.input(1, 16)
    for inputs, outputs in pairwise((16, 64, 64, 4)):
        weights, biases = n.constant(n.numbers(inputs, outputs)), n.constant(n.numbers(outputs))
        x = n.op("Relu", n.op("Gemm", x, weights, biases))
    return x


def _loop(n: Net) -> str:
    body = subgraph(_LOOP_BODY, {"weights": n.numbers(32, 32) * np.float32(0.15)})
    state = n.input(1, 32)
    return n.op("Loop", n.feed(np.int64(_STEPS)), n.constant(True), state, body=body)


def _scan(n: Net) -> list[str]:
    state, items = n.input(64), n.input(_STEPS, 64, free=(0,))
    return n.ops(2, "Scan", state, items, body=subgraph(_SCAN_BODY), num_scan_inputs=1)


CASES: dict[str, Case] = {
    "tiny_add": lambda n: n.op("Add", n.input(1, 4), n.input(1, 4)),
    "tiny_mlp": _perceptron,
    "tiny_30_inputs": lambda n: n.op("Sum", *(n.input(1, 4) for _ in range(30))),
    "tiny_nonzero": lambda n: n.op("NonZero", n.feed(n.numbers(64) > 0, free=(0,))),
    "loop_1000": _loop,
    "scan_1000": _scan,
}
