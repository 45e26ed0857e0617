"""PyTorch's tensors as NumPy arrays and back, sharing memory."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from kernweave.errors import UnsupportedError
from kernweave.ir.graph import DType
from kernweave.ir.narrow import BFLOAT16

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES: dict[Any, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_DTYPES[torch.bfloat16] = BFLOAT16


def dtype_of(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype}")
    return _DTYPES[dtype]


def check_plain(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"tensors on the device {tensor.device.type!r}")
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"the layout {tensor.layout}")


def as_array(tensor: Any) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        bits: np.ndarray = tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
        return bits
    array: np.ndarray = tensor.numpy(force=True)
    return array


def as_tensor(array: np.ndarray) -> Any:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_only(tensor: Any) -> np.ndarray:
    """The values, taken in a way that PyTorch does not count as access for writing."""
    check_plain(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedError(f"weights of the class {type(tensor).__name__}")
    dtype, shape = dtype_of(tensor.dtype), tuple(tensor.shape)
    if not tensor.numel():
        return np.empty(shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    extent = dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    memory: Any = (ctypes.c_char * extent).from_address(tensor.const_data_ptr())
    memory.owner = tensor.untyped_storage()
    return np.ndarray(shape, dtype, memoryview(memory).toreadonly(), strides=strides)


def digests(tensors: Iterable[Any]) -> list[bytes]:
    def digest(array: np.ndarray) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()

    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(digest, [read_only(tensor) for tensor in tensors]))
