"""A compiled CPU model with control flow, or with sizes that come from its data.

Its code checks the sizes, finds its own memory and says where it left each output. This module
lends it a workspace and buffers for large outputs, each as large as the previous call needed.
"""

from __future__ import annotations

import ctypes
import math
import random
import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from kernweave.contract import abi
from kernweave.contract.abi import Frame, Log, Offer, Outcome, RoutineCall
from kernweave.contract.container import Artifact
from kernweave.contract.faults import Cause, fault_error, fault_status
from kernweave.contract.layouts import arranged, flattened
from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.buffers import ALL_MEMORY, Buffer, FeedsWithBuffers, addressof, from_buffer
from kernweave.runtime.interrupts import Pace
from kernweave.runtime.linking import CallMemory, LinkedCode, traced
from kernweave.runtime.native import Memory
from kernweave.runtime.profile import Span, StepRecord, step_records
from kernweave.runtime.recycling import LARGE_OUTPUT, Recycler
from kernweave.runtime.sizing import SURELY_SHORT
from kernweave.support.errors import InputError, memory_to

_FIRST_LOG_CAPACITY = 1 << 12
_NO_BUFFERS: Mapping[str, Buffer] = {}
_seeds: random.Random = random.SystemRandom()


def seed_calls(seed: int) -> None:
    """Makes later calls draw the same numbers in every process, where a model has no seed."""
    global _seeds
    _seeds = random.Random(seed)


class RoutineModel(ArtifactModel):
    """`_call` runs at every call, and is written out for speed, as in `SingleCallModel`."""

    # A size from data is checked once it is known. Until then, the shapes that assume it to match
    # may cause a failure of any kind.
    refusal = InputError

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        super().__init__(artifact, threads)
        signature, manifest = self.signature, artifact.manifest
        self._code = LinkedCode(artifact, [abi.RUN, abi.FINISH])
        self._run, self._finish = (self._code.function(x, 1) for x in (abi.RUN, abi.FINISH))
        libc = ctypes.CDLL(None)
        self._allocator = [
            ctypes.cast(x, ctypes.c_void_p).value for x in (libc.aligned_alloc, libc.free)
        ]
        self._layouts = manifest["input_layout"], manifest["layout"]
        self._is_random: bool = manifest["is_random"]
        self._expected = [(port.name, port.dtype) for port in signature.inputs]

        # One record holds the call with its offers and inputs, then the frame and the outcome.
        self._input_words = signature.input_bounds[-1]
        self._no_offers = (0,) * (len(Offer) * len(signature.outputs))
        self._frame_word = RoutineCall.OFFERS + len(self._no_offers) + self._input_words
        self._outcome_word = self._frame_word + manifest["frame_words"]
        places = zip(signature.outputs, pairwise(signature.output_bounds), strict=True)
        # Each output, with where its address and its shape lie in the outcome.
        self._results = [(x.name, x.dtype, at, slice(at + 1, end)) for x, (at, end) in places]
        self._words = self._outcome_word + signature.output_bounds[-1]
        self._pack = struct.Struct(f"{self._frame_word + Frame.SYMBOLS}q").pack_into
        self._unpack = struct.Struct(f"{signature.output_bounds[-1]}q").unpack_from

        self._idle = [CallMemory(self._words, self._frame_word, is_first=True)]
        self._recyclers = {port.name: Recycler() for port in signature.outputs}
        # What the latest call needed: its workspace, its large outputs' bytes, and its work.
        self._peak, self._large, self._work = abi.LEAST_WORKSPACE, dict[str, int](), 0
        self._pace = Pace()

    def _checked_inputs(self, feeds: Mapping[str, Any]) -> tuple[list[np.ndarray], list[int]]:
        """Returns dense arrays and their records. The code itself refuses a wrong rank."""
        arrays, words = self.signature.arrays(feeds), list[int]()
        for port, array in zip(self.signature.inputs, arrays, strict=True):
            shape = array.shape if array.ndim == len(port.shape) else (0,) * len(port.shape)
            words += (array.ctypes.data, array.ndim, *shape)
        return arrays, words

    def _offers(
        self, given: Mapping[str, Buffer]
    ) -> tuple[dict[str, tuple[Memory, Any]], list[int]]:
        """Returns buffers for the outputs that were large, and the words that offer them.

        Where the caller has `given` an array for an output, that is offered instead.
        """
        buffers, words = {}, list[int]()
        for name, *_ in self._results:
            if name in given:
                words += (given[name][1], given[name][0].nbytes)
                continue
            with suppress(KeyError, MemoryError, OSError):
                buffers[name] = self._recyclers[name].reserve(self._large[name])
            words += (
                (buffers[name][0].address, buffers[name][0].size) if name in buffers else (0, 0)
            )
        return buffers, words

    def _call(self, feeds: Mapping[str, Any], trace: int = 0, log: int = 0) -> dict[str, Any]:
        given = feeds.buffers if type(feeds) is FeedsWithBuffers else _NO_BUFFERS
        if self._layouts[0]:
            feeds = flattened(feeds, self._layouts[0])
        inputs: list[int]
        arrays, inputs = [], []
        try:
            for name, dtype in self._expected:
                array = feeds[name]
                if type(array) is not np.ndarray or array.dtype != dtype:
                    raise TypeError
                address = addressof(from_buffer(array))
                if address % dtype.itemsize:
                    raise TypeError
                arrays.append(array)
                inputs += (address, array.ndim, *array.shape)
            are_plain = len(feeds) == len(arrays) and len(inputs) == self._input_words
        except (LookupError, TypeError, ValueError):
            are_plain = False
        if not are_plain:
            arrays, inputs = self._checked_inputs(feeds)

        try:
            memory = self._idle.pop()
        except IndexError:
            memory = CallMemory(self._words, self._frame_word, is_first=False)
        workspace = memory.arena.memory
        if workspace is None or workspace.size < self._peak:
            del workspace
            workspace = self._larger_workspace(memory)
        buffers, offers = self._offers(given) if self._large or given else ({}, self._no_offers)
        pool, record = self._code.pool, memory.record
        if pool.threads < self._threads:
            pool.grow(self._threads)
        is_short = self._work <= SURELY_SHORT and not trace
        self._pack(
            record,
            0,
            *(pool.launch, pool.address, self._code.weights, workspace.address, trace),
            *(memory.frame, workspace.size, *self._allocator),
            SURELY_SHORT if is_short else abi.NO_BUDGET,
            _seeds.getrandbits(63) if self._is_random else 0,
            *(log, memory.address + 8 * self._outcome_word),
            *offers,
            *inputs,
            *(0, 0, self._threads),
        )
        try:
            status = self._run(memory.address) if is_short else abi.OVER_BUDGET
            if status == abi.OVER_BUDGET:
                record[RoutineCall.BUDGET] = abi.NO_BUDGET
                status = self._pace.run(partial(self._run_afresh, memory), memory.check, not trace)
            if status:
                raise self._error(status, memory, arrays)
            outcome, outputs = self._unpack(record, 8 * self._outcome_word), {}
            _, peak, self._work = outcome[: Outcome.OUTPUTS]
            if peak >= LARGE_OUTPUT or buffers or given:
                outputs = self._large_outputs(outcome, buffers, given)
            else:
                for name, dtype, address, shape in self._results:
                    view = np.ndarray(outcome[shape], dtype, ALL_MEMORY, outcome[address] - 1)
                    outputs[name] = view.copy()
        finally:
            if record[self._outcome_word + Outcome.BLOCKS]:
                self._finish(memory.address)
            self._idle.append(memory)
        self._peak = peak
        if peak >= memory.arena.least:
            memory.note_use(workspace)
        return arranged(outputs, self._layouts[1]) if self._layouts[1] else outputs

    def _larger_workspace(self, memory: CallMemory) -> Memory:
        """A call can do with less than it wants, since it then asks the allocator."""
        try:
            return memory.new_arena(max(self._peak, abi.LEAST_WORKSPACE))
        except (MemoryError, OSError):
            return memory.new_arena(abi.LEAST_WORKSPACE)

    def _run_afresh(self, memory: CallMemory) -> int:
        """Runs a call that may have been stopped half way before."""
        self._finish(memory.address)
        return int(self._run(memory.address))

    def _error(self, status: int, memory: CallMemory, arrays: list[np.ndarray]) -> Exception:
        fault = self._code.faults[fault_status(status)]
        if fault.cause == Cause.MEMORY:  # The next call may need the room that this memory takes.
            self._peak, self._large, memory.arena.memory = abi.LEAST_WORKSPACE, {}, None
        return fault_error(fault, memory.record[self._frame_word :], [x.shape for x in arrays])

    def _large_outputs(
        self,
        outcome: tuple[int, ...],
        buffers: Mapping[str, tuple[Memory, Any]],
        given: Mapping[str, Buffer],
    ) -> dict[str, np.ndarray]:
        """Returns the outputs. One that was written into its buffer is not copied."""
        outputs, large = {}, {}
        for name, dtype, place, axes in self._results:
            address, shape, recycler = outcome[place], outcome[axes], self._recyclers[name]
            size, buffer = math.prod(shape) * dtype.itemsize, buffers.get(name)
            if size >= LARGE_OUTPUT:
                large[name] = size
            array, start = given.get(name, (None, 0))
            if array is not None and (start, array.shape, array.dtype) == (address, shape, dtype):
                outputs[name] = array
            elif buffer and size <= buffer[0].size <= 2 * size:
                outputs[name], start = recycler.lend(buffer, shape, dtype), buffer[0].address
            else:
                with memory_to(f"copy output {name!r}"):
                    if name in large:
                        outputs[name], start = recycler.take(shape, dtype, size)
                    else:
                        outputs[name] = np.empty(shape, dtype)
                        start = outputs[name].ctypes.data
            if start != address:
                ctypes.memmove(start, address, size)
        self._large = large
        return outputs

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        """Returns a record for each time that a step ran, so a loop's steps come at every turn."""
        manifest, capacity = self._artifact.manifest, _FIRST_LOG_CAPACITY
        symbols = manifest["symbols"]
        while True:
            log = np.zeros(Log.ENTRIES + capacity * (1 + len(symbols)), np.int64)

            def call(trace: int, log: np.ndarray = log, capacity: int = capacity) -> None:
                log[: Log.ENTRIES], log[Log.CAPACITY] = 0, capacity
                self._call(feeds, trace, log.ctypes.data)

            spans: dict[int, list[Span]] = traced(call)
            if (count := int(log[Log.COUNT])) <= capacity:
                break
            capacity = 2 * count
        steps, sizes = [], []
        for segment, *values in log[Log.ENTRIES :].reshape(capacity, -1)[:count].tolist():
            start, end = manifest["segment_starts"][segment : segment + 2]
            for number in range(start, end):
                steps.append(manifest["steps"][number] | {"number": number, "segment": segment})
            sizes += [dict(zip(symbols, values, strict=True))] * (end - start)
        return step_records(steps, sizes, [(len(spans[n]), spans[n]) for n in range(len(steps))])
