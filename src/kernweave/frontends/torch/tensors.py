"""Converts PyTorch's tensors to NumPy arrays and back, without copying."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kernweave.contract.signature import Unaligned, dtype_named
from kernweave.support.errors import UnsupportedError
from kernweave.support.workers import Workers

if TYPE_CHECKING:
    from kernweave.ir.graph import DType

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
_NAMED = {getattr(torch, name): name for name in (*_NAMES.split(), "bfloat16")}


@cache
def dtype_of(dtype: Any) -> DType:
    """Only bfloat16 needs ml_dtypes, which is slow to import."""
    if dtype not in _NAMED:
        raise UnsupportedError(f"the element type {dtype}")
    return dtype_named(_NAMED[dtype])


def part_dtype_of(dtype: Any) -> DType:
    """Returns the type of a complex number's parts, or any other type as it is."""
    return dtype_of(dtype.to_real())


def check_plain(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"tensors on the device {tensor.device.type!r}")
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"the layout {tensor.layout}")


def as_array(tensor: Any) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        bits: np.ndarray = tensor.detach().view(torch.int16).numpy().view(dtype_of(tensor.dtype))
        return bits
    array: np.ndarray = tensor.numpy(force=True)
    return array


def as_tensor(array: np.ndarray) -> Any:
    if array.dtype.isbuiltin != 1 and array.dtype == dtype_of(torch.bfloat16):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_readable(tensor: Any) -> bool:
    """Returns whether a tensor's values are simply the bytes at its address."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and not tensor.is_neg() and not tensor.is_conj()


def extent_of(tensor: Any) -> int:
    """Returns the number of bytes from the start of the first element to the end of the last."""
    return _extent(tensor.shape, tensor.stride()) * int(tensor.element_size())


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def bytes_of(tensor: Any) -> np.ndarray:
    """Returns the memory that a weight spans. PyTorch does not count this as a write access."""
    check_plain(tensor)
    dtype_of(tensor.dtype)
    if not is_readable(tensor):
        is_view = tensor.is_neg() or tensor.is_conj()
        kind = "that are negated views" if is_view else f"of the class {type(tensor).__name__}"
        raise UnsupportedError(f"weights {kind}")
    if not tensor.numel():
        return np.empty(0, np.uint8)
    memory: Any = (ctypes.c_char * extent_of(tensor)).from_address(tensor.const_data_ptr())
    memory.owner = tensor.untyped_storage()
    return np.frombuffer(memory, np.uint8)


def read_only(tensor: Any) -> np.ndarray:
    """Returns a weight's values as a read-only view of its memory."""
    memory, dtype = bytes_of(tensor).data.toreadonly(), dtype_of(tensor.dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), dtype, memory, strides=strides)


@lru_cache(4096)
def _array_at(address: int, kind: Any, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    dtype = dtype_of(kind)
    memory: Any = (ctypes.c_char * (_extent(shape, strides) * dtype.itemsize)).from_address(address)
    array = np.ndarray(shape, dtype, memory, strides=[n * dtype.itemsize for n in strides])
    return array.view(Unaligned) if address % dtype.itemsize else array


def borrowed(tensor: Any) -> np.ndarray:
    """Returns a tensor's values as an array that is valid only while the caller holds it.

    Unlike `as_array`, this leaves the tensor's storage resizable.
    """
    if is_readable(tensor) and (address := tensor.const_data_ptr()):
        return _array_at(address, tensor.dtype, tensor.shape, tensor.stride())
    return as_array(tensor)


def digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def digests(tensors: Iterable[Any]) -> list[bytes]:
    with Workers(4) as executor:
        return list(executor.map(digest, [read_only(tensor) for tensor in tensors]))
