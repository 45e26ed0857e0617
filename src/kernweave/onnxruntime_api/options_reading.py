"""Reads an options object, which may be Kernweave's or ONNX Runtime's."""

from __future__ import annotations

from typing import Any

from kernweave.support.errors import InputError


def is_onnxruntimes(value: Any) -> bool:
    """Whether the value is an instance of one of ONNX Runtime's classes."""
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(value).__mro__)


def config_entry(options: Any, key: str) -> str:
    """Returns an entry of our options or of ONNX Runtime's, or "" if it has not been set."""
    try:
        return str(options.get_session_config_entry(key))
    except (InputError, RuntimeError):  # The second is ONNX Runtime's.
        return ""
