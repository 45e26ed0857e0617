"""A compiled model that runs on the GPU."""

from __future__ import annotations

import ctypes
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.signature import Signature
from kernweave.contract.symbolic import evaluate
from kernweave.runtime.cuda import inputs
from kernweave.runtime.cuda.array import DeviceArray
from kernweave.runtime.cuda.dlpack import Borrowed
from kernweave.runtime.cuda.driver import DriverError, device
from kernweave.runtime.cuda.graph import Graph
from kernweave.runtime.cuda.memory import Buffer, Pool, Stream
from kernweave.runtime.cuda.program import ARENA, STATUS_BYTES, Launch, Program
from kernweave.runtime.profile import StepRecord, StepTimes, step_records
from kernweave.runtime.single_call import FormulaSizing
from kernweave.runtime.sizing import Sizing
from kernweave.support.errors import InputError

REMEMBERED_GRAPHS = 32
# Where an input is: on the host, on the GPU but in need of a copy, or where kernels can use it.
_HOST, _COPIED, _IN_PLACE = range(3)


class _Plan(NamedTuple):
    """What a call on the GPU needs at one set of sizes."""

    launches: list[Launch]
    input_bytes: list[int]
    graphs: dict[bool, Graph]  # by whether they are timed


class CudaModel(FormulaSizing):
    """Runs a model as a CUDA graph. Calls share one stream and one arena, so they take turns.

    Each call waits until the GPU is done. That is what makes DLPack safe in both directions: the
    protocol cannot tell a producer that its tensor is still being read, or that an update of it is
    still on its way.
    """

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, threads)
        self._device, ports = device(), self.signature.inputs + self.signature.outputs
        with self._device:
            self._stream = Stream(self._device)
            self._program = Program(self._stream, artifact, ports, artifact.own_weights)
        self._lock = threading.RLock()
        self._plans: OrderedDict[tuple[int, ...], _Plan] = OrderedDict()
        self._staging: dict[int, Buffer] = {}  # by the port's number, or ARENA
        self._pools = {port.name: Pool(self._device) for port in self.signature.outputs}
        self._host_parts: dict[tuple[str, ...], Signature] = {}
        self._status, self._status_is_clear = (ctypes.c_int64 * 2)(), True
        self._timed: tuple[dict[str, int], list[tuple[int, int, int]]] = {}, []

    def _runs_on(self) -> str:
        return self._device.name

    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        return self._program.arena_bytes(symbols)

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        """The GPU counts as one worker, and a step's blocks count as its tasks."""
        self._device.check_process()
        with self._lock:
            self._call(feeds, trace=1)
            symbols, timings = self._timed
        times: list[StepTimes] = [(0, []) for _ in self._steps]
        clock = 0
        for step, blocks, nanoseconds in timings:
            times[step] = blocks, [(0, 0, clock, clock + nanoseconds)]
            clock += nanoseconds
        return step_records(self._steps, repeat(symbols), times)

    def _call(self, feeds: Mapping[str, Any], trace: int = 0) -> dict[str, Any]:
        self._device.check_process()
        items = feeds.items() if isinstance(feeds, Mapping) else ()
        on_gpu = {name for name, value in items if inputs.is_on_gpu(name, value)}
        if not on_gpu:
            return super()._call(feeds, trace)
        signature = self.signature
        signature.check_names(feeds)
        tensors = {
            port.name: inputs.borrow(
                port, feeds[port.name], port.name in signature.updated, self._stream
            )
            for port in signature.inputs
            if port.name in on_gpu
        }
        arrays = self._host_arrays(feeds, tensors) if len(tensors) < len(feeds) else {}
        copied = inputs.needing_copies(signature, tensors)
        sources, shapes = [], []
        for name, _ in self._expected:
            if tensor := tensors.get(name):
                sources.append((tensor.address, _COPIED if name in copied else _IN_PLACE))
                shapes.append(tensor.shape)
            else:
                sources.append((arrays[name].ctypes.data, _HOST))
                shapes.append(arrays[name].shape)
        if (sizing := self._sizings.get(tuple(shapes))) is None:
            stand_ins = self._stand_ins(tensors, arrays)
            sizing = self._remembered_sizing(signature.sizes_key(stand_ins), stand_ins)
        outputs = self._replay(sources, sizing, bool(trace), to_host=False)
        for name in signature.updated:
            if name in arrays and arrays[name] is not feeds[name]:  # a dense copy was updated
                np.asarray(feeds[name])[...] = arrays[name]
        return outputs

    def _host_arrays(
        self, feeds: Mapping[str, Any], tensors: Mapping[str, Borrowed]
    ) -> dict[str, np.ndarray]:
        """Returns the inputs that are not among the GPU's `tensors`, checked as on the CPU."""
        names = tuple(name for name, _ in self._expected if name not in tensors)
        if names not in self._host_parts:
            whole = self.signature
            self._host_parts[names] = replace(
                whole,
                inputs=tuple(port for port in whole.inputs if port.name in names),
                updated=tuple(name for name in whole.updated if name in names),
            )
        arrays = self._host_parts[names].arrays({name: feeds[name] for name in names})
        return dict(zip(names, arrays, strict=True))

    def _stand_ins(
        self, tensors: Mapping[str, Borrowed], arrays: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Returns host arrays of the inputs' shapes. Only those used as sizes have real values."""
        valued, found = {symbol.input for symbol in self.signature.value_symbols}, []
        for name, dtype in self._expected:
            if name in arrays:
                found.append(arrays[name])
            elif name in valued:
                found.append(self._stream.fetch(tensors[name].address, tensors[name].shape, dtype))
            else:
                found.append(np.broadcast_to(False, tensors[name].shape))
        return found

    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, Any]:
        return self._replay([(x, _HOST) for x in addresses], sizing, bool(trace), to_host=True)

    def _replay(
        self, sources: list[tuple[int, int]], sizing: Sizing, timed: bool, to_host: bool
    ) -> dict[str, Any]:
        """Makes one call. `sources` has each input's address, and where that address lies."""
        stream, program = self._stream, self._program
        with self._device, self._lock:
            plan = self._plan(sizing)
            try:
                addresses, outputs = self._place(sources, plan, sizing, to_host)
            except (DriverError, MemoryError, ValueError) as error:
                if isinstance(error, DriverError) and not error.is_out_of_memory:
                    raise
                message = f"not enough memory for the sizes {sizing.symbols}: {error}"
                raise InputError(message) from None
            try:
                if timed not in plan.graphs:
                    plan.graphs[timed] = Graph(stream, program, plan.launches, addresses, timed)
                self._send(sources, addresses, plan)
                plan.graphs[timed].launch(addresses)
                self._bring_back(sources, addresses, plan, sizing, outputs)
                stream.wait()
            except BaseException:
                stream.abandon()
                raise
            failure, index = self._status
            self._status_is_clear = not failure
            if failure:
                raise self._index_error(failure >> 32, failure & 0xFFFFFFFF, index, sizing)
            if timed:
                self._timed = sizing.symbols, plan.graphs[timed].timings()
        return outputs

    def _plan(self, sizing: Sizing) -> _Plan:
        if plan := self._plans.get(sizing.frame):
            self._plans.move_to_end(sizing.frame)
            return plan
        size_of = sizing.symbols.__getitem__
        input_bytes = [
            math.prod(evaluate(size, size_of) for size in port.shape) * port.dtype.itemsize
            for port in self.signature.inputs
        ]
        plan = _Plan(self._program.launches(sizing.symbols), input_bytes, {})
        if len(self._plans) >= REMEMBERED_GRAPHS:
            self._plans.popitem(last=False)
        self._plans[sizing.frame] = plan
        return plan

    def _staged(self, key: int, size: int) -> int:
        """Returns the address of a buffer that only grows, so that graphs seldom need updating."""
        if key not in self._staging or self._staging[key].size < size:
            self._staging.pop(key, None)  # free the smaller one first
            self._staging[key] = Buffer(self._device, size)
        return self._staging[key].address

    def _place(
        self, sources: list[tuple[int, int]], plan: _Plan, sizing: Sizing, to_host: bool
    ) -> tuple[list[int], dict[str, Any]]:
        """Returns the device addresses of the ports and the arena, and the unfilled outputs."""
        addresses = [
            address if where == _IN_PLACE else self._staged(port, plan.input_bytes[port])
            for port, (address, where) in enumerate(sources)
        ]
        outputs: dict[str, Any] = {}
        exported = []
        for name, shape, dtype, size in sizing.outputs:
            written = name not in sizing.placeholders
            if to_host:
                addresses.append(self._staged(len(addresses), size) if written else 0)
                outputs[name] = np.empty(shape, dtype) if written else sizing.placeholders[name]
            else:
                lease = self._pools[name].take(size if written else dtype.itemsize)
                addresses.append(lease.buffer.address if written else 0)
                outputs[name] = DeviceArray(lease, shape, dtype, self._stream, dense=written)
                if lease.buffer.exported:
                    exported.append(lease.buffer)
        addresses.append(self._staged(ARENA, sizing.workspace_bytes))
        if exported:
            self._device.wait_for_all()
            for buffer in exported:
                buffer.mark_exported(False)
        return addresses, outputs

    def _send(self, sources: list[tuple[int, int]], addresses: list[int], plan: _Plan) -> None:
        """Queues the copies of the inputs that kernels cannot use where they lie."""
        stream = self._stream
        for port, (source, where) in enumerate(sources):
            if where != _IN_PLACE:
                move = stream.upload if where == _HOST else stream.copy
                move(addresses[port], source, plan.input_bytes[port])
        if self._program.has_checks:
            if not self._status_is_clear:
                stream.clear(self._program.status)
            self._status_is_clear = False  # until it has been read

    def _bring_back(
        self,
        sources: list[tuple[int, int]],
        addresses: list[int],
        plan: _Plan,
        sizing: Sizing,
        outputs: dict[str, Any],
    ) -> None:
        """Queues the copies of the updated inputs, the host's outputs and the checks' status."""
        stream = self._stream
        for port in self._updated:  # After a failed check, these are unchanged.
            source, where = sources[port]
            if where != _IN_PLACE:
                move = stream.download if where == _HOST else stream.copy
                move(source, addresses[port], plan.input_bytes[port])
        for port, (name, output) in enumerate(outputs.items(), len(sources)):
            if type(output) is DeviceArray:
                if name in sizing.placeholders:
                    stream.clear(output._lease.buffer)
            elif name not in sizing.placeholders:
                stream.download(output.ctypes.data, addresses[port], output.nbytes)
        if self._program.has_checks:
            status = self._program.status.address
            stream.download(ctypes.addressof(self._status), status, STATUS_BYTES)
