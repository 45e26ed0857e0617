"""The type conversions that programs which bind PyTorch tensors take from ONNX Runtime."""

from kernweave.onnxruntime_api.type_helper import IOBindingHelper, TypeHelper

__all__ = ["IOBindingHelper", "TypeHelper"]
