"""What every model for the CPU needs: its linked code, memory for a call, and a traced call."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kernweave.contract.abi import SPAN_WORDS, Frame, Trace
from kernweave.contract.container import Artifact
from kernweave.contract.faults import Cause, Fault
from kernweave.runtime.native import Code, Memory
from kernweave.runtime.recycling import SMALL_ARENA, Kept, with_room_to_grow
from kernweave.runtime.threads import shared_pool
from kernweave.support.errors import ArtifactError

if TYPE_CHECKING:
    from kernweave.runtime.profile import Span

_FIRST_TRACE_CAPACITY = 1 << 14  # spans


class LinkedCode:
    """An artifact's code in this process, with the pool and the weights that it runs on."""

    def __init__(self, artifact: Artifact, exports: Sequence[str]) -> None:
        manifest = artifact.manifest
        try:
            self.pool = shared_pool()
            # The objects of format 1 begin with a pool of their own.
            self._code = Code(artifact.own_objects[manifest.get("pool_objects", 0) :], exports)
        except RuntimeError as error:
            raise ArtifactError(f"{artifact.label}: cannot link its code here: {error}") from None
        self.weights: int = artifact.own_weights.ctypes.data
        self.faults = [Fault(Cause(cause), parts) for cause, parts in manifest.get("faults", ())]

    def function(self, name: str, parameters: int) -> Callable[..., int]:
        """Returns an entry point that takes so many addresses. It releases the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * parameters)(self._code[name])


class CallMemory:
    """The memory that one running call owns: its record, with the frame in it, and its arena."""

    def __init__(self, words: int, frame_word: int, is_first: bool) -> None:
        self.record = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.record)
        self.frame = self.address + 8 * frame_word
        self.check = ctypes.c_int64.from_buffer(self.record, 8 * (frame_word + Frame.CHECK))
        self.arena, self._is_first = Kept(None, 0, expires=False), is_first

    def new_arena(self, size: int) -> Memory:
        self.arena.memory = None  # Free the smaller arena first.
        memory = Memory(with_room_to_grow(size))
        self.arena = Kept(memory, size, expires=size >= SMALL_ARENA or not self._is_first)
        return memory

    def note_use(self, arena: Memory) -> None:
        """Keeps the arena for a while longer, after a call that needed much of it."""
        if self.arena.memory is None:  # It has expired during a long call, but it was not idle.
            self.arena = Kept(arena, 2 * self.arena.least)
        self.arena.is_needed = True


def traced(
    call: Callable[[int], object], capacity: int = _FIRST_TRACE_CAPACITY
) -> dict[int, list[Span]]:
    """Makes a call with the address of a trace, and returns the spans of each step's tasks.

    A call that overflows the trace is made again.
    """
    trace = np.full(Trace.SPANS + capacity * SPAN_WORDS, 0, np.int64)
    trace[Trace.CAPACITY] = capacity
    began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    call(trace.ctypes.data)
    if (count := int(trace[Trace.COUNT])) > capacity:
        return traced(call, count)
    rows = trace[Trace.SPANS :].reshape(-1, SPAN_WORDS)[:count]
    rows[:, -2:] -= began
    spans: dict[int, list[Span]] = defaultdict(list)
    for step, *span in rows.tolist():
        spans[step].append(tuple(span))
    return spans
