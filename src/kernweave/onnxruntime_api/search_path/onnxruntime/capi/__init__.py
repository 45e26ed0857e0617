"""The internals of ONNX Runtime that other packages import."""

from kernweave.onnxruntime_api import installed

from . import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state

__path__ += installed.folders("capi")
__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
