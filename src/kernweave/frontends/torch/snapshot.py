"""Private copies of weights, and the comparison that finds any later change to the originals.

Only the bytes are consulted, so it does not matter who writes to them or by what route.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from kernweave.frontends.torch.tensors import as_array, bytes_of, digest, read_only
from kernweave.support.workers import Workers

_LARGE = 1 << 16  # from this many bytes on, the compiled comparison is faster than NumPy's


class Copy:
    """The values that a tensor had once. They never change, so any number of graphs share them."""

    def __init__(self, tensor: Any) -> None:
        live = bytes_of(tensor)
        flat = torch.empty(live.size // tensor.element_size(), dtype=tensor.dtype, device="cpu")
        self.memory = as_array(flat).view(np.uint8)
        self.memory[:] = live
        self.tensor = flat.as_strided(tensor.shape, tensor.stride())
        self.digest = digest(read_only(self.tensor))


# The latest copy of each weight that a graph still uses, by the weight's address and layout.
_copies: WeakValueDictionary[tuple[Any, ...], Copy] = WeakValueDictionary()


class Snapshot:
    """Copies of some tensors, which detect any later write to the originals.

    It does not keep the tensors alive, so pass the same ones to each call of `is_disturbed`.
    """

    def __init__(self, tensors: Sequence[Any], comparer: Callable[[], Any]) -> None:
        """`comparer` returns `ComparisonFile` as a compiled model."""
        self._comparer = comparer
        self._addresses = list(map(torch.Tensor.const_data_ptr, tensors))
        found = list(map(self._earlier_copy, tensors))
        missing = {_place(x): x for x, copy in zip(tensors, found, strict=True) if copy is None}
        with Workers(4) as executor:
            made = dict(zip(missing, executor.map(Copy, missing.values()), strict=True))
        _copies.update(made)
        self.copies = [copy or made[_place(x)] for x, copy in zip(tensors, found, strict=True)]
        pairs = [(x.memory, bytes_of(y)) for x, y in zip(self.copies, tensors, strict=True)]
        self._large = [{"old": old, "new": new} for old, new in pairs if new.size >= _LARGE]
        self._small = [(old.tobytes(), new) for old, new in pairs if new.size < _LARGE]

    def _differ(self, pair: dict[str, np.ndarray]) -> bool:
        return bool(self._comparer().run(pair)["difference"][0])

    def _earlier_copy(self, tensor: Any) -> Copy | None:
        """Returns the copy that another graph has made of a tensor, if it is still true."""
        if (copy := _copies.get(_place(tensor))) is None:
            return None
        old, new = copy.memory, bytes_of(tensor)
        if new.size < _LARGE:
            return copy if old.tobytes() == new.tobytes() else None
        return None if self._differ({"old": old, "new": new}) else copy

    def is_disturbed(self, tensors: Sequence[Any]) -> bool:
        """Returns whether any tensor has moved or changed. Dynamo checks types and layouts."""
        # The addresses come first, because memory that a tensor has left may be gone.
        return (
            list(map(torch.Tensor.const_data_ptr, tensors)) != self._addresses
            or any(saved != live.tobytes() for saved, live in self._small)
            or any(map(self._differ, self._large))
        )


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.const_data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
