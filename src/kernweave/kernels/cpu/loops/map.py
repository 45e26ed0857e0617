"""Element-wise work: one pass over the group's domain.

The loop that is cheapest to vectorise runs along the rows. A unit of work is a block of rows by a
run of vectors:

    for each row of the block:
        load what does not change along the row
        for each vector of the run:
            compute and store the group's results

Where a tensor is read or written transposed, the rows are taken in bands, and that tensor passes
through scratch (see `Bands`). At its *seams*, where a concat's operand or a pad's margin ends, a
row is cut into pieces that need no bounds checks. A unit then takes a run of each piece.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from kernweave.contract.symbolic import Dim, Shape, ceil_div, maximum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.registry import op_of
from kernweave.kernels.cpu.schedule import element_work, streamed_stores, task_count, vector_lanes
from kernweave.kernels.cpu.transposing import Bands
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.knobs import doublings
from kernweave.kernels.nest import Counters, Loop, Nest
from kernweave.loopir.function import Value

_RUN = 2048  # elements that make a unit of work
_CROSSED_RUN, _CROSSED_ROWS = 256, 64  # the block of a map that transposes
_INTERLEAVED_ROWS = 8
_LIGHT = 6  # ops, which one element takes in a few cycles
_MOST_SEAMS = 7  # Each piece of a row has its own copy of the members' code.


@dataclass(frozen=True)
class _Plan:
    nest: Nest
    along: Loop  # the vectorised loop
    across: Loop  # the loop over rows
    outer: list[Loop]
    # Where some tensor's rows go on along another loop, a few rows at a time follow that loop.
    # The list holds that loop, or is empty.
    interleaved: list[Loop]
    transposes: bool
    lanes: int
    streamed: dict[Node, Shape]  # see `streamed_stores`
    run: int  # vectors of a row in one unit
    rows: int  # in one unit
    pieces: list[tuple[Dim, Dim]]  # the start and the length of each piece of a row
    avoids_masks: bool  # at the end of a piece of open length


def _pieces(group: Group, nest: Nest, along: Loop, lanes: int) -> list[tuple[Dim, Dim]]:
    seams = nest.seams(along)
    # Between whole vectors, a concat's checks are plain branches.
    is_aligned = all(place % lanes == 0 for place in seams) and len(along.symbols) == 1
    is_little_code = len(group.members) <= _LIGHT and isinstance(along.extent, int)
    are_too_many = len(seams) > _MOST_SEAMS and not is_little_code
    if are_too_many or (is_aligned and all(x.op != "gather" for x in group.nodes)):
        seams = []
    return [(start, end - start) for start, end in pairwise([0, *seams, along.extent])]


def _band_lanes(context: Context, nest: Nest, along: Loop, across: Loop) -> int:
    """Returns the side of the squares that are transposed. Bytes should fill 128 bits."""
    lanes, filling = context.target.lanes, 16 // nest.widest_bytes(along)
    is_large = along.length >= filling and not lanes <= across.length < filling
    return lanes * context.knobs.choose("vectors", max(filling // lanes * is_large, 1), (1, 2))


def _avoids_masks(group: Group, context: Context, nest: Nest, along: Loop) -> bool:
    """Tells whether a partial vector costs more than doing some elements twice, or one by one.

    Only AVX-512 masks its stores cheaply, and nothing else can mask narrow elements at all.
    """
    is_light = len(group) <= _LIGHT and not any(op_of(x).is_costly for x in group.nodes)
    may_repeat = nest.is_dense(along) and context.overwriting.isdisjoint(group.stored)
    has_masks = "avx512bw" in context.target.features
    return may_repeat and not has_masks and (is_light or nest.widest_bytes(along) < 4)


def _plan(group: Group, context: Context) -> _Plan:
    nest, knobs = Nest(group, context, cuts=True), context.knobs
    along = nest.choose_vectorised(knobs)
    crossing = nest.crossing(along)
    outer = nest.by_locality([loop for loop in nest.loops if loop not in (along, crossing)])
    across = crossing or (outer.pop() if outer else Loop())
    interleaved = [outer.pop()] if outer and nest.is_nearer(outer[-1], across) else []
    if crossing:
        lanes = _band_lanes(context, nest, along, crossing)
        pieces: list[tuple[Dim, Dim]] = [(0, along.extent)]
    else:
        lanes = vector_lanes(context, group, nest, along)
        pieces = _pieces(group, nest, along, lanes)
    # Pieces share cache lines, which would be written in both ways.
    may_stream = not crossing and len(pieces) == 1
    streamed = streamed_stores(context, group, along.extent, lanes) if may_stream else {}

    likely = -(-along.length // lanes) * lanes
    # A row of open length may be far longer than its estimate, and should still be read in order.
    longest = min(likely if isinstance(along.extent, int) else max(likely, _RUN), 8 * _RUN)
    run = _CROSSED_RUN if crossing else _RUN
    run = knobs.choose("run", min(run, longest), doublings(lanes, longest)) // lanes
    band = lanes if crossing else 1  # rows that are handled at once
    highest = min(-(-across.length // band) * band, 256)
    rows = max(_RUN // min(run * lanes, likely), 1)
    rows = min(rows, _INTERLEAVED_ROWS if interleaved else highest)
    rows = _CROSSED_ROWS if crossing else rows
    rows = knobs.choose("rows", min(rows, highest), doublings(band, highest))
    transposes = crossing is not None
    return _Plan(
        nest,
        along,
        across,
        outer,
        interleaved,
        transposes,
        lanes,
        streamed,
        run,
        rows,
        pieces,
        not crossing and _avoids_masks(group, context, nest, along),
    )


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        self.plan = plan = _plan(group, context)
        self.e = e = Emitter(group, context, plan.lanes)
        e.streamed = {x: e.indices.holds(*limits) for x, limits in plan.streamed.items()}
        self.bands: Bands | None = None
        if plan.transposes:
            self.bands = Bands(e, plan.nest, plan.along, plan.across, plan.run)

    def generate(self) -> Kernel:
        e, f, indices, plan, group = self.e, self.e.f, self.e.indices, self.plan, self.e.group
        extents = [
            *(loop.extent for loop in plan.outer),
            ceil_div(plan.across.extent, plan.rows),
            product(loop.extent for loop in plan.interleaved),
            ceil_div(reduce(maximum, [size for _, size in plan.pieces]), plan.run * plan.lanes),
        ]
        work = product(group.domain) * element_work(group)
        tasks = task_count(e.context.knobs, product(extents), work)
        with indices.share(product(extents), e.task, tasks) as unit:
            *position, row_block, interleaved, run = unravel(unit, extents)
            counters = dict(zip(plan.outer, position, strict=True))
            counters |= dict.fromkeys(plan.interleaved, interleaved)
            start, first = indices.value(row_block * plan.rows), indices.value(run * plan.run)
            stop = f.min(start + plan.rows, indices.value(plan.across.extent))
            if self.bands is None:
                self._compute_rows(counters, start, stop, first)
            else:
                with f.loop(start, stop, plan.lanes) as top:
                    self.bands.transfer(counters, top, first, out=False)
                    if not self.bands.is_direct:
                        self._compute_rows(counters, top, f.min(top + plan.lanes, stop), first)
                    self.bands.transfer(counters, top, first, out=True)
        kind, flops = group.kind_and_flops
        return e.finish(kind, tasks, flops)

    def _compute_rows(self, counters: Counters, top: Value, bottom: Value, first: Value) -> None:
        """Computes one run, from vector `first` on, of each row from `top` to `bottom`."""
        e, plan, nest = self.e, self.plan, self.plan.nest
        with e.f.loop(top, bottom) as number:
            row = {**counters, plan.across: e.indices.bind(number, plan.across.extent)}
            e.move_to(nest.point(row))
            e.read_what_is_fixed_along(nest.axes_of([plan.along]))
            for start, length in plan.pieces:
                self._compute_piece(row, number - top, start, length, first)

    def _compute_piece(
        self, row: Counters, slot: Value, start: Dim, length: Dim, first: Value
    ) -> None:
        """Computes one run of a piece of a row, which is row `slot` of its band."""
        e, indices, plan = self.e, self.e.indices, self.plan

        def compute(column: Dim) -> None:
            e.move_to(plan.nest.point({**row, plan.along: start + column}))
            e.store(e.group.stored)

        def compute_vector(column: Dim, vector: Value, _: int) -> None:
            if self.bands:
                self.bands.redirect(slot, vector - first)
            compute(column)

        def compute_singly() -> None:
            with indices.loop(
                length, indices.value(length - rest), indices.value(length)
            ) as column:
                compute(column)

        def compute_overlapping() -> None:
            """Computes the last whole vector's worth, some of it for the second time."""
            last = indices.value(length) - plan.lanes
            with e.f.when(last >= 0):
                compute(indices.vector_from(indices.bind(last, length), length))
            with e.f.otherwise():
                compute_singly()

        rest, tail = length % plan.lanes, None
        if isinstance(length, int) and plan.pieces[1:] and length < max(plan.lanes // 4, 4):
            tail = compute_singly
        elif not isinstance(rest, int) and plan.avoids_masks:
            tail = compute_overlapping
        is_reached = first * plan.lanes < indices.value(length) if plan.pieces[1:] else None
        with indices.only_where(is_reached):
            indices.sweep(length, compute_vector, first, first + plan.run, tail=tail)


def generate_map(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
