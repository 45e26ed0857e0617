"""Collects the ops that `ir/ops/` defines, and answers questions about a node's op."""

from __future__ import annotations

from importlib import import_module
from pkgutil import iter_modules

from kernweave.ir import ops
from kernweave.ir.graph import Node
from kernweave.ir.op import Kind, Op


def _collect() -> dict[str, Op]:
    found: dict[str, Op] = {}
    for family in iter_modules(ops.__path__, f"{ops.__name__}."):
        for op in import_module(family.name).OPS:
            assert op.name not in found, f"{family.name} defines the op {op.name!r} again"
            found[op.name] = op
    return found


OPS = _collect()
_VIEWS = frozenset(name for name, op in OPS.items() if op.kind is Kind.VIEW)


def op_of(node: Node) -> Op:
    """Returns the record of the node's op.

    Generators make nodes for the tensors that pass between their kernels. Those belong to no
    graph and have names of their own, and they count as inputs.
    """
    return OPS.get(node.op) or OPS["input"]


def is_view(node: Node) -> bool:
    return node.op in _VIEWS


def is_elementwise(node: Node) -> bool:
    return op_of(node).kind is Kind.ELEMENTWISE


def is_structured(node: Node) -> bool:
    return op_of(node).kind is Kind.STRUCTURED
