"""Matrix products.

The attributes `headroom`, `spills` and `outliers` change no value. They record what
`passes/precision/headroom.py` found out about the weights, and let a kernel multiply bytes into
16-bit sums.
"""

from __future__ import annotations

import numpy as np

from kernweave.ir.dtypes import BFLOAT16, INT8, INT16, INT32, UINT8
from kernweave.ir.graph import FLOAT16, FLOAT32, DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check

HALF_FLOATS = (FLOAT16, BFLOAT16)


def product_dtype(left: Node, right: Node) -> DType:
    """Returns the dtype of a product's sums.

    Float32 can be multiplied by weights of any narrower type. Two 16-bit floats give float32, and
    integers of 8 and 16 bits give int32. Wider numbers keep their type.
    """
    if left.dtype == right.dtype and left.dtype.kind in "fiu" and left.dtype.itemsize >= 4:
        return left.dtype
    if left.dtype == FLOAT32 and (right.dtype == FLOAT32 or right.dtype.itemsize <= 2):
        return FLOAT32
    if left.dtype == right.dtype in HALF_FLOATS:
        return FLOAT32
    integers = left.dtype in (INT8, UINT8, INT16) and right.dtype in (INT8, INT16)
    check(
        integers and right.dtype.itemsize <= left.dtype.itemsize, f"no product of {left}, {right}"
    )
    return INT32


def ends_within_a_word(node: Node) -> bool:
    """Tells whether a matmul reads up to three bytes past each row, to fill a 32-bit word."""
    if node.op != "matmul" or node.dtype != INT32:
        return False
    return node.inputs[0].shape[-1] * node.inputs[0].dtype.itemsize % 4 != 0


def as_sums(sums: Array, left: Array) -> Array:
    """Turns float64 sums of integer products, which are exact, into integers that can wrap."""
    return sums.astype(np.int64) if left.dtype.kind in "iu" else sums


def _matmul_rule(a: Node, b: Node, **hints: int) -> Typed:
    """`b` is one matrix for all the rows of `a`, or has the same batch axes."""
    batched = b.rank == 2 or a.shape[:-2] == b.shape[:-2]
    check(batched and a.shape[-1] == b.shape[-2], f"cannot multiply {a} by {b}")
    return product_dtype(a, b), (*a.shape[:-1], b.shape[-1])


def _matmul(out: Sizes, a: Array, b: Array, **hints: int) -> Array:
    if a.dtype.kind in "iu" and a.dtype.itemsize >= 4:  # Float64 would round these.
        return np.asarray(a @ b)
    return as_sums(a.astype(np.float64) @ b.astype(np.float64), a)


def _routed_matmul_rule(x: Node, weights: Node, picks: Node) -> Typed:
    """Multiplies each row of `x` by the matrix of `weights` that `picks` names for that row.

    This is the product in a mixture of experts.
    """
    fits = weights.rank == 3 and x.shape == (*picks.shape, weights.shape[1])
    check(fits and weights.static and picks.op == "top_k", f"cannot multiply {x} by {weights}")
    return FLOAT32, (*picks.shape, weights.shape[2])


def _routed_matmul(out: Sizes, x: Array, weights: Array, picks: Array) -> Array:
    result = np.empty(out)
    for pick in np.unique(picks):
        result[picks == pick] = x[picks == pick] @ weights[pick].astype(np.float64)
    return result


OPS = [
    Op("matmul", Kind.STRUCTURED, _matmul_rule, _matmul, dense_operands=(0,), is_product=True),
    Op(
        "routed_matmul",
        Kind.STRUCTURED,
        _routed_matmul_rule,
        _routed_matmul,
        dense_operands=(0,),
        is_product=True,
    ),
]
