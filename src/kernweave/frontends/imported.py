"""What every frontend hands to the compiler, or says when it cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernweave.errors import ModelError
from kernweave.ir.graph import Graph, Node


@dataclass
class Imported:
    graph: Graph
    results: list[tuple[str, str, Node]]  # source node, tensor name and value, in order


def check_fixed_shapes(declared: Mapping[str, tuple[int, ...]], shapes: Mapping[str, Any]) -> None:
    """For a format with no open sizes, `shapes` can only repeat what the file says."""
    for name, shape in shapes.items():
        if name not in declared:
            raise ModelError(f"shapes names {name!r}, but the inputs are {list(declared)}")
        if not isinstance(shape, list | tuple) or tuple(shape) != declared[name]:
            fixed = list(declared[name])
            raise ModelError(f"input {name!r} has the fixed shape {fixed}, not {shape!r}")


def refusal(places: Mapping[str, Sequence[str]]) -> str:
    """One message for all that is unsupported, given where each thing occurs."""
    lines = [
        f"\n  {reason}: {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for reason, names in places.items()
    ]
    return f"Kernweave does not support{''.join(lines)}"
