"""Private copies of weights, and the comparison that finds any later change to the originals.

Only the bytes are consulted, so it does not matter who writes to them or by what route.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kernweave.contract.symbolic import Symbol
from kernweave.frontends.torch.tensors import as_array, bytes_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Graph

_LARGE = 1 << 16  # from this many bytes on, the compiled comparison is faster than NumPy's


def comparison() -> Graph:
    """Returns a graph whose output `difference` is 0 only if `old` and `new` hold equal bytes."""
    b, shape = Builder(), (Symbol("size").expr,)
    old, new = (b.input(name, np.dtype(np.uint8), shape) for name in ("old", "new"))
    return b.graph({"difference": b.reduce("max", b.apply("xor", old, new), [0])})


class Snapshot:
    """Copies of some tensors, which detect any later write to the originals.

    It does not keep the tensors alive, so pass the same ones to each call of `is_disturbed`.
    """

    def __init__(self, tensors: Sequence[Any], comparer: Callable[[], Any]) -> None:
        """`comparer` returns `comparison()` as a compiled model."""
        self._comparer = comparer
        self._addresses = list(map(torch.Tensor.const_data_ptr, tensors))
        self._large: list[dict[str, np.ndarray]] = []
        self._small: list[tuple[bytes, np.ndarray]] = []
        self.copies = [self._copy(tensor) for tensor in tensors]

    def _copy(self, tensor: Any) -> Any:
        live = bytes_of(tensor)
        copy = torch.empty(live.size // tensor.element_size(), dtype=tensor.dtype, device="cpu")
        saved = as_array(copy).view(np.uint8)
        saved[:] = live
        if live.size >= _LARGE:
            self._large.append({"old": saved, "new": live})
        else:
            self._small.append((saved.tobytes(), live))
        return copy.as_strided(tensor.shape, tensor.stride())

    def is_disturbed(self, tensors: Sequence[Any]) -> bool:
        """Returns whether any tensor has moved or changed. Dynamo checks types and layouts."""
        # The addresses come first, because memory that a tensor has left may be gone.
        return (
            list(map(torch.Tensor.const_data_ptr, tensors)) != self._addresses
            or any(saved != live.tobytes() for saved, live in self._small)
            or any(self._comparer().run(pair)["difference"][0] for pair in self._large)
        )
