"""Memory that is kept from call to call: arenas, and large outputs that the caller let go of.

Fresh pages cost a fault and a clearing each, which is longer than most kernels take to fill them.
Memory that no call has needed for a few seconds goes back to the system.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernweave.runtime.native import Memory
from kernweave.runtime.watcher import watch

LARGE_OUTPUT = 1 << 18  # bytes
SMALL_ARENA = 1 << 19  # bytes; a model may keep one arena that is smaller for as long as it lives
IDLE_SECONDS = 5
_LARGEST_MARGIN = 16 << 20


def with_room_to_grow(size: int) -> int:
    """Adds a margin, so that sizes that creep up, as a KV cache's do, seldom need new memory.

    Pages that no call touches cost only addresses.
    """
    return size + min(size // 4, _LARGEST_MARGIN)


class Kept:
    """Holds memory of `size` bytes for later calls, until it has been idle for too long.

    A call takes its own reference to `memory`, so the watcher may drop this one at any time. A call
    sets `is_needed` only if it uses at least `least` bytes, so that small calls do not keep large
    memory alive.
    """

    __slots__ = ("__weakref__", "_until", "is_needed", "least", "memory")

    def __init__(self, memory: Memory | None, size: int, expires: bool = True) -> None:
        self.memory, self.least, self.is_needed, self._until = memory, size // 2, True, 0.0
        if expires:
            watch(self)

    def look(self, now: float) -> bool:
        if self.is_needed:
            self.is_needed, self._until = False, time.monotonic() + IDLE_SECONDS
        if now >= self._until:
            self.memory = None
        return self.memory is not None


class _Lease:
    """The base object of an array and its views. It calls `end` when the last of them is gone."""

    # The finaliser runs no Python code, because a Ctrl-C during such code would be discarded.
    __slots__ = ("__array_interface__", "__del__", "memory")

    def __init__(self, memory: Memory, end: Callable[[], None], interface: dict[str, Any]) -> None:
        self.memory, self.__del__, self.__array_interface__ = memory, end, interface


class Recycler:
    """Allocates one output of one model, reusing the memory of results that were let go."""

    def __init__(self, spares: int = 2, grows: bool = True) -> None:
        """A loop's last result is usually still held while the next is made, so it needs two."""
        self._spare: deque[Kept] = deque(maxlen=spares)
        self._grows = grows

    def reserve(self, size: int) -> tuple[Memory, Kept]:
        """Returns memory of at least `size` bytes, for `lend`."""
        try:
            kept = self._spare.pop()
            memory = kept.memory
        except IndexError:
            memory = None
        if memory is None or not size <= memory.size <= 2 * size:
            memory = Memory(with_room_to_grow(size) if self._grows else size, tight=True)
            kept = Kept(memory, size)
        kept.is_needed = True
        return memory, kept

    def lend(
        self, reserved: tuple[Memory, Kept], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> np.ndarray:
        """Returns an array over the memory, which comes back when the array and its views go."""
        memory, kept = reserved
        data = (memory.address, False)
        interface = {"shape": shape, "typestr": f"|V{dtype.itemsize}", "data": data, "version": 3}
        lease = _Lease(memory, partial(self._spare.append, kept), interface)
        return np.asarray(lease).view(dtype)

    def take(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int
    ) -> tuple[np.ndarray, int]:
        """Returns an array of `size` bytes, and its address."""
        reserved = self.reserve(size)
        return self.lend(reserved, shape, dtype), reserved[0].address
