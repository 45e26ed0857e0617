"""Element-wise work: one pass over the domain, in blocks of rows and runs of vectors."""

from __future__ import annotations

from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.knobs import doublings
from kernweave.kernels.loop import Value
from kernweave.kernels.nest import Loop, Nest
from kernweave.kernels.schedule import streamed_stores, task_count, vector_lanes
from kernweave.kernels.transposing import Squares
from kernweave.passes.groups import Group
from kernweave.symbolic import Dim, ceil_div, product, unravel

_RUN = 2048  # elements that make a unit of work
_CROSSED_RUN, _CROSSED_ROWS = 256, 32


def generate_map(group: Group, context: Context) -> Kernel:
    nest, knobs = Nest(group, context), context.knobs
    ranked = nest.by_cost()[:2]
    along = ranked[knobs.choose("loop", 0, range(len(ranked)))]
    crossing = nest.crossing(along)
    outer = nest.by_locality([loop for loop in nest.loops if loop not in (along, crossing)])
    across = crossing or (outer.pop() if outer else Loop())
    lanes = context.target.lanes if crossing else vector_lanes(context, group, along)
    e = Emitter(group, context, lanes)
    f, ix = e.f, e.ix
    e.streamed = set() if crossing else streamed_stores(context, group)

    longest = min(-(-along.length // lanes) * lanes, 8 * _RUN)
    run = _CROSSED_RUN if crossing else _RUN
    run = knobs.choose("run", min(run, longest), doublings(lanes, longest)) // lanes
    band = lanes if crossing else 1  # rows that are handled at once
    highest = min(-(-across.length // band) * band, 256)
    rows = _CROSSED_ROWS if crossing else max(_RUN // (run * lanes), 1)
    bands = knobs.choose("rows", min(rows, highest), doublings(band, highest)) // band

    extents = [loop.extent for loop in outer]
    extents += [ceil_div(across.extent, bands * band), ceil_div(along.extent, run * lanes)]
    tasks = task_count(knobs, product(extents), product(group.domain) * (len(group) + 4) * 3)
    squares = Squares(e, nest, along, across) if crossing else None
    with ix.share(product(extents), e.task, tasks) as unit:
        *position, block, part = unravel(unit, extents)
        indices = dict(zip(outer, position, strict=True))
        top, first = ix.value(block * bands), ix.value(part * run)

        def compute(row: Dim, column: Dim) -> None:
            e.move_to(nest.point({**indices, across: row, along: column}))
            e.store(group.stored)

        with f.loop(top, f.min(top + bands, ix.value(ceil_div(across.extent, band)))) as number:
            row = ix.bind(number, across.extent)

            def body(column: Dim, vector: Value, _: int) -> None:
                if squares is None:
                    compute(row, column)
                else:
                    squares.tile(indices, vector, number, lambda row: compute(row, column))

            if squares is None:
                e.move_to(nest.point({**indices, across: row}))
                e.read_what_is_fixed_along(nest.axes_of([along]))
            ix.sweep(along.extent, body, first, first + run)
    return e.finish("map", tasks, product(group.domain) * len(group))
