"""The `onnx.backend` interface under ONNX Runtime's names."""

from .backend import is_compatible, prepare, run, supports_device

__all__ = ["is_compatible", "prepare", "run", "supports_device"]
