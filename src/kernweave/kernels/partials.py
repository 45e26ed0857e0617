"""The partial results of a reduction or a product: their dtype, and the tensor that holds them."""

from __future__ import annotations

from kernweave.contract.symbolic import Shape
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, DType, Node


def accumulator_dtype(node: Node) -> DType:
    """Returns the dtype of a node's partial results. Narrow floats are rounded only at the end."""
    return FLOAT32 if node.dtype in NARROW_FLOATS else node.dtype


def is_float32_sum(node: Node) -> bool:
    """Tells whether a reduction adds in float32, which sums of narrower floats also do."""
    return node.attrs["kind"] == "sum" and accumulator_dtype(node) == FLOAT32


def partials_of(node: Node, shape: Shape) -> Node:
    """Returns a tensor, outside the graph, that passes partial results to a combining kernel."""
    return Node("partials", (), {}, accumulator_dtype(node), shape, node.origins, False)
