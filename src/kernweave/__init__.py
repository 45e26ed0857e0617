"""Kernweave compiles trained models to fused, vectorised, threaded native code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernweave.onnxruntime_api import names as _names
from kernweave.support import own_source  # noqa: F401  It notes the source files as they are now.

TYPE_CHECKING = False  # `kernweave exec` would wait for `typing` to be imported.
if TYPE_CHECKING:
    from typing import Any

    from kernweave.budget.choice import PrecisionChoice
    from kernweave.budget.choosing import choose_precision
    from kernweave.generation.decoder import Decoder
    from kernweave.generation.qsa_cache import QSACache
    from kernweave.onnxruntime_api.options import RunOptions, SessionOptions
    from kernweave.onnxruntime_api.replacing import replace_onnxruntime
    from kernweave.onnxruntime_api.values import OrtValue
    from kernweave.runtime.loading import load
    from kernweave.runtime.model import Model
    from kernweave.session import InferenceSession
    from kernweave.support.errors import KernweaveError

__all__ = [
    "Decoder",
    "InferenceSession",
    "KernweaveError",
    "OrtValue",
    "PrecisionChoice",
    "QSACache",
    "RunOptions",
    "SessionOptions",
    "choose_precision",
    "compile",
    "load",
    "replace_onnxruntime",
]

# Each is imported at its first use, so that `kernweave exec` does not even wait for NumPy.
_HOMES = {
    "Decoder": "kernweave.generation.decoder",
    "PrecisionChoice": "kernweave.budget.choice",
    "choose_precision": "kernweave.budget.choosing",
    "KernweaveError": "kernweave.support.errors",
    "Model": "kernweave.runtime.model",
    "QSACache": "kernweave.generation.qsa_cache",
    "load": "kernweave.runtime.loading",
    "replace_onnxruntime": "kernweave.onnxruntime_api.replacing",
    **_names.PUBLIC,
}
_lazy_name, __dir__ = _names.lazy_module(__name__, _HOMES, _names.internals)


def __getattr__(name: str) -> Any:
    return _lazy_name(name)


def compile(
    source: Any,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    target: str = "cpu",
    precision: Any = None,
    weights: Any = None,
    table: Any = None,
    *,
    keep_float: Sequence[str] | None = None,
    parameters: Mapping[str, Any] | None = None,
    max_error: float | None = None,
    samples: Any = None,
) -> Model:
    """Compile a model to native code, or take the result of an earlier compile from the cache.

    Args:
        source: An ONNX model, an exported PyTorch program, an AKG kernel description, a
            DynamicDispatch graph or an artifact. Give a path, `hf://owner/repo/file`, bytes, an
            `onnx.ModelProto` or an `ExportedProgram`. The format is told from the content.
        shapes: Maps an input's name to its shape, or an open size's name to a number. In a
            shape, a number fixes an axis, a name opens it, and `None` keeps it as declared. The
            compiled code takes any value for a size that stays open.
        threads: How many threads share a call. The default is the number of physical cores that
            this process may use.
        target: The processor to compile for: `"cpu"` for this machine's, a name such as
            `"x86-64-v3"` or `"cuda"`, or several CPU targets joined by commas.
        precision: The format to store the layers' weights in: `"f32"`, `"f16"`, `"bf16"`,
            `"int16"`, `"fp8"`, `"bfp16"`, `"int8"` or `"int4"`. It may also be a
            `PrecisionChoice`, or the path of a stored one. Without it, a model keeps its own
            types, and a DynamicDispatch graph rounds to the types that it declares.
        weights: The weights of a DynamicDispatch graph: the path of a safetensors checkpoint, a
            state dict, or `"random"`.
        table: The path of a tuning table to take schedules from.
        keep_float: Patterns for the node names of layers that `precision` leaves alone. In a
            pattern, `*` matches anything.
        parameters: The parameters of a DynamicDispatch graph's ops that its file omits.
        max_error: An error budget, in place of `precision`. Each layer gets the fastest format that
            keeps the outputs' relative error on `samples` within it. `choose_precision` makes the
            same search, and returns its report.
        samples: Real inputs, in any form that `choose_precision` takes. `max_error` needs them.
            With the precision `"int8"` or `"int4"` they guide the rounding, which lowers its error.

    Returns:
        The compiled model, ready to be called.

    Raises:
        KernweaveError: The model cannot be read, is malformed or needs something that Kernweave
            lacks; an option is invalid; this machine cannot run the target; or memory ran out.
    """
    from kernweave.support.collector import rare_collections
    from kernweave.support.errors import UnsupportedError, memory_to

    with rare_collections():
        from dataclasses import replace

        from kernweave.driver.opening import compile_source
        from kernweave.driver.options import CompileOptions, read_table
        from kernweave.frontends.sources import locate
        from kernweave.passes.precision.request import Precision

    with memory_to("compile the model", UnsupportedError):
        tuned = read_table(table)
        options = CompileOptions(shapes=shapes, threads=threads, target=target, table=tuned)
        if max_error is None:
            narrow = Precision.of(precision, keep_float)
            found = locate(source).completed(weights, parameters, precision)
            if samples is not None:
                from kernweave.frontends.formats import open_model_file
                from kernweave.workload.samples import with_samples

                narrow = with_samples(
                    narrow, samples, lambda: [*open_model_file(found).axis_names()]
                )
            return compile_source(found, replace(options, precision=narrow))
        from kernweave.budget.choosing import compile_within
        from kernweave.budget.request import Request

        request = Request.of(max_error, samples, precision, keep_float)
        found = locate(source).completed(weights, parameters, "f32")
        return compile_within(found, options, request)
