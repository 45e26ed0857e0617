"""`OrtValue`, which here is a handle on a NumPy array or on another value of a session's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.element_types import code_of, dtype_for, text_of
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.providers import check_device
from kernweave.onnxruntime_api.refused import refuse, refuse_sparse

if TYPE_CHECKING:
    from kernweave.onnxruntime_api.devices import OrtMemoryInfo

_DLPACK_CPU = (1, 0)


def invalid(message: str) -> Any:
    """Returns the error for a misused value or binding, a `RuntimeError` as in ONNX Runtime."""
    return failure(errors.InvalidArgument, message, RuntimeError)


def _is_packed(dtype: np.dtype[Any]) -> bool:
    from kernweave.ir.dtypes import bits_of

    return bits_of(dtype) < 8


@cache
def whole_byte_dtype(element_type: Any) -> np.dtype[Any]:
    """Returns the dtype for memory that the caller lays out, as ONNX Runtime would read it."""
    dtype = dtype_for(element_type)
    if dtype.kind in "OSU" or (dtype.isbuiltin != 1 and _is_packed(dtype)):
        refuse(f"a buffer of {dtype}", "; pass a NumPy array to `run` or to `bind_cpu_input`")
    return dtype


class _Capsule:
    """Lends a bare DLPack capsule to NumPy, which takes only objects that make one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class OrtValue:
    """A value on the CPU, as in ONNX Runtime's class of this name. It shares an array's memory."""

    __slots__ = ("__weakref__", "held")

    def __init__(self, held: Any) -> None:
        self.held: Any = unwrapped(held)

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: np.ndarray,
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Return a value that shares the array's memory, or a dense copy's if it is not dense."""
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise invalid(f"an OrtValue is made from an array, not {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> OrtValue:
        """Return a value that reads the array's bits as another type of the same width."""
        dtype = whole_byte_dtype(onnx_element_type)
        if data.itemsize != dtype.itemsize:
            raise invalid(f"an array of {data.dtype} cannot hold the bits of {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Return a value of zeros. The type is NumPy's, or ONNX's number for one."""
        check_device(memory_info.name if memory_info else device_type)
        return cls(np.zeros(shape, whole_byte_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Return a value that shares the memory of a dense tensor, such as PyTorch's."""
        array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        if not array.flags.c_contiguous:
            raise invalid("an OrtValue can share only the memory of a contiguous tensor")
        return cls(array)

    ort_value_from_sparse_tensor = as_sparse_tensor = refuse_sparse

    @property
    def _ortvalue(self) -> OrtValue:
        """Programs reach through this to the methods of ONNX Runtime's native value."""
        return self

    def numpy(self) -> np.ndarray:
        """Return the tensor as an array, without a copy."""
        if not isinstance(self.held, np.ndarray):
            raise invalid("this OrtValue does not hold a tensor")
        return self.held

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Return a DLPack capsule that shares the tensor's memory."""
        return self.numpy().__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def data_ptr(self) -> int:
        """Return the tensor's address."""
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        """Return `"cpu"`."""
        return "cpu"

    def shape(self) -> list[int]:
        """Return the tensor's shape."""
        return list(self.numpy().shape)

    def element_type(self) -> int:
        """Return ONNX's number for the type of the elements."""
        is_sequence = self.is_tensor_sequence() and self.held
        return code_of((self.held[0] if is_sequence else self.numpy()).dtype)

    def data_type(self) -> str:
        """Return the type as text, such as `"tensor(float)"`."""
        tensor = f"tensor({text_of(self.element_type())})"
        return tensor if self.is_tensor() else f"seq({tensor})"

    def tensor_size_in_bytes(self) -> int:
        """Return the size of the tensor's data."""
        return self.numpy().nbytes

    def has_value(self) -> bool:
        """Return false for an absent optional, and for a bound output before its run."""
        return self.held is not None

    def is_tensor(self) -> bool:
        """Return whether this holds a tensor."""
        return isinstance(self.held, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        """Return false, since Kernweave has no sparse tensors."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Return whether this holds a sequence of tensors."""
        return isinstance(self.held, list) and all(isinstance(x, np.ndarray) for x in self.held)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Copy in as many elements as this value has, so that its address stays the same."""
        if not isinstance(data, np.ndarray | OrtValue):
            message = f"the data must be an array or an OrtValue, not {type(data).__name__}"
            raise failure(errors.InvalidArgument, message, TypeError)
        own, new = self.numpy(), np.asarray(data)
        # Types that NumPy lacks come as the bits of another type.
        if own.dtype.isbuiltin != 1 and new.dtype.kind in "iu" and new.itemsize == own.itemsize:
            new = new.view(own.dtype)
        if (new.size, new.dtype) != (own.size, own.dtype):
            raise invalid(
                f"{new.dtype}{list(new.shape)} cannot update a value of {own.dtype}{self.shape()}"
            )
        own[...] = new.reshape(own.shape)


def unwrapped(value: Any) -> Any:
    """Returns what an `OrtValue` holds, and any other value as it is."""
    return value.held if isinstance(value, OrtValue) else value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    if len(src) != len(dst):
        raise invalid(f"{len(src)} values cannot be copied to {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
