"""The fixed cost of each way to call an `InferenceSession`, against ONNX Runtime's.

The models do next to no work, so the time is that of the Python around them.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime

import kernweave
from benchmarks.arguments import positive
from kernweave.reports.display import duration, table
from kernweave.timing.engine_process import median_seconds
from kernweave.timing.race import Estimate

_ROUND_SECONDS = 0.02
_CACHES = 24
_X = np.ones((1, 16), np.float32)
_PLAIN = "g (float[n, 16] x) => (float[n, 16] y) { y = Tanh(x) }"
# Like a voice activity detector, this has a state, and a scalar that picks a branch.
_BRANCHING = """g (float[n, 16] x, float[n, 16] state, int64 rate)
=> (float[n, 16] y, float[n, 16] next) {
    usual = Constant<value_int = 16000>()
    is_usual = Equal(rate, usual)
    y = If(is_usual) <
        then_branch = yes () => (float[n, 16] a) { a = Tanh(x) },
        else_branch = no () => (float[n, 16] b) { b = Neg(x) }>
    next = Add(y, state)
}"""
# Like a decoder, this has many caches, each of which grows.
_DECODER = "g (float[1, 16] x, {}) => ({}) {{ {} }}".format(
    ", ".join(f"float[n, 16] past{i}" for i in range(_CACHES)),
    ", ".join(f"float[m, 16] present{i}" for i in range(_CACHES)),
    " ".join(f"present{i} = Concat<axis = 0>(past{i}, x)" for i in range(_CACHES)),
)


def _calls(engine: Any) -> dict[str, Callable[[], Any]]:
    def session(text: str) -> Any:
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
        return engine.InferenceSession(model.SerializeToString(), options)

    plain, branching, decoder = map(session, (_PLAIN, _BRANCHING, _DECODER))
    options, value = engine.RunOptions(), engine.OrtValue.ortvalue_from_numpy(_X)
    stateful = {"x": _X, "state": _X, "rate": np.array(16000)}
    as_vector = stateful | {"rate": np.array([16000])}
    pasts = {"x": _X} | {f"past{i}": np.ones((7, 16), np.float32) for i in range(_CACHES)}
    presents = {f"present{i}": np.ones((8, 16), np.float32) for i in range(_CACHES)}
    addresses = {name: x.ctypes.data for name, x in (pasts | presents).items()}
    binding, kept = decoder.io_binding(), plain.io_binding()
    kept.bind_ortvalue_input("x", value)
    kept.bind_output("y")

    def bind_and_run() -> None:
        for bind, arrays in ((binding.bind_input, pasts), (binding.bind_output, presents)):
            for name, x in arrays.items():
                bind(name, "cpu", 0, np.float32, x.shape, addresses[name])
        decoder.run_with_iobinding(binding)

    return {
        "run": lambda: plain.run(None, {"x": _X}),
        "run, with the output named": lambda: plain.run(["y"], {"x": _X}),
        "run, with RunOptions": lambda: plain.run(None, {"x": _X}, options),
        "run, from a list": lambda: plain.run(None, {"x": [[1.0] * 16]}),
        "run_with_ort_values": lambda: plain.run_with_ort_values(None, {"x": value}),
        "run_with_iobinding": lambda: plain.run_with_iobinding(kept),
        "run, with a branch and a state": lambda: branching.run(None, stateful),
        "run, with that scalar as a vector": lambda: branching.run(None, as_vector),
        f"run, with {_CACHES} caches": lambda: decoder.run(None, pasts),
        f"binding {_CACHES} caches by address, and running": bind_and_run,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.session_calls", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=15)
    rounds = range(parser.parse_args().rounds)
    ours, theirs = _calls(kernweave), _calls(onnxruntime)
    rows = [["call", "kernweave", "onnxruntime", "speed", "spread"]]
    for name in ours:
        pairs = [[median_seconds(x[name], _ROUND_SECONDS) for x in (ours, theirs)] for _ in rounds]
        speed = Estimate.of([other / own for own, other in pairs])
        times = map(duration, np.median(pairs, axis=0))
        rows.append([name, *times, f"{speed.median:.2f}x", f"{speed.spread:.0%}"])
    print(table(rows, "<>>>>"))


if __name__ == "__main__":
    main()
