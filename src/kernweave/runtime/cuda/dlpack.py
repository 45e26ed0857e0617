"""DLPack's structures, and the reading and making of capsules."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLDeviceType
VERSION = (1, 1)  # the first with float8
_READ_ONLY, _IS_COPIED = 1, 2
_NUMPY_HAS_VERSIONS = not np.__version__.startswith("2.0.")

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# NumPy's name for each code and width.
_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{kind}" for code, kind in enumerate(_FLOAT8, 7)},
}
_CODES = {name: code for code, name in _NAMES.items()}


class Tensor(ctypes.Structure):
    """DLTensor, with its device and its type written out."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned. The older DLManagedTensor starts with its DLTensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own, since other libraries set the types of ctypes.pythonapi's.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    """A tensor on a device, valid while `owner` is held."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    dense: bool
    writable: bool
    owner: object


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


def contents(capsule: object) -> tuple[Tensor, int]:
    """Returns the tensor in a capsule, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}, so it holds no unused tensor")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise BufferError(f"it uses DLPack {managed.major}.{managed.minor}, not {VERSION[0]}")
    return managed.tensor, managed.flags


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True


def borrow(producer: Any, stream: int) -> Borrowed:
    """Takes a tensor from its producer, who makes `stream` wait for whatever still computes it.

    The capsule is held but never marked as used, so its own destructor calls the deleter. That
    happens exactly once, however the call ends.
    """
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # The producer predates DLPack's versions.
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = contents(capsule)
    rank, code, bits, lanes = tensor.ndim, tensor.code, tensor.bits, tensor.lanes
    shape, strides = tuple(tensor.shape[:rank]), tensor.strides
    name = _NAMES.get((code, bits)) if lanes == 1 else None
    return Borrowed(
        tensor.data + tensor.byte_offset,
        shape,
        name or f"DLPack type {code} with {lanes} x {bits} bits",
        not strides or _is_dense(shape, strides[:rank]),
        not flags & (_READ_ONLY | _IS_COPIED),
        capsule,
    )


class _Carrier:
    """Lets NumPy describe memory that it never reads, and keep that memory's owner alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def export(
    tensor: Borrowed, device: tuple[int, int], max_version: tuple[int, int] | None
) -> object:
    """Returns a capsule for a tensor that is dense, or else repeats one element.

    NumPy makes the capsule, and its device and type are then corrected. That gives it a deleter
    written in C, which is safe on any thread, while an exception is in flight and after Python has
    ended.
    """
    if tensor.dtype not in _CODES:
        raise BufferError(f"DLPack has no type for {tensor.dtype}; use .numpy()")
    code, bits = _CODES[tensor.dtype]
    versioned = max_version is not None and max_version[0] >= 1 and _NUMPY_HAS_VERSIONS
    interface = {
        "version": 3,
        "shape": tensor.shape,
        "strides": None if tensor.dense else (0,) * len(tensor.shape),
        "typestr": np.dtype(np.complex128 if bits == 128 else f"uint{bits}").str,
        "data": (tensor.address, versioned and not tensor.writable),  # old capsules have no flags
    }
    array = np.asarray(_Carrier(interface, tensor.owner))
    capsule = array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()
    described, _ = contents(capsule)
    described.device_type, described.device_id = device
    described.code = code
    return capsule
