"""Saved PyTorch programs."""

from __future__ import annotations

import io
import json
import warnings
from typing import Any

import torch

from fuzz.mutators import Files, unzipped, zipped


def saved(module: Any, example: Any, open_axes: dict[int, Any] | None = None) -> Files:
    """The members of its archive, less the stack traces and samples, which are never read."""
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module.eval(), (example,), dynamic_shapes=[open_axes])
        torch.export.save(program, buffer := io.BytesIO())
    members = {k: x for k, x in unzipped(buffer.getvalue()).items() if "sample_inputs" not in k}
    (name,) = (name for name in members if "/models/" in name)
    graph = json.loads(members.pop(name))
    for node in graph["graph_module"]["graph"]["nodes"]:
        node["metadata"] = {}
    return {name: json.dumps(graph).encode(), **members}


def programs() -> list[Files]:
    torch.manual_seed(0)
    nn, rows = torch.nn, torch.export.Dim("rows", min=3, max=64)
    archives = [
        saved(nn.Linear(4, 3), torch.zeros(5, 4), {0: rows}),
        saved(nn.Conv2d(2, 2, 3, 2, 1, bias=False), torch.zeros(1, 2, 5, 5)),
        saved(nn.Sequential(nn.Flatten(0), nn.Softmax(0)), torch.zeros(5, 4), {0: rows}),
        saved(nn.MaxPool2d(2), torch.zeros(1, 2, 4, 4)),
    ]
    return [{"program.pt2": zipped(members)} for members in archives]
