"""Reductions, with all that is fused into them: one pass over the rows for each stage.

A row is whatever reduces to one result. A unit of work is a block of neighbouring rows, whose
results so far are held in scratch. The lanes lie along a row, or across rows where those are
columns in memory; a block's rows then advance together, a piece at a time. Where rows are too few
to share out, each is split into parts, and a second kernel combines the parts in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from kernweave.contract.symbolic import (
    Dim,
    ceil_div,
    estimate,
    maximum,
    product,
    ravel,
    unravel,
)
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.registry import op_of
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import TASK_WORK, task_count, vector_lanes
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.knobs import doublings
from kernweave.kernels.long_sums import Carries
from kernweave.kernels.nest import Loop, Nest
from kernweave.kernels.partials import accumulator_dtype, is_float32_sum, partials_of
from kernweave.loopir.function import F32, F64, Operand, Type, Value

_PIECE = 8192  # elements of a row that are summed apart, which also keeps rounding errors small
_STRIP = 2048  # columns whose running results stay in the nearest cache
_UNITS = 64  # enough for many threads; fixed, so that results do not depend on their number
_SHORTEST_PART = 128

Counters = dict[Loop, Dim]


@dataclass(frozen=True)
class _Plan:
    nest: Nest
    vectorised: Loop
    lanes: int
    outer: list[Loop]  # kept loops, whose every index has blocks of its own
    blocked: Loop  # the kept loop that blocks are cut from
    block: int  # in rows, or in vectors of rows
    inner: list[Loop]  # reduced loops other than the vectorised one; never empty
    depth: Dim  # steps of the last of them in one piece
    run: int  # vectors along a row in one piece
    chains: int  # running results, to hide the latency of the combining instruction
    parts: int


def _plan(group: Group, context: Context) -> _Plan:
    nest, knobs = Nest(group, context), context.knobs
    ranked = nest.by_cost()[:2]
    vectorised = ranked[knobs.choose("loop", 0, range(len(ranked)))]
    lanes = vector_lanes(context, group, vectorised)
    outer = [x for x in nest.loops if not x.reduced and x is not vectorised]
    inner = [x for x in nest.loops if x.reduced and x is not vectorised] or [Loop()]
    length = estimate(product(x.length for x in nest.loops if x.reduced))
    rows = estimate(product(x.length for x in nest.loops if not x.reduced))
    tasks = min(length * rows * (len(group) + 4) * 3 // TASK_WORK, _UNITS)
    most_parts = max(length // _SHORTEST_PART, 1) if group.passes == 1 else 1
    vectors = -(-vectorised.length // lanes)
    if vectorised.reduced:
        blocked, run, width = outer.pop() if outer else Loop(), _PIECE // lanes, 1
        # Short rows go through each pass together, so that their latencies overlap.
        block = min(max(1024 // length, 1), blocked.length)
        block = knobs.choose("rows", block, doublings(1, min(blocked.length, 256)))
        depth = max(_PIECE // vectorised.length, 1)
        chains = max(min(4 * context.target.lanes // lanes, vectors // 4), 1)
        chains = knobs.choose("chains", chains, doublings(1, min(vectors, 8)))
    else:
        blocked, run, chains, width = vectorised, 1, 1, lanes
        fitting = _STRIP if group.passes == 1 else context.target.l2_bytes // (16 * length)
        shared = max(rows * most_parts // max(tasks, 1), 128)
        strip = max(min(fitting, shared, _STRIP) // lanes, -(-16 // lanes))
        options = doublings(lanes, min(vectors * lanes, 4 * _STRIP))
        block = knobs.choose("run", min(strip, vectors) * lanes, options) // lanes
        depth = min(8 if block > 4 else 32, inner[-1].length)
        depth = knobs.choose("depth", depth, doublings(1, min(inner[-1].length, 128)))
    blocks = rows // blocked.length * -(-blocked.length // (block * width))
    pieces = max(length // (depth * (min(vectorised.length, _PIECE) if width == 1 else 1)), 1)
    most_parts = min(most_parts, pieces, _UNITS)
    parts = min(max(tasks // blocks, 1), most_parts) if blocks < _UNITS // 4 else 1
    parts = knobs.choose("parts", parts, doublings(1, most_parts))
    steps: Dim = depth
    if vectorised.reduced and inner[-1].extent != 1:
        steps = maximum(_PIECE // maximum(vectorised.extent, 1), 1)  # the real size bounds a piece
    return _Plan(nest, vectorised, lanes, outer, blocked, block, inner, steps, run, chains, parts)


class _Generator:
    """One kernel. `partials` are the tensors through which the parts of split rows meet."""

    def __init__(
        self, group: Group, context: Context, plan: _Plan, partials: dict[Node, Node]
    ) -> None:
        self.group, self.plan, self.partials = group, plan, partials
        self.e = e = Emitter(group, context, plan.lanes)
        self.f, self.indices = e.f, e.indices
        self.by_rows = plan.vectorised.reduced
        self.width = 1 if self.by_rows else plan.lanes  # rows in one item of a block
        self.reductions = [node for node in group.members if node.op == "reduce"]
        self.held = {x: e.scratch(plan.block * self.width * 8) for x in self.reductions}
        self.blocks = [loop.extent for loop in plan.outer]
        self.blocks.append(ceil_div(plan.blocked.extent, plan.block * self.width))
        self.row_vectors = ceil_div(plan.vectorised.extent, plan.lanes) if self.by_rows else 1
        self.pieces = [loop.extent for loop in plan.inner[:-1]]
        self.pieces += [ceil_div(plan.inner[-1].extent, plan.depth)]
        self.pieces += [ceil_div(self.row_vectors, plan.run)]
        self.kept = self._worth_keeping()
        self.carries = Carries(ceil_div(product(self.pieces), plan.parts))
        sums = [x for x in self.reductions if is_float32_sum(x) and self.carries.are_possible]
        self.totals = {x: e.scratch(plan.block * self.width * 8) for x in sums}

    def _worth_keeping(self) -> dict[Node, Value]:
        """Scratch rows for costly members that a later pass needs again."""
        group, plan = self.group, self.plan
        last_pass: dict[Node, int] = {}
        for node in reversed(group.members):
            own = group.pass_of(node)
            needed = own if node in group.per_row else max(own, last_pass.get(node, 0))
            for base in map(base_of, node.inputs):
                last_pass[base] = max(last_pass.get(base, 0), needed)
        vectors = product(loop.extent for loop in plan.inner) * self.row_vectors * plan.block
        return {
            node: self.e.scratch(vectors * plan.lanes * 8)
            for node, stage in group.stage.items()
            if op_of(node).is_costly
            and node not in group.per_row
            and last_pass.get(node, 0) > stage
        }

    def _type(self, node: Node, lanes: int) -> Type:
        return elementwise.register_type(node.dtype).of(lanes)

    def _get(self, node: Node, buffer: Value, slot: Operand, lanes: int) -> Value:
        type = elementwise.memory_type(accumulator_dtype(node)).of(lanes)
        raw = self.f.load(buffer.at(slot, type), type)
        return elementwise.from_memory(raw, accumulator_dtype(node), self.e.target)

    def _put(self, node: Node, buffer: Value, slot: Operand, value: Value) -> None:
        raw = elementwise.to_memory(value, accumulator_dtype(node), self.e.target)
        self.f.store(buffer.at(slot, raw.type), raw)

    def _identity(self, node: Node, lanes: int) -> Value:
        return self.f.value(identity_of(node.attrs["kind"], node.dtype), self._type(node, lanes))

    def _combine(self, node: Node) -> Callable[[Value, Value], Value]:
        return partial(elementwise.apply, REDUCTIONS[node.attrs["kind"]], self.e.target)

    def _clear(self, reductions: list[Node]) -> None:
        with self.f.loop(0, self.plan.block) as slot:
            for node in reductions:
                self._put(node, self.held[node], slot, self._identity(node, self.width))

    def _accumulate(self, node: Node, slot: Value, value: Value) -> None:
        so_far = self._get(node, self.held[node], slot, self.width)
        self._put(node, self.held[node], slot, self._combine(node)(so_far, value))

    def _each_item(self, block: Dim, stage: int, body: Callable[[Counters, Value], None]) -> None:
        """Visit a block's rows or vectors of rows, with the reductions up to `stage` provided."""
        e, f, indices, plan = self.e, self.f, self.indices, self.plan
        *position, number = unravel(block, self.blocks)
        first = indices.value(number * plan.block)

        def item(index: Dim, place: Value, _: int = 0) -> None:
            counters = {**dict(zip(plan.outer, position, strict=True)), plan.blocked: index}
            e.move_to(plan.nest.point(counters))
            for node in self.reductions:
                if self.group.stage[node] <= stage:
                    result = self._get(node, self.held[node], place - first, self.width)
                    e.provide(node, partial(elementwise.rounded, result, node.dtype, e.target))
            body(counters, place - first)

        if not self.by_rows:
            indices.sweep(plan.blocked.extent, item, first, first + plan.block)
            return
        with f.loop(first, f.min(first + plan.block, indices.value(plan.blocked.extent))) as row:
            item(indices.bind(row, plan.blocked.extent), row)

    def _piece(self, stage: int, piece: Dim, counters: Counters, slot: Value) -> None:
        """One item's share of one pass."""
        group, e, f, indices, plan = self.group, self.e, self.f, self.indices, self.plan
        reductions = [x for x in self.reductions if group.pass_of(x) == stage]
        stores = [x for x in group.stored if group.stage[x] == stage and x not in group.per_row]
        count = plan.chains if reductions else 1
        chains = {
            node: [f.variable(self._identity(node, plan.lanes)) for _ in range(count)]
            for node in reductions
        }
        for node in group.members:
            if node in group.per_row and group.stage[node] <= stage:
                e.member(node)
        e.read_what_is_fixed_along(group.axes)

        def visit(where: Counters, kept_slot: Value, chain: int) -> None:
            point = plan.nest.point(where)
            e.move_to(point)
            for node, row in self.kept.items():
                if group.stage[node] < stage:
                    e.provide(node, partial(self._get, node, row, kept_slot, plan.lanes))
                elif group.stage[node] == stage:
                    value = f.value(e.member(node), self._type(node, plan.lanes))
                    self._put(node, row, kept_slot, value)
            for node in reductions:
                so_far = chains[node][chain].get()
                combined = self._combine(node)(so_far, e.read(node.inputs[0], point))
                chains[node][chain].set(
                    combined if indices.mask is None else f.select(indices.mask, combined, so_far)
                )
            e.store(stores)

        *position, layer, stretch = unravel(piece, self.pieces)
        top, deepest = indices.value(layer * plan.depth), plan.inner[-1].extent
        stop = top + indices.value(plan.depth)
        with f.loop(
            top, stop if deepest % plan.depth == 0 else f.min(stop, indices.value(deepest))
        ) as k:
            steps = (*position, indices.bind(k, deepest))
            where = {**counters, **dict(zip(plan.inner, steps, strict=True))}
            line = (
                indices.value(ravel(steps, [loop.extent for loop in plan.inner])) * plan.block
                + slot
            )
            if self.by_rows:
                start, first = (
                    line * indices.value(self.row_vectors),
                    indices.value(stretch * plan.run),
                )

                def body(index: Dim, number: Value, chain: int) -> None:
                    visit({**where, plan.vectorised: index}, start + number, chain)

                indices.sweep(plan.vectorised.extent, body, first, first + plan.run, unroll=count)
            else:
                visit(where, line, 0)
        for node in reductions:
            result = reduce(self._combine(node), [chain.get() for chain in chains[node]])
            if self.by_rows:
                result = f.across(result, self._combine(node))
            self._accumulate(node, slot, result)

    def _carry(self, stage: int, part: Dim, piece: Dim) -> None:
        """Each piece adds one term to the sums that are held."""
        indices, parts, pieces = self.indices, self.plan.parts, product(self.pieces)
        if sums := [x for x in self.totals if self.group.pass_of(x) == stage]:
            first, end = (indices.value(pieces) * indices.value(part + n) / parts for n in (0, 1))
            for carry in self.carries.after(indices.value(piece) - first, end - first):
                with self.f.loop(0, self.plan.block * self.width, self.width) as n:
                    for x in sums:
                        carry.move(self.held[x].at(n, F32), self.totals[x].at(n, F64), self.width)

    def _store_results(self, block: Dim) -> None:
        results = [node for node in self.group.stored if node in self.group.per_row]
        self._each_item(block, self.group.passes, lambda *_: self.e.store(results))

    def passes(self) -> Kernel:
        group, e, f, indices, plan = self.group, self.e, self.f, self.indices, self.plan
        units, pieces = product(self.blocks) * plan.parts, product(self.pieces)
        tasks = task_count(e.context.knobs, units, product(group.domain) * (len(group) + 4) * 3)
        with indices.share(units, e.task, tasks) as unit:
            part, block = unravel(unit, (plan.parts, product(self.blocks)))
            self._clear(self.reductions)
            for stage in range(group.passes):
                with indices.share(pieces, indices.value(part), plan.parts) as piece:
                    self._each_item(block, stage, partial(self._piece, stage, piece))
                    self._carry(stage, part, piece)
            if not self.partials:
                self._store_results(block)
            for node, tensor in self.partials.items():
                with f.loop(0, plan.block) as slot:
                    result = self._get(node, self.held[node], slot, self.width)
                    self._put(
                        node, e.argument(tensor), indices.value(unit * plan.block) + slot, result
                    )
        return e.finish("reduce", tasks, product(group.domain) * len(group))

    def combination(self) -> Kernel:
        e, f, indices, plan, blocks = self.e, self.f, self.indices, self.plan, product(self.blocks)
        work = blocks * plan.block * self.width * plan.parts * len(self.partials)
        tasks = task_count(None, blocks, 8 * work)
        with indices.share(blocks, e.task, tasks) as block:
            self._clear(self.reductions)
            with indices.loop(plan.parts) as part, f.loop(0, plan.block) as slot:
                place = indices.value((part * blocks + block) * plan.block) + slot
                for node, tensor in self.partials.items():
                    found = self._get(node, e.argument(tensor), place, self.width)
                    self._accumulate(node, slot, found)
            self._store_results(block)
        return e.finish("combine", tasks, work)


def generate_reduction(group: Group, context: Context) -> list[Kernel]:
    plan = _plan(group, context)
    partials: dict[Node, Node] = {}
    main = _Generator(group, context, plan, partials)
    if plan.parts == 1:
        return [main.passes()]
    shape = (plan.parts, product(main.blocks) * plan.block * main.width)
    for node in main.reductions:
        partials[node] = partials_of(node, shape)
    return [main.passes(), _Generator(group, context, plan, partials).combination()]
