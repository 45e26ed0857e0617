"""Arrays as addresses and addresses as arrays, and the memory that a caller gives for outputs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Together these give the address of a dense, writable array, faster than `array.ctypes.data` does.
from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
addressof = ctypes.addressof
# A buffer that spans all addresses but 0, through which NumPy can view whatever lies at one.
ALL_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))

Buffer = tuple[np.ndarray, int]  # an array, and its address


def address_of(array: np.ndarray) -> int:
    try:
        return addressof(from_buffer(array))
    except (TypeError, ValueError):
        return int(array.ctypes.data)


class FeedsWithBuffers(dict[str, Any]):
    """A call's inputs, together with arrays into which a model may write its outputs.

    The arrays are dense, aligned and writable, and overlap neither each other nor an input. A model
    that has used one returns that very array. Any model may ignore them.
    """

    buffers: Mapping[str, Buffer]
