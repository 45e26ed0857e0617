"""Squeeze without axes, whose rank depends on which of the open sizes turn out to be 1."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.contract.symbolic import Dim, Shape, maximum, minimum, total
from kernweave.frontends.onnx.registry import CONVERTERS
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.values import Reshaped, Value, choice_of, equals
from kernweave.ir.graph import Node


def _remaining(shape: Shape, ones: Sequence[Dim], dropped: int) -> Shape:
    """Returns the sizes that remain, if so many of them are 1. `ones` says which are."""

    def size_at(place: int) -> Dim:
        axes = [
            axis
            for axis in range(place, place + dropped + 1)
            if axis - place <= sum(x != 0 for x in ones[:axis])
            and dropped - (axis - place) <= sum(x != 0 for x in ones[axis + 1 :])
        ]
        if len({shape[axis] for axis in axes}) == 1:
            return shape[axes[0]]
        return total(
            shape[a] * minimum(maximum(shape[a] - 1, 0), 1) * equals(total(ones[:a]), a - place)
            for a in axes
        )

    return tuple(map(size_at, range(len(shape) - dropped)))


def _squeeze(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    if s.integers(1, "axes"):
        squeezed = CONVERTERS["Squeeze"](s)
        return [squeezed] if isinstance(squeezed, Node) else squeezed
    x = s.b.reshape(s[0], [size for size in s[0].shape if size != 1])
    ones = [equals(size, 1) for size in x.shape]
    counts = range(sum(one != 0 for one in ones) + 1)
    return [
        choice_of(s.b, total(ones), {n: Reshaped(x, _remaining(x.shape, ones, n)) for n in counts})
    ]


STRUCTURES: dict[str, Structure] = {"Squeeze": _squeeze}
