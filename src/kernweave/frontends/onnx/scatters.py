"""The scatter operators, which write at indices that a tensor gives."""

from __future__ import annotations

from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import Node
from kernweave.lowerings.scatters import scatter_elements, scatter_nd
from kernweave.support.errors import check

_KINDS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def _kind(s: Site) -> str | None:
    name = s.attr("reduction", "none")
    check(name in _KINDS, f"the reduction {name!r} is not one of {', '.join(_KINDS)}")
    return _KINDS[name]


def _elements(s: Site) -> Node:
    return scatter_elements(s.b, s[0], s[1], s[2], s.attr("axis", 0), _kind(s))


CONVERTERS: dict[str, Converter] = {
    "Scatter": _elements,
    "ScatterElements": _elements,
    "ScatterND": lambda s: scatter_nd(s.b, s[0], s[1], s[2], _kind(s)),
}
