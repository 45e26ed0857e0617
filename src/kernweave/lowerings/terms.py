"""Nodes with Python's operators, so that a long formula can be written as a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kernweave.ir.builder import Builder
from kernweave.ir.graph import DType, Node

Operand: TypeAlias = "Term | Node | float"


def _operator(op: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        left, right = (other, self) if swapped else (self, other)
        return Term(self.b, self.b.apply(op, _plain(left), _plain(right)))

    return method


def _plain(operand: Operand) -> Node | float:
    return operand.node if isinstance(operand, Term) else operand


@dataclass(frozen=True, eq=False)
class Term:
    """A node and its builder. Each operator emits an element-wise op; `eq` stands in for `==`."""

    b: Builder
    node: Node

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __mod__, __rshift__, eq = _operator("rem"), _operator("shr"), _operator("eq")

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def apply(self, op: str, *others: Operand) -> Term:
        return Term(self.b, self.b.apply(op, self.node, *map(_plain, others)))

    def select(self, then: Operand, otherwise: Operand) -> Term:
        """Picks `then` where this term is true. One choice must be a tensor, to give the type."""
        return self.apply("select", then, otherwise)

    def to(self, dtype: DType) -> Term:
        return Term(self.b, self.b.cast(self.node, dtype))

    def reduce(self, kind: str, axes: Sequence[int]) -> Term:
        return Term(self.b, self.b.reduce(kind, self.node, axes))

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        """Evaluates a polynomial at this term. The lowest power's coefficient comes first."""
        result = self * coefficients[-1] + coefficients[-2]
        for coefficient in reversed(coefficients[:-2]):
            result = result * self + coefficient
        return result
