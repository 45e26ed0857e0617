"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernweave.contract.symbolic import Dim, product
from kernweave.frontends.torch.movement import axis_of
from kernweave.frontends.torch.site import Converter, Site
from kernweave.ir.graph import BOOL, Node
from kernweave.lowerings.activations import log_softmax, softmax
from kernweave.lowerings.reductions import arg_extreme, mean
from kernweave.lowerings.scans import scan
from kernweave.lowerings.sorting import top_k
from kernweave.lowerings.terms import Term

Dims = int | Sequence[int] | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """Returns the axes to reduce. None or an empty list means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis_of(x, dim) for dim in listed if x.rank]


def _reduction(kind: str) -> Converter:
    def convert(s: Site, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
        on_bools = {"sum": "max", "prod": "min"}.get(kind, kind)
        return s.b.reduce(on_bools if s.dtype == BOOL else kind, s.operand(x), _axes(x, dims))

    return convert


def _overall(kind: str) -> Converter:
    """Returns the converter of a whole tensor's `max` or `min`."""

    def convert(s: Site, x: Node) -> Node:
        s.b.require(x.size, ">=", 1, f"a tensor with no elements has no {kind}")
        return s.b.reduce(kind, s.operand(x), _axes(x, None))

    return convert


def _truth(kind: str) -> Converter:
    """Returns the converter of `any` or `all`, for which an empty list means no axis."""
    return lambda s, x, dims=None, keepdim=False: s.b.reduce(
        kind, s.stored(x, BOOL), [] if dims == [] else _axes(x, dims)
    )


def _with_an_axis(s: Site, x: Node) -> Node:
    return s.b.reshape(x, x.shape or (1,))


def _arg_extreme(kind: str) -> Converter:
    def convert(s: Site, x: Node, dim: int | None, keepdim: bool) -> Node:
        x = s.operand(x, x.dtype, exact=True)
        x = s.b.reshape(x, (x.size,)) if dim is None else _with_an_axis(s, x)
        return s.b.reshape(arg_extreme(s.b, kind, x, axis_of(x, dim or 0)), s.shape)

    return convert


def _extreme(kind: str) -> Converter:
    parts: list[Any] = [_reduction(kind), _arg_extreme(kind)]
    return lambda s, *given: [part(s, *given) for part in parts]


def _variance(s: Site, x: Node, dims: Dims, correction: Any, keepdim: bool) -> list[Node]:
    """Returns the variance and the mean."""
    b, x, axes = s.b, s.operand(x), _axes(x, dims)
    centre = mean(b, x, axes)
    centred, count = Term(b, x) - centre, s.operand(product(x.shape[axis] for axis in axes))
    freedom = (Term(b, count) - s.operand(1 if correction is None else correction)).apply("max", 0)
    return [(Term(b, b.reduce("sum", (centred * centred).node, axes)) / freedom).node, centre]


def _norm(s: Site, x: Node, order: float, dims: Dims, keepdim: bool) -> Node:
    b, size, axes = s.b, abs(Term(s.b, s.operand(x))), _axes(x, dims)
    if abs(order) == float("inf"):
        return b.reduce("max" if order > 0 else "min", size.node, axes)
    if order == 0:
        return b.reduce("sum", s.operand(s.stored(size.node, BOOL)), axes)
    if order == 2:
        return b.apply("sqrt", b.reduce("sum", (size * size).node, axes))
    return b.apply("pow", b.reduce("sum", size.apply("pow", order).node, axes), 1 / order)


def _safe_softmax(s: Site, x: Node, dim: int, dtype: Any) -> Node:
    """Returns a softmax in which a row of nothing but minus infinity gives zeros."""
    x, axes = s.operand(x), _axes(x, dim)
    hidden = s.b.apply("eq", s.b.reduce("max", x, axes), float("-inf"))
    return s.b.apply("select", hidden, 0, softmax(s.b, x, axes))


def _running(kind: str) -> Converter:
    return lambda s, x, dim: scan(s.b, kind, _with_an_axis(s, s.operand(x)), dim)


def _top_k(s: Site, x: Node, count: Dim, dim: int, largest: bool, ordered: bool) -> Sequence[Node]:
    return top_k(s.b, _with_an_axis(s, x), axis_of(x, dim), count, largest)


def _sort(s: Site, x: Node, dim: int, descending: bool, stable: Any = None) -> Sequence[Node]:
    return top_k(s.b, _with_an_axis(s, x), axis_of(x, dim), None, descending)


CONVERTERS: dict[str, Converter] = {
    "sum": _reduction("sum"),
    "prod": _reduction("prod"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max.default": _overall("max"),
    "min.default": _overall("min"),
    "any": _truth("max"),
    "all": _truth("min"),
    "mean": lambda s, x, dims=None, keepdim=False: mean(s.b, s.operand(x), _axes(x, dims)),
    "var.correction": lambda s, *given, **rest: _variance(s, *given, **rest)[0],
    "var_mean.correction": _variance,
    "linalg_vector_norm": _norm,
    "argmax": _arg_extreme("max"),
    "argmin": _arg_extreme("min"),
    "max.dim": _extreme("max"),
    "min.dim": _extreme("min"),
    "_softmax": lambda s, x, dim, to_float: softmax(s.b, s.operand(x), _axes(x, dim)),
    "_log_softmax": lambda s, x, dim, to_float: log_softmax(s.b, s.operand(x), _axes(x, dim)),
    "_safe_softmax": _safe_softmax,
    "cumsum": _running("sum"),
    "cumprod": _running("prod"),
    "logcumsumexp": _running("logsumexp"),
    "topk": _top_k,
    "sort": _sort,
}
