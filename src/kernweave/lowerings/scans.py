"""Running totals along an axis."""

from __future__ import annotations

from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.shapes import axis_in


def scan(
    b: Builder, kind: str, x: Node, axis: int, exclusive: bool = False, reverse: bool = False
) -> Node:
    """Returns the running `sum`, `prod`, `max`, `min` or `logsumexp`, as `kind` says."""
    wide = b.cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x
    order = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
    return b.cast(b.emit("scan", wide, kind=kind, axis=axis_in(axis, x.rank), **order), x.dtype)
