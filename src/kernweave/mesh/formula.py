"""Turns a fused group into a function for one core, and lists the accesses that feed it.

As in the CPU's emitter, reading a node follows views, computes the ops that the group fuses, and
loads the rest from memory. On a mesh, a view thus becomes part of the exchange that fetches its
tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.symbolic import (
    Call,
    Dim,
    Shape,
    Symbol,
    estimate,
    ravel,
    symbols_of,
    terms_of,
    unravel,
)
from kernweave.fusion.groups import Group, is_free
from kernweave.ir.graph import Node
from kernweave.ir.indexing import index_symbols, resolve
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.elementwise import identity_of
from kernweave.ir.registry import op_of
from kernweave.mesh.grid import COLUMNS, DEPTH, Extents, Points
from kernweave.mesh.holding import Holding
from kernweave.mesh.plan import NOTHING, Access
from kernweave.support.errors import InputError

_CALLS: dict[str, Any] = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}


@dataclass
class Local:
    """What one core has in a phase: its points, its blocks, and the values computed so far."""

    points: Points
    blocks: Mapping[Access, np.ndarray]
    known: dict[Any, np.ndarray] = field(default_factory=dict)  # by member, or by term


Term: TypeAlias = Callable[[Local], np.ndarray]  # computes a node's values at one core's points
Guards: TypeAlias = tuple[Dim, ...]  # an element is wanted only where none is negative


def reduced(node: Node, values: np.ndarray, axis: int) -> np.ndarray:
    kind = node.attrs["kind"]
    result = getattr(np, kind)(values, axis, keepdims=True, initial=identity_of(kind, node.dtype))
    return np.asarray(result, node.dtype)


class Formula:
    """Builds the terms that compute a group's nodes, and records the accesses that they need."""

    def __init__(self, group: Group, axes: Sequence[Sequence[int]], holding: Holding) -> None:
        """`axes` lists the axes of the group's domain that form the batch, rows and columns."""
        self._group, self._holding = group, holding
        self._bound: dict[Symbol, tuple[Extents, Callable[[Points], np.ndarray]]] = {}
        self._terms: dict[tuple[Node, Shape, Guards], Term] = {}
        self._accesses: dict[tuple[Node, Dim, Guards], Access] = {}
        self.extents = (
            *(math.prod(estimate(group.domain[a]) for a in merged) for merged in axes),
            1,
        )
        symbols = index_symbols(group.domain)
        for axis, merged in enumerate(axes):
            parts = unravel(self.along(axis, self.extents[axis]), [group.domain[a] for a in merged])
            for a, part in zip(merged, parts, strict=True):
                self._bound[symbols[a]] = self._extents_of(part), self._evaluator(part)

    @property
    def accesses(self) -> list[Access]:
        """The accesses of all the terms that have been built so far."""
        return list(self._accesses.values())

    def _bind(self, size: Dim, extents: Extents, value: Callable[[Points], np.ndarray]) -> Dim:
        """Returns a new index below `size`, which `value` computes from points."""
        symbol = Symbol(f"c{len(self._bound)}", size)
        self._bound[symbol] = extents, value
        return symbol.expr

    def along(self, axis: int, extent: Dim) -> Dim:
        """Returns an index that runs along one axis of the space."""
        extents = tuple(estimate(extent) if a == axis else 1 for a in range(4))
        return 0 if extent == 1 else self._bind(extent, extents, lambda points: points[axis])

    def _extents_of(self, *indices: Dim) -> Extents:
        """Returns the extents of the axes that the indices depend on, with 1 for the others."""
        used = [self._bound[symbol][0] for index in indices for symbol in symbols_of(index)]
        return tuple(map(max, zip((1, 1, 1, 1), *used, strict=True)))

    def _value(self, index: Dim, points: Points) -> Any:
        """Evaluates a symbolic index at each point."""
        total: Any = np.zeros((1, 1, 1, 1)[: points[0].ndim], np.int64)
        for atoms, factor in terms_of(index):
            for atom in atoms:
                if isinstance(atom, Call):
                    operands = (self._value(x, points) for x in atom.operands)
                    factor = factor * _CALLS[atom.function](*operands)
                elif isinstance(atom, Symbol):
                    factor = factor * self._bound[atom][1](points)
            total = total + factor
        return total

    def _evaluator(self, index: Dim) -> Callable[[Points], np.ndarray]:
        return lambda points: self._value(index, points)

    def _holds(self, guards: Guards, points: Points) -> Any:
        result: Any = True
        for guard in guards:
            result = result & (self._value(guard, points) >= 0)
        return result

    def _access(self, node: Node, offset: Dim, guards: Guards) -> Access:
        def elements(points: Points) -> np.ndarray:
            found: np.ndarray = self._value(offset, points)
            return np.where(self._holds(guards, points), found, NOTHING) if guards else found

        return Access(self._holding.tensor(node), self._extents_of(offset, *guards), elements)

    def stored(self, member: Node) -> tuple[Access, Term]:
        """Returns the access that stores a member of the group, and the term that computes it."""
        index = self._group.members[member]
        return self._access(member, ravel(index, member.shape), ()), self.read(member, index)

    def read(self, node: Node, index: Shape, guards: Guards = ()) -> Term:
        """Returns the term for a node at an index. Each core evaluates a term only once."""
        base, index = resolve(node, index)
        key = base, self._group.members.get(base, index), guards
        if key not in self._terms:
            compute, name = self._compute(*key), base if base in self._group.members else object()

            def once(local: Local) -> np.ndarray:
                if name not in local.known:
                    local.known[name] = compute(local)
                return local.known[name]

            self._terms[key] = once
        return self._terms[key]

    def _compute(self, node: Node, index: Shape, guards: Guards) -> Term:
        if not self._group.computes(node):
            key = node, ravel(index, node.shape), guards
            access = self._accesses[key] = self._accesses.get(key) or self._access(*key)
            return lambda local: local.blocks[access]
        if is_free(node):
            number = static_value(node).reshape(1, 1, 1, 1)
            return lambda local: number
        if node is self._group.anchor:
            return lambda local: local.known[node]  # the job computes the anchor first
        if node.op == "reduce":
            return self._reduction(node)
        if node.op in ("pad", "concat"):
            return self._joined(node, index, guards)
        if node.op == "gather":
            return self._gathered(node, index, guards)
        operands, meaning = [self.read(x, index, guards) for x in node.inputs], op_of(node).meaning
        return lambda local: np.asarray(
            meaning((), *np.broadcast_arrays(*(x(local) for x in operands)), **node.attrs)
        ).astype(node.dtype, copy=False)

    def _reduction(self, node: Node) -> Term:
        """Returns the term that reduces the core's own columns, which may be part of a row."""
        everywhere = tuple(
            x.expr if x.extent != 1 else 0 for x in index_symbols(self._group.domain)
        )
        operand = self.read(node.inputs[0], everywhere)
        return lambda local: reduced(
            node, np.broadcast_arrays(operand(local), *local.points)[0], COLUMNS
        )

    def _joined(self, node: Node, index: Shape, guards: Guards) -> Term:
        """Returns the term for a pad or a concat. Each part is read only where it has the index."""
        if node.op == "pad":
            parts, default = [(node.inputs[0], node.attrs["before"])], self.read(node.inputs[1], ())
        else:
            axis, parts, start = node.attrs["axis"], [], 0
            for x in node.inputs:
                parts.append((x, tuple(start * (a == axis) for a in range(node.rank))))
                start += estimate(x.shape[axis])
            default = None
        cases = []
        for x, starts in parts:
            inner = tuple(i - at for i, at in zip(index, starts, strict=True))
            cut = [a for a in range(x.rank) if x.shape[a] != node.shape[a]]
            bounds = tuple(limit for a in cut for limit in (inner[a], x.shape[a] - 1 - inner[a]))
            cases.append((bounds, self.read(x, inner, guards + bounds)))

        def compute(local: Local) -> np.ndarray:
            result = (default or cases[0][1])(local)
            for bounds, value in cases:
                result = np.where(self._holds(bounds, local.points), value(local), result)
            return result

        return compute

    def _gathered(self, node: Node, index: Shape, guards: Guards) -> Term:
        """Returns the term for a gather. Constant indices become part of the access."""
        (x, *tables), axis = node.inputs, node.attrs["axis"]
        end, sizes = axis + tables[0].rank, [estimate(n) for n in x.shape[axis:][: len(tables)]]

        def flat_position(picks: Sequence[np.ndarray], wanted: Any = True) -> np.ndarray:
            for pick, size in zip(picks, sizes, strict=True):
                if (outside := wanted & ((pick < -size) | (pick >= size))).any():
                    given = int(np.broadcast_to(pick, outside.shape)[outside][0])
                    raise InputError.out_of_range(node.where, given, size)
            return np.asarray(np.ravel_multi_index(tuple(picks), sizes, "wrap"))

        def element(flat: Dim) -> Term:
            return self.read(x, (*index[:axis], *unravel(flat, sizes), *index[end:]), guards)

        if all(table.static for table in tables):
            positions = flat_position([static_value(table) for table in tables]).ravel()
            slot = ravel(index[axis:end], tables[0].shape)
            flat = self._bind(
                math.prod(sizes),
                self._extents_of(slot),
                lambda points: positions.take(self._value(slot, points), mode="clip"),
            )
            return element(flat)
        # Exchanges are fixed beforehand, so a core fetches all that its indices could pick.
        choices = element(self.along(DEPTH, math.prod(sizes)))
        picks = [self.read(table, index[axis:end], guards) for table in tables]

        def compute(local: Local) -> np.ndarray:
            chosen = flat_position(
                [pick(local) for pick in picks], self._holds(guards, local.points)
            )
            options = choices(local)
            return np.take_along_axis(options, chosen % options.shape[DEPTH], DEPTH)

        return compute
