"""Reductions. A team of threads takes each row, or each vector of columns.

Each member of a team reduces its own share of the row, and the team then combines those results. A
group such as softmax makes several passes over the row, and a short row stays in registers between
them. If the rows are too few to fill the GPU, each is split into parts. A second kernel combines
the parts in a fixed order, unless the schedule has them add themselves up atomically.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.launch import (
    choose_access_bytes,
    choose_block,
    dividing_lanes,
    power_above,
)
from kernweave.kernels.gpu.map import by_stride, sweep, widest_item
from kernweave.kernels.gpu.team import Teams
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.kernels.long_sums import BLOCK_TERMS, Carries
from kernweave.kernels.nest import Loop, Nest
from kernweave.kernels.partials import is_float32_sum, partials_of
from kernweave.loopir.function import F32, F64, Value, Variable
from kernweave.loopir.grid import WARP, Triple

_MOST_PARTS, _MOST_ROWS = 256, 1 << 16
_REGISTER_FILE = 1 << 16  # the registers of a multiprocessor


# The indices of some loops, and the expressions that are at least 0 where those are in range.
_Place: TypeAlias = tuple[dict[Loop, Dim], list[Dim]]


@dataclass(frozen=True)
class _Plan:
    """How a reduction is shared out. A row is one point of the kept loops."""

    nest: Nest
    kept: list[Loop]
    reduced: list[Loop]
    along: Loop  # the loop that lanes and neighbouring threads follow
    lanes: int
    block: Triple = (1, 1, 1)
    team: int = 1  # the threads that share a row
    are_neighbours: bool = True  # whether a team's members are neighbouring threads
    rows: int = 0  # in a tile; 0 means one for each team
    parts: int = 1  # that each row is split into
    is_atomic: bool = False  # whether the parts add themselves up with atomic additions

    def units(self, loops: list[Loop]) -> Shape:
        """Returns the loops' extents, with the vectorised loop counted in vectors."""
        return tuple(x.extent // self.lanes if x is self.along else x.extent for x in loops)


def _default_block(rows: int, length: int, by_rows: bool, processors: int) -> tuple[int, int]:
    """Returns the threads along x and y. Teams lie along x if `by_rows`, and otherwise along y."""
    if by_rows:
        each = 2 if rows < 8 * processors else 4  # with few rows, latency is all that counts
        team = min(max(power_above(length / each), min(power_above(length), 8)), 512)
        return team, max(min(128 // team, power_above(rows / processors)), -(-WARP // team))
    team = min(power_above(length / 4), 256 // min(power_above(rows), 16))
    return max(min(256 // team, power_above(rows)), -(-WARP // team)), team


def _plan_loops(group: Group, context: Context) -> _Plan:
    """Orders the loops, and vectorises the one with the shortest steps in the largest tensor."""
    nest = Nest(group, context)
    sizes = [estimate(x.size) if x else -1 for x in nest.tensors]
    loops = by_stride(nest, sizes.index(max(sizes)))
    along = loops[-1]
    most_lanes = choose_access_bytes(context.knobs) // widest_item(nest, along)
    kept, reduced = ([x for x in loops if x.reduced == wanted] for wanted in (False, True))
    return _Plan(nest, kept, reduced, along, dividing_lanes(most_lanes, along.extent))


def _plan(group: Group, context: Context) -> _Plan:
    """Chooses the teams, the rows of a tile, and the parts that each row is split into."""
    plan = _plan_loops(group, context)
    knobs, processors, by_rows = context.knobs, context.target.multiprocessors, plan.along.reduced
    rows, length = (max(estimate(product(plan.units(x))), 1) for x in (plan.kept, plan.reduced))

    x, y = _default_block(rows, length, by_rows, processors)
    if not knobs.switch("shared", True, searched=False):  # a team then has to fit in a warp
        x, y = (min(x, WARP), y) if by_rows else (x * y, 1)
    block = x, y, z = choose_block(knobs, (x, y), (doublings(1, 1024), doublings(1, 64)))
    team, teams = (x, y * z) if by_rows else (y * z, x)

    wanted_rows = min(max(knobs.wanted.get("rows", teams), 1), _MOST_ROWS)
    tile_rows = knobs.choose("rows", teams, [wanted_rows], searched=False)

    # A later pass needs the whole row's result, so only a single pass can be split.
    most_parts = min(max(length // (8 * team), 1), _MOST_PARTS) if group.passes == 1 else 1
    blocks = -(-rows // tile_rows)
    is_worth_splitting = blocks < processors and most_parts > 2
    parts = min(-(-4 * processors // blocks), most_parts) if is_worth_splitting else 1
    parts = knobs.choose("parts", parts, doublings(1, most_parts))
    can_add = all(is_float32_sum(n) for n in group.members if n.op == "reduce")
    is_atomic = can_add and knobs.switch("atomic", False, searched=False) and parts > 1
    return replace(
        plan,
        block=block,
        team=team,
        are_neighbours=by_rows,
        rows=tile_rows,
        parts=parts,
        is_atomic=is_atomic,
    )


class _Generator:
    """Generates one kernel of a reduction: either `passes` or `combination`."""

    def __init__(self, group: Group, context: Context, plan: _Plan) -> None:
        self.group, self.plan = group, plan
        self.e = e = GridEmitter(group, context, plan.block, plan.lanes)
        self.f, self.indices = e.f, e.indices
        self.teams = Teams(e, plan.team, plan.are_neighbours)
        self.reductions = [node for node in group.members if node.op == "reduce"]

    def _indices(self, loops: list[Loop], number: Dim) -> dict[Loop, Dim]:
        """Splits the number of a unit into an index for each of these loops."""
        units, along = self.plan.units(loops), self.plan.along
        parts = self.indices.split(self.indices.within(number, product(units)), units)
        return {
            loop: self.indices.lanes_from(i, loop.extent) if loop is along else i
            for loop, i in zip(loops, parts, strict=True)
        }

    @contextmanager
    def _rows(self) -> Iterator[tuple[dict[Loop, Dim], Dim, list[Dim]]]:
        """Loops over the team's rows. Yields a row's indices, its part and its limits.

        A team past the end repeats the last row, so that it reaches the barriers too. One of its
        limits is then negative, and it must store nothing.
        """
        plan, teams = self.plan, self.teams
        count, size = product(plan.units(plan.kept)), plan.rows or teams.count
        tiles, turns = (plan.parts, ceil_div(count, size)), -(-size // teams.count)
        with self.e.tiles(product(tiles)) as tile, self.indices.repeat(turns) as turn:
            (part, number), within = unravel(tile, tiles), turn * teams.count + teams.number
            row, is_even = number * size + within, size % teams.count == 0 == count % size
            limits = [] if is_even else [size - 1 - within, count - 1 - row]
            clamped = row if is_even else minimum(row, count - 1)
            yield self._indices(plan.kept, clamped), part, limits

    def _combine(self, node: Node) -> Callable[[Value, Value], Value]:
        return partial(elementwise.apply, REDUCTIONS[node.attrs["kind"]], self.e.target)

    def _running(self, nodes: list[Node], lanes: int) -> dict[Node, Variable]:
        """Makes a variable for each reduction, which starts at the reduction's identity."""
        return {
            node: self.f.variable(
                identity_of(node.attrs["kind"], node.dtype),
                elementwise.register_type(node.dtype).of(lanes),
            )
            for node in nodes
        }

    def _result(self, node: Node, running: Value) -> Value:
        """Combines a running value across the team, and across its lanes if those are reduced."""
        if self.plan.along.reduced:
            running = self.f.across(running, self._combine(node))
        return self.teams.combined(running, self._combine(node))

    def _provide(self, row: dict[Loop, Dim], results: dict[Node, Value]) -> None:
        """Gives the emitter a row's results, so that the nodes after them can be computed."""
        self.e.move_to(self.plan.nest.point(row))
        for node, value in results.items():
            self.e.provide(node, partial(elementwise.rounded, value, node.dtype, self.e.target))

    def _store_results(self, limits: list[Dim]) -> None:
        """Has the team's first member store what the group computes once for each row."""
        with self.indices.only_where(self.indices.holds(-self.teams.member, *limits)):
            self.e.store([node for node in self.group.stored if node in self.group.per_row])

    def _unrolled(self) -> list[_Place] | None:
        """Returns all of a member's places in a row, or None if its registers cannot hold them."""
        plan, teams = self.plan, self.teams
        length = product(plan.units(plan.reduced))
        registers = min(_REGISTER_FILE // self.e.threads, 255) // 2
        live = len({x for x in plan.nest.tensors if x}) * plan.lanes
        if not isinstance(length, int) or plan.parts > 1:
            return None
        if -(-length // teams.size) > max(min(registers // live, 8), 1):
            return None
        places = (first + teams.member for first in range(0, length, teams.size))
        return [
            (self._indices(plan.reduced, minimum(i, length - 1)), [length - 1 - i]) for i in places
        ]

    def _walk(self, part: Dim, running: dict[Node, Variable]) -> Iterator[_Place]:
        """Loops over a member's places in a row of any length.

        A long float32 sum is taken in blocks of terms, with a carry into float64 after each.
        """
        plan, teams, f, indices = self.plan, self.teams, self.f, self.indices
        first, length = part * teams.size + teams.member, product(plan.units(plan.reduced))
        step, sums = teams.size * plan.parts, [x for n, x in running.items() if is_float32_sum(n)]
        carries = Carries(ceil_div(length, step) if sums else 0, BLOCK_TERMS)
        if not carries.are_possible:
            with indices.stride(indices.short(first), length, step) as place:
                yield self._indices(plan.reduced, place), []
            return
        span = step * BLOCK_TERMS
        with indices.repeat(ceil_div(length, span)) as block:
            start = indices.short(block * span)
            end = start + f.min(indices.short(length) - start, span)
            with f.stride(start + indices.short(first), end, step) as found:
                yield self._indices(plan.reduced, indices.bind(found, length)), []
            for carry in carries.after(indices.short(block), indices.short(ceil_div(length, span))):
                for total in sums:
                    carry.move(total.address, f.local(F64.of(plan.lanes)), plan.lanes)

    def _pass(
        self, stage: int, row: _Place, part: Dim, unrolled: list[_Place] | None
    ) -> dict[Node, Value]:
        """Walks along a row once. Returns the results of the reductions that end in this pass."""
        group, e, f, indices = self.group, self.e, self.f, self.indices
        row_indices, row_limits = row
        reductions = [x for x in self.reductions if group.pass_of(x) == stage]
        stores = [x for x in group.stored if group.stage[x] == stage and x not in group.per_row]
        running = self._running(reductions, self.plan.lanes)
        for node in group.members:
            if node in group.per_row and 0 < group.stage[node] <= stage:
                e.member(node)  # computed once, ahead of the walk
        for place, limits in self._walk(part, running) if unrolled is None else unrolled:
            e.move_to(point := self.plan.nest.point(row_indices | place))
            is_real = indices.holds(*limits)
            for node, so_far in running.items():
                new = self._combine(node)(so_far.get(), e.read(node.inputs[0], point))
                so_far.set(new if is_real is None else f.select(is_real, new, so_far.get()))
            for node in stores:
                e.member(node)  # outside the condition, so that a later pass finds it
            with indices.only_where(indices.holds(*limits, *row_limits) if stores else None):
                e.store(stores)
        return {node: self._result(node, x.get()) for node, x in running.items()}

    def passes(self, partials: dict[Node, Node]) -> Kernel:
        """Generates the main kernel. If rows are split, each reduction's parts go to `partials`."""
        group, e, indices = self.group, self.e, self.indices
        with self._rows() as (row, part, limits):
            unrolled, results = self._unrolled(), {}
            for stage in range(group.passes):
                results = self._pass(stage, (row, limits), part, unrolled)
                self._provide(row, results)
            if not partials:
                self._store_results(limits)
            for node, tensor in partials.items():
                with indices.only_where(indices.holds(-self.teams.member, *limits)):
                    index = (0 if self.plan.is_atomic else part, *e.index_of(node))
                    self._hand_on(tensor, index, results[node])
        return e.kernel("reduce", product(group.domain) * len(group))

    def _hand_on(self, tensor: Node, index: Shape, value: Value) -> None:
        """Writes a part's result for the combining kernel, or adds it there atomically."""
        if not self.plan.is_atomic:
            self.e.write(tensor, index, value)
            return
        addresses = self.f.scalars(self.e.address(tensor, index))
        for address, lane in zip(addresses, self.f.scalars(value), strict=False):
            self.f.add_atomically(address, lane)

    def combination(self, partials: dict[Node, Node], parts: int) -> Kernel:
        """Generates the kernel that combines each row's parts and finishes the group."""
        e, indices = self.e, self.indices
        with self._rows() as (row, _, limits):
            e.move_to(self.plan.nest.point(row))
            running = self._running(self.reductions, 1)
            with indices.stride(indices.short(self.teams.member), parts, self.teams.size) as part:
                for node, so_far in running.items():
                    found = e.read(partials[node], (part, *e.index_of(node)))
                    so_far.set(self._combine(node)(so_far.get(), found))
            self._provide(row, {node: self._result(node, x.get()) for node, x in running.items()})
            self._store_results(limits)
        return e.kernel("combine", sum(x.size for x in partials.values()))


def _clearing(group: Group, context: Context, tensors: list[Node]) -> Kernel:
    """Generates the kernel that zeroes the tensors to which the parts are added atomically."""

    def body(e: GridEmitter, index: Shape) -> None:
        for tensor in tensors:
            e.write(tensor, unravel(index[0], tensor.shape), e.f.value(0, F32))

    return sweep(group, context, (tensors[0].size,), 4, body).kernel("fill", 0)


def generate_reduction(group: Group, context: Context) -> list[Kernel]:
    plan = _plan(group, context)
    main = _Generator(group, context, plan)
    if plan.parts == 1:
        return [main.passes({})]
    # The schedule is for the main kernel, so the other kernels take their defaults.
    unscheduled = replace(context, knobs=Knobs())
    parts = 1 if plan.is_atomic else plan.parts
    partials = {node: partials_of(node, (parts, *node.shape)) for node in main.reductions}
    team = min(power_above(parts / 2), WARP)
    combining = _Plan(plan.nest, plan.kept, plan.reduced, plan.along, 1, (128, 1, 1), team)
    kernels = [
        main.passes(partials),
        _Generator(group, unscheduled, combining).combination(partials, parts),
    ]
    if plan.is_atomic:
        kernels.insert(0, _clearing(group, unscheduled, [*partials.values()]))
    return kernels
