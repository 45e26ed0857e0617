"""Turns symbolic indices into loop-IR values, and opens the loops that bind them.

Generators compute with indices as symbolic expressions, which simplify, and ask for a value only
when they need an address or a condition. Each loop counter becomes a symbol with a known bound. A
vectorised index holds the symbol `lane`, whose value is the vector 0, 1, 2 and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kernweave.contract.abi import STOP, Frame
from kernweave.contract.formula_graph import unfinished
from kernweave.contract.symbolic import (
    Atom,
    Call,
    Dim,
    Expr,
    Symbol,
    ceil_div,
    coefficient,
    is_nonnegative,
    substitute,
    symbols_of,
    terms_of,
)
from kernweave.loopir.function import BIT, I32, I64, Function, Operand, Type, Value

THREADS = Symbol("$threads")


class Indices:
    """The values of one function's symbols. It reads the model's sizes from the `frame`."""

    word = I64  # the type that indices are computed in

    def __init__(self, f: Function, frame: Value, symbols: Sequence[str], lanes: int = 1) -> None:
        self.f, self.frame, self.lanes = f, frame, lanes
        self.mask: Value | None = None  # the lanes that may touch memory; None means all
        self._slots = {name: Frame.THREADS + i for i, name in enumerate([THREADS.name, *symbols])}
        self._lane = Symbol("lane", extent=lanes)
        self._values: dict[Symbol, Value] = {self._lane: f.lane_numbers(lanes, self.word)}
        self._vectors: dict[Symbol, Dim] = {}  # each vectorised index, in terms of the lane

    def bind(self, value: Operand, extent: Dim) -> Dim:
        """Returns a symbolic index for a value that is known to lie from 0 to below `extent`."""
        if isinstance(value, int) or extent == 1:
            return value if isinstance(value, int) else 0
        symbol = Symbol(f"v{len(self._values)}", extent)
        self._values[symbol] = self.f.value(value, I64).to(self.word)
        return symbol.expr

    def _expanded(self, index: Dim) -> Dim:
        """Writes each vectorised index as its first lane's index plus the lane.

        This is done late, since a vector's last lanes can exceed the bound that simplification
        relies on.
        """
        return substitute(index, self._vectors)

    def _varies(self, symbol: Symbol) -> bool:
        return symbol in self._values and self._values[symbol].type.lanes > 1

    def value(self, index: Dim) -> Value:
        """Computes an index. The result is a vector if the lanes differ, and a scalar if not."""
        return self._in_words(index)

    def _in_words(self, index: Dim) -> Value:
        """Computes an index in the type `word`, reusing what an open block has computed."""
        index = self._expanded(index)
        if not isinstance(index, Expr):
            return self.f.value(index, self.word)

        def compute() -> Value:
            result = self.f.value(0, self.word)
            for atoms, factor in terms_of(index):
                term = self.f.value(factor, self.word)
                for atom in atoms:
                    term = term * self.f.cached(atom, lambda: self._atom(atom))  # noqa: B023
                result = result + term
            return result

        return self.f.cached(index, compute)

    def _atom(self, atom: Atom) -> Value:
        f = self.f
        if isinstance(atom, Symbol):
            if atom not in self._values:
                with f.inside(f.entry):
                    self._values[atom] = f.load(self.frame.at(self._slots[atom.name], I64), I64)
            return self._values[atom]
        assert isinstance(atom, Call)
        if not atom.nesting:  # A size can be too deep for recursion, so its parts come first.
            for inner in unfinished(atom.inner, f.is_cached):
                f.cached(inner, partial(self._atom, inner))
        left, right = map(self._in_words, atom.operands)
        if atom.function != "//":
            return f.min(left, right) if atom.function == "min" else f.max(left, right)
        right = f.max(right, 1)
        if is_nonnegative(atom.operands[0]):
            unsigned = Type("u", self.word.bits)
            return (left.to(unsigned) / right.to(unsigned)).to(self.word)
        return f.select(left < 0, left - right + 1, left) / right  # rounds down, as Python does

    def run_start(self, offset: Dim) -> Dim | None:
        """Returns the first lane's offset if the lanes are neighbours in memory, or else None."""
        offset = self._expanded(offset)
        start = offset - self._lane.expr
        steps_by_one = coefficient(offset, self._lane) == 1
        return start if steps_by_one and not any(map(self._varies, symbols_of(start))) else None

    def lane_steps(self, offset: Dim) -> tuple[Dim, list[int]] | None:
        """Returns the first lane's offset and the active lanes' steps from it, if fixed."""
        offset, count = self._expanded(offset), self.lanes
        if self.mask is not None:
            count = sum(self.mask.constant) if isinstance(self.mask.constant, tuple) else 0
        if not count or [x for x in symbols_of(offset) if self._varies(x)] != [self._lane]:
            return None
        start, step = substitute(offset, {self._lane: 0}), coefficient(offset, self._lane)
        steps = []
        for lane in range(count):
            distance = (
                substitute(offset, {self._lane: lane}) - start if step is None else step * lane
            )
            if not isinstance(distance, int):
                return None
            steps.append(distance)
        return start, steps

    def holds(self, *conditions: Dim) -> Value | None:
        """Tests whether all these expressions are at least 0. Returns None if that is certain.

        The result is a scalar if the lanes are known to agree.
        """
        result = None
        for condition in conditions:
            if not is_nonnegative(condition):
                coarse = self._expanded(condition) // self.lanes  # has the same sign
                uniform = self._lane in symbols_of(self._expanded(condition)) - symbols_of(coarse)
                test = self.value(coarse if uniform else condition) >= 0
                result = test if result is None else result & test
        return result

    @contextmanager
    def only_where(self, condition: Value | None) -> Iterator[None]:
        """Runs the block if any active lane meets the condition, with the others masked off."""
        outer = self.mask
        if condition is None:
            yield
            return
        if condition.type.lanes > 1:
            self.mask = condition = condition if outer is None else outer & condition
        with self.f.when(self.f.any(condition)):
            yield
        self.mask = outer

    @contextmanager
    def loop(self, extent: Dim, start: Operand = 0, stop: Operand | None = None) -> Iterator[Dim]:
        """Opens a loop over an axis, or over a part of it, and yields its index."""
        if extent == 1 and stop is None:
            yield 0
            return
        with self.f.loop(start, self.value(extent) if stop is None else stop) as counter:
            yield self.bind(counter, extent)

    def leave_if_stopped(self) -> None:
        """Leaves the innermost loop after Ctrl-C. No later step will read this step's results."""
        self.f.leave_if(self.f.atomic("load", self.frame.at(Frame.CHECK, I64)).eq(STOP))

    @contextmanager
    def share(self, units: Dim, task: Value, tasks: Dim) -> Iterator[Dim]:
        """Opens a loop over one task's even share of `units`."""
        count, parts = self.value(units), self.f.max(self.value(tasks), 1)
        with self.loop(units, count * task / parts, count * (task + 1) / parts) as unit:
            yield unit

    def last_lanes(self, extent: Dim) -> Value:
        """Returns the mask for the partial vector at the end of an axis.

        For a fixed size the mask is a constant, which needs no masked instruction.
        """
        if isinstance(extent, int):
            active = tuple(lane < extent % self.lanes for lane in range(self.lanes))
            return Value(self.f, BIT.of(self.lanes), active)
        return self.f.lane_numbers(self.lanes, I32) < self.value(extent % self.lanes).to(I32)

    def vector_from(self, first: Dim, extent: Dim) -> Dim:
        """Returns the index of the vector along an axis whose first lane is at `first`."""
        symbol = Symbol(f"w{len(self._vectors)}", extent)
        self._vectors[symbol] = first + self._lane.expr
        return symbol.expr

    @contextmanager
    def vector(self, number: Operand, extent: Dim, partial: bool = True) -> Iterator[Dim]:
        """Yields the index of vector `number` along an axis.

        If `partial`, the vector may cross the end of the axis, and its lanes beyond are masked off.
        """
        first = self.lanes * self.bind(number, ceil_div(extent, self.lanes))
        index, outer = self.vector_from(first, extent), self.mask
        if partial and extent % self.lanes != 0:
            remaining = self.f.min(self.value(extent - first), self.lanes).to(I32)
            self.mask = self.f.lane_numbers(self.lanes, I32) < remaining
        yield index
        self.mask = outer

    def sweep(
        self,
        extent: Dim,
        body: Callable[[Dim, Value, int], None],
        start: Operand = 0,
        stop: Operand | None = None,
        unroll: int = 1,
        tail: Callable[[], None] | None = None,
    ) -> None:
        """Runs `body(index, vector number, place in the unrolled group)` along an axis.

        It loops over groups of `unroll` vectors, then over single vectors, and then takes the
        partial vector at the end, which alone is masked. `start` and `stop` count vectors.
        A `tail` takes the place of the partial vector.
        """
        f, whole = self.f, self.value(extent // self.lanes)
        first = f.value(start, I64)
        last = whole if stop is None else f.min(whole, stop)
        for width in sorted({unroll, 1}, reverse=True):
            if isinstance(extent, int) and extent < width * self.lanes:
                continue
            with f.loop(first, last - (width - 1), width) as number:
                for place in range(width):
                    with self.vector(number + place, extent, partial=False) as index:
                        body(index, number + place, place)
            first = first + f.max(last - first, 0) / width * width
        if extent % self.lanes != 0:
            ragged = self.value(extent % self.lanes) > 0
            with f.when(ragged if stop is None else ragged & (whole < stop)):
                if tail:
                    tail()
                    return
                with self.vector(whole, extent, partial=False) as index:
                    self.mask = self.last_lanes(extent)
                    body(index, whole, 0)
