"""Finds the matrix products of float64 and of wide integers, for a CPU's product kernels.

The lowering spells those out as the sum of an element-wise product, which every target can run and
every pass leaves alone.
"""

from __future__ import annotations

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite, unbroadcast
from kernweave.ir.graph import Graph, Node
from kernweave.machine.micro_kernels import WIDE_KERNELS

_DTYPES = {kernel.left for kernel in WIDE_KERNELS}
_FEWEST = 4  # rows and columns, below which a reduction's loops do as well


def _factors(graph: Graph, node: Node) -> tuple[Node, Node] | None:
    """Returns [..., rows, depth, 1] and [..., 1, depth, columns], if the node is their product."""
    if node.op != "reduce" or node.static or node.dtype not in _DTYPES or node.rank < 3:
        return None
    terms = node.inputs[0]
    is_sum = node.attrs == {"kind": "sum", "axes": (node.rank - 2,)}
    if not is_sum or terms.op != "mul" or len(graph.users[terms]) != 1:
        return None
    rows, depth, columns = terms.shape[-3:]
    if min(estimate(rows), estimate(columns)) < _FEWEST:
        return None
    factors = [unbroadcast(x) for x in terms.inputs]
    for left, right in (factors, factors[::-1]):
        if left.shape[-3:] == (rows, depth, 1) and right.shape[-3:] == (1, depth, columns):
            return left, right
    return None


def find_wide_products(graph: Graph) -> Graph:
    found = {node: factors for node in graph.nodes if (factors := _factors(graph, node))}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in found:
            return None
        (left, right), batch = (new[x] for x in found[node]), node.shape[:-3]
        left = b.broadcast(b.reshape(left, left.shape[:-1]), (*batch, *left.shape[-3:-1]))
        matrix = right.shape[-2:]
        if all(size == 1 for size in right.shape[:-2]):
            right = b.reshape(right, matrix)
        else:
            right = b.broadcast(b.reshape(right, (*right.shape[:-3], *matrix)), (*batch, *matrix))
        return b.reshape(b.emit("matmul", left, right), node.shape)

    return rewrite(graph, rule) if found else graph
