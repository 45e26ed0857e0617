"""Kernweave's back end, which here also takes a path, bytes or a session as the model."""

from typing import Any

from kernweave.onnx_backend import KernweaveBackend
from kernweave.onnxruntime_api.options import SessionOptions
from kernweave.onnxruntime_api.providers import check_device
from kernweave.session import InferenceSession

from .backend_rep import OnnxRuntimeBackendRep


class OnnxRuntimeBackend(KernweaveBackend):
    @classmethod
    def is_compatible(cls, model: Any, device: str | None = None, **kwargs: Any) -> bool:
        return cls.supports_device(device or "CPU")

    @classmethod
    def prepare(cls, model: Any, device: str | None = None, **kwargs: Any) -> OnnxRuntimeBackendRep:
        check_device((device or "CPU").partition(":")[0])
        if isinstance(model, OnnxRuntimeBackendRep):
            return model
        if not isinstance(model, InferenceSession):
            model = InferenceSession(model, SessionOptions(kwargs.get("intra_op_num_threads", 0)))
        return OnnxRuntimeBackendRep(model)


is_compatible, supports_device = (
    OnnxRuntimeBackend.is_compatible,
    OnnxRuntimeBackend.supports_device,
)
prepare, run = OnnxRuntimeBackend.prepare, OnnxRuntimeBackend.run_model
