"""What every frontend returns to the compiler, and the errors that it raises when it cannot."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernweave.ir.graph import Graph, Node
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.printable import lines


@dataclass
class Imported:
    """A model's graph, and the value of each tensor that the model's file names."""

    graph: Graph
    results: list[tuple[Origin, str, Node]]  # source node, tensor name and value, in order
    # Returns the graph in which open sizes of 1 broadcast, if `graph` needs them to be equal.
    general: Callable[[], Graph] | None = None
    is_general_deferred: bool = False  # whether there may be such a graph, though none was made
    # The inputs that start as zeros, each with the output that gives its value for the next call.
    state: Mapping[str, str] = field(default_factory=dict)


def check_fixed_shapes(declared: Mapping[str, tuple[int, ...]], shapes: Mapping[str, Any]) -> None:
    """Checks that `shapes` only repeats what the file says, for a format with no dynamic shapes."""
    for name, shape in shapes.items():
        if name not in declared:
            raise ModelError(f"shapes names {name!r}, but the inputs are {list(declared)}")
        if not isinstance(shape, list | tuple) or tuple(shape) != declared[name]:
            fixed = list(declared[name])
            raise ModelError(f"input {name!r} has the fixed shape {fixed}, not {shape!r}")


def refusal(places: Mapping[str, Sequence[str]]) -> str:
    """Returns one message for everything unsupported, given the nodes where each reason occurs."""
    return lines("Kernweave does not support", *_listed(places))


def _listed(places: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        f"  {reason}: {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for reason, names in places.items()
    ]


class NeedsCall(UnsupportedError):
    """Raised when the graph depends on more than the inputs' types, so only a call can settle it.

    The caller imports the model again, giving what the call shows. For each input in `values` that
    is an array. For each input in `structured`, or for every input if `sizes` is set, it is a dtype
    and a shape, a list of those, or None. For any other input in `unranked` it is the rank.
    """

    def __init__(
        self,
        places: Mapping[str, Sequence[str]],
        structured: Collection[str],
        unranked: Collection[str],
        values: set[str],
        sizes: bool,
    ) -> None:
        heading = "this model is compiled as it is called, and so can only be run, because it has"
        super().__init__(lines(heading, *_listed(places)))
        self.structured, self.values, self.sizes = structured, values, sizes
        self.unranked = unranked
