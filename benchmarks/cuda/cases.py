"""A network or an AKG kernel as each engine takes it, with the results that are right."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import kernweave
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import Kernel
from benchmarks.akg.measure import output_error, tolerance
from benchmarks.akg.reference import evaluate
from benchmarks.akg.torch_source import torch_function, torch_operand, works_on_pairs
from benchmarks.cuda.networks import Network
from benchmarks.models import export
from kernweave.runtime.model import Model
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError

# PyTorch's name for each type, and the relative error that a whole network may have in it.
DTYPES = {"f16": ("float16", 1e-2), "bf16": ("bfloat16", 5e-2), "f32": ("float32", 1e-4)}
PAIRS = "complex as pairs"


@dataclass(frozen=True)
class Form:
    """One way for PyTorch to do the work."""

    function: Callable[..., Any]
    feeds: dict[str, Any]  # on the host, in the function's order


@dataclass(frozen=True)
class Case:
    compile: Callable[[], Model]
    feeds: dict[str, Any]  # Kernweave's, on the host
    forms: dict[str, Form]  # by how each departs from the declared types
    outputs: Sequence[str]
    updated: Sequence[str]
    expected: list[np.ndarray]  # the outputs, and then the updated inputs
    error: Callable[[np.ndarray, np.ndarray], float]
    tolerance: float


def network_case(network: Network, dtype: str, exporter: str, device: str) -> Case:
    import torch

    def typed(tensor: Any, kind: Any) -> Any:
        return tensor.to(kind) if tensor.is_floating_point() else tensor

    type_name, allowed = DTYPES[dtype]
    kind = getattr(torch, type_name)
    module = network.build().to(kind)
    feeds = {name: typed(torch.from_numpy(x), kind) for name, x in network.feeds().items()}

    # From the rounded weights and inputs, so that an engine answers only for its arithmetic.
    exact = copy.deepcopy(module).to(device, torch.float32)
    with torch.inference_mode():
        expected = exact(*(typed(x, torch.float32).to(device) for x in feeds.values())).cpu()
    if not (expected.isfinite().all() and expected.std() > 0):
        raise KernweaveError("the float32 result is constant or not finite, so it checks nothing")

    def compile_ours() -> Model:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that tracing fixes the sizes, which is meant
            export(module, feeds, exporter, path := Path(folder, "model.onnx"))
            return kernweave.compile(path, target="cuda")

    peer = Form(copy.deepcopy(module).to(device), feeds)
    if network.channels_last:
        last = {"memory_format": torch.channels_last}
        laid_out = {name: x.contiguous(**last) for name, x in feeds.items()}
        peer = Form(copy.deepcopy(module).to(device, **last), laid_out)
    return Case(
        compile_ours, feeds, {"": peer}, ["output"], [], [expected.numpy()], relative_error, allowed
    )


def kernel_case(path: Path, device: str) -> Case:
    """A description fixes its own types, so its reference is the corpus's, in NumPy."""
    import torch

    kernel = Kernel.read(path)
    arrays = make_inputs(kernel)
    outputs, updated = evaluate(kernel, arrays)

    def form(plain: bool) -> Form:
        feeds = {name: torch_operand(x, plain) for name, x in arrays.items()}
        return Form(torch_function(kernel, plain, device), feeds)

    return Case(
        compile=lambda: kernweave.compile(path, target="cuda"),
        feeds={name: torch.from_numpy(x) for name, x in arrays.items()},
        # Inductor generates no code for complex numbers.
        forms={"": form(False)} | ({PAIRS: form(True)} if works_on_pairs(kernel) else {}),
        outputs=[x.name for x in kernel.real_outputs],
        updated=list(updated),
        expected=[*(outputs[x.name] for x in kernel.real_outputs), *updated.values()],
        error=output_error,
        tolerance=tolerance(kernel),
    )
