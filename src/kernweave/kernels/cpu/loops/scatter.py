"""A scatter: one kernel copies the data, and a second applies the updates.

Updates that differ along an axis which the data follows can never meet. Threads share out those
axes, and each takes the rest in order.
"""

from __future__ import annotations

from contextlib import ExitStack

from kernweave.contract.symbolic import Dim, ceil_div, product, symbols_of, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.indexing import generic_index, index_symbols, resolve
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.scattering import apply_update, copy_data
from kernweave.loopir.function import Value

_COPIED_RUN, _UPDATED_RUN = 4096, 256  # elements of the last axis in a unit of work


def _copying(group: Group, context: Context) -> Kernel:
    e, shape = Emitter(group, context), group.domain
    *outer, width = shape
    extents, run = (*outer, ceil_div(width, _COPIED_RUN)), _COPIED_RUN // e.indices.lanes
    tasks = task_count(None, product(extents), 12 * product(shape))
    with e.indices.share(product(extents), e.task, tasks) as unit:
        *row, part = unravel(unit, extents)

        def body(column: Dim, *_: Value | int) -> None:
            copy_data(e, (*row, column))

        e.indices.sweep(width, body, e.indices.value(part * run), e.indices.value((part + 1) * run))
    return e.finish("fill", tasks, 0)


def _updating(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (_, updates, *tables) = Emitter(group, context), group.anchor.inputs
    f, indices, shape, last = e.f, e.indices, updates.shape, updates.rank - 1
    shared = sorted(axis for axis in group.anchor.attrs["follows"] if axis is not None)
    in_runs = last in shared
    extents = [ceil_div(shape[a], _UPDATED_RUN) if a == last else shape[a] for a in shared]
    read = (i for table in tables for i in resolve(table, generic_index(shape))[1])
    moves_rows = in_runs and all(index_symbols(shape)[last] not in symbols_of(i) for i in read)
    tasks = task_count(context.knobs, product(extents), (16 if moves_rows else 64) * updates.size)
    with indices.share(product(extents), e.task, tasks) as unit, ExitStack() as loops:
        own = dict(zip(shared, unravel(unit, extents), strict=True))
        index = [
            own[a] if a in own else loops.enter_context(indices.loop(n))
            for a, n in enumerate(shape)
        ]
        if moves_rows:
            run = _UPDATED_RUN // indices.lanes
            start, stop = (indices.value((own[last] + n) * run) for n in (0, 1))
            indices.sweep(shape[last], lambda i, *_: apply_update(e, (*index[:-1], i)), start, stop)
        else:
            if in_runs:
                start = indices.value(own[last] * _UPDATED_RUN)
                stop = f.min(start + _UPDATED_RUN, indices.value(shape[last]))
                index[last] = loops.enter_context(indices.loop(shape[last], start, stop))
            apply_update(e, tuple(index))
    return e.finish("scatter", tasks, updates.size)


def generate_scatter(group: Group, context: Context) -> list[Kernel]:
    return [_copying(group, context), _updating(group, context)]
