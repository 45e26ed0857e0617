"""Device memory, and the stream on which it is copied."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from kernweave.runtime.cuda.driver import Device, DriverError

ALIGNMENT = 16  # bytes: the widest access that a kernel makes


class Buffer:
    """One allocation, freed with this object. Even an empty tensor gets a real address."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = max(size, ALIGNMENT)
        self.address = int(device.call("cuMemAlloc", self.size))
        self._last_calls: list[tuple[Any, ...]] = [("cuMemFree", self.address)]
        device.at_end(self, self._last_calls)
        self.exported = False

    def mark_exported(self, exported: bool) -> None:
        """Notes whether another library may have work queued on the memory.

        Such work may outlast the library's own reference, and may be on any stream by now. Before
        the buffer is freed or written, the whole context therefore has to be waited for.
        """
        self.exported = exported
        self._last_calls[:-1] = [("cuCtxSynchronize",)] * exported


class Lease:
    """A buffer that returns to its pool when the last array or DLPack consumer lets go."""

    # The finaliser runs no Python code, because a Ctrl-C during such code would be discarded.
    __slots__ = ("__del__", "buffer")

    def __init__(self, buffer: Buffer, spare: deque[Buffer]) -> None:
        self.buffer, self.__del__ = buffer, partial(spare.append, buffer)


class Pool:
    """Allocates one output of one model, reusing the buffers of results that were let go."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # Two, since a loop's last result is usually still held while the next is computed.
        self._spare: deque[Buffer] = deque(maxlen=2)

    def take(self, size: int) -> Lease:
        """Returns a buffer. If it is marked as exported, wait for the GPU before writing to it."""
        for _ in range(len(self._spare)):
            buffer = self._spare.pop()
            if size <= buffer.size <= 2 * size + ALIGNMENT:
                return Lease(buffer, self._spare)
            self._spare.appendleft(buffer)
        return Lease(Buffer(self._device, size), self._spare)

    def __del__(self) -> None:
        self._spare.clear()  # An output that outlives the model would keep these alive.


class Stream:
    """A queue of GPU work, which is only done after `wait`. The device must be current."""

    def __init__(self, device: Device) -> None:
        self.device = device
        flags = int(device.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = device.own(self, "cuStreamDestroy", device.call("cuStreamCreate", flags))
        self.number = int(self.handle)  # as DLPack names it

    def upload(self, target: int, source: int, size: int) -> None:
        if size:
            self.device.call("cuMemcpyHtoDAsync", target, source, size, self.handle)

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            self.device.call("cuMemcpyDtoHAsync", target, source, size, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.device.call("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def clear(self, buffer: Buffer) -> None:
        self.device.call("cuMemsetD8Async", buffer.address, 0, buffer.size, self.handle)

    def wait(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)

    def abandon(self) -> None:
        """Waits after a failure, so that queued work ends before its memory is freed.

        An error from the wait is dropped in favour of the first one.
        """
        with suppress(DriverError):
            self.wait()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Makes the device current, and waits at the end for the work that was queued."""
        with self.device:
            try:
                yield
                self.wait()
            except BaseException:
                self.abandon()
                raise

    def fetch(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Copies a dense tensor to the host, and waits for the copy."""
        array = np.empty(shape, dtype)
        with self.finishing():
            self.download(array.ctypes.data, address, array.nbytes)
        return array
