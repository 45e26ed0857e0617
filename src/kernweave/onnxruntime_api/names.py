"""ONNX Runtime's names, with the module that defines each. Nothing is imported before its use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import SimpleNamespace

TYPE_CHECKING = False  # `kernweave exec` would wait for `typing` to be imported.
if TYPE_CHECKING:
    from typing import Any


def _homes(**names_by_module: str) -> dict[str, str]:
    return {
        name: "kernweave.session" if module == "session" else f"{__package__}.{module}"
        for module, names in names_by_module.items()
        for name in names.split()
    }


# The names of the package `onnxruntime`.
PUBLIC = _homes(
    binding="IOBinding SessionIOBinding",
    describing="ModelMetadata NodeArg",
    devices="OrtArenaCfg OrtDevice OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpDevice "
    "OrtHardwareDevice OrtMemoryInfo get_ep_devices",
    enums="ExecutionMode ExecutionOrder GraphOptimizationLevel OrtAllocatorType OrtCompileApiFlags "
    "OrtDeviceMemoryType OrtDeviceVendorId OrtExecutionProviderDevicePolicy OrtHardwareDeviceType "
    "OrtMemType OrtMemoryInfoDeviceType OrtSparseFormat",
    model_compiler="ModelCompiler",
    options="RunOptions SessionOptions",
    process="__version__ create_and_register_allocator create_and_register_allocator_v2 "
    "cuda_version disable_telemetry_events enable_telemetry_events get_build_info "
    "get_version_string has_collective_ops package_name preload_dlls print_debug_info "
    "set_default_logger_callback set_default_logger_severity set_default_logger_verbosity "
    "set_global_thread_pool_sizes set_seed version",
    providers="get_all_providers get_available_providers get_device",
    refused="AdapterFormat LoraAdapter SparseTensor register_execution_provider_library "
    "unregister_execution_provider_library",
    session="InferenceSession",
    values="OrtValue copy_tensors",
)
# These add the names that only the modules in `onnxruntime.capi` have.
ALL = PUBLIC | _homes(
    enums="ArenaExtendStrategy",
    errors="DeviceReset EPFail EngineError Fail InvalidArgument InvalidGraph InvalidProtobuf "
    "ModelLoadCanceled ModelLoaded ModelRequiresCompilation NoModel NoSuchFile NotFound "
    "NotImplemented RuntimeException",
    session="Session",
)


def lazy_module(
    module: str, homes: Mapping[str, str], otherwise: Callable[[str], Any] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns `__getattr__` and `__dir__` for a module that offers the names in `homes`.

    `otherwise` looks up any other name, and returns None if there is none.
    """
    namespace = vars(sys.modules[module])

    def get(name: str) -> Any:
        if name in homes:
            from kernweave.support.collector import rare_collections

            with rare_collections():
                return namespace.setdefault(name, getattr(import_module(homes[name]), name))
        if otherwise and (found := otherwise(name)) is not None:
            return found
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get, lambda: sorted({*namespace, *homes})


def internals(name: str) -> Any:
    """Returns what stands for `onnxruntime.capi` after `import kernweave as ort`."""
    if name != "capi":
        return None
    state = SimpleNamespace(**{x: getattr(import_module(home), x) for x, home in ALL.items()})
    return SimpleNamespace(
        onnxruntime_pybind11_state=state,
        _pybind_state=state,
        onnxruntime_inference_collection=state,
    )
