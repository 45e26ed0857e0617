"""The three ways to name an element type: ONNX's number, ONNX Runtime's text and NumPy's dtype."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.errors import failure

# The types that NumPy has, by ONNX's number. Only the others need onnx, which is slow to import.
_PLAIN_NAMES = "- float uint8 int8 uint16 int16 int32 int64 - bool float16 double uint32 uint64"
_PLAIN = {code: name for code, name in enumerate(_PLAIN_NAMES.split()) if name != "-"}
_DTYPES = {code: np.dtype("float32" if name == "float" else name) for code, name in _PLAIN.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def _onnx() -> Any:
    return import_module("onnx")


def text_of(code: int) -> str:
    return _PLAIN.get(code) or str(_onnx().TensorProto.DataType.Name(code)).lower()


def code_of(dtype: np.dtype[Any]) -> int:
    try:
        return _CODES.get(dtype) or int(_onnx().helper.np_dtype_to_tensor_dtype(dtype))
    except (KeyError, ValueError):
        raise failure(errors.InvalidArgument, f"ONNX has no type {dtype}", RuntimeError) from None


def code_named(text: str) -> int:
    """Returns the number for a text such as `tensor(float)`."""
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    for code, plain in _PLAIN.items():
        if name == plain.upper():
            return code
    if name not in _onnx().TensorProto.DataType.keys():  # noqa: SIM118  It is no mapping.
        raise failure(errors.InvalidArgument, f"{text!r} is not a tensor's type", ValueError)
    return int(_onnx().TensorProto.DataType.Value(name))


@cache
def dtype_for(element_type: Any) -> np.dtype[Any]:
    """Returns the dtype for ONNX's number of a type, or for anything that NumPy takes as one."""
    try:
        if isinstance(element_type, int):
            if element_type in _DTYPES:
                return _DTYPES[element_type]
            element_type = _onnx().helper.tensor_dtype_to_np_dtype(element_type)
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    except (KeyError, TypeError):
        message = f"{element_type!r} is not an element type"
        raise failure(errors.InvalidArgument, message, RuntimeError) from None
