"""The helpers of `onnxruntime.transformers.io_binding_helper`, for when it is not installed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.element_types import code_named, dtype_for
from kernweave.onnxruntime_api.errors import failure


def _type_of(ports: Sequence[Any], name: str) -> str:
    for port in ports:
        if port.name == name:
            return str(port.type)
    raise failure(errors.InvalidArgument, f"the model has no {name!r}", ValueError)


def _by_port(convert: Callable[[str], Any], session: Any) -> dict[str, Any]:
    return {x.name: convert(x.type) for x in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    """Converts between the type names of ONNX Runtime, ONNX, NumPy and PyTorch."""

    ort_type_to_onnx_type = staticmethod(code_named)

    @staticmethod
    def get_input_type(ort_session: Any, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: Any, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        dtype = dtype_for(code_named(ort_type))
        return bool if dtype == np.bool_ else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(dtype_for(code_named(ort_type)))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (found := getattr(import_module("torch"), name, None)) is None:
            raise failure(errors.InvalidArgument, f"PyTorch has no type {name}", ValueError)
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        dtype = dtype_for(str(torch_type).removeprefix("torch."))
        return bool if dtype == np.bool_ else dtype.type

    @staticmethod
    def get_io_onnx_type_map(ort_session: Any) -> dict[str, int]:
        return _by_port(code_named, ort_session)

    @staticmethod
    def get_io_numpy_type_map(ort_session: Any) -> dict[str, Any]:
        return _by_port(TypeHelper.ort_type_to_numpy_type, ort_session)

    @staticmethod
    def get_io_torch_type_map(ort_session: Any) -> dict[str, Any]:
        return _by_port(TypeHelper.ort_type_to_torch_type, ort_session)


class IOBindingHelper:
    """Binds the PyTorch tensors of a decoder like GPT-2. The output buffers are flat."""

    @staticmethod
    def get_output_buffers(
        ort_session: Any, output_shapes: Mapping[str, Sequence[int]], device: Any
    ) -> dict[str, Any]:
        empty, types = import_module("torch").empty, TypeHelper.get_io_torch_type_map(ort_session)
        sizes = {name: math.prod(shape) for name, shape in output_shapes.items()}
        return {name: empty(n, dtype=types[name], device=device) for name, n in sizes.items()}

    @staticmethod
    def prepare_io_binding(
        ort_session: Any,
        input_ids: Any,
        position_ids: Any,
        attention_mask: Any,
        past: Sequence[Any] | None,
        output_buffers: Mapping[str, Any],
        output_shapes: Mapping[str, Sequence[int]],
    ) -> Any:
        binding, types = ort_session.io_binding(), TypeHelper.get_io_onnx_type_map(ort_session)
        inputs = {f"past_{n}": x for n, x in enumerate(past or ())} | {"input_ids": input_ids}
        inputs |= {"position_ids": position_ids, "attention_mask": attention_mask}
        for name, x in inputs.items():
            if x is not None:
                if not x.is_contiguous():
                    raise failure(errors.InvalidArgument, f"input {name!r} is not contiguous")
                binding.bind_input(name, x.device.type, 0, types[name], x.shape, x.data_ptr())
        for name in (port.name for port in ort_session.get_outputs()):
            x, shape = output_buffers[name], output_shapes[name]
            binding.bind_output(name, x.device.type, 0, types[name], shape, x.data_ptr())
        return binding

    @staticmethod
    def get_outputs_from_io_binding_buffer(
        ort_session: Any,
        output_buffers: Mapping[str, Any],
        output_shapes: Mapping[str, Sequence[int]],
        return_numpy: bool = True,
    ) -> list[Any]:
        shapes = {x.name: output_shapes[x.name] for x in ort_session.get_outputs()}
        copies = [output_buffers[x][: math.prod(s)].reshape(s).clone() for x, s in shapes.items()]
        return [x.numpy() for x in copies] if return_numpy else copies
