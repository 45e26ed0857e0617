"""Element-wise work and reductions: one pass over each row for each stage of reductions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from kernweave.ir.elementwise import REDUCTIONS, identity_of
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.loop import Operand, Value, Variable
from kernweave.kernels.schedule import task_count
from kernweave.passes.fusion import Group
from kernweave.symbolic import (
    Dim,
    Shape,
    Symbol,
    as_atom,
    ceil_div,
    coefficient,
    estimate,
    product,
    unravel,
)

_COSTLY = frozenset(["exp", "log", "erf", "tanh", "sin", "cos", "pow"])
_CHUNK = 64  # vectors of one row that make a unit of work
_CHAINS = 4  # partial results, to hide the latency of the combining instruction


@dataclass(frozen=True)
class _Loop:
    """Neighbouring axes of the domain that every access walks through as if they were one."""

    axes: tuple[int, ...]
    extent: Dim
    reduced: bool
    cost: float  # per element, if this loop is the vectorised one


def _choose_loops(group: Group, context: Context) -> list[_Loop]:
    """Generate the body once for a single point, and read the loops off its addresses."""
    trial = Emitter(group, context)
    point = tuple(trial.ix.bind(trial.task, size) for size in group.domain)
    trial.move_to(point)
    for node in group.members:
        if node.op == "reduce":
            trial.read(node.inputs[0], point)
            trial.provide(node, partial(trial.f.value, 0, elementwise.register_type(node.dtype)))
    trial.store(group.stored)
    loops: list[_Loop] = []
    outer: list[Dim | None] = []
    lanes = context.target.lanes
    for axis, (size, index) in enumerate(zip(group.domain, point, strict=True)):
        symbol = as_atom(index)
        if not isinstance(symbol, Symbol):
            continue
        steps = [coefficient(offset, symbol) for offset in trial.offsets]
        axes, extent, reduced = (axis,), size, axis in group.axes
        pairs = zip(outer, steps, strict=True)
        if (
            loops
            and loops[-1].reduced == reduced
            and all(b is not None and a == b * size for a, b in pairs)
        ):
            merged = loops.pop()
            axes, extent = (*merged.axes, axis), merged.extent * size  # type: ignore[assignment]
        # An uneven step is often contiguous within each vector, so it costs less than a stride.
        work = len(group) + sum(
            1 if s in (0, 1) else lanes / (2 if s is None else 1) for s in steps
        )
        length = max(estimate(extent), 1)
        loops.append(_Loop(axes, extent, reduced, work * -(-length // lanes) / length))
        outer = steps
    return loops or [_Loop((), 1, False, 0)]


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        self.group, self.e = group, Emitter(group, context)
        self.loops = _choose_loops(group, context)
        self.vectorised = min(reversed(self.loops), key=lambda loop: loop.cost)
        self.inner = [x for x in self.loops if x.reduced and x is not self.vectorised]
        # A member's stage is the number of reductions, one after another, that it waits for.
        self.stage: dict[Node, int] = {}
        for node in group.members:
            before = max((self.stage.get(base_of(x), 0) for x in node.inputs), default=0)
            self.stage[node] = before + (node.op == "reduce")
        self.kept = self._worth_keeping()

    def _worth_keeping(self) -> dict[Node, Value]:
        """Scratch rows for costly members that a later pass needs again."""
        last_pass: dict[Node, int] = {}
        for node in reversed(self.group.members):
            own = self.stage[node] - (node.op == "reduce")
            needed = own if node in self.group.per_row else max(own, last_pass.get(node, 0))
            for base in map(base_of, node.inputs):
                last_pass[base] = max(last_pass.get(base, 0), needed)
        lanes, vectorised = self.e.ix.lanes, self.vectorised
        vectors = product(loop.extent for loop in self.inner)
        vectors *= ceil_div(vectorised.extent, lanes) if vectorised.reduced else 1
        return {
            node: self.e.scratch(vectors * lanes * 8)
            for node, stage in self.stage.items()
            if node.op in _COSTLY
            and node not in self.group.per_row
            and last_pass.get(node, 0) > stage
        }

    def _point(self, indices: dict[_Loop, Dim]) -> Shape:
        point: list[Dim] = [0] * len(self.group.domain)
        for loop, index in indices.items():
            parts = unravel(index, [self.group.domain[axis] for axis in loop.axes])
            for axis, part in zip(loop.axes, parts, strict=True):
                point[axis] = part
        return tuple(point)

    def generate(self) -> Kernel:
        e, ix, vectorised = self.e, self.e.ix, self.vectorised
        outer = [x for x in self.loops if not x.reduced and x is not vectorised]
        chunk = 1 if self.inner else _CHUNK
        chunks = 1 if vectorised.reduced else ceil_div(vectorised.extent, chunk * ix.lanes)
        extents = [*(loop.extent for loop in outer), chunks]
        work = product(self.group.domain) * (len(self.group) + 4)
        tasks = task_count(product(extents), work * 3)
        with ix.share(product(extents), e.task, tasks) as unit:
            *row, part = unravel(unit, extents)
            indices = dict(zip(outer, row, strict=True))
            if vectorised.reduced:
                self._row(indices)
            else:
                first = ix.value(part * chunk)

                def body(index: Dim, *_: object) -> None:
                    self._row({**indices, vectorised: index})

                ix.sweep(vectorised.extent, body, first, first + chunk)
        flops = product(self.group.domain) * len(self.group)
        return e.finish("reduce" if self.group.axes else "map", tasks, flops)

    def _row(self, indices: dict[_Loop, Dim]) -> None:
        group, e = self.group, self.e
        for stage in range(max(self.stage.values()) + 1):
            now = [node for node in group.members if self.stage[node] == stage]
            e.move_to(self._point(indices))
            for node in now:
                if node in group.per_row:
                    e.member(node)
            e.store(x for x in now if x in group.stored and x in group.per_row)
            reductions = [x for x, s in self.stage.items() if x.op == "reduce" and s == stage + 1]
            stores = [x for x in now if x in group.stored and x not in group.per_row]
            if reductions or stores:
                self._pass(indices, stage, reductions, stores)

    def _combine(self, reduction: Node) -> Callable[[Value, Value], Value]:
        return partial(elementwise.apply, REDUCTIONS[reduction.attrs["kind"]], self.e.target)

    def _pass(
        self, indices: dict[_Loop, Dim], stage: int, reductions: list[Node], stores: list[Node]
    ) -> None:
        e, f, ix, vectorised = self.e, self.e.f, self.e.ix, self.vectorised
        chains = _CHAINS if vectorised.reduced and reductions else 1
        partials: dict[Node, list[Variable]] = {}
        for node in reductions:
            type = elementwise.register_type(node.dtype).of(ix.lanes)
            start = identity_of(node.attrs["kind"], node.dtype)
            partials[node] = [f.variable(start, type) for _ in range(chains)]
        extents = [loop.extent for loop in self.inner]

        def visit(where: dict[_Loop, Dim], slot: Operand, chain: int) -> None:
            point = self._point(where)
            e.move_to(point)
            for node, row in self.kept.items():
                type = elementwise.register_type(node.dtype).of(ix.lanes)
                if self.stage[node] < stage:
                    e.provide(node, partial(f.load, row.at(slot, type), type))
                elif self.stage[node] == stage:
                    f.store(row.at(slot, type), f.value(e.member(node), type))
            e.store(stores)
            for node in reductions:
                so_far = partials[node][chain].get()
                combined = self._combine(node)(so_far, e.read(node.inputs[0], point))
                partials[node][chain].set(
                    combined if ix.mask is None else f.select(ix.mask, combined, so_far)
                )

        with ix.loop(product(extents)) as flat:
            where = {**indices, **dict(zip(self.inner, unravel(flat, extents), strict=True))}
            if vectorised.reduced:
                first = ix.value(flat * ceil_div(vectorised.extent, ix.lanes))

                def body(index: Dim, number: Value, chain: int) -> None:
                    visit({**where, vectorised: index}, first + number, chain)

                ix.sweep(vectorised.extent, body, unroll=chains)
            else:
                visit(where, ix.value(flat), 0)
        e.move_to(self._point(indices))
        for node in reductions:
            result = reduce(self._combine(node), [chain.get() for chain in partials[node]])
            if vectorised.reduced:
                result = f.across(result, self._combine(node))
            e.provide(node, partial(elementwise.rounded, result, node.dtype, e.target))


def generate_map_reduce(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
