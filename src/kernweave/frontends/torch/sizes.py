"""Translates PyTorch's symbolic numbers, which are SymPy expressions, to sizes and requirements."""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    at_least,
    ceil_div,
    maximum,
    minimum,
    product,
    total,
)
from kernweave.frontends.torch.examples import expression_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, FLOAT64, Node
from kernweave.support.errors import UnsupportedError

_EXACT_DENOMINATOR = 1 << 10  # a size times such a fraction is exact in a double

_FOLDS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": maximum,
    "Min": minimum,
}
_DIVISIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
    "CeilDiv": ceil_div,
}
_FLOAT_OPS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}
_FLOAT_OPS |= {"IntTrueDiv": "div", "FloatTrueDiv": "div", "Pow": "pow", "FloatPow": "pow"}


class Sizes:
    """Translates the SymPy expressions of one program, each called `e`."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.known: dict[Any, Dim] = {}  # by expression; the inputs give the symbols
        self.reals: dict[Any, Node] = {}  # the floats that have been read from tensors, by symbol

    def within(self, b: Builder) -> Sizes:
        """Returns the sizes for an inner graph, whose own symbols stay unknown out here."""
        inner = Sizes(b)
        inner.known = dict(self.known)
        return inner

    def knows(self, e: Any) -> bool:
        return isinstance(e, int) or e.free_symbols <= self.known.keys()

    def settle(self, e: Any, size: Dim) -> Dim:
        """Gives a symbol that depends on data its size, or else requires `e` to be that size."""
        if not self.knows(e) and e.is_Symbol:
            self.known[e] = size
        self.b.require(size, "==", self.dim(e), "the program was traced for other sizes")
        return self.dim(e)

    def number(self, example: Any) -> Any:
        """Returns a symbolic integer as a size, and any other symbolic number as a node."""
        if isinstance(example, torch.SymInt):
            return self.dim(expression_of(example))
        if isinstance(example, torch.SymFloat):
            return self.real(expression_of(example))
        if isinstance(example, torch.SymBool):
            return self.b.cast(self.b.sizes(self.truth(expression_of(example))), BOOL)
        return example

    def shape(self, tensor: Any) -> Shape:
        return tuple(self.dim(expression_of(size)) for size in tensor.shape)

    def dim(self, e: Any) -> Dim:
        if isinstance(e, int) or e.is_Integer:
            return int(e)
        if e not in self.known:
            self.known[e] = self._dim(e, type(e).__name__)
        return self.known[e]

    def _dim(self, e: Any, kind: str) -> Dim:
        if e.is_Symbol:
            raise UnsupportedError("a size or number that depends on a tensor's values")
        if kind in _FOLDS and not any(x.is_Rational and not x.is_Integer for x in e.args):
            return functools.reduce(_FOLDS[kind], map(self.dim, e.args))
        if kind in _DIVISIONS:
            top, bottom = map(self.dim, e.args)
            if isinstance(bottom, int) and bottom < 0:
                sign = -1 if "Mod" in kind else 1
                return sign * _DIVISIONS[kind](-top, -bottom)
            self.b.require(bottom, ">=", 0, "a size is divided by a negative number")
            return _DIVISIONS[kind](top, bottom)
        if kind in ("Pow", "PowByNatural") and e.args[1].is_Integer and e.args[1] >= 0:
            return product([self.dim(e.args[0])] * int(e.args[1]))
        if kind in ("TruncToInt", "FloorToInt", "floor", "CeilToInt", "ceiling"):
            top, bottom = self._ratio(e.args[0])
            if kind == "TruncToInt":
                self.b.require(top, ">=", 0, "a size cannot be negative")
            return ceil_div(top, bottom) if kind in ("CeilToInt", "ceiling") else top // bottom
        if kind == "Piecewise" and self.truth(e.args[-1].cond) == 1:
            size = self.dim(e.args[-1].expr)
            for option, condition in reversed(e.args[:-1]):
                size += self.truth(condition) * (self.dim(option) - size)
            return size
        raise UnsupportedError(f"the size {e}")

    def _ratio(self, e: Any) -> tuple[Dim, Dim]:
        """Returns a float as a quotient of sizes. Refuses one that floating point would round."""
        if e.is_Number:
            value = Fraction(float(e))
            if value.denominator <= _EXACT_DENOMINATOR:
                return value.numerator, value.denominator
        elif type(e).__name__ == "ToFloat":
            return self.dim(e.args[0]), 1
        elif type(e).__name__ == "IntTrueDiv":
            self.b.require(self.dim(e.args[1]), ">=", 1, "a divisor must be positive")
            return self.dim(e.args[0]), self.dim(e.args[1])
        elif e.is_Mul and not any(type(x).__name__ == "IntTrueDiv" for x in e.args):
            tops, bottoms = zip(*map(self._ratio, e.args), strict=True)
            return product(tops), product(bottoms)
        elif e.is_integer:
            return self.dim(e), 1
        raise UnsupportedError(f"a size rounded from {e}")

    def real(self, e: Any) -> Node | float:
        """Returns a float that is computed from sizes."""
        b, kind = self.b, type(e).__name__
        if e.is_Number:
            return float(e)
        if e in self.reals:
            return self.reals[e]
        if e.is_Symbol or e.is_integer:
            return b.cast(b.sizes(self.dim(e)), FLOAT64)
        parts = [x if isinstance(x, Node) else b.constant(x) for x in map(self.real, e.args)]
        if kind == "ToFloat":
            return parts[0]
        if kind == "OpaqueUnaryFn_sqrt":
            return b.apply("sqrt", parts[0])
        if kind in _FLOAT_OPS:
            return functools.reduce(functools.partial(b.apply, _FLOAT_OPS[kind]), parts)
        raise UnsupportedError(f"the number {e}")

    def truth(self, e: Any) -> Dim:
        """Returns a size that is 1 where the condition holds, and 0 elsewhere."""
        kind = type(e).__name__
        if kind in ("bool", "BooleanTrue", "BooleanFalse"):
            return int(bool(e))
        if kind in ("And", "Or", "Not"):
            parts = [self.truth(x) for x in e.args]
            if kind == "Not":
                return 1 - parts[0]
            return product(parts) if kind == "And" else minimum(total(parts), 1)
        if not e.is_Relational:
            raise UnsupportedError(f"the condition {e}")
        left, right = map(self.dim, e.args)
        low, high = at_least(right, left), at_least(left, right)
        truths = {"==": low * high, "!=": 1 - low * high, "<=": low, ">=": high}
        return (truths | {"<": 1 - high, ">": 1 - low})[e.rel_op]

    def require(self, e: Any) -> None:
        """Makes each call check a condition on the sizes."""
        reason, relation = "the program was exported only for some sizes", getattr(e, "rel_op", "")
        if not relation:
            self.b.require(self.truth(e), "==", 1, reason)
            return
        left, right = map(self.dim, e.args[::-1] if "<" in relation else e.args)
        if relation == "!=":
            self.b.require(maximum(left - right, right - left), ">=", 1, reason)
        else:
            strict = int(relation in ("<", ">"))
            self.b.require(left, "==" if relation == "==" else ">=", right + strict, reason)
