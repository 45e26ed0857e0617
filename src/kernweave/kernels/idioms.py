"""Finds the runs of element-wise ops that are cheaper to compute as a whole, such as GELU's.

Groups with equal descriptions share their code. So an idiom relies only on what a description
holds: the nodes that the group computes, and its single constants.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import isclose, sqrt
from typing import NamedTuple

from kernweave.fusion.groups import Group, is_free
from kernweave.ir.builder import scalar_of, unbroadcast
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.indexing import base_of
from kernweave.kernels.elementwise import register_type
from kernweave.loopir import math
from kernweave.loopir.function import F32, Value


class Idiom(NamedTuple):
    """Gives a node's value from one operand at the same index, without the nodes between them."""

    function: Callable[[Value], Value]
    operand: Node


def _number(node: Node) -> float | None:
    return scalar_of(node) if is_free(base_of(node)) else None


def _exp_of_negative_part(x: Value) -> Value:
    """Computes exp(min(x, 0)) from exp(-|x|), which LLVM then computes only once."""
    f = x.function
    return f.select(x >= 0.0, 1.0, math.exp_of_negative(f.op("neg", f.op("abs", x))))


class _Finder:
    def __init__(self, group: Group) -> None:
        self._group, self._nodes = group, group.nodes
        self._uses = Counter([*group.stored, *(base_of(x) for y in self._nodes for x in y.inputs)])

    def idioms(self) -> dict[Node, Idiom]:
        found = (
            (x, self._gelu(x) or self._exp_plus_one(x) or self._exp(x))
            for x in self._nodes
            if register_type(x.dtype) == F32
        )
        return {node: idiom for node, idiom in found if idiom}

    def _is(self, node: Node, op: str) -> bool:
        return node.op == op and self._group.computes(node)

    def _is_private(self, node: Node, op: str) -> bool:
        """Tells whether the node has one reader, so that an idiom which skips it saves its work."""
        return self._is(node, op) and self._uses[node] == 1

    def _operand_of(self, node: Node, op: str, number: float) -> Node | None:
        """Returns `x` if the node is `op(x, number)`."""
        return node.inputs[0] if self._is(node, op) and _number(node.inputs[1]) == number else None

    def _gelu(self, node: Node) -> Idiom | None:
        """Matches the product of x, 1/2 and 1 + erf(x / sqrt(2)), in any order."""
        if node.op != "mul" or node.dtype != FLOAT32:
            return None
        for inner, last in (node.inputs, node.inputs[::-1]):
            factors = [*inner.inputs, last] if self._is(inner, "mul") else []
            for curve in factors:
                erf = self._operand_of(curve, "add", 1)
                if erf and self._is_private(erf, "erf") and self._is(erf.inputs[0], "mul"):
                    x, scale = erf.inputs[0].inputs
                    is_scaled = isclose(_number(scale) or 0, sqrt(0.5), rel_tol=2**-23)
                    if is_scaled and x in factors and 0.5 in map(_number, factors):
                        is_only_use = self._uses[curve] == self._uses[inner] == 1
                        return Idiom(math.gelu, x) if is_only_use else None
        return None

    def _exp_plus_one(self, node: Node) -> Idiom | None:
        """Matches a sigmoid's denominator."""
        power = self._operand_of(node, "add", 1)
        if power and node.dtype == FLOAT32 and self._is_private(power, "exp"):
            return None if self._exp(power) else Idiom(math.exp_plus_one, power.inputs[0])
        return None

    def _exp(self, node: Node) -> Idiom | None:
        """Matches the exponentials that cannot overflow: a softmax's, and a stable sigmoid's."""
        if node.op != "exp":
            return None
        (x,) = node.inputs
        if source := self._operand_of(x, "min", 0):
            mirrored = (self._under_negated_size(y.inputs[0]) for y in self._nodes if y.op == "exp")
            if source in mirrored:
                return Idiom(_exp_of_negative_part, source)
        is_negative = source or self._under_negated_size(x) or self._is_less_its_maximum(x)
        return Idiom(math.exp_of_negative, x) if is_negative else None

    def _under_negated_size(self, node: Node) -> Node | None:
        """Returns `x` if the node is -|x|."""
        size = node.inputs[0] if self._is(node, "neg") else self._operand_of(node, "mul", -1)
        return size.inputs[0] if size and self._is(size, "abs") else None

    def _is_less_its_maximum(self, node: Node) -> bool:
        if not self._is(node, "sub"):
            return False
        x, peak = (self._uncast(unbroadcast(operand)) for operand in node.inputs)
        is_maximum = self._is(peak, "reduce") and peak.attrs["kind"] == "max"
        return is_maximum and self._uncast(peak.inputs[0]) is x

    def _uncast(self, node: Node) -> Node:
        """Looks through the casts that change no value: to float32, and back from there."""
        if not self._is(node, "cast") or register_type(node.inputs[0].dtype) != F32:
            return node
        source = self._uncast(node.inputs[0])
        return source if node.dtype in (FLOAT32, source.dtype) else node


def find_idioms(group: Group) -> dict[Node, Idiom]:
    """Returns the idiom that ends at each node, where one does."""
    has_any = any(x.op in ("erf", "exp") for x in (*group.members, *group.inlined))
    return _Finder(group).idioms() if has_any else {}
