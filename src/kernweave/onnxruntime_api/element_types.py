"""The three ways to name an element type: ONNX's number, ONNX Runtime's text and NumPy's dtype."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import onnx

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.errors import failure


def text_of(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def code_of(dtype: np.dtype[Any]) -> int:
    try:
        return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))
    except (KeyError, ValueError):
        raise failure(errors.InvalidArgument, f"ONNX has no type {dtype}", RuntimeError) from None


def code_named(text: str) -> int:
    """Returns the number for a text such as `tensor(float)`."""
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    if name not in onnx.TensorProto.DataType.keys():  # noqa: SIM118  It is no mapping.
        raise failure(errors.InvalidArgument, f"{text!r} is not a tensor's type", ValueError)
    return int(onnx.TensorProto.DataType.Value(name))


@cache
def dtype_for(element_type: Any) -> np.dtype[Any]:
    """Returns the dtype for ONNX's number of a type, or for anything that NumPy takes as one."""
    try:
        if isinstance(element_type, int):
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    except (KeyError, TypeError):
        message = f"{element_type!r} is not an element type"
        raise failure(errors.InvalidArgument, message, RuntimeError) from None
