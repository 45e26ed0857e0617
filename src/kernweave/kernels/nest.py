"""Works out the loops of a map or a reduction from the addresses that its body touches.

The body is generated once for a symbolic point, which gives the offset of each access. Axes that
every access walks through as one are merged into one loop, and an axis that a blocked layout cuts
up is split in two. The accesses' steps then show which loop to vectorise and how to order the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from kernweave.contract.symbolic import (
    Call,
    Dim,
    Shape,
    Symbol,
    as_atom,
    coefficient,
    estimate,
    product,
    substitute,
    symbols_of,
    terms_of,
    unravel,
)
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Emitter
from kernweave.kernels.knobs import Knobs

_MOST_SPLITS = 4
_ACROSS_COST = 8  # of combining a vector's lanes, in operations


@dataclass(frozen=True, eq=False)
class Loop:
    """Neighbouring axes, or parts of axes, that every access walks through as if they were one."""

    symbols: tuple[Symbol, ...] = ()
    reduced: bool = False
    steps: tuple[Dim | None, ...] = ()  # of each access; None where it is uneven

    @property
    def sizes(self) -> list[Dim]:
        return [symbol.extent for symbol in self.symbols if symbol.extent is not None]

    @property
    def extent(self) -> Dim:
        return product(self.sizes)

    @property
    def length(self) -> int:
        """The extent's estimate, for planning. It is at least 1."""
        return max(estimate(self.extent), 1)


# The position of each of some loops.
Counters = Mapping[Loop, Dim]


def _divisor(symbol: Symbol, offsets: Iterable[Dim]) -> int | None:
    """Returns a number by which the addresses divide this index, if it divides the extent."""
    for offset in offsets:
        for atom in (atom for atoms, _ in terms_of(offset) for atom in atoms):
            if isinstance(atom, Call) and atom.function == "//" and atom.operands[0] == symbol.expr:
                size, extent = atom.operands[1], symbol.extent or 0
                if isinstance(size, int) and extent % size == 0 and extent not in (0, size):
                    return size
    return None


class Nest:
    """The loops over a group's domain. Accesses are numbered as in `tensors`."""

    def __init__(self, group: Group, context: Context) -> None:
        self._group, self._lanes = group, context.target.lanes
        # This emitter's code is thrown away. Only its record of accesses is used.
        probe = Emitter(group, context)
        probe.is_probe = True
        self._point = tuple(probe.indices.bind(probe.task, size) for size in group.domain)
        probe.move_to(self._point)
        for node in group.members:
            if node.op == "reduce":
                probe.read(node.inputs[0], self._point)
                type = elementwise.register_type(node.dtype)
                probe.provide(node, partial(probe.f.value, 0, type))
        probe.store(group.stored)
        self.tensors = [node for node, _ in probe.accesses]  # None where no memory is touched
        self._offsets = [offset for _, offset in probe.accesses]
        self._merges = context.knobs.switch("merge_loops", True, searched=False)
        self.loops = self._merged(self._split_axes()) or [Loop(steps=(0,) * len(self._offsets))]

    def _split_axes(self) -> list[tuple[Symbol, bool]]:
        """Returns each axis's index and whether it is reduced.

        An axis that a blocked layout cuts up becomes two, each of which has even steps.
        """
        atoms = [(as_atom(i), axis in self._group.axes) for axis, i in enumerate(self._point)]
        axes = [(atom, reduced) for atom, reduced in atoms if isinstance(atom, Symbol)]
        for _ in range(_MOST_SPLITS):
            for place, (symbol, reduced) in enumerate(axes):
                if symbol.extent is not None and (size := _divisor(symbol, self._offsets)):
                    high = Symbol(f"{symbol}h", symbol.extent // size)
                    low = Symbol(f"{symbol}l", size)
                    whole = {symbol: high.expr * size + low.expr}
                    self._point = tuple(substitute(i, whole) for i in self._point)
                    self._offsets = [substitute(offset, whole) for offset in self._offsets]
                    axes[place : place + 1] = [(high, reduced), (low, reduced)]
                    break
        return axes

    def _merged(self, axes: Sequence[tuple[Symbol, bool]]) -> list[Loop]:
        loops: list[Loop] = []
        for symbol, reduced in axes:
            loop = Loop((symbol,), reduced, tuple(coefficient(x, symbol) for x in self._offsets))
            if self._merges and loops and loops[-1].reduced == reduced:
                pairs = zip(loops[-1].steps, loop.steps, strict=True)
                if all(b is not None and a == b * loop.extent for a, b in pairs):
                    loop = Loop((*loops.pop().symbols, symbol), reduced, loop.steps)
            loops.append(loop)
        return loops

    def _values(self, counters: Counters) -> dict[Symbol, Dim]:
        """Returns the value of each loop's indices. Loops that are left out stand at 0."""
        return {
            symbol: part
            for loop in self.loops
            for symbol, part in zip(
                loop.symbols, unravel(counters.get(loop, 0), loop.sizes), strict=True
            )
        }

    def point(self, counters: Counters) -> Shape:
        """Returns the point of the domain at these positions of the loops."""
        values = self._values(counters)
        return tuple(substitute(index, values) for index in self._point)

    def offset(self, access: int, counters: Counters) -> Dim:
        return substitute(self._offsets[access], self._values(counters))

    def axes_of(self, loops: Iterable[Loop]) -> list[int]:
        """Returns the axes of the domain that these loops move along."""
        moving = {symbol for loop in loops for symbol in loop.symbols}
        return [
            axis
            for axis, index in enumerate(self._point)
            if not isinstance(index, int) and index.symbols & moving
        ]

    def seams(self, loop: Loop) -> list[int]:
        """Returns the fixed places along a loop at which a concat passes to its next operand."""
        if len(loop.symbols) != 1 or all(x.op != "concat" for x in self._group.nodes):
            return []
        limits = (x for x, node in zip(self._offsets, self.tensors, strict=True) if node is None)
        places = {loop.symbols[0].expr - limit for limit in limits}
        return sorted(x for x in places if isinstance(x, int) and 0 < x < loop.length)

    def crossed(self, along: Loop, across: Loop) -> dict[Node, int]:
        """Returns the tensors that are strided `along` one loop but contiguous `across` it.

        Each comes with the number of its access. These are the tensors that are worth transposing.
        """
        has_irregular_reads = any(
            x.op in ("pad", "concat", "gather", "hadamard")
            for x in (*self._group.members, *self._group.inlined)
        )
        if has_irregular_reads or self._group.axes or across.length < 3:
            return {}
        return {
            node: number
            for number, node in enumerate(self.tensors)
            if node is not None
            and self.tensors.count(node) == 1
            and along.steps[number] not in (0, 1, None)
            and across.steps[number] == 1
        }

    def crossing(self, along: Loop) -> Loop | None:
        """Returns the loop across which the most tensors are worth transposing, if any are."""
        across = max(self.loops, key=lambda loop: len(self.crossed(along, loop)))
        return across if self.crossed(along, across) else None

    def _cost(self, loop: Loop) -> float:
        """Estimates the operations for each element if this loop is the vectorised one."""
        lanes, across = self._lanes, self.crossing(loop)
        crossed = self.crossed(loop, across).values() if across else ()
        work: float = len(self._group)
        loop_symbols = {symbol for x in self.loops for symbol in x.symbols}
        for number, step in enumerate(loop.steps):
            indices = {x for x in symbols_of(self._offsets[number]) if x.extent is not None}
            if step == 0 and not indices <= loop_symbols:
                work += 3 * lanes  # a gather, which each lane may send somewhere else
            elif across and number in crossed:
                work += 5 * lanes / min(across.length, lanes)
            else:
                # An uneven step is often contiguous within a vector, so costs less than a stride.
                work += 1 if step in (0, 1) else lanes / 2 if step is None else 2 * lanes
        return (work * -(-loop.length // lanes) + _ACROSS_COST * loop.reduced) / loop.length

    def choose_vectorised(self, knobs: Knobs) -> Loop:
        """Returns the best loop to vectorise, or the second best if a knob asks for it."""
        ranked = sorted(self.loops, key=lambda x: (self._cost(x), -self.loops.index(x)))[:2]
        return ranked[knobs.choose("loop", 0, range(len(ranked)))]

    def _strides(self, loop: Loop) -> dict[int, int]:
        """Returns the loop's stride in each access that every loop moves through evenly."""
        return {
            number: abs(estimate(loop.steps[number] or 0))
            for number, node in enumerate(self.tensors)
            if node is not None and all(x.steps[number] not in (0, None) for x in self.loops)
        }

    def is_nearer(self, loop: Loop, other: Loop) -> bool:
        """Tells whether some tensor takes shorter steps along `loop` than along `other`."""
        theirs = self._strides(other)
        return any(stride < theirs[number] for number, stride in self._strides(loop).items())

    def by_locality(self, loops: Sequence[Loop]) -> list[Loop]:
        """Orders loops from outermost to innermost.

        The innermost has the shortest stride in some tensor. In a tie, a stored tensor decides.
        """

        def shortest(loop: Loop) -> tuple[int, bool]:
            strides, stored = self._strides(loop).items(), self._group.stored
            return min(((x, self.tensors[n] not in stored) for n, x in strides), default=(0, False))

        return sorted(loops, key=shortest, reverse=True)
