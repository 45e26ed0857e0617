"""Determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from kernweave.contract.symbolic import product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT64, Node
from kernweave.lowerings.reductions import arg_extreme
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check

_LARGEST_ORDER = 64  # each column adds kernels to the program


def determinant(b: Builder, x: Node) -> Node:
    """Returns the determinant over the last two axes. Each column's elimination is unrolled."""
    check(x.rank >= 2, f"{x} is not a matrix")
    order = b.agree(x.shape[-2:], f"{x} is not square")
    if not isinstance(order, int) or order > _LARGEST_ORDER:
        raise UnsupportedError(f"matrices of an open size, or of more than {_LARGEST_ORDER} rows")
    count = product(x.shape[:-2])
    rest = b.reshape(x, (count, order, order))
    # A product of pivots may overflow float32 on its way to a result that does not.
    result = Term(b, b.broadcast(b.constant(1, FLOAT64), (count, 1, 1)))
    for remaining in reversed(range(order)):
        pivot_index = Term(b, arg_extreme(b, "max", b.apply("abs", b.narrow(rest, 2, 0, 1)), 1))
        pivot_row = b.emit(
            "gather", rest, b.iota((count, 1), 0), b.reshape(pivot_index.node, (count, 1)), axis=0
        )
        pivot = Term(b, b.narrow(pivot_row, 2, 0, 1))
        result = result * pivot_index.eq(0).select(pivot, -pivot).to(FLOAT64)
        swapped = (pivot_index - 1).eq(b.iota((remaining, 1), 0))
        below = swapped.select(b.narrow(rest, 1, 0, 1), b.narrow(rest, 1, 1, remaining)).node
        factors = Term(b, b.narrow(below, 2, 0, 1)) / pivot.eq(0).select(1, pivot)
        rest = (
            Term(b, b.narrow(below, 2, 1, remaining))
            - factors * b.narrow(pivot_row, 2, 1, remaining)
        ).node
    return b.reshape(result.to(x.dtype).node, x.shape[:-2])
