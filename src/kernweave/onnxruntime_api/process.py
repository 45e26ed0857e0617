"""ONNX Runtime's version, and its functions that concern the whole process."""

from __future__ import annotations

import sys
from typing import Any

from kernweave.onnxruntime_api import errors, installed
from kernweave.onnxruntime_api.errors import failure

# The release whose interface this follows. The metadata in `search_path/` names it too.
__version__ = version = "1.32.0"
package_name, cuda_version = "onnxruntime", ""

shared_threads = 0  # for sessions that do without threads of their own; 0 is the default


def get_version_string() -> str:
    return version


def get_build_info() -> str:
    return f"Kernweave, standing in for ONNX Runtime {version}"


def print_debug_info() -> None:
    print(get_build_info(), f"Python: {sys.executable} {sys.version}", sep="\n")
    print("The real ONNX Runtime:", *installed.folders() or ["not installed"])


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Set the threads of later sessions whose `use_per_session_threads` is false."""
    global shared_threads
    shared_threads = intra_op_num_threads


def set_default_logger_severity(severity: int) -> None:
    """Check the level. Kernweave writes no log of ONNX Runtime's."""
    if severity not in range(5):
        message = f"a severity is a number from 0 to 4, not {severity!r}"
        raise failure(errors.InvalidArgument, message, RuntimeError)


def set_seed(seed: int) -> None:
    """Make the random operators that have no seed of their own repeat their numbers."""
    from kernweave.runtime.routine import seed_calls

    seed_calls(seed)


def _nothing_to_set(*arguments: Any, **options: Any) -> None:
    """Kernweave has no telemetry, log, shared allocator or GPU libraries for this to act on."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_set
set_default_logger_callback = set_default_logger_verbosity = _nothing_to_set
create_and_register_allocator = create_and_register_allocator_v2 = _nothing_to_set
