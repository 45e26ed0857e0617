"""What Kernweave records in `aux_info` of a graph that it wrote. Other readers ignore it."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from kernweave.frontends.dynamic_dispatch.metadata import Subgraph
from kernweave.ir.formats.bfp16 import ROUNDINGS

KEY, VERSION = "kernweave", 1


@dataclass(frozen=True)
class PortLayout:
    """An input's or output's shape for the caller, and the order of its axes in the tensor."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class OwnFields:
    rounding: str = "even"
    ports: dict[str, PortLayout] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def own_fields(graph: Subgraph) -> OwnFields | None:
    """Returns the fields, or None if Kernweave did not write the graph."""
    own = graph.place.get("aux_info", {}).get(KEY)
    if own.value is None:
        return None
    if own["version"].integer(1) > VERSION:
        own["version"].fail(f"it is newer than this release's {VERSION}; upgrade Kernweave")
    if own["rounding"].text() not in ROUNDINGS:
        own["rounding"].expect(f"one of {', '.join(ROUNDINGS)}")
    ports = {}
    for name, port in own["ports"].members().items():
        shape, axes = (tuple(n.integer(0) for n in port[x].elements()) for x in ("shape", "axes"))
        fits = name in graph.tensors and graph.tensors[name].elements == math.prod(shape)
        if not fits or sorted(axes) != list(range(len(shape))):
            port.fail("it does not fit a tensor of that name")
        ports[name] = PortLayout(shape, axes)
    return OwnFields(own["rounding"].value, ports)
