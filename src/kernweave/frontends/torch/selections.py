"""Operators whose results have sizes that depend on the data, and numbers read from tensors."""

from __future__ import annotations

from kernweave.contract.signature import LARGEST_SIZE
from kernweave.contract.symbolic import Dim, maximum
from kernweave.frontends.torch.site import Converter, Site, named
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT64, INT64, Node
from kernweave.lowerings.scans import scan
from kernweave.lowerings.scatters import scatter
from kernweave.lowerings.selections import compress, non_zero, unique


def _item(s: Site, x: Node) -> Node | Dim:
    b, x = s.b, s.b.reshape(x, ())
    if x.dtype.kind not in "iub":
        return b.cast(x, FLOAT64)
    (number,) = b.measured(x if x.dtype.kind == "i" else b.cast(x, INT64), signed=True)
    b.require(LARGEST_SIZE - 1, ">=", maximum(number, -number), "the number is too large")
    return number


def _masked_select(s: Site, x: Node, mask: Node) -> Node:
    shape = s.b.joint_shape(x.shape, mask.shape)
    return compress(s.b, s.b.broadcast(x, shape), s.b.broadcast(mask, shape), None)


def _unique(
    s: Site, x: Node, dim: int | None, is_sorted: bool, with_inverse: bool, with_counts: bool
) -> list[Node | None]:
    """As on PyTorch's CPU, the values are always sorted."""
    found = unique(s.b, x, dim, equal_nans=False)
    inverse = found.inverse if dim is not None else s.b.reshape(found.inverse, x.shape)
    return [found.values, inverse if with_inverse else None, found.counts if with_counts else None]


def _counts_in(b: Builder, x: Node, kind: str) -> tuple[Node, Dim]:
    """Returns a vector that must hold no negative number, and its sum or its maximum plus one."""
    x = b.cast(x, INT64)
    padded = b.concat([b.apply("add", x, int(kind == "max")), b.constant([0], INT64)], 0)
    least = b.reduce("min", b.concat([x, b.constant([0], INT64)], 0), [0])
    (lowest,), (total,) = b.measured(least, signed=True), b.measured(b.reduce(kind, padded, [0]))
    b.require(lowest, ">=", 0, "a count cannot be negative")
    return x, total


def _tally(b: Builder, places: Node, weights: Node, length: Dim) -> Node:
    zeros = b.broadcast(b.constant(0, weights.dtype), (length,))
    return scatter(b, zeros, [places], weights, 0, "sum")


def _bincount(s: Site, x: Node, weights: Node | None, least_length: Dim) -> Node:
    x, length = _counts_in(s.b, x, "max")
    return _tally(s.b, x, s.stored(weights or 1), maximum(length, least_length))


def _repeated_places(s: Site, repeats: Node, output_size: Dim | None) -> Node:
    """Returns each index as often as its count says."""
    b = s.b
    repeats, length = _counts_in(b, b.reshape(repeats, (repeats.size,)), "sum")
    ends = _tally(b, scan(b, "sum", repeats, 0), b.constant(1, INT64), length + 1)
    return b.narrow(scan(b, "sum", ends, 0), 0, 0, length)


CONVERTERS: dict[str, Converter] = {
    **named("_local_scalar_dense item", _item),
    "nonzero": lambda s, x: s.b.swap_last(non_zero(s.b, x)),
    "masked_select": _masked_select,
    "_unique2": lambda s, x, *flags: _unique(s, x, None, *flags),
    "unique_dim": _unique,
    "bincount": _bincount,
    "repeat_interleave.Tensor": _repeated_places,
}
