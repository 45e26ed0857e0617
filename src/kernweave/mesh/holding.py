"""The types in which the cores hold tensors. These types are all that a precision changes."""

from __future__ import annotations

import math

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.dtypes import NARROW_FLOATS, limits_of
from kernweave.ir.formats.quantised import saturated
from kernweave.ir.graph import FLOAT32, DType, Graph, Node
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import static_value
from kernweave.ir.origin import joined_labels
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import MeshPlan, Tensor
from kernweave.mesh.preparing import is_dense

# Activations are not calibrated. With this scale, 8-bit floats cover the values of a few hundred
# that transformers reach, and keep their full precision down to a few hundredths.
_ACTIVATION_SCALE = 2.0


class Holding:
    """Chooses the type of each tensor.

    The operands of dense layers have the format `dense`, which is the precision that was asked for.
    Other float tensors have the format `other`, which has at least 16 bits.
    """

    def __init__(self, graph: Graph, mesh: Mesh, precision: str) -> None:
        self.dense = mesh.format_named(precision)
        self.other = mesh.formats["f16"] if precision == "fp8" else self.dense
        self._weights = {base_of(node.inputs[1]) for node in graph.nodes if is_dense(node)}
        self._tensors: dict[Node, Tensor] = {}

    def _dtype(self, node: Node) -> DType:
        if node.dtype != FLOAT32:
            return node.dtype
        is_operand = node in self._weights or "operand" in node.attrs
        return (self.dense if is_operand else self.other).dtype

    def tensor(self, node: Node) -> Tensor:
        if node not in self._tensors:
            name = node.attrs["name"] if node.op == "input" else joined_labels(node.origins[-1:])
            self._tensors[node] = Tensor(name, estimate(node.size), self._dtype(node), node)
        return self._tensors[node]


def scale_of(tensor: Tensor) -> float | None:
    """Returns the power of two by which a tensor's 8-bit floats are multiplied, or None.

    Values beyond the scaled range saturate, so they never overflow.
    """
    node, dtype = tensor.node, tensor.dtype
    if node is None or dtype == node.dtype or dtype not in NARROW_FLOATS or dtype.itemsize > 1:
        return None
    if not node.static:
        return _ACTIVATION_SCALE
    values = np.abs(static_value(node))
    peak = float(values.max(where=np.isfinite(values), initial=2.0**-100))
    return 2.0 ** math.ceil(math.log2(peak / limits_of(dtype)[1]))


def rounded_graph(plan: MeshPlan) -> Graph:
    """Returns the plan's graph for the interpreter, rounding wherever the cores store a tensor."""
    tensors = [*plan.homes, *(x.access.tensor for phase in plan.phases for x in phase.fetched)]
    narrow = {x.node: x for x in tensors if x.node and x.node.dtype != x.dtype}

    def rounded(b: Builder, value: Node, tensor: Tensor) -> Node:
        if (scale := scale_of(tensor)) is None:
            return b.cast(b.cast(value, tensor.dtype), FLOAT32)
        codes = saturated(b, b.apply("div", value, scale), tensor.dtype)
        return b.apply("mul", b.cast(codes, FLOAT32), scale)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        narrow_inputs = [x in narrow and x.op == "input" for x in node.inputs]
        inputs = [
            rounded(b, new[x], narrow[x]) if is_narrow else new[x]
            for x, is_narrow in zip(node.inputs, narrow_inputs, strict=True)
        ]
        value = b.emit(node.op, *inputs, **node.attrs)
        return rounded(b, value, narrow[node]) if node in narrow else value

    return rewrite(plan.graph, rule)
