"""The standard `onnx.backend` interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from kernweave.onnxruntime_api.options import SessionOptions
from kernweave.session import InferenceSession
from kernweave.support.errors import InputError, UnsupportedError

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"{len(values)} inputs were given for {list(names)}")
    return dict(zip(names, values, strict=True))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    is_sequence = isinstance(value, list)
    array = np.asarray(value[0] if is_sequence and value else value)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    return onnx.helper.make_tensor_value_info(name, code, array.shape)


class KernweaveRep(BackendRep):
    """A model that `prepare` has compiled."""

    def __init__(self, session: InferenceSession, outputs: Sequence[str]) -> None:
        self._session, self._inputs = session, [x.name for x in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model.

        Args:
            inputs: A mapping from name to array, a list in the model's order, or a single array.
            **kwargs: Ignored.

        Returns:
            A tuple of the outputs in the model's order, which can also be indexed by name.
        """
        return self._outputs(*self._session.run(None, _by_name(self._inputs, inputs)))


class KernweaveBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether the back end runs on this device. Only `"CPU"` is supported."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> KernweaveRep:
        """Compile a model, to run it any number of times.

        Args:
            model: The ONNX model.
            device: It has to be `"CPU"`.
            **kwargs: `threads` sets how many threads share a call. Other keywords are ignored.

        Raises:
            KernweaveError: The device is not the CPU, or the model cannot be compiled.
        """
        if not cls.supports_device(device):
            raise UnsupportedError(f"this backend runs on the CPU, not on {device}")
        session = InferenceSession(model, SessionOptions(kwargs.get("threads", 0)))
        return KernweaveRep(session, [output.name for output in model.graph.output])

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Compile a model and run it once, as `prepare(model, device, **kwargs).run(inputs)`."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Compile a single node, run it once and return its outputs.

        Args:
            node: The ONNX node.
            inputs: Its inputs, as for `KernweaveRep.run`.
            device: It has to be `"CPU"`.
            outputs_info: Ignored.
            **kwargs: `opset_version` names the opset to read the node in, which by default is
                the newest. `threads` is as for `prepare`.
        """
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_declared(name, value) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        versions = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        opsets = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
        model = onnx.helper.make_model(graph, opset_imports=opsets)
        return cls.prepare(model, device, **kwargs).run(feeds)


prepare = KernweaveBackend.prepare
run_model = KernweaveBackend.run_model
run_node = KernweaveBackend.run_node
supports_device = KernweaveBackend.supports_device
