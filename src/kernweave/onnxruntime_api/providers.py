"""Execution providers, and the checks that a session or a value is meant for the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.errors import failure
from kernweave.support.printable import printable

PROVIDER = "CPUExecutionProvider"
_OTHER_PROVIDERS = "Tensorrt CUDA MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml "
_OTHER_PROVIDERS += "Rknpu WebNN WebGpu Xnnpack CANN Azure"


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    """Return the names that ONNX Runtime knows, against which programs check their settings."""
    return [*(f"{name}ExecutionProvider" for name in _OTHER_PROVIDERS.split()), PROVIDER]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Any, options: Any, stacklevel: int) -> None:
    """Refuses a malformed list of providers, and warns of any that is not the CPU's."""
    if providers is None:
        return
    if not isinstance(providers, Sequence):
        raise failure(errors.InvalidArgument, "providers must be a sequence", ValueError)
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            message = "provider_options must have an entry for each of the providers"
            raise failure(errors.InvalidArgument, message, ValueError)
        providers = list(zip(providers, options, strict=True))
    others = []
    for provider in [providers] if isinstance(providers, str) else providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                others += [name] * (name != PROVIDER)
            case _:
                message = f"a provider is a name or a (name, dict) pair, not {provider!r}"
                raise failure(errors.InvalidArgument, message, ValueError)
    if others:
        message = f"Kernweave runs this on the CPU, not on {others[0]}"
        warnings.warn(printable(message), stacklevel=stacklevel + 1)


def check_device(device_type: Any) -> None:
    if not isinstance(device_type, str) or device_type.lower() != "cpu":
        message = f"a session's values lie on the CPU, and cannot lie on {device_type!r}"
        raise failure(errors.NotImplemented, message, RuntimeError)
