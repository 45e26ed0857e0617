"""ONNX Runtime's quantisers and optimisers, as functions from one model to another."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnx import ModelProto

from benchmarks.models import Feeds


def _through_files(model: ModelProto, tool: Callable[[str, str], None]) -> ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        onnx.save(model, source)
        tool(str(source), str(result))
        return onnx.load(result)


def operators(model: ModelProto) -> set[str]:
    return {
        f"{x.domain}.{x.op_type}".removeprefix(".").removeprefix("com.microsoft.")
        for x in model.graph.node
    }


def dynamic(model: ModelProto, weights: str = "QInt8", **options: Any) -> ModelProto:
    from onnxruntime import quantization as q

    options |= {"weight_type": q.QuantType[weights]}
    return _through_files(model, lambda *paths: q.quantize_dynamic(*paths, **options))


def static(
    model: ModelProto,
    samples: Iterable[Feeds],
    form: str = "QOperator",
    activations: str = "QUInt8",
    weights: str = "QInt8",
    **options: Any,
) -> ModelProto:
    from onnxruntime import quantization as q

    left = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(left, None))
    options |= {"quant_format": q.QuantFormat[form], "weight_type": q.QuantType[weights]}
    options |= {"activation_type": q.QuantType[activations]}
    return _through_files(model, lambda *paths: q.quantize_static(*paths, reader, **options))


def saved(model: ModelProto, level: str = "EXTENDED") -> ModelProto:
    """Returns what a session writes to `optimized_model_filepath`."""
    import onnxruntime

    def optimise(source: str, result: str) -> None:
        options = onnxruntime.SessionOptions()
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath, options.log_severity_level = result, 4
        onnxruntime.InferenceSession(source, options)

    return _through_files(model, optimise)


def in_blocks(model: ModelProto, form: str = "QOperator", **options: Any) -> ModelProto:
    """Gives the weights a few bits each."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    quantiser = MatMulNBitsQuantizer(copy, quant_format=QuantFormat[form], **options)
    quantiser.process()
    quantised: ModelProto = quantiser.model.model
    return quantised


def fused(model: ModelProto, kind: str, heads: int, width: int) -> ModelProto:
    """Returns what the optimiser for transformers writes."""
    from onnxruntime.transformers.optimizer import optimize_model

    def optimise(source: str, result: str) -> None:
        optimize_model(source, kind, heads, width, opt_level=0).save_model_to_file(result)

    return _through_files(model, optimise)
