"""ONNX Runtime's quantisers and optimisers, as functions from one model to another."""

import tempfile
from pathlib import Path

import onnx


def _through_files(model, tool):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        onnx.save(model, source)
        tool(str(source), str(result))
        return onnx.load(result)


def operators(model):
    return {
        f"{x.domain}.{x.op_type}".removeprefix(".").removeprefix("com.microsoft.")
        for x in model.graph.node
    }


def dynamic(model, weights="QInt8", **options):
    from onnxruntime import quantization as q

    options |= {"weight_type": q.QuantType[weights]}
    return _through_files(model, lambda *paths: q.quantize_dynamic(*paths, **options))


def static(model, samples, form="QOperator", activations="QUInt8", weights="QInt8", **options):
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        left = iter(samples)

        def get_next(self):
            return next(self.left, None)

    options |= {"quant_format": q.QuantFormat[form], "weight_type": q.QuantType[weights]}
    options |= {"activation_type": q.QuantType[activations]}
    return _through_files(model, lambda *paths: q.quantize_static(*paths, Samples(), **options))


def saved(model, level="EXTENDED"):
    """What a session writes to `optimized_model_filepath`."""
    import onnxruntime

    def optimise(source, result):
        options = onnxruntime.SessionOptions()
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath, options.log_severity_level = result, 4
        onnxruntime.InferenceSession(source, options)

    return _through_files(model, optimise)


def in_blocks(model, form="QOperator", **options):
    """Gives the weights a few bits each."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    quantiser = MatMulNBitsQuantizer(copy, quant_format=QuantFormat[form], **options)
    quantiser.process()
    return quantiser.model.model


def fused(model, kind, heads, width):
    """What the optimiser for transformers writes."""
    from onnxruntime.transformers.optimizer import optimize_model

    def optimise(source, result):
        optimize_model(source, kind, heads, width, opt_level=0).save_model_to_file(result)

    return _through_files(model, optimise)
