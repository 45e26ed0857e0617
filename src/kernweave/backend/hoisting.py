"""Decides which instructions are printed ahead of their loops, since no turn changes them.

LLVM's pass for this comes only with its whole optimiser, which takes longer than all the rest of a
compile. In the loop IR's nested blocks the job is easy.
"""

from __future__ import annotations

from kernweave.loopir.function import COMPARISONS, Instruction, Value

# The operations that touch no memory and cannot trap.
_HARMLESS = frozenset(
    (
        *("add", "sub", "mul", "shl", "shr", "and", "or", "xor", *COMPARISONS),
        *("neg", "abs", "sqrt", "floor", "ceil", "round", "copysign", "fma"),
        *("select", "convert", "bitcast", "splat", "shuffle", "any", "offset"),
    )
)


def _is_positive_number(x: Value) -> bool:
    return isinstance(x.constant, int) and 0 < x.constant < 1 << (x.type.bits - 1)


class Hoisting:
    """Is shown each instruction that has a result, in order."""

    def __init__(self) -> None:
        self._depths: dict[Value, int] = {}  # the loops around each value's place, if any
        self._tests: dict[Value, tuple[Value, ...]] = {}  # the operands of each `lt`
        self._positive: set[Value] = set()

    def _is_positive(self, x: Value) -> bool:
        return x in self._positive or _is_positive_number(x)

    def _note_sign(self, item: Instruction, result: Value) -> None:
        """Recognises the divisors that `Indices` makes, which are the maximum of a size and 1."""
        if item.op == "lt":
            self._tests[result] = item.operands
        elif item.op == "select" and result.type.kind == "i":
            condition, yes, no = item.operands
            value, limit = self._tests.get(condition, (yes, no))
            if value is no and _is_positive_number(limit) and _is_positive_number(yes):
                self._positive.add(result)
        elif item.op in ("convert", "splat"):
            (x,) = item.operands
            if x.type.bits == result.type.bits and x.type.kind in "iu" and self._is_positive(x):
                self._positive.add(result)

    def place(self, item: Instruction, depth: int) -> int:
        """Returns how many of the `depth` loops around the instruction it has to stay in."""
        result, depths = item.result, self._depths
        assert result is not None
        self._note_sign(item, result)
        if item.op == "loop":
            depths[result] = depth + 1
            return depth
        if depth and (
            item.op in _HARMLESS
            or (
                item.op in ("div", "rem")
                and (result.type.kind == "f" or self._is_positive(item.operands[1]))
            )
        ):
            depth = max([depths.get(x, 0) for x in item.operands])
        if depth:
            depths[result] = depth
        return depth
