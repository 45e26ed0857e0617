"""Fits converted values to the types and shapes that PyTorch inferred for them."""

from __future__ import annotations

from typing import Any

import torch

from kernweave.contract.symbolic import Dim
from kernweave.frontends.torch.examples import expression_of
from kernweave.frontends.torch.site import mapped
from kernweave.frontends.torch.sizes import Sizes
from kernweave.frontends.torch.tensors import check_plain, part_dtype_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.narrow_floats import rounded_to


def as_inferred(sizes: Sizes, value: Any, example: Any, rounds: bool) -> Any:
    """Gives a value the type and the shape that PyTorch inferred for it.

    A symbol that PyTorch made up for what depends on data gets its meaning here. With `rounds`, no
    later operator may skip the rounding to a narrow type.
    """
    if value is None:
        return None
    if isinstance(example, list | tuple):
        return [
            as_inferred(sizes, x, like, rounds) for x, like in zip(value, example, strict=False)
        ]
    if isinstance(example, torch.Tensor):
        return mapped(lambda x: _tensor_like(sizes, x, example, rounds), value)
    e = expression_of(example)
    if isinstance(example, torch.SymFloat):
        if isinstance(value, Node) and e.is_Symbol:
            sizes.reals[e] = value
    elif isinstance(example, torch.SymBool):  # which is read as `Eq(symbol, 1)`
        if not sizes.knows(e) and e.is_Equality and e.rhs == 1:
            sizes.settle(e.lhs, _size(sizes.b, value))
    elif isinstance(example, torch.SymInt | int):
        sizes.settle(e, _size(sizes.b, value))
        return example if isinstance(example, int) else value
    return example if isinstance(example, float) else value


def _size(b: Builder, value: Node | Dim) -> Dim:
    if isinstance(value, Node):
        return b.measured(b.cast(value, INT64), signed=True)[0]
    return value


def _tensor_like(sizes: Sizes, x: Node, example: Any, rounds: bool) -> Node:
    b, dtype = sizes.b, part_dtype_of(example.dtype)
    check_plain(example)
    if x.dtype != dtype:
        may_skip = x.dtype == FLOAT32 and not rounds
        x = rounded_to(b, x, dtype) if may_skip else b.cast(x, dtype)
    if x.rank != example.ndim:
        return b.reshape(x, sizes.shape(example))  # reductions keep their axes
    axes = zip(map(expression_of, example.shape), x.shape, strict=True)
    shape = tuple(sizes.settle(e, size) for e, size in axes)
    return x if x.shape == shape else b.conform(x, shape)
