"""Finds the inputs that are already on the GPU, and checks them as host arrays are checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernweave.contract.signature import Port, Signature, read_while_updated, shared_updates
from kernweave.runtime.cuda import dlpack
from kernweave.runtime.cuda.array import DeviceArray
from kernweave.runtime.cuda.driver import ORDINAL
from kernweave.runtime.cuda.memory import ALIGNMENT, Stream
from kernweave.support.errors import InputError

_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


def is_on_gpu(name: str, value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    try:
        kind, ordinal = value.__dlpack_device__()
    except _REFUSALS:  # NumPy may yet make an array of it
        return False
    if kind == dlpack.CUDA and ordinal != ORDINAL:
        raise InputError(
            f"input {name!r} is on cuda:{ordinal}, but the model runs on cuda:{ORDINAL}; "
            "move it there, or choose the GPU with CUDA_VISIBLE_DEVICES"
        )
    return kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)


def borrow(port: Port, value: Any, updated: bool, stream: Stream) -> dlpack.Borrowed:
    """Checks a GPU input, and returns it ready for work that is queued on `stream` from now on."""
    if type(value) is DeviceArray:
        tensor = value._settled()
    else:
        try:
            tensor = dlpack.borrow(value, stream.number)
        except _REFUSALS as error:
            raise InputError(f"input {port.name!r} cannot be shared by DLPack: {error}") from None
    if tensor.dtype != dlpack.name_of(port.dtype):
        raise InputError(f"input {port.name!r} must be {port.dtype}, but is {tensor.dtype}")
    if not tensor.dense:
        raise InputError(
            f"input {port.name!r} is on the GPU but not contiguous; "
            "pass a dense copy, such as PyTorch's .contiguous()"
        )
    if updated and not tensor.writable:
        raise InputError(f"input {port.name!r} is updated in place, but is read-only or a copy")
    return tensor


def needing_copies(signature: Signature, tensors: Mapping[str, dlpack.Borrowed]) -> set[str]:
    """Names the inputs that kernels cannot use where they lie.

    Those are misaligned or empty, or they overlap an updated input.
    """
    names = {name for name, x in tensors.items() if x.address % ALIGNMENT or 0 in x.shape}
    if not signature.updated:
        return names
    spans = sorted(
        (x.address, x.address + math.prod(x.shape) * port.dtype.itemsize, port.name)
        for port in signature.inputs
        if (x := tensors.get(port.name)) and 0 not in x.shape
    )
    # A sweep by rising address, which keeps the spans that have not ended yet.
    overlapping: list[tuple[int, str]] = []
    for start, end, name in spans:
        overlapping = [(other_end, other) for other_end, other in overlapping if other_end > start]
        for _, other in overlapping:
            read = [x for x in (name, other) if x not in signature.updated]
            if not read:
                raise shared_updates(*sorted((name, other)))
            if len(read) == 1 and signature.updates_alone:
                raise read_while_updated(read[0], other if read[0] == name else name)
            if len(read) == 1:
                names.update(read)
        overlapping.append((end, name))
    return names
