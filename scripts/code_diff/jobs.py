"""The fixed set of models, and the `kernweave` command lines that compile them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from benchmarks import networks
from fuzz.mutators import Files
from fuzz.seeds import dispatch_graphs, kernels, language_models, onnx_models
from kernweave.machine.target import GPUS, TARGETS
from scripts.code_diff import corners

# A command line for each name. The command writes its result to `out` or to standard output.
Jobs = dict[str, list[str]]

_ALL_TARGETS = [*TARGETS, *GPUS]
_MAIN_TARGETS = ["x86-64-v4+vnni", "x86-64-v3", "aarch64+dotprod", "cuda:sm_80"]
_CORNER_TARGETS = [*_MAIN_TARGETS, "x86-64"]
_PRECISIONS = ["f16", "bf16", "int16", "fp8", "bfp16", "int8", "int4"]


def _file_of(model: onnx.ModelProto) -> Files:
    return {"model.onnx": model.SerializeToString()}


def _write(folder: Path, family: str, models: Sequence[Files]) -> dict[str, str]:
    """Writes each model to a folder of its own, and returns the path of its first file."""
    paths = {}
    for number, files in enumerate(models):
        (home := folder / f"{family}-{number}").mkdir(parents=True)
        for name, content in files.items():
            (home / name).write_bytes(content)
        paths[home.name] = str(home / next(iter(files)))
    return paths


def _compiles(models: Mapping[str, str], targets: Sequence[str], precision: str = "") -> Jobs:
    narrow = ["--precision", precision] if precision else []
    return {
        "/".join(filter(None, [target, precision, name])): [
            *("compile", path, "--target", target, "-o", "out", *narrow)
        ]
        for target in targets
        for name, path in models.items()
    }


def write_models(folder: Path) -> Jobs:
    """Writes the models, so that both commits compile the very same files."""
    from fuzz.seeds import torch_programs  # imports PyTorch

    layered = [networks.small_encoder(1, 128, 2), networks.residual_blocks(1, 64)]
    fixed = [networks.siglip_layers(1, 64, 64, 2, 128), networks.lstm(6, 16, 48)]
    layers = _write(folder, "layers", list(map(_file_of, layered + fixed)))
    layers |= _write(folder, "decoder", language_models.decoders_and_weights()[::2])
    large = _write(folder, "large", corners.large_models())
    formats = _write(folder, "onnx", onnx_models.own_models())
    formats |= _write(folder, "akg", kernels.descriptions())
    formats |= _write(folder, "dynamic-dispatch", dispatch_graphs.graphs())
    formats |= _write(folder, "torch", torch_programs.programs())
    rare = _write(folder, "corner", corners.models())
    operators = _write(folder, "operator", onnx_models.node_tests())

    jobs = _compiles(layers | large, _ALL_TARGETS) | _compiles(formats, _MAIN_TARGETS)
    jobs |= _compiles(operators, ["x86-64-v3"])
    jobs |= _compiles(dict(list(operators.items())[::5]), ["cuda:sm_80"])
    jobs |= _compiles(rare, _CORNER_TARGETS)
    for precision in ("fp8", "int4"):
        jobs |= _compiles(dict(list(rare.items())[:2]), _CORNER_TARGETS, precision)
    for precision in _PRECISIONS:
        jobs |= _compiles(layers, _MAIN_TARGETS, precision)
    jobs |= _compiles(layers, ["x86-64-v4+vnni+bf16"], "bf16")
    for target in ("x86-64-v3", "aarch64"):
        jobs[f"c/{target}"] = ["export", layers["layers-0"], "--format", "c", "-o", "out"]
        jobs[f"c/{target}"] += ["--target", target]
    jobs["ipu21/layers-2"] = ["plan", layers["layers-2"], "--target", "ipu21", "--json"]
    return jobs
