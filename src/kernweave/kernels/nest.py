"""The loops over a group's domain, read off the addresses that its body touches."""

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
        return max(estimate(self.extent), 1)


def _divisor(symbol: Symbol, offsets: Iterable[Dim]) -> int | None:
    """A number that the addresses divide this index by, and that divides its extent."""
    for offset in offsets:
        for atom in (atom for atoms, _ in terms_of(offset) for atom in atoms):
            if isinstance(atom, Call) and atom.function == "//" and atom.operands[0] == symbol.expr:
                size, extent = atom.operands[1], symbol.extent or 0
                if isinstance(size, int) and extent % size == 0 and extent not in (0, size):
                    return size
    return None


class Nest:
    def __init__(self, group: Group, context: Context) -> None:
        self._group, self._lanes = group, context.target.lanes
        # The body is generated once for a single point, only to see its addresses.
        trial = Emitter(group, context)
        trial.is_probe = True
        self._point = tuple(trial.indices.bind(trial.task, size) for size in group.domain)
        trial.move_to(self._point)
        for node in group.members:
            if node.op == "reduce":
                trial.read(node.inputs[0], self._point)
                type = elementwise.register_type(node.dtype)
                trial.provide(node, partial(trial.f.value, 0, type))
        trial.store(group.stored)
        self.tensors = [node for node, _ in trial.accesses]  # None where no memory is touched
        self._offsets = [offset for _, offset in trial.accesses]
        self._merges = context.knobs.switch("merge_loops", True, searched=False)
        self.loops = self._merged(self._split_axes()) or [Loop(steps=(0,) * len(self._offsets))]

    def _split_axes(self) -> list[tuple[Symbol, bool]]:
        """An axis that a blocked layout cuts up becomes two, and so has even steps again."""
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

    def _values(self, indices: Mapping[Loop, Dim]) -> dict[Symbol, Dim]:
        """Loops that are left out stand at 0."""
        return {
            symbol: part
            for loop in self.loops
            for symbol, part in zip(
                loop.symbols, unravel(indices.get(loop, 0), loop.sizes), strict=True
            )
        }

    def point(self, indices: Mapping[Loop, Dim]) -> Shape:
        values = self._values(indices)
        return tuple(substitute(index, values) for index in self._point)

    def offset(self, access: int, indices: Mapping[Loop, Dim]) -> Dim:
        return substitute(self._offsets[access], self._values(indices))

    def axes_of(self, loops: Iterable[Loop]) -> list[int]:
        """The axes of the domain that these loops move along."""
        moving = {symbol for loop in loops for symbol in loop.symbols}
        return [
            axis
            for axis, index in enumerate(self._point)
            if not isinstance(index, int) and index.symbols & moving
        ]

    def crossed(self, along: Loop, across: Loop) -> dict[Node, int]:
        """The tensors that are strided along one loop but dense across it, and their accesses."""
        guarded = any(
            x.op in ("pad", "concat", "gather", "hadamard")
            for x in (*self._group.members, *self._group.inlined)
        )
        if guarded or self._group.axes or across.length < 3:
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
        """The loop to take square tiles with, if some tensors are better transposed in them."""
        across = max(self.loops, key=lambda loop: len(self.crossed(along, loop)))
        return across if self.crossed(along, across) else None

    def _cost(self, loop: Loop) -> float:
        """For each element, if this loop is the vectorised one."""
        lanes, across = self._lanes, self.crossing(loop)
        crossed = self.crossed(loop, across).values() if across else ()
        work: float = len(self._group)
        own = {symbol for x in self.loops for symbol in x.symbols}
        for number, step in enumerate(loop.steps):
            indices = {x for x in symbols_of(self._offsets[number]) if x.extent is not None}
            if step == 0 and not indices <= own:
                work += 3 * lanes  # a gather, which each lane may send somewhere else
            elif across and number in crossed:
                work += 5 * lanes / min(across.length, lanes)
            else:
                # An uneven step is often contiguous within a vector, so costs less than a stride.
                work += 1 if step in (0, 1) else lanes / 2 if step is None else 2 * lanes
        return (work * -(-loop.length // lanes) + _ACROSS_COST * loop.reduced) / loop.length

    def by_cost(self) -> list[Loop]:
        """The loops, best to vectorise first."""
        return sorted(self.loops, key=lambda loop: (self._cost(loop), -self.loops.index(loop)))

    def _strides(self, loop: Loop) -> dict[int, int]:
        """The length of its step in each tensor that every loop moves through evenly."""
        return {
            number: abs(estimate(loop.steps[number] or 0))
            for number, node in enumerate(self.tensors)
            if node is not None and all(x.steps[number] not in (0, None) for x in self.loops)
        }

    def is_nearer(self, loop: Loop, other: Loop) -> bool:
        """Whether some tensor takes shorter steps along the first loop than along the second."""
        theirs = self._strides(other)
        return any(stride < theirs[number] for number, stride in self._strides(loop).items())

    def by_locality(self, loops: Sequence[Loop]) -> list[Loop]:
        """Innermost last: the one with the shortest steps in some tensor, stored ones first."""

        def shortest(loop: Loop) -> tuple[int, bool]:
            strides, stored = self._strides(loop).items(), self._group.stored
            return min(((x, self.tensors[n] not in stored) for n, x in strides), default=(0, False))

        return sorted(loops, key=shortest, reverse=True)
