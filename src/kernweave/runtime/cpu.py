"""A compiled model of one segment that runs on the CPU."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise, repeat
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame, Outcome
from kernweave.contract.container import Artifact
from kernweave.contract.faults import fault_error, fault_status
from kernweave.contract.formula_json import from_json
from kernweave.contract.symbolic import evaluate
from kernweave.runtime.buffers import Buffer, FeedsWithBuffers, address_of, addressof, from_buffer
from kernweave.runtime.interrupts import Pace
from kernweave.runtime.linking import CallMemory, LinkedCode, traced
from kernweave.runtime.recycling import LARGE_OUTPUT, Recycler
from kernweave.runtime.single_call import SingleCallModel
from kernweave.runtime.sizing import SURELY_SHORT, Sizing
from kernweave.support.errors import InputError

if TYPE_CHECKING:
    from kernweave.runtime.profile import StepRecord

_form_of = attrgetter("shape", "dtype")


def _fitting(buffers: Mapping[str, Buffer], sizing: Sizing) -> dict[str, Buffer]:
    """Returns the buffers that have their outputs' shapes and types."""
    return {
        name: buffer
        for name, shape, dtype, _ in sizing.outputs
        if (buffer := buffers.get(name)) and (buffer[0].shape, buffer[0].dtype) == (shape, dtype)
    }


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
        self._pack = struct.Struct(f"{self._frame_word + given_words}q").pack_into
        self._recyclers = {port.name: Recycler() for port in signature.outputs}
        self._paces: dict[int, Pace] = {}  # by the bit length of a call's work

        # For `kw_sizes`, the record holds a frame, an outcome and then the inputs.
        bounds = [self._frame_words + word for word in signature.output_bounds]
        places = zip(signature.outputs, pairwise(bounds), strict=True)
        self._results = [
            (x.name, slice(a + 1, z), x.dtype, x.dtype.itemsize) for x, (a, z) in places
        ]
        end, input_words = bounds[-1], signature.input_bounds[-1]
        self._inputs_byte, self._ranks = 8 * end, [len(port.shape) for port in signature.inputs]
        self._pack_inputs = struct.Struct(f"3q{8 * (end - 3)}x{input_words}q").pack_into
        self._pack_symbols = struct.Struct(f"{given_words}q{8 * (end - given_words)}x").pack_into
        self._unpack, self._given_words = struct.Struct(f"{end}q").unpack_from, given_words
        self._peak_word, self._work_word = (
            self._frame_words + word for word in (Outcome.PEAK, Outcome.WORK)
        )
        self._names, self._has_placeholders = signature.symbols, bool(signature.placeholders)
        self._words = max(self._frame_word + self._frame_words, end + input_words)
        self._idle = [CallMemory(self._words, self._frame_word, is_first=True)]

    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        words = [0, 0, self._threads]
        for number, array in enumerate(arrays):
            shape, rank = array.shape, self._ranks[number]
            words += (array.ctypes.data if number in self._valued else 0, len(shape))
            words += shape if len(shape) == rank else (0,) * rank
        return self._derive(self._pack_inputs, words, arrays)

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        values = map(symbols.__getitem__, self._names)
        return self._derive(self._pack_symbols, [0, 0, self._threads, *values], None)

    def _derive(
        self, pack: Callable[..., None], given: list[int], arrays: Sequence[np.ndarray] | None
    ) -> Sizing:
        """Has the code check the sizes. Without `arrays`, `given` is a frame that has them.

        This is written out like `_call`. A large model pushes Python itself out of the caches, so
        each further function or built-in that runs here costs microseconds.
        """
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = CallMemory(self._words, self._frame_word, is_first=False)
        pack(slot.record, 0, *given)
        frame = slot.address
        inputs = 0 if arrays is None else frame + self._inputs_byte
        status = self._check_sizes(inputs, frame, frame + 8 * self._frame_words)
        words, outputs = self._unpack(slot.record), []
        self._idle.append(slot)
        if status:
            fault = self._code.faults[fault_status(status)]
            raise fault_error(fault, words, [array.shape for array in arrays or ()])
        for name, axes, dtype, size in self._results:
            for length in (shape := words[axes]):
                size *= length
            outputs.append((name, shape, dtype, size))
        placeholders = self._placeholders(outputs) if self._has_placeholders else {}
        sizes, pace = words[: self._given_words], self._pace(words[self._work_word])
        fields = (self._names, sizes, outputs, placeholders, words[self._peak_word], pace)
        return tuple.__new__(Sizing, fields)

    def _pace(self, work: int) -> Pace | None:
        """Calls of a new magnitude count as short if some with more work have been."""
        if work <= SURELY_SHORT:
            return None
        if (key := work.bit_length()) not in self._paces:
            larger = (pace for other, pace in self._paces.copy().items() if other > key)
            self._paces[key] = Pace(any(pace.is_short for pace in larger))
        return self._paces[key]

    def _execute_into(
        self, addresses: list[int], sizing: Sizing, buffers: Mapping[str, Buffer]
    ) -> dict[str, np.ndarray]:
        return self._execute(addresses, sizing, 0, _fitting(buffers, sizing))

    def repeater(self, feeds: FeedsWithBuffers) -> Callable[[], dict[str, np.ndarray]] | None:
        if self._valued or self._updated:
            return None
        arrays = self.signature.arrays(feeds)
        shapes, given = [x.shape for x in arrays], [feeds[name] for name, _ in self._expected]
        sizing = self._sizings.get(tuple(shapes))
        if sizing is None or not all(map(is_, arrays, given)):  # A copy would go stale.
            return None
        buffers = _fitting(feeds.buffers, sizing)
        watched = [*arrays, *(array for array, _ in buffers.values())]
        forms = list(map(_form_of, watched))

        def repeat_call() -> dict[str, np.ndarray]:
            if list(map(_form_of, watched)) != forms:
                return self.run(feeds)
            # An input that has been resized in place, and then back, may have moved.
            return self._execute(list(map(address_of, arrays)), sizing, 0, buffers)

        return repeat_call

    def _execute(
        self, addresses: list[int], sizing: Sizing, trace: int, buffers: Mapping[str, Buffer] = {}
    ) -> dict[str, np.ndarray]:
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
                elif name in buffers:
                    outputs[name], address = buffers[name]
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
        from kernweave.contract.script import SIZES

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
        from kernweave.runtime.profile import step_records

        return step_records(self._steps, repeat(symbols), times)
