"""A program at one set of sizes, as a CUDA graph."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from kernweave.runtime.cuda.memory import Buffer, Stream
from kernweave.runtime.cuda.program import Launch


class _Node:
    """One kernel's parameters, in the form that the driver copies them from."""

    def __init__(self, stream: Stream, launch: Launch) -> None:
        self.launch, self._stream, count = launch, stream, len(launch.words)
        self._words = (ctypes.c_int64 * count)(*launch.words)
        first = ctypes.addressof(self._words)
        pointers = list(range(first, first + 8 * count, 8))
        self._table: Buffer | None = None
        if (start := launch.table_start) is not None:
            self._table = Buffer(stream.device, 8 * (count - start))
            self._table_source = pointers[start]
            self._table_address = ctypes.c_int64(self._table.address)
            pointers[start:] = [ctypes.addressof(self._table_address)]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.parameters = parameters = stream.device.api.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = launch.function
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.block
        parameters.sharedMemBytes = launch.shared_bytes
        parameters.kernelParams = ctypes.addressof(self._pointers)
        self.handle: Any = None

    def point_at(self, addresses: Sequence[int]) -> None:
        """Sets the parameters that depend on where a call's ports and arena lie."""
        offsets = self.launch.words
        for word, base in self.launch.relative:
            self._words[word] = addresses[base] + offsets[word]
        if self._table:
            self._stream.upload(self._table.address, self._table_source, self._table.size)


class Graph:
    """A chain of kernels. The device must be current, and `program` owns their code.

    A timed graph has an event on each side of every kernel. The GPU goes from one to the next by
    itself, so the times include none of the host's cost of launching.
    """

    def __init__(
        self,
        stream: Stream,
        program: object,
        launches: list[Launch],
        addresses: list[int],
        timed: bool,
    ) -> None:
        self._stream, self._device = stream, stream.device
        self._nodes = [_Node(stream, launch) for launch in launches]
        self._users: dict[int, set[_Node]] = defaultdict(set)
        for node in self._nodes:
            node.point_at(addresses)
            for _, base in node.launch.relative:
                self._users[base % len(addresses)].add(node)
        self._addresses: Sequence[int | None] = addresses
        self._events: list[Any] = []
        self._executable = self._instantiate(program, timed) if launches else None

    def _instantiate(self, program: object, timed: bool) -> Any:
        device = self._device
        # Nodes are updated through their handles, so the graph must last as long as its instance.
        graph = device.own(self, "cuGraphDestroy", device.call("cuGraphCreate", 0), program)
        last: list[Any] = []

        def append(function: str, content: Any) -> Any:
            last[:] = [device.call(function, graph, last, len(last), content)]
            return last[0]

        def mark_time() -> None:
            if timed:
                event = device.own(self, "cuEventDestroy", device.call("cuEventCreate", 0))
                self._events.append(event)
                append("cuGraphAddEventRecordNode", event)

        mark_time()
        for node in self._nodes:
            node.handle = append("cuGraphAddKernelNode", node.parameters)
            mark_time()
        executable = device.call("cuGraphInstantiate", graph, 0)
        device.own(self, "cuGraphExecDestroy", executable, program)
        if timed:  # Otherwise the first launch would upload the graph, and be timed with that.
            device.call("cuGraphUpload", executable, self._stream.handle)
        return executable

    def launch(self, addresses: list[int]) -> None:
        """Queues the kernels, given the address of each port and then the arena's."""
        if addresses != self._addresses:
            self._move(addresses)
        if self._executable is not None:
            self._device.call("cuGraphLaunch", self._executable, self._stream.handle)

    def _move(self, addresses: list[int]) -> None:
        """Updates the nodes that use an address which has changed since the last launch."""
        stale: set[_Node] = set()
        for base, users in self._users.items():
            if addresses[base] != self._addresses[base]:
                stale |= users
        self._addresses = [None] * len(addresses)  # in case this stops halfway
        for node in stale:
            node.point_at(addresses)
            self._device.call(
                "cuGraphExecKernelNodeSetParams", self._executable, node.handle, node.parameters
            )
        self._addresses = addresses

    def timings(self) -> list[tuple[int, int, int]]:
        """Returns the step, blocks and nanoseconds of each kernel, once a timed launch is over."""
        gaps = (self._device.milliseconds_between(*pair) for pair in pairwise(self._events))
        return [
            (node.launch.step, node.launch.blocks, round(milliseconds * 1e6))
            for node, milliseconds in zip(self._nodes, gaps, strict=True)
        ]
