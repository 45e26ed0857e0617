"""Kernweave compiles trained models to fused, vectorised, threaded native code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.errors import KernweaveError, UnsupportedError
from kernweave.runtime.model import Model, load

__all__ = ["KernweaveError", "compile", "load"]


def compile(
    source: Any,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    target: str = "cpu",
    precision: str | None = None,
    weights: Any = None,
    table: Any = None,
) -> Model:
    """Compile a model, or take it from the disk cache.

    `source` is an ONNX model or an AKG kernel description: a path, `hf://owner/repo/file`, bytes
    or an `onnx.ModelProto`. `shapes` maps an input's name to its shape, or an open size's name to
    a number; sizes left open are arguments of the compiled code. `threads` defaults to the cores
    that this process may use. `table` is the path of a tuning table.
    """
    # Imported here, so that loading an artifact pays for neither the compiler nor onnx.
    from kernweave.compiler import compile_source

    if precision not in (None, "f32"):
        raise UnsupportedError(f"precision {precision!r} is not supported; only 'f32' is")
    if weights is not None:
        raise UnsupportedError("weights= is not supported: these models hold their own weights")
    return compile_source(source, shapes, threads, target, table=table)
