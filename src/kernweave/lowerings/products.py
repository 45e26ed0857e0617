"""Matrix products with NumPy's rules for vectors and batches."""

from __future__ import annotations

from kernweave.contract.symbolic import product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import check


def matmul(b: Builder, left: Node, right: Node, widening: bool = False) -> Node:
    """Multiplies as NumPy's matmul does: a vector acts as a matrix, and batch axes broadcast.

    With `widening`, int16 operands give int32.
    """
    reason = f"cannot multiply {left} by {right}"
    check(left.rank > 0 and right.rank > 0 and left.dtype == right.dtype, reason)
    x = left if left.rank > 1 else b.reshape(left, (1, *left.shape))
    y = right if right.rank > 1 else b.reshape(right, (*right.shape, 1))
    depth = b.agree([x.shape[-1], y.shape[-2]], reason)
    batch, rows, columns = b.joint_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]
    x = b.broadcast(b.conform(x, (*x.shape[:-1], depth)), (*batch, rows, depth))
    y = b.conform(y, (*y.shape[:-2], depth, columns))
    if x.dtype != FLOAT32 and not widening:
        x = b.reshape(x, (*x.shape, 1))
        y = b.reshape(y, (*y.shape[:-2], 1, depth, columns))
        result = b.reduce("sum", b.apply("mul", x, y), [x.rank - 2])
    elif y.static and product(y.shape[:-2]) == 1:
        result = b.emit("matmul", x, b.reshape(y, (depth, columns)))
    else:
        result = b.emit("matmul", x, y if y.rank == 2 else b.broadcast(y, (*batch, depth, columns)))
    # The axis that was added to make a vector a matrix is dropped again.
    return b.reshape(result, (*batch, *[rows] * (left.rank > 1), *[columns] * (right.rank > 1)))
