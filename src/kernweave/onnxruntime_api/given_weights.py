"""The values that a session's options give to the model's weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.frontends.onnx.reader import Extent, OnnxFile, dtype_of, from_raw
from kernweave.onnxruntime_api import options_probe
from kernweave.onnxruntime_api.options import SessionOptions
from kernweave.onnxruntime_api.values import unwrapped
from kernweave.support.errors import InputError, ModelError


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value := unwrapped(value), np.ndarray | np.generic):
        return np.array(value)
    if hasattr(value, "tensor_size_in_bytes"):
        return options_probe.array_of(name, value)
    raise InputError(f"the initializer {name!r} must be an array, not {type(value).__name__}")


def replaced_weights(options: Any, file: OnnxFile) -> dict[str, np.ndarray]:
    """Returns copies of the values that the options give to the model's weights, by name."""
    if not isinstance(options, SessionOptions):
        return options_probe.replaced_weights(options, file)
    external, values = file.external_tensors(), {}
    for name, tensor in external.items():
        extent = Extent.of(tensor)
        if (data := options._data_files.get(extent.location)) is not None:
            extent.check_within(data.size, extent.location)
            raw = data[extent.offset :][: extent.size].copy()
            values[name] = from_raw(raw, dtype_of(tensor.data_type), tensor.dims)
    if unknown := options._external_initializers.keys() - external.keys():
        raise ModelError(f"{file.source.label}: it has no external initializer {min(unknown)!r}")
    given = options._external_initializers | options._initializers
    return values | {
        name: _as_array(name, given[name]) for name in given.keys() & file.weight_names
    }
