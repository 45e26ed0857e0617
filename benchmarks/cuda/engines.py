"""Each engine ready to be called, on device tensors of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cuda.cases import Case, Form
from kernweave.runtime.model import Model

OURS, EAGER = "kernweave", "eager"
COMPILE_MODES = {"compile": "default", "compile+graphs": "reduce-overhead"}
_WARM_UP_CALLS = 3  # PyTorch records a CUDA graph in its second call, and replays it from its third


@dataclass(frozen=True)
class Engine:
    call: Callable[[], Any]
    feeds: dict[str, Any]
    originals: dict[str, Any]  # of the feeds that a call updates
    model: Model | None = None

    def restore(self) -> None:
        for name, tensor in self.originals.items():
            self.feeds[name].copy_(tensor)

    def results(self, case: Case) -> list[np.ndarray]:
        """Those of a warm call, which is the kind that is timed."""
        for _ in range(_WARM_UP_CALLS):
            self.call()
        self.restore()
        outputs = self.call()
        if isinstance(outputs, dict):
            outputs = [outputs[name] for name in case.outputs]
        elif not isinstance(outputs, list):
            outputs = [outputs]
        return [_on_host(x) for x in (*outputs, *(self.feeds[name] for name in case.updated))]


def _on_host(value: Any) -> np.ndarray:
    import torch

    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return np.asarray((value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy())


def _placed(feeds: dict[str, Any], device: str) -> dict[str, Any]:
    return {name: tensor.to(device, copy=True) for name, tensor in feeds.items()}


def configure_torch() -> None:
    """It forgets the last row's code and graphs too."""
    import torch

    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True
    # Kernweave's float32 is the full format, and so must the reference's be.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def open_kernweave(case: Case, device: str) -> Engine:
    model, feeds = case.compile(), _placed(case.feeds, device)
    return Engine(partial(model.run, feeds), feeds, {x: case.feeds[x] for x in case.updated}, model)


def open_torch(case: Case, form: Form, kind: str, device: str) -> Engine:
    import torch

    function, feeds = form.function, _placed(form.feeds, device)
    if kind != EAGER:
        function = torch.compile(function, mode=COMPILE_MODES[kind], fullgraph=True, dynamic=False)
    if COMPILE_MODES.get(kind) == "reduce-overhead":
        # Otherwise each call copies its inputs, and one that updates them gets no graph.
        for tensor in feeds.values():
            torch._dynamo.mark_static_address(tensor)
    originals = {name: form.feeds[name] for name in case.updated}
    return Engine(partial(function, *feeds.values()), feeds, originals)
