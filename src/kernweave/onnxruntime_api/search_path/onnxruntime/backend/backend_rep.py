"""A model that `onnxruntime.backend` has prepared."""

from typing import Any

from kernweave.onnx_backend import KernweaveRep
from kernweave.session import InferenceSession


class OnnxRuntimeBackendRep(KernweaveRep):
    def __init__(self, session: InferenceSession) -> None:
        super().__init__(session, [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        return list(super().run(inputs))
