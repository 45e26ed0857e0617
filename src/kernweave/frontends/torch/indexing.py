"""Operators that read or write a tensor at indices that other tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernweave.contract.symbolic import Dim
from kernweave.frontends.torch.movement import axis_of
from kernweave.frontends.torch.site import Converter, Site, named
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node
from kernweave.ir.ops.elementwise import identity_of
from kernweave.lowerings.scatters import scatter, scatter_elements
from kernweave.lowerings.selections import true_indices
from kernweave.support.errors import UnsupportedError

_KINDS = {None: None, "add": "sum", "sum": "sum", "multiply": "prod", "prod": "prod"}
_KINDS |= {"amax": "max", "amin": "min"}


def _without_negatives(b: Builder, indices: Node, size: Dim) -> Node:
    """Moves negative indices out of range, for the operators in which PyTorch rejects them.

    The gather and scatter primitives would count them from the end.
    """
    indices = b.cast(indices, INT64)
    below = b.apply("min", indices, b.sizes(-size - 1))
    return b.apply("select", b.apply("lt", indices, 0), below, indices)


def _rows(s: Site, x: Node, dim: int, indices: Node) -> Node:
    x, axis = s.b.reshape(x, x.shape or (1,)), axis_of(x, dim)
    return s.b.emit("gather", x, _without_negatives(s.b, indices, x.shape[axis]), axis=axis)


def _gather(s: Site, x: Node, dim: int, indices: Node, sparse_grad: bool) -> Node:
    b, axis = s.b, axis_of(x, dim)
    x, indices = (b.reshape(t, t.shape or (1,)) for t in (x, indices))
    checked = _without_negatives(b, indices, x.shape[axis])
    places = [checked if a == axis else b.iota(checked.shape, a) for a in range(x.rank)]
    return b.emit("gather", x, *places, axis=0)


def _without_masks(s: Site, x: Node, indices: Sequence[Node | None]) -> list[Node | None]:
    """Replaces each mask by the indices of its true places, one vector for each of its axes."""
    b, plain = s.b, list[Node | None]()
    for index in indices:
        if index is None or index.dtype.kind == "i":
            plain.append(index)
            continue
        if not index.rank:
            raise UnsupportedError("a mask with no axes")
        for have, want in zip(index.shape, x.shape[len(plain) :], strict=False):
            b.require(have, "==", want, "a mask must have the shape of the axes that it indexes")
        plain += true_indices(b, index)
    return plain


def _lined_up(
    s: Site, x: Node, indices: Sequence[Node | None]
) -> tuple[list[int], list[Node], int]:
    """Returns an axis order that makes the indexed axes neighbours, their indices, and the first.

    As in NumPy, indexed axes that lie apart move to the front.
    """
    given = {a: index for a, index in enumerate(_without_masks(s, x, indices)) if index is not None}
    shape = s.b.joint_shape(*(index.shape for index in given.values()))
    places = [s.b.broadcast(s.b.cast(index, INT64), shape) for index in given.values()]
    if max(given) - min(given) + 1 == len(given):
        return list(range(x.rank)), places, min(given)
    return [*given, *(axis for axis in range(x.rank) if axis not in given)], places, 0


def _index(s: Site, x: Node, indices: Sequence[Node | None]) -> Node:
    order, places, first = _lined_up(s, x, indices)
    return s.b.emit("gather", s.b.transpose(x, order), *places, axis=first)


def _index_put(s: Site, x: Node, indices: Sequence[Node | None], new: Node, adds: bool) -> Node:
    b, new, mask = s.b, s.stored(new), indices[-1]
    if mask and mask.dtype.kind == "b" and not any(indices[:-1]) and new.size == 1 and not adds:
        mask = b.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank - len(indices) + 1))
        return b.apply("select", mask, b.reshape(new, ()), x)
    order, places, first = _lined_up(s, x, indices)
    spare = max(new.rank - (x.rank - len(places) + places[0].rank), 0)
    new = b.reshape(new, new.shape[spare:])
    written = scatter(b, b.transpose(x, order), places, new, first, "sum" if adds else None)
    return b.transpose(written, [order.index(axis) for axis in range(x.rank)])


def _scatter(
    s: Site,
    x: Node,
    dim: int,
    indices: Node,
    new: Any,
    reduce: Any = None,
    include_self: bool = True,
) -> Node:
    if reduce not in _KINDS:
        raise UnsupportedError(f"the reduction {reduce!r}")
    b, new = s.b, s.stored(new)
    x, indices = (b.reshape(t, t.shape or (1,)) for t in (x, indices))
    for axis, size in enumerate(indices.shape[: new.rank]):
        b.require(new.shape[axis], ">=", size, "there are more indices than values")
    new = b.conform(new, indices.shape) if new.rank else b.broadcast(new, indices.shape)
    indices = _without_negatives(b, indices, x.shape[dim])
    if not include_self:
        neutral = b.broadcast(
            s.stored(identity_of(_KINDS[reduce] or "", s.operand(0).dtype)), new.shape
        )
        x = scatter_elements(b, x, indices, neutral, dim)
    return scatter_elements(b, x, indices, new, dim, _KINDS[reduce])


CONVERTERS: dict[str, Converter] = {
    "embedding": lambda s, table, indices, *for_training: _rows(s, table, 0, indices),
    "index_select": _rows,
    "gather": _gather,
    **named("index _unsafe_index", _index),
    **named("index_put _unsafe_index_put", _index_put),
    **named("scatter scatter_reduce", _scatter),
    "scatter_add": lambda s, x, dim, indices, new: _scatter(s, x, dim, indices, new, "add"),
}
