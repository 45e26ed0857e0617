"""Restates operators from before opset 11 in their later forms, which the converters expect."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import UnsupportedError, check

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _append_lists(s: Site, *lists: Sequence[int] | None) -> None:
    """Passes lists that were once attributes as constant inputs, after the first input."""
    s.inputs = [s[0], *(None if x is None else s.b.constant(x, INT64) for x in lists)]


def _align(s: Site, axis: int) -> None:
    """Lines the second operand's first axis up with this axis of the first operand."""
    spare = s[0].rank - axis_in(axis, s[0].rank) - s[1].rank
    check(spare >= 0, f"{s[1]} does not fit {s[0]} from axis {axis} on")
    s.inputs = [s[0], s.b.reshape(s[1], (*s[1].shape, *[1] * spare))]


def _broadcast(s: Site) -> None:
    wanted, axis = s.attr("broadcast", 0), s.attr("axis", None)
    if wanted and axis is not None and s[1].size != 1:
        _align(s, axis)


def _slope_by_channel(s: Site) -> None:
    if s[1].rank == 1 < s[0].rank:
        _align(s, 1)


def _clip(s: Site) -> None:
    limits = s.attr("min", -_LARGEST_FLOAT), s.attr("max", _LARGEST_FLOAT)
    s.inputs = [s[0], *(s.b.constant(limit, s[0].dtype) for limit in limits)]


def _pad(s: Site) -> None:
    if s.opset < 2:
        raise UnsupportedError("'paddings', whose order opset 1 gives in two ways")
    _append_lists(s, s.attr("pads"))
    s.inputs.append(s.b.constant(s.attr("value", 0.0), s[0].dtype))


def _tile(s: Site) -> None:
    repeats = [1] * s[0].rank
    repeats[axis_in(int(s.constant(2).item()), s[0].rank)] = int(s.constant(1).item())
    _append_lists(s, repeats)


def _dropout(s: Site) -> None:
    if not s.attr("is_test", 0):
        raise UnsupportedError("is_test=0, which engines ignore")


def _batch_norm(s: Site) -> None:
    s.attr("is_test", None)  # the number of outputs tells the mode
    if not s.attr("spatial", 1):
        raise UnsupportedError("statistics for each position")


_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
# For each operator, the first opset of its later form, and how to get there.
_UPGRADES: dict[str, tuple[int, Callable[[Site], object]]] = {
    **dict.fromkeys(_BINARY, (7, _broadcast)),
    "BatchNormalization": (9, _batch_norm),
    "Clip": (11, _clip),
    "Dropout": (7, _dropout),
    "Gemm": (7, lambda s: s.attr("broadcast", None)),
    "Pad": (11, _pad),
    "PRelu": (7, _slope_by_channel),
    "Reshape": (5, lambda s: _append_lists(s, s.attr("shape"))),
    "Slice": (
        10,
        lambda s: _append_lists(s, s.attr("starts"), s.attr("ends"), s.attr("axes", None)),
    ),
    "Tile": (6, _tile),
}


def with_older_forms(name: str, converter: Converter) -> Converter:
    """Wraps a converter so that it also takes the operator's older forms."""
    since, upgrade = _UPGRADES.get(name, (0, lambda s: None))

    def convert(s: Site) -> Node | Sequence[Node]:
        if s.opset < 6:
            s.attr("consumed_inputs", None)  # a hint about memory
        if s.opset < since:
            upgrade(s)
        return converter(s)

    return convert
