"""What every frontend hands to the compiler, or says when it cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernweave.ir.graph import Graph, Node


@dataclass
class Imported:
    graph: Graph
    results: list[tuple[str, str, Node]]  # source node, tensor name and value, in order


def refusal(places: Mapping[str, Sequence[str]]) -> str:
    """One message for all that is unsupported, given where each thing occurs."""
    lines = [
        f"\n  {reason}: {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for reason, names in places.items()
    ]
    return f"Kernweave does not support{''.join(lines)}"
