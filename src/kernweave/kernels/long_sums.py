"""Keeps long float32 sums accurate, by summing them in blocks.

A running float32 sum loses more of each term as it grows, and stops growing after 2**24 equal
terms. So every few thousand terms a kernel carries its sums over into float64 totals, and starts
them again from zero. The last carry writes the totals back over the float32 sums. Inner loops stay
as they are, a short sum never carries, and the blocks do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, minimum
from kernweave.loopir.function import F32, F64, Operand, Value
from kernweave.passes.attention import LONGEST_PLAIN_SUM

BLOCK_TERMS = LONGEST_PLAIN_SUM // 2


def may_be_long(terms: Dim) -> bool:
    return not isinstance(terms, int) or terms > LONGEST_PLAIN_SUM


@dataclass(frozen=True, eq=False)
class Carry:
    """One transfer of float32 sums into their float64 totals."""

    is_first: Value
    is_last: Value

    def move(self, sums: Value, totals: Value, lanes: int, fade: Value | None = None) -> None:
        """Adds the float32 vector at `sums` to the float64 one at `totals`.

        A running softmax gives `fade`, which rescales the earlier totals first.
        """
        f = sums.function
        total = f.variable(f.load(sums, F32.of(lanes)).to(F64))
        with f.when(~self.is_first):
            earlier = f.load(totals, F64.of(lanes))
            total.set(total.get() + (earlier if fade is None else earlier * fade.to(F64)))
        f.store(totals, total.get())
        f.store(sums, f.select(self.is_last, total.get().to(F32), 0.0))


class Carries:
    """Decides after which steps a loop carries. A step adds at most `step_terms` terms to a sum."""

    def __init__(self, terms: Dim, step_terms: int = 1) -> None:
        """`terms` is the most that a whole sum has. Pass 0 for a sum that never rounds."""
        self.are_possible = may_be_long(terms)
        self._period = max(BLOCK_TERMS // step_terms, 1)

    def copies(self, steps: Dim) -> Dim:
        """Returns how many sets of totals a loop of so many steps needs: none or one."""
        return minimum(steps // (2 * self._period + 1), 1) if self.are_possible else 0

    def after(self, step: Value, steps: Operand) -> Iterator[Carry]:
        """Yields at most once, inside a branch that runs when a carry follows this step."""
        if self.are_possible:
            f, period, done = step.function, self._period, step + 1
            is_last, is_long = done.eq(steps), f.value(steps, step.type) > 2 * period
            with f.when(is_long), f.when(is_last | (done % period).eq(0)):
                yield Carry(step < period, is_last)
