"""Element-wise work: one pass over the domain, in blocks of rows and runs of vectors."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.schedule import streamed_stores, task_count, vector_lanes
from kernweave.kernels.cpu.transposing import Bands
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.knobs import doublings
from kernweave.kernels.nest import Loop, Nest
from kernweave.loopir.function import Value

_RUN = 2048  # elements that make a unit of work
_CROSSED_RUN, _CROSSED_ROWS = 256, 64
_WOVEN_ROWS = 8


def generate_map(group: Group, context: Context) -> Kernel:
    nest, knobs = Nest(group, context), context.knobs
    ranked = nest.by_cost()[:2]
    along = ranked[knobs.choose("loop", 0, range(len(ranked)))]
    crossing = nest.crossing(along)
    outer = nest.by_locality([loop for loop in nest.loops if loop not in (along, crossing)])
    across = crossing or (outer.pop() if outer else Loop())
    # Where some tensor's rows go on along another loop, a few rows at a time follow that one.
    woven = [outer.pop()] if outer and nest.is_nearer(outer[-1], across) else []
    lanes = context.target.lanes if crossing else vector_lanes(context, group, along)
    e = Emitter(group, context, lanes)
    f, indices = e.f, e.indices
    e.streamed = set() if crossing else streamed_stores(context, group)

    longest = min(-(-along.length // lanes) * lanes, 8 * _RUN)
    run = _CROSSED_RUN if crossing else _RUN
    run = knobs.choose("run", min(run, longest), doublings(lanes, longest)) // lanes
    band = lanes if crossing else 1  # rows that are handled at once
    highest = min(-(-across.length // band) * band, 256)
    rows = min(max(_RUN // (run * lanes), 1), _WOVEN_ROWS if woven else highest)
    rows = _CROSSED_ROWS if crossing else rows
    rows = knobs.choose("rows", min(rows, highest), doublings(band, highest))

    extents = [*(loop.extent for loop in outer), ceil_div(across.extent, rows)]
    extents += [product(loop.extent for loop in woven), ceil_div(along.extent, run * lanes)]
    tasks = task_count(knobs, product(extents), product(group.domain) * (len(group) + 4) * 3)
    bands = Bands(e, nest, along, across, run) if crossing else None
    with indices.share(product(extents), e.task, tasks) as unit:
        *position, block, weft, part = unravel(unit, extents)
        counters = dict(zip([*outer, *woven], [*position, weft], strict=False))
        start, first = indices.value(block * rows), indices.value(part * run)
        stop = f.min(start + rows, indices.value(across.extent))

        def compute_rows(top: Value, bottom: Value) -> None:
            with f.loop(top, bottom) as number:
                row = {**counters, across: indices.bind(number, across.extent)}

                def body(column: Dim, vector: Value, _: int) -> None:
                    if bands:
                        bands.redirect(number - top, vector - first)
                    e.move_to(nest.point({**row, along: column}))
                    e.store(group.stored)

                e.move_to(nest.point(row))
                e.read_what_is_fixed_along(nest.axes_of([along]))
                indices.sweep(along.extent, body, first, first + run)

        if bands is None:
            compute_rows(start, stop)
        else:
            with f.loop(start, stop, band) as top:
                bands.transfer(counters, top, first, out=False)
                compute_rows(top, f.min(top + band, stop))
                bands.transfer(counters, top, first, out=True)
    kind, flops = group.kind_and_flops
    return e.finish(kind, tasks, flops)
