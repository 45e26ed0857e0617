"""A compiled model of one segment that runs on the CPU."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame, Input, Outcome
from kernweave.contract.container import Artifact
from kernweave.contract.faults import fault_error, fault_status
from kernweave.contract.script import SIZES
from kernweave.contract.symbolic import evaluate, from_json
from kernweave.runtime.interrupts import Pace
from kernweave.runtime.linking import CallMemory, LinkedCode, traced
from kernweave.runtime.profile import StepRecord, step_records
from kernweave.runtime.recycling import LARGE_OUTPUT, Recycler
from kernweave.runtime.single_call import SingleCallModel, addressof, from_buffer
from kernweave.runtime.sizing import SURELY_SHORT, Sizing
from kernweave.support.errors import InputError


class CpuModel(SingleCallModel):
    """Links an artifact's code into this process. Each concurrent call gets its own memory."""

    sizing_export = abi.SIZES

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, threads)
        signature = self.signature
        self._code = LinkedCode(artifact, [abi.RUN, self.sizing_export])
        self._run = self._code.function(abi.RUN, 1)
        self._check_sizes = self._code.function(self.sizing_export, 3)
        # One record holds the call and, after it, the frame.
        self._frame_word = Call.PORTS + len(signature.inputs) + len(signature.outputs)
        given_words = Frame.SYMBOLS + len(signature.symbols)
        self._frame_words = artifact.manifest.get("frame_words", given_words)
        self._words = self._frame_word + self._frame_words
        self._pack = struct.Struct(f"{self._frame_word + given_words}q").pack_into
        self._idle = [CallMemory(self._words, self._frame_word, is_first=True)]
        self._recyclers = {port.name: Recycler() for port in signature.outputs}
        self._paces: dict[int, Pace] = {}  # by the bit length of a call's work

        # Another record serves `kw_sizes`, with a frame, an outcome and then the inputs.
        self._shapes, end = [], self._frame_words + Outcome.OUTPUTS
        for port in signature.outputs:
            self._shapes.append(slice(end + 1, end := end + 1 + len(port.shape)))
        self._inputs_word, self._ranks = end, [len(port.shape) for port in signature.inputs]
        self._sizes_record = ctypes.c_int64 * (end + sum(Input.SHAPE + n for n in self._ranks))

    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        words: list[int] = []
        for number, (array, rank) in enumerate(zip(arrays, self._ranks, strict=True)):
            address = array.ctypes.data if number in self._valued else 0
            words += (address, array.ndim, *(array.shape if array.ndim == rank else (0,) * rank))
        record = self._sizes_record()
        record[self._inputs_word :] = words
        return self._derive(record, addressof(record) + 8 * self._inputs_word, arrays)

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        values = map(symbols.__getitem__, self.signature.symbols)
        return self._derive(self._sizes_record(0, 0, 0, *values), 0, ())

    def _derive(self, record: Any, inputs: int, arrays: Sequence[np.ndarray]) -> Sizing:
        """Has the code check the sizes, which are at `inputs` or else in the record's frame."""
        record[Frame.THREADS], frame, outcome = self._threads, addressof(record), self._frame_words
        status = self._check_sizes(inputs, frame, frame + 8 * outcome)
        words, names = record[: self._inputs_word], self.signature.symbols
        if status:
            fault = self._code.faults[fault_status(status)]
            raise fault_error(fault, words, [array.shape for array in arrays])
        given = tuple(words[: Frame.SYMBOLS + len(names)])
        symbols = dict(zip(names, given[Frame.SYMBOLS :], strict=True))
        outputs = self._described_outputs([tuple(words[axes]) for axes in self._shapes])
        work, pace = words[outcome + Outcome.WORK], None
        if work > SURELY_SHORT:
            pace = self._paces.get(key := work.bit_length()) or self._paces.setdefault(key, Pace())
        return Sizing(symbols, given, *outputs, words[outcome + Outcome.PEAK], pace)

    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, np.ndarray]:
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = CallMemory(self._words, self._frame_word, is_first=False)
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

        pool = self._code.pool
        if pool.threads < self._threads:
            pool.grow(self._threads)
        head = (pool.launch, pool.address, self._code.weights, workspace.address, trace, slot.frame)
        self._pack(slot.record, 0, *head, *addresses, *frame)
        if pace is None:
            status = self._run(slot.address)
        else:
            status = pace.run(partial(self._run, slot.address), slot.check, not trace)
        if needed >= slot.arena.least:
            slot.note_use(workspace)
        if status:
            words = slot.record[self._frame_word :]
            self._idle.append(slot)
            raise self._error(status, words, sizing)
        self._idle.append(slot)
        return outputs

    def _error(self, status: int, frame: list[int], sizing: Sizing) -> InputError:
        return fault_error(self._code.faults[fault_status(status)], frame, ())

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
        symbols = self._new_sizing(self.signature.arrays(feeds)).symbols
        spans = traced(partial(self._call, feeds))
        times = [(len(spans[step]), spans[step]) for step in range(len(self._steps))]
        return step_records(self._steps, repeat(symbols), times)
