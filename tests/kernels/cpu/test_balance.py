"""Checks that planned tasks cover each result once, and share out evenly among many cores."""

import ctypes
import heapq
from types import SimpleNamespace

import numpy as np
import pytest

from kernweave.contract.abi import Call, Job
from kernweave.driver.compiling import compile_graph
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.activations import softmax
from kernweave.runtime.cpu import CpuModel

WORD = ctypes.c_int64
KERNEL = ctypes.CFUNCTYPE(None, WORD, WORD, WORD, WORD)
LAUNCH = ctypes.CFUNCTYPE(None, WORD, ctypes.POINTER(WORD))
WINDOW = Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))


def ones(b, *shape):
    return b.constant(np.ones(shape, np.float32))


def attention(b, x):
    return b.emit("matmul", softmax(b, b.emit("matmul", x, b.swap_last(x)), [2]), x)


CASES = {
    "wide product": ((128, 768), lambda b, x: b.emit("matmul", x, ones(b, 768, 3072))),
    "deep product": ((197, 3072), lambda b, x: b.emit("matmul", x, ones(b, 3072, 768))),
    "tall product": ((3136, 64), lambda b, x: b.emit("matmul", x, ones(b, 64, 256))),
    "convolution": (
        (1, 56, 56, 128),
        lambda b, x: b.emit("conv", x, ones(b, 9 * 128, 128), window=WINDOW, groups=1),
    ),
    "depthwise": (
        (1, 112, 112, 96),
        lambda b, x: b.emit("conv", x, ones(b, 9, 96), window=WINDOW, groups=96),
    ),
    "attention": ((12, 512, 64), attention),
    "softmax": ((1500, 384), lambda b, x: softmax(b, x, [1])),
}


def elements_written_by_each_task(model, feeds):
    """Stands in for the pool: runs the tasks one by one, and sees what each of them stores."""
    counts, size = [], model.run(feeds)["y"].size
    record = model._idle[0].record

    def launch(pool, job):
        output = (ctypes.c_float * size).from_address(record[Call.PORTS + 1])
        result, seen = np.frombuffer(output, np.float32), np.zeros(size, np.int32)
        for task in range(job[Job.TASKS]):
            result[:] = np.nan
            KERNEL(job[Job.KERNEL])(job[Job.FRAME], job[Job.ARGUMENTS], job[Job.SCRATCH], task)
            written = ~np.isnan(result)
            seen += written
            counts.append(int(written.sum()))
        result[:] = seen

    callback = LAUNCH(launch)
    address = ctypes.cast(callback, ctypes.c_void_p).value
    model._code.pool = SimpleNamespace(launch=address, address=0, threads=model.threads)
    assert (model.run(feeds)["y"] == 1).all()
    return counts


@pytest.mark.parametrize("name", CASES)
def test_tasks_cover_the_result_once_and_keep_every_thread_busy(name):
    shape, build = CASES[name]
    b = Builder()
    artifact = compile_graph(b.graph({"y": build(b, b.input("x", FLOAT32, shape))})).artifact
    assert len(artifact.manifest["steps"]) == 1
    feeds = {"x": np.ones(shape, np.float32)}
    for threads, least in {1: 1.0, 2: 0.9, 3: 0.85, 8: 0.8, 64: 0.65}.items():
        counts = elements_written_by_each_task(CpuModel(artifact, threads), feeds)
        loads = [0] * threads
        for count in counts:  # each task goes to whichever worker is free first
            heapq.heapreplace(loads, loads[0] + count)
        assert sum(counts) / (threads * max(loads)) >= least, (threads, len(counts))
