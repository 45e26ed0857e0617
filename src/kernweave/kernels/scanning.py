"""The arithmetic of a scan, such as a cumulative sum. The generators supply the loops."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.ir.ops.elementwise import REDUCTIONS
from kernweave.ir.ops.scan import LOG_SUM_EXP, start_of
from kernweave.kernels import elementwise
from kernweave.kernels.long_sums import may_be_long
from kernweave.loopir.function import BIT, F32, F64, U8, Type, Value
from kernweave.machine.target import Target


def _log_add_exp(a: Value, b: Value, type: Type, target: Target) -> Value:
    """Returns log(exp(a) + exp(b)).

    The term that is added to the greater operand is computed in `type`, which may be narrower.
    """
    f = a.function
    high = elementwise.apply("max", target, a, b)
    # The difference of equal infinities would be NaN.
    small = elementwise.apply("exp", target, f.select(a.eq(b), 0.0, f.min(a, b) - high).to(type))
    # This is log1p. The quotient undoes the rounding of `whole`, which loses a small term's digits.
    whole = small + 1.0
    extra = elementwise.apply("log", target, whole) * (small / (whole - 1.0))
    return high + f.select(whole.eq(1.0), small, extra).to(high.type)


class Totals:
    """Computes the running totals of one scan, on values of any number of lanes."""

    def __init__(self, node: Node, target: Target, is_short: bool = False) -> None:
        """`is_short` says that an open axis is known not to be long."""
        self._node, self._target, self._kind = node, target, node.attrs["kind"]
        self._type = elementwise.register_type(node.dtype)
        self.held: Type = U8 if self._type == BIT else self._type  # the type of a running total
        adds = self._kind in ("sum", LOG_SUM_EXP) and self._type == F32
        if adds and not is_short and may_be_long(node.shape[node.attrs["axis"]]):
            self.held = F64  # a float32 total would round away ever more of each term
        self.start = start_of(self._kind, node.dtype)
        if self._kind == "sum" and self.held.kind == "f" and not node.attrs["exclusive"]:
            self.start = -0.0  # a plain zero would change the sign of a first element of -0

    def place(self, step: Dim) -> Dim:
        """Returns the position along the axis that a step of the scan visits."""
        length = self._node.shape[self._node.attrs["axis"]]
        return length - 1 - step if self._node.attrs["reverse"] else step

    def advance(self, total: Value, x: Value) -> tuple[Value, Value]:
        """Returns the total after `x`, and the total that belongs at `x`'s position."""
        x = x.to(self.held)
        if self._kind == LOG_SUM_EXP:
            after = _log_add_exp(total, x, self._type, self._target)
        else:
            after = elementwise.apply(REDUCTIONS[self._kind], self._target, total, x)
        return after, total if self._node.attrs["exclusive"] else after

    def result(self, total: Value) -> Value:
        """Converts a total to the scan's dtype."""
        if self._type == BIT:
            return total.ne(0)
        return elementwise.rounded(total.to(self._type), self._node.dtype, self._target)
