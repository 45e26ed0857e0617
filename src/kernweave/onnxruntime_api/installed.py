"""Finds the real ONNX Runtime, which the stand-in hides, for its tools and for races against it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType

TYPE_CHECKING = False  # `kernweave exec` would wait for `typing` to be imported.
if TYPE_CHECKING:
    from typing import Any

# The folder that holds the stand-in package and its metadata, and how any Kernweave's ends.
_STAND_IN_END = os.path.join("onnxruntime_api", "search_path")
STAND_IN = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), _STAND_IN_END)
_EXTENSION = "onnxruntime_pybind11_state"
_NATIVE_TOOLS = ("quantize_", "get_all_operator_schema", "get_all_opkernel_def", "schemadef")

# The real package's modules, by name, if the program had imported them before the stand-in came.
displaced: dict[str, ModuleType] = {}


def without_stand_in(search_path: Iterable[str]) -> list[str]:
    return [x for x in search_path if not str(x).endswith(_STAND_IN_END)]


def folders(subpackage: str = "") -> list[str]:
    """Returns the folder of the real package, or of a part of it, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime", without_stand_in(sys.path))
    found = spec.submodule_search_locations if spec and spec.origin else None
    return [os.path.normpath(os.path.join(folder, subpackage)) for folder in found or ()]


def imported(name: str = "onnxruntime") -> ModuleType | None:
    """Returns a module of the real package, if this process has imported it."""
    module = displaced.get(name) or sys.modules.get(name)
    return None if _STAND_IN_END in (getattr(module, "__file__", None) or "") else module


@cache
def _extension() -> ModuleType | None:
    if module := imported(f"onnxruntime.capi.{_EXTENSION}"):
        return module
    spec = PathFinder.find_spec(_EXTENSION, folders("capi"))
    if not spec or not spec.loader:
        return None
    from importlib.util import module_from_spec

    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def native_tool(name: str) -> Any:
    """Returns a native function that ONNX Runtime's quantisers call, or None. None runs a model."""
    return getattr(_extension(), name, None) if name.startswith(_NATIVE_TOOLS) else None
