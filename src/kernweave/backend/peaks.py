"""Measures this machine's peak arithmetic rate and memory bandwidth with generated code."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np

from kernweave.backend.codegen import compile_functions
from kernweave.loopir.function import F32, I64, POINTER, Function, Value
from kernweave.loopir.math import fma
from kernweave.machine.target import resolve_target
from kernweave.runtime.native import Code

_CHAINS = 12  # independent sums, which hide the latency of an FMA
# Processors differ in which way of reading is fastest. A way is the number of parts of a buffer
# that are read side by side, and how many floats ahead each is prefetched, if at all.
_WAYS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 512)]
_LINE = 16  # floats in a cache line
_ROUNDS, _READ_ROUNDS = 12, 3
_STEPS = 4_000_000
_FLOATS = 1 << 26  # in all; well beyond any cache


def _multiply_loop(lanes: int) -> Function:
    f = Function("kw_multiply", [POINTER, I64])
    (data, steps), vector = f.parameters, F32.of(lanes)
    sums = [f.variable(f.load(data.at(i * lanes), vector)) for i in range(_CHAINS)]
    factor = f.load(data.at(_CHAINS * lanes), vector)
    with f.loop(0, steps):
        for total in sums:
            total.set(fma(total.get(), factor, factor))
    f.store(data, reduce(Value.__add__, [total.get() for total in sums]))
    return f


def _read_loop(lanes: int, streams: int, ahead: int) -> Function:
    f = Function(f"kw_read_{streams}_{ahead}", [POINTER, I64])
    (data, count), vector = f.parameters, F32.of(lanes)
    sums, length = [f.variable(0.0, vector) for _ in range(streams)], count / streams
    with f.loop(0, length - _LINE - ahead, _LINE) as offset:
        for stream, total in enumerate(sums):
            line = data.at(length * stream + offset)
            if ahead:
                f.prefetch(line.at(ahead), 1)
            parts = [f.load(line.at(n), vector) for n in range(0, _LINE, lanes)]
            total.set(total.get() + reduce(Value.__add__, parts))
    f.store(data, reduce(Value.__add__, [total.get() for total in sums]))
    return f


class Peaks:
    """The loops and buffers for some threads, kept so that a peak can be measured many times."""

    def __init__(self, threads: int) -> None:
        target = resolve_target("cpu")
        functions = [_multiply_loop(target.lanes), *(_read_loop(target.lanes, *x) for x in _WAYS)]
        self._code = Code(compile_functions(functions, target), [f.name for f in functions])
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._multiply, *self._reads = (signature(self._code[f.name]) for f in functions)
        self._lanes, self._threads, self._share = target.lanes, threads, _FLOATS // threads
        self._buffers = [np.full(self._share, 0.5, np.float32) for _ in range(threads)]

    def _seconds(
        self, function: Callable[[int, int], None], count: int, rounds: int
    ) -> list[float]:
        times = []
        with ThreadPoolExecutor(self._threads) as executor:
            for _ in range(rounds):
                start = time.perf_counter()
                list(executor.map(lambda x: function(x.ctypes.data, count), self._buffers))
                times.append(time.perf_counter() - start)
        return times

    def flops(self) -> float:
        work = 2 * _CHAINS * self._lanes * _STEPS * self._threads
        return work / min(self._seconds(self._multiply, _STEPS, _ROUNDS))

    def bandwidths(self) -> np.ndarray:
        """Returns bytes a second, with a row for each way of reading and a column for each run."""
        seconds = [self._seconds(read, self._share, _READ_ROUNDS) for read in self._reads]
        return np.asarray(4 * self._share * self._threads / np.array(seconds))


def measure_peaks(threads: int) -> tuple[float, float]:
    """Returns FLOP/s and bytes read per second, each the best of several short runs."""
    peaks = Peaks(threads)
    return peaks.flops(), float(peaks.bandwidths().max())
