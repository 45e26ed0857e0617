"""I/O binding: a call reads the caller's memory, and its kernels write into the caller's memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.describing import Description
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.providers import check_device
from kernweave.onnxruntime_api.values import OrtValue, invalid, unwrapped, whole_byte_dtype
from kernweave.runtime.buffers import ALL_MEMORY, Buffer, address_of


def _array_at(name: str, element_type: Any, shape: Sequence[int], address: int) -> np.ndarray:
    dtype = whole_byte_dtype(element_type)
    try:
        if address > 0 and -1 not in shape:  # NumPy would take -1 for the rest of all memory.
            return np.ndarray(shape, dtype, ALL_MEMORY, address - 1)
        if not math.prod(shape):
            return np.empty(shape, dtype)
    except (ValueError, TypeError, OverflowError):
        pass
    raise invalid(f"{name!r} cannot be bound with the shape {shape!r} at the address {address!r}")


class IOBinding:
    """The inputs and outputs for `run_with_iobinding`, as in ONNX Runtime's class of this name."""

    def __init__(self, session: Any) -> None:
        self._description: Description = session._description
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None until a run has given one a value
        self._fixed: set[str] = set()  # the outputs whose memory the caller has given
        # The addresses of the values that were bound by address.
        self._input_addresses: dict[str, int] = {}
        self._output_addresses: dict[str, int] = {}
        self._prepared: Any = None  # the session's call, for as long as nothing is bound anew

    @property
    def _iobinding(self) -> IOBinding:
        """Programs reach through this to the methods of ONNX Runtime's native binding."""
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind an input to an array, which each run reads as it then is."""
        if name not in self._description.types:
            raise invalid(
                f"unknown input {name!r}; the model takes {self._description.input_names}"
            )
        self._inputs[name], self._prepared = unwrapped(arr_on_cpu), None
        self._input_addresses.pop(name, None)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an input to an `OrtValue`."""
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind an input to dense memory at an address, which has to stay valid until the run."""
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(name, element_type, shape, buffer_ptr))
        self._input_addresses[name] = buffer_ptr

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output, which goes to dense memory at the address, or else to new memory."""
        check_device(device_type)
        self._prepared = None
        if buffer_ptr is None:
            self._outputs[name] = None
            self._fixed.discard(name)
            self._output_addresses.pop(name, None)
            return
        if element_type is None or shape is None:
            message = f"output {name!r} is bound to an address, and so needs a type and a shape"
            raise failure(errors.InvalidArgument, message, ValueError)
        self._outputs[name] = _array_at(name, element_type, shape, buffer_ptr)
        self._output_addresses[name] = buffer_ptr
        self._fixed.add(name)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Ask for an output, which is written into an `OrtValue` of its type and shape."""
        if not (array := ortvalue.numpy()).flags.writeable:
            raise invalid(f"output {name!r} cannot be bound to a read-only array")
        self.bind_output(name)
        self._outputs[name] = array
        self._fixed.add(name)

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order in which they were bound, without copying them."""
        return [OrtValue(x) for x in self._outputs.values()]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        """Return what `get_outputs` does."""
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return copies of the outputs, in the order in which they were bound."""
        return [x.copy() if isinstance(x, np.ndarray) else x for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        self._inputs, self._input_addresses, self._prepared = {}, {}, None

    def clear_binding_outputs(self) -> None:
        """Unbind every output."""
        self._outputs, self._fixed, self._output_addresses, self._prepared = {}, set(), {}, None

    def synchronize_inputs(self) -> None:
        """Return at once, since the CPU's memory needs no waiting."""

    def synchronize_outputs(self) -> None:
        """Return at once, since a run has written its outputs when it returns."""

    def _buffers(self) -> dict[str, Buffer]:
        """Returns the outputs' memory that kernels may write, which overlaps nothing else bound."""
        spans: list[tuple[int, int, str | None]] = []
        for name, x in self._outputs.items():
            if type(x) is np.ndarray and x.size and x.flags.carray:
                start = self._output_addresses.get(name) or address_of(x)
                spans.append((start, start + x.nbytes, name))
        buffers = {name: (self._outputs[name], start) for start, _, name in spans if name}
        for name, x in self._inputs.items() if buffers else ():
            if type(x) is not np.ndarray:  # It may hide a view of any of them.
                return {}
            if x.size and x.flags.c_contiguous:  # The model reads a copy of any other.
                start = self._input_addresses.get(name) or address_of(x)
                spans.append((start, start + x.nbytes, None))
        reach, furthest = 0, None
        for start, end, bound in sorted(spans, key=lambda span: span[0]):
            if start < reach:
                buffers.pop(bound or "", None)
                buffers.pop(furthest or "", None)
            if end > reach:
                reach, furthest = end, bound
        return buffers

    def _receive(self, results: Mapping[str, Any]) -> None:
        """Takes a run's results. Those that the kernels did not write in place are copied."""
        for name, bound in self._outputs.items():
            if (found := results[name]) is bound:
                continue
            are_arrays = isinstance(found, np.ndarray) and isinstance(bound, np.ndarray)
            fits = are_arrays and (found.dtype, found.shape) == (bound.dtype, bound.shape)
            if fits and bound.flags.writeable:
                bound[...] = found
            elif name not in self._fixed:
                self._outputs[name], self._prepared = found, None
            else:
                what = f"{found.dtype}{list(found.shape)}" if are_arrays else "not a tensor"
                raise invalid(
                    f"output {name!r} is {what}, but is bound as {bound.dtype}{list(bound.shape)}"
                )


SessionIOBinding = IOBinding
