"""The names of ONNX Runtime's extension module, among which are its exceptions."""

from kernweave.onnxruntime_api import installed, names

__all__ = [name for name in names.ALL if not name.startswith("_")]
__getattr__, __dir__ = names.lazy_module(__name__, names.ALL, installed.native_tool)
