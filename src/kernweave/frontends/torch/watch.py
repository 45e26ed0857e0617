"""Detects most writes to tensors without reading them, for callers who ask for `freeze`.

A tensor's version counts its in-place updates, but not those made through `.data`. So its memory
is also marked copy-on-write, and PyTorch clears that mark at any access for writing. Memory that
PyTorch does not own alone, such as a mapped file, cannot be marked and is sampled instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from kernweave.frontends.torch.tensors import read_only

_SAMPLES = 8
_SAMPLED_WHOLE = 1024  # elements
_is_marked, _address, _version = (
    torch._C._is_cow_tensor,
    torch.Tensor.const_data_ptr,
    attrgetter("_version"),
)
_watches: WeakSet[Watch] = WeakSet()


def _sample(tensor: Any) -> np.ndarray:
    array = read_only(tensor)
    if array.size <= _SAMPLED_WHOLE:
        return array

    flat = array.transpose(np.argsort(array.strides)[::-1])
    while not flat.flags.c_contiguous and flat.ndim > 1:
        flat = flat[0]
    return flat.reshape(-1)[:: flat.size // _SAMPLES | 1]


class Watch:
    """Detects writes to frozen tensors.

    It does not keep the tensors alive, so pass the same ones to each call of `is_disturbed`.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        # While these are held, no other memory can take their addresses.
        self._storages = {id(x): x for x in (tensor.untyped_storage() for tensor in tensors)}
        self._marked_again = False
        self._counted = [n for n, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._mark([x for x in tensors if x.untyped_storage().resizable() and not _is_marked(x)])
        self._samples = [_sample(tensor) for tensor in tensors if not _is_marked(tensor)]
        self._seen = self._state(tensors)
        _watches.add(self)

    def _mark(self, tensors: Sequence[Any]) -> None:
        marked = set()
        for tensor in tensors:
            with suppress(RuntimeError):  # the memory is not PyTorch's own
                torch._lazy_clone(tensor)  # dropped at once, so that a write copies nothing
                marked.add(id(tensor.untyped_storage()))
        # Another watch on the same memory could no longer see that its own mark had been cleared.
        for other in list(_watches):
            other._marked_again |= not marked.isdisjoint(other._storages)

    def _state(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return (
            list(map(_address, tensors)),
            list(map(_is_marked, tensors)),
            list(map(_version, map(tensors.__getitem__, self._counted))),
            list(map(np.ndarray.tobytes, self._samples)),
        )

    def is_disturbed(self, tensors: Sequence[Any]) -> bool:
        return self._marked_again or self._state(tensors) != self._seen
