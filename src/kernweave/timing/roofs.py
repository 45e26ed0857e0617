"""Measures the peak compute and bandwidth of a model's device, for the roofline model."""

from __future__ import annotations

import numpy as np

from kernweave.backend.peaks import measure_peaks
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT16, FLOAT32
from kernweave.machine.target import GPUS
from kernweave.runtime.base import RuntimeModel

_SIDE, _COPIED_BYTES, _CALLS = 4096, 256 << 20, 3


def workers_of(model: RuntimeModel) -> int:
    """Returns the number of workers in the model's profile. A GPU counts as one."""
    return 1 if model.target in GPUS else model.threads


def roofs_of(model: RuntimeModel) -> tuple[float, float]:
    """Returns the peak FLOPs per second and the peak bytes per second.

    On a GPU, they are the best speeds of Kernweave's own large float16 matrix product and copy.
    """
    if model.target not in GPUS:
        return measure_peaks(model.threads)
    b, rng = Builder(), np.random.default_rng(0)
    square = b.cast(b.input("square", FLOAT16, (_SIDE, _SIDE)), FLOAT32)
    line = b.input("line", FLOAT32, (_COPIED_BYTES // 4,))
    graph = b.graph({"product": b.emit("matmul", square, square), "copy": line})
    feeds = {
        "square": rng.random((_SIDE, _SIDE), np.float32).astype(FLOAT16),
        "line": rng.random(_COPIED_BYTES // 4, np.float32),
    }
    probe = compile_graph(graph, CompileOptions(target=model.target))
    steps = [step for _ in range(_CALLS) for step in probe.profile(feeds)]
    return (
        max(x.flops * 1e9 / max(x.end - x.start, 1) for x in steps),
        max(x.bytes * 1e9 / max(x.end - x.start, 1) for x in steps if x.name == "copy"),
    )
