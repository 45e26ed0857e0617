"""Memory for large outputs, used again once the caller has let go of them.

Fresh pages cost a fault and a clearing each, which is longer than most kernels take to fill them.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

import numpy as np

from kernweave.runtime.native import Memory

LARGE_OUTPUT = 1 << 18  # bytes


class _Lease:
    """The base of one array and of all its views. It ends when the last of them is gone."""

    # The finaliser is no method, because Python discards a Ctrl-C that arrives during one.
    __slots__ = ("__array_interface__", "__del__")

    def __init__(self, memory: Memory, spare: deque[Memory], interface: dict[str, Any]) -> None:
        self.__array_interface__, self.__del__ = interface, partial(spare.append, memory)


class Recycler:
    """Serves one output of one model."""

    def __init__(self) -> None:
        # Two, since a loop's last result is usually still held while the next is computed.
        self._spare: deque[Memory] = deque(maxlen=2)

    def take(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int
    ) -> tuple[np.ndarray, int]:
        """An array of `size` bytes, and its address."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = Memory(size, tight=True)
        if not size <= memory.size <= 2 * size:
            memory = Memory(size, tight=True)
        data = (memory.address, False)
        interface = {"shape": shape, "typestr": f"|V{dtype.itemsize}", "data": data, "version": 3}
        return np.asarray(_Lease(memory, self._spare, interface)).view(dtype), memory.address
