"""The module in which ONNX Runtime defines `InferenceSession`, `IOBinding` and `OrtValue`."""

from .onnxruntime_pybind11_state import __all__, __dir__, __getattr__  # noqa: F401
