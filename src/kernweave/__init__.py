"""Kernweave compiles trained models to fused, vectorised, threaded native code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernweave.generation.qsa_cache import QSACache
from kernweave.runtime.loading import load
from kernweave.runtime.model import Model
from kernweave.support.errors import KernweaveError, UnsupportedError, memory_to

if TYPE_CHECKING:
    from kernweave.generation.decoder import Decoder
    from kernweave.onnxruntime_api.options import SessionOptions
    from kernweave.session import InferenceSession

__all__ = [
    "Decoder",
    "InferenceSession",
    "KernweaveError",
    "QSACache",
    "SessionOptions",
    "compile",
    "load",
]

# These need the compiler, so they are imported at their first use.
_HOMES = {
    "Decoder": "kernweave.generation.decoder",
    "InferenceSession": "kernweave.session",
    "SessionOptions": "kernweave.onnxruntime_api.options",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernweave' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


@memory_to("compile the model", UnsupportedError)
def compile(
    source: Any,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    target: str = "cpu",
    precision: str | None = None,
    weights: Any = None,
    table: Any = None,
    *,
    keep_float: Sequence[str] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Model:
    """Compile a model, or take it from the disk cache.

    `source` is an ONNX model, a PyTorch program, an AKG kernel description or a DynamicDispatch
    graph: a path, `hf://owner/repo/file`, bytes, an `onnx.ModelProto` or an `ExportedProgram`.
    `shapes` maps an input's name to its shape, or an open size's name to a number; sizes left open
    are arguments of the compiled code. `threads` defaults to the cores that this process may use.
    `table` is a tuning table's path.

    `precision` narrows the layers' weights: "f16", "bf16", "fp8", "bfp16", "int8" or "int4". Those
    whose node names match a pattern in `keep_float` stay as they are.

    A DynamicDispatch graph takes `weights` (a safetensors checkpoint, a state dict or "random")
    and `parameters` that its file omits. It rounds to its declared types unless `precision` is set.
    """
    # Imported here, so that loading an artifact pays for neither the compiler nor onnx.
    from kernweave.driver.pipeline import compile_source
    from kernweave.frontends.sources import locate
    from kernweave.passes.precision.rounding import Precision

    narrowed = Precision.of(precision, keep_float)
    found = locate(source).completed(weights, parameters, precision)
    return compile_source(found, shapes, threads, target, table=table, precision=narrowed)
