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
    is_nonnegative,
    product,
    ravel,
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
from kernweave.loopir.shuffles import LONGEST_SHUFFLED_STEP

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


def _indices_in(value: Dim) -> set[Symbol]:
    return {symbol for symbol in symbols_of(value) if symbol.extent is not None}


def _divisor(symbol: Symbol, offsets: Iterable[Dim]) -> Dim | None:
    """Returns a size by which the addresses divide this index, if it divides the extent."""
    for offset in offsets:
        for atom in (atom for atoms, _ in terms_of(offset) for atom in atoms):
            if isinstance(atom, Call) and atom.function == "//" and atom.operands[0] == symbol.expr:
                size, extent = atom.operands[1], symbol.extent or 0
                if not _indices_in(size) and extent % size == 0 and extent not in (0, size):
                    return size
    return None


class Nest:
    """The loops over a group's domain. Accesses are numbered as in `tensors`.

    If the generator `cuts` rows at their seams, a padded axis merges with a short one after it.
    """

    def __init__(self, group: Group, context: Context, cuts: bool = False) -> None:
        self._group, self._lanes = group, context.target.lanes
        self._shuffles = not context.target.is_gpu  # whether short steps are cheap
        self._ops = {x.op for x in (*group.members, *group.inlined)}
        self._cuts = cuts and "concat" not in self._ops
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
        self._limits = probe.limits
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
                elif self._cuts and (steps := self._steps_between_seams(loops[-1], loop)):
                    loop = Loop((*loops.pop().symbols, symbol), reduced, steps)
            loops.append(loop)
        return loops

    def _steps_between_seams(self, outer: Loop, inner: Loop) -> tuple[Dim | None, ...] | None:
        """Returns the steps of two loops as one, if only the outer's bounds keep them apart."""
        is_short = isinstance(inner.extent, int) and inner.extent < 4 * self._lanes
        if len(outer.symbols) != 1 or not is_short or inner.extent % self._lanes == 0:
            return None
        steps = list(inner.steps)
        for number, (a, b) in enumerate(zip(outer.steps, inner.steps, strict=True)):
            if number in self._limits and (a, b) == (1, 0):
                steps[number] = 1
            elif b is None or a != b * inner.extent:
                return None
        return tuple(steps)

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

    def seams(self, loop: Loop) -> list[Dim]:
        """Returns the places along a loop at which a concat's operand or a pad's margin ends."""
        if "hadamard" in self._ops:  # It shuffles whole vectors, which a seam would cut.
            return []
        indices = [symbol.expr for symbol in loop.symbols]
        places: set[Dim] = set()
        for limit in (self._offsets[number] for number in self._limits if loop.steps[number]):
            places.add(ravel(indices, loop.sizes) - limit)
            places.add((indices[0] - limit) * product(loop.sizes[1:]))
        fixed = (x for x in places if not _indices_in(x))
        seams: list[Dim] = [0]
        for place in sorted(fixed, key=lambda x: (estimate(x), str(x))):
            is_in_order = is_nonnegative(place - seams[-1]) and is_nonnegative(loop.extent - place)
            if is_in_order and place not in (0, loop.extent):
                seams.append(place)
        return seams[1:]

    def _is_run(self, along: Loop, across: Loop, access: int) -> bool:
        """Tells whether an access takes a few elements `across`, and the next few right after."""
        is_short = isinstance(across.extent, int) and 1 < across.extent < self._lanes
        return self._shuffles and is_short and along.steps[access] == across.extent

    def crossed(self, along: Loop, across: Loop) -> dict[Node, int]:
        """Returns the tensors that are strided `along` one loop but contiguous `across` it.

        Each comes with the number of its access. These are the tensors that are worth transposing.
        """
        # Such ops decide for themselves what they read, but the stores stay regular.
        has_irregular_reads = not self._ops.isdisjoint(("pad", "concat", "gather"))
        if self._group.axes or "hadamard" in self._ops:
            return {}
        return {
            node: number
            for number, node in enumerate(self.tensors)
            if node is not None
            and along.steps[number] not in (0, 1, None)
            and across.steps[number] == 1
            and (across.length >= 3 or self._is_run(along, across, number))
            and (not has_irregular_reads or (self._shuffles and node in self._group.stored))
            and self.tensors.count(node) == 1
        }

    def streams(self, loop: Loop) -> list[tuple[Node, int]]:
        """Returns the tensors that the loop walks through in order, each with its access."""
        return [
            (node, number)
            for number, node in enumerate(self.tensors)
            if node is not None and loop.steps[number] == 1 and not self._is_picked(number)
        ]

    def crossing(self, along: Loop) -> Loop | None:
        """Returns the loop across which the most tensors are worth transposing, if any are."""
        across = max(self.loops, key=lambda loop: len(self.crossed(along, loop)))
        return across if self.crossed(along, across) else None

    def _is_picked(self, access: int) -> bool:
        """Tells whether an access depends on an index that is read from a tensor."""
        indices = _indices_in(self._offsets[access])
        return bool(indices.difference(*(loop.symbols for loop in self.loops)))

    def _gathers(self, loop: Loop, access: int) -> bool:
        """Tells whether each step of the loop may send an access somewhere else."""
        return loop.steps[access] == 0 and self._is_picked(access)

    def is_dense(self, loop: Loop) -> bool:
        """Tells whether every access stays in place along the loop, or steps by one element.

        A reduction's results are stored too seldom to count.
        """
        steps = (x for x in enumerate(loop.steps) if self.tensors[x[0]] not in self._group.per_row)
        return all(step in (0, 1) and not self._gathers(loop, n) for n, step in steps)

    def widest_bytes(self, loop: Loop) -> int:
        """Returns the size in a register of the widest element that the loop's vectors hold."""
        moving = (x for x, step in zip(self.tensors, loop.steps, strict=True) if x and step != 0)
        types = (elementwise.register_type(x.dtype) for x in (*moving, *self._group.nodes))
        return max(max(type.bits // 8, 1) for type in types)

    def _cost(self, loop: Loop) -> float:
        """Estimates the operations for each element if this loop is the vectorised one."""
        lanes, across = self._lanes, self.crossing(loop)
        crossed = self.crossed(loop, across).values() if across else ()
        work: float = len(self._group)
        for number, step in enumerate(loop.steps):
            is_loaded = self._shuffles and self.tensors[number] not in self._group.stored
            if self._gathers(loop, number):
                work += 2 * lanes
            elif across and number in crossed:
                is_run = self._is_run(loop, across, number)
                work += across.length + 1 if is_run else 5 * lanes / min(across.length, lanes)
            elif step in (0, 1):
                work += 1
            elif is_loaded and isinstance(step, int) and abs(step) <= LONGEST_SHUFFLED_STEP:
                work += 2 * abs(step)
            else:
                # An uneven step is often contiguous within a vector, so costs less than a stride.
                work += lanes / 2 if step is None else 2 * lanes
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
