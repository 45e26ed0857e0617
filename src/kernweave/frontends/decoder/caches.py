"""What a step's graph and the engine that runs it agree on: its caches, and its other inputs.

Each cache belongs to a *pool* of blocks, and an input with the pool's name has the offsets of each
sequence's blocks. All else that the engine has to know about a cache is in the name of its open
size, so a compiled model describes itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernweave.contract.signature import Signature
from kernweave.contract.symbolic import Shape, Symbol, estimate
from kernweave.ir.graph import DType
from kernweave.ir.ops.caches import BLOCK

FULL, STATES = "blocks", "states"  # the pools of layers that see all positions, and recurrent ones
ALIGNMENT = 64  # of a cache, in bytes, so that its rows do not straddle the processor's cache lines
_WINDOW, _SWITCH = "window_", "longer_than_"


def pool_for(window: int | None) -> str:
    return f"{_WINDOW}{window}" if window else FULL


def window_of(pool: str) -> int | None:
    return int(pool.removeprefix(_WINDOW)) if pool.startswith(_WINDOW) else None


def switch_input(length: int) -> str:
    """Names the input that tells for each sequence whether it has more than `length` tokens."""
    return f"{_SWITCH}{length}"


def switches_of(signature: Signature) -> list[int]:
    """Returns the lengths past which a sequence is computed in another way, in rising order."""
    names = (port.name for port in signature.inputs)
    return sorted(int(x.removeprefix(_SWITCH)) for x in names if x.startswith(_SWITCH))


@dataclass(frozen=True)
class Cache:
    """One tensor that a layer keeps between steps. Each block of its pool holds a part of it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]  # of the part in one block
    pool: str
    ratio: int = 1  # the positions that one row stands for

    @property
    def size(self) -> int:
        """The bytes of the part in one block."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> str:
        """The name of the open size, which says how many parts would fit in the input."""
        return f"room_{self.size}_{self.ratio}_{self.pool}"

    @property
    def input_shape(self) -> Shape:
        return (Symbol(self.room).expr, *self.shape)


def caches_of(signature: Signature) -> list[Cache]:
    caches = []
    for port in (x for x in signature.inputs if x.name in signature.updated):
        *_, ratio, pool = str(port.shape[0]).split("_", 3)
        shape = tuple(map(estimate, port.shape[1:]))
        caches.append(Cache(port.name, port.dtype, shape, pool, int(ratio)))
    return caches


def _aligned_zeros(shape: list[int], dtype: DType) -> np.ndarray:
    memory = np.zeros(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def blank_feeds(
    signature: Signature, tokens: Sequence[int] | np.ndarray, past: int, wanted: int
) -> dict[str, np.ndarray]:
    """Returns the inputs of a step in which one sequence reads these tokens after `past` others.

    The last `wanted` tokens are wanted. The caches hold zeros, as does any input of a layer's own.
    """
    count, caches = len(tokens), caches_of(signature)
    blocks = -(-(past + count) // BLOCK)
    given = {"tokens": tokens, "positions": range(past, past + count), "sequences": [0] * count}
    given |= {"past": [past], "wanted": range(count - wanted, count), "kept": [count - 1]}
    given |= {switch_input(length): [past + count > length] for length in switches_of(signature)}
    feeds = {name: np.array(values, np.int64) for name, values in given.items()}
    sizes = {"tokens": count, "sequences": 1, "kept": 1}
    for cache in caches:
        step = max(other.size for other in caches if other.pool == cache.pool)
        sizes[cache.room] = 1 if cache.pool == STATES else -(-blocks * step // cache.size)
        if cache.pool != STATES:
            feeds[cache.pool] = np.arange(blocks)[None] * step
    for port in signature.inputs:
        if port.name not in feeds:
            shape = [size if isinstance(size, int) else sizes[size] for size in port.spec.shape]
            feeds[port.name] = _aligned_zeros(shape, port.dtype)
    return {port.name: feeds[port.name] for port in signature.inputs}
