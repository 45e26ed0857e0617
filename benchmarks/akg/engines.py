"""The peers, as engines for `kernweave.timing.engine_process`. Their model is the description."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.akg.kernel import Kernel
from benchmarks.akg.reference import evaluate
from benchmarks.akg.torch_source import torch_function, torch_operand
from kernweave.timing.engine_process import Call, Feeds, Opener


def numpy(job: dict[str, Any], feeds: Feeds) -> tuple[str, Opener]:
    kernel = Kernel.read(Path(job["model"]))
    names = [x.name for x in kernel.real_outputs]

    def call() -> list[np.ndarray]:
        outputs, updated = evaluate(kernel, feeds, np.float32)
        for name, array in updated.items():
            feeds[name][...] = array
        return [outputs[name] for name in names]

    return np.__version__, lambda: call


def torch_native(job: dict[str, Any], feeds: Feeds, plain: bool = False) -> tuple[str, Opener]:
    import torch

    torch.set_num_threads(job["threads"])
    torch.set_grad_enabled(False)
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    kernel = Kernel.read(Path(job["model"]))

    def open_model() -> Call:
        torch.compiler.reset()
        compiled = torch.compile(torch_function(kernel, plain), fullgraph=True, dynamic=False)
        return partial(compiled, *(torch_operand(feeds[x.name], plain) for x in kernel.inputs))

    return str(torch.__version__), open_model


torch_plain = partial(torch_native, plain=True)
