"""A compiled model that runs on the CPU."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract import abi
from kernweave.contract.abi import SPAN_WORDS, Call, Frame, Trace
from kernweave.contract.container import Artifact
from kernweave.contract.script import SIZES
from kernweave.contract.symbolic import evaluate, from_json
from kernweave.runtime.native import Code, Memory
from kernweave.runtime.profile import Span, StepRecord, step_records
from kernweave.runtime.recycling import LARGE_OUTPUT, SMALL_ARENA, Kept, Recycler
from kernweave.runtime.single_call import SingleCallModel, addressof, from_buffer
from kernweave.runtime.sizing import Sizing
from kernweave.runtime.threads import shared_pool
from kernweave.support.errors import ArtifactError, InputError

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_FIRST_TRACE_CAPACITY = 1 << 14  # spans


class _Slot:
    """The memory that one running call owns: its `abi.Call` record, its frame and its arena."""

    def __init__(self, words: int, frame_word: int, is_first: bool) -> None:
        self.record = (ctypes.c_int64 * words)()
        self.address = addressof(self.record)
        self.frame = self.address + 8 * frame_word
        self.check = ctypes.c_int64.from_buffer(self.record, 8 * (frame_word + Frame.CHECK))
        self.arena, self._is_first = Kept(None, 0, expires=False), is_first

    def new_arena(self, size: int) -> Memory:
        self.arena.memory = None  # Free the smaller arena first.
        memory = Memory(size)
        self.arena = Kept(memory, size, expires=size >= SMALL_ARENA or not self._is_first)
        return memory


class CpuModel(SingleCallModel):
    """Links an artifact's code into this process. Each concurrent call gets a `_Slot`."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, threads)
        signature = self.signature
        objects, pool_count = artifact.own_objects, artifact.manifest.get("pool_objects", 0)
        try:
            self._pool = shared_pool()
            self._code = Code(objects[pool_count:], [abi.RUN, abi.WORKSPACE])
        except RuntimeError as error:
            raise ArtifactError(f"{artifact.label}: cannot link its code here: {error}") from None
        self._run, self._measure = _ENTRY(self._code[abi.RUN]), _ENTRY(self._code[abi.WORKSPACE])
        self._weights = artifact.own_weights.ctypes.data
        # One record holds the call and, after it, the frame.
        self._frame_word = Call.PORTS + len(signature.inputs) + len(signature.outputs)
        self._words = self._frame_word + Frame.THREADS + 1 + len(signature.symbols)
        self._pack = struct.Struct(f"{self._words}q").pack_into
        self._idle = [_Slot(self._words, self._frame_word, is_first=True)]
        self._recyclers = {port.name: Recycler() for port in signature.outputs}

    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        return int(self._measure(struct.pack(f"{len(frame)}q", *frame)))

    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, np.ndarray]:
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = _Slot(self._words, self._frame_word, is_first=False)
        _, frame, ports, placeholders, needed, pace = sizing
        outputs, workspace, name = {}, slot.arena.memory, None
        try:
            if workspace is None or workspace.size < needed:
                del workspace
                workspace = slot.new_arena(needed)
            for name, shape, dtype, size in ports:
                if name in placeholders:
                    outputs[name], address = placeholders[name], 0
                elif size >= LARGE_OUTPUT:
                    outputs[name], address = self._recyclers[name].take(shape, dtype, size)
                else:
                    outputs[name] = array = np.empty(shape, dtype)
                    has_buffer = size and dtype.isbuiltin == 1  # The quick way needs one.
                    address = addressof(from_buffer(array)) if has_buffer else array.ctypes.data
                addresses.append(address)
        except (MemoryError, OSError, OverflowError, ValueError):
            slot.arena.memory = None
            self._idle.append(slot)
            raise self._memory_error(name, sizing) from None

        pool = self._pool
        if pool.threads < self._threads:
            pool.grow(self._threads)
        head = (pool.launch, pool.address, self._weights, workspace.address, trace, slot.frame)
        self._pack(slot.record, 0, *head, *addresses, *frame)
        if pace is None:
            failed_step = self._run(slot.address)
        else:
            failed_step = pace.run(partial(self._run, slot.address), slot.check, not trace)
            # The arena of a call that took seconds has expired meanwhile, but it was not idle.
            if slot.arena.memory is None and needed >= slot.arena.least:
                slot.arena = Kept(workspace, needed)
        if needed >= slot.arena.least:
            slot.arena.is_needed = True
        if failed_step:
            check, index = slot.check.value, slot.record[self._frame_word + Frame.INDEX]
            self._idle.append(slot)
            raise self._index_error(failed_step - 1, check, index, sizing)
        self._idle.append(slot)
        return outputs

    def _memory_error(self, output: str | None, sizing: Sizing) -> InputError:
        """Says what did not fit in memory: the named output, or else the arena."""
        size = {name: size for name, *_, size in sizing.outputs}.get(output or "")
        if size is None:
            what = f"the intermediate tensors take {sizing.workspace_bytes:,} bytes"
        elif any(name == SIZES for name, _ in self._expected):  # A segment's outputs are numbered.
            what = f"a result takes {size:,} bytes"
        else:
            what = f"output {output!r} takes {size:,} bytes"
        largest = max(
            (step for step in self._steps if step["sources"]),
            key=lambda step: evaluate(from_json(step["bytes"]), sizing.symbols.__getitem__),
            default=None,
        )
        where = f"; the largest step ends at {largest['sources'][-1]}" if largest else ""
        return InputError(f"not enough memory for the sizes {sizing.symbols}: {what}{where}")

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        symbols = self.signature.bind(self.signature.arrays(feeds))
        spans: list[list[Span]] = [[] for _ in self._steps]
        for step, *span in self._traced_call(feeds, _FIRST_TRACE_CAPACITY).tolist():
            spans[step].append(tuple(span))
        return step_records(self._steps, symbols, [(len(of_step), of_step) for of_step in spans])

    def _traced_call(self, feeds: Mapping[str, Any], capacity: int) -> np.ndarray:
        """Returns a row for each task that ran. A call that overflows the trace is made again."""
        trace = np.full(Trace.SPANS + capacity * SPAN_WORDS, 0, np.int64)
        trace[Trace.CAPACITY] = capacity
        began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._call(feeds, trace.ctypes.data)
        count = int(trace[Trace.COUNT])
        if count > capacity:
            return self._traced_call(feeds, count)
        spans = trace[Trace.SPANS :].reshape(-1, SPAN_WORDS)[:count]
        spans[:, -2:] -= began
        return spans
