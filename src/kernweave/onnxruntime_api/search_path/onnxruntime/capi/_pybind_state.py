"""Another name for `onnxruntime_pybind11_state`."""

from .onnxruntime_pybind11_state import __all__, __dir__, __getattr__  # noqa: F401
