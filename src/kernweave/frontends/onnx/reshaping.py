"""Reshape, in whose shape a -1 stands for the rest, and a 0 may stand for the input's size."""

from __future__ import annotations

from kernweave.contract.symbolic import (
    Dim,
    is_nonnegative,
    maximum,
    minimum,
    product,
    symbols_of,
    terms_of,
)
from kernweave.frontends.onnx.site import Site
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node
from kernweave.ir.size_folding import known_sizes
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check
from kernweave.support.limits import MOST_AXES, check_limit


def _plain_entries(shape: Node) -> list[Dim | None]:
    """Returns a shape's entries, with None for each that may turn out to be 0 or -1."""
    if shape.op == "concat":
        return [entry for part in shape.inputs for entry in _plain_entries(part)]
    if (known := known_sizes(shape)) is None:
        assert isinstance(shape.size, int)
        return [None] * shape.size
    return [
        None if any(x.signed for x in symbols_of(size)) and not is_nonnegative(size) else size
        for size in known.flat
    ]


def _resolved(b: Builder, x: Node, shape: Node, count: int, zero_copies: bool) -> list[Dim]:
    """Returns the sizes that a shape asks for, with 0 and -1 resolved at run time."""
    sizes = Term(b, b.reshape(shape, (count,))).to(INT64)
    if zero_copies:
        sizes = sizes.eq(0).select(b.sizes((*x.shape, *[-2] * count)[:count]), sizes)
    is_rest = sizes.eq(-1)
    rest = b.sizes(x.size) / is_rest.select(1, sizes).reduce("prod", [0])
    is_alone = is_rest.to(INT64).reduce("sum", [0]).eq(1)
    signed = b.measured((is_rest & is_alone).select(rest, sizes).node, signed=True)
    for size in signed:
        b.require(size, ">=", 0, "the shape is not valid")
    return [maximum(size, 0) for size in signed]


def _vanishes_with(value: Dim, size: Dim) -> bool:
    """Tells whether `value` is provably 0 wherever `size` is, by being a multiple of it."""
    return value * terms_of(size)[0][1] % size == 0


def _may_copy(x: Node, size: Dim, has_rest: bool) -> bool:
    """Tells whether a call is to be expected in which a computed 0 copies a size that is not 0.

    Usually a shape is made of `x`'s own sizes, so a 0 in it means that `x` is empty. After a copy,
    the result would have elements, and the standard refuses the call too. That is so unless a -1
    or a second size of 0 empties it again. A size that comes from data is often 0, but two open
    sizes of the inputs at once, such as the batch and the length, are not worth a second build.
    """
    is_from_data = any(symbol.signed or symbol.name.startswith("$") for symbol in symbols_of(size))
    return has_rest or is_from_data or not _vanishes_with(x.size, size)


def _resolve_zero(b: Builder, x: Node, axis: int, size: Dim, has_rest: bool) -> Dim:
    """Resolves an entry of a Reshape's shape, where a 0 stands for the input's size.

    A formula that chooses between the two sizes would slow every later kernel. So only a model's
    general build has it. The first build takes the entry at its value, and checks that.
    """
    if size == 0:
        check(axis < x.rank, f"the 0 at axis {axis} has no size of {list(x.shape)} to copy")
        return x.shape[axis]
    if isinstance(size, int) or is_nonnegative(size - 1):
        return size
    if axis >= x.rank:
        b.require(size, ">=", 1, f"a 0 at axis {axis} would have no size to copy")
        return size
    copied = x.shape[axis]
    if _vanishes_with(copied, size):
        return size
    if _may_copy(x, size, has_rest):
        if b.broadcasting.stretches:
            b.broadcasting.copies_zero = True
            b.require(size, ">=", 0, "a size cannot be negative")
            return maximum(size, 0) + copied * maximum(1 - size, 0)
        b.broadcasting.assumed_equal = True
    reason = "without allowzero, a computed size of 0 would stand for the input's size"
    b.require(size, ">=", minimum(copied, 1), reason)
    return size


def reshape(s: Site) -> Node:
    b, x, zero_copies = s.b, s[0], not s.attr("allowzero", 0)
    if isinstance(s[1].size, int):
        check_limit(s[1].size, MOST_AXES, "its shape has {} axes")
    entries = _plain_entries(s[1]) if isinstance(s[1].size, int) else [*s.sizes(1)]
    if zero_copies:
        entries = [
            size
            if size is None
            else _resolve_zero(b, x, axis, size, -1 in entries or None in entries)
            for axis, size in enumerate(entries)
        ]
    at_run_time = _resolved(b, x, s[1], len(entries), zero_copies) if None in entries else []
    sizes = [at_run_time[axis] if size is None else size for axis, size in enumerate(entries)]
    check(sizes.count(-1) <= 1, "only one size can be -1")
    for size in sizes:
        if size != -1:
            b.require(size, ">=", 0, "a size cannot be negative")
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // product(size for size in sizes if size != -1)
    return b.reshape(x, sizes)
