"""A scatter: one kernel copies the data, and a second applies the updates.

Along some axes an update's own position decides where it lands, so updates that differ there can
never hit the same element. Threads share out those axes. Each thread walks the other axes in order,
so that updates to one element are applied in a fixed order.
"""

from __future__ import annotations

from contextlib import ExitStack

from kernweave.contract.symbolic import Dim, ceil_div, product, symbols_of, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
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


def _indices_vary_along_rows(node: Node) -> bool:
    """Tells whether a scatter's indices can change along the last axis of its updates."""
    _, updates, *tables = node.inputs
    last = index_symbols(updates.shape)[-1]
    read = (i for table in tables for i in resolve(table, generic_index(updates.shape))[1])
    return any(last in symbols_of(i) for i in read)


def _updating(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    f, indices, updates = e.f, e.indices, node.inputs[1]
    shape, last = updates.shape, updates.rank - 1
    shared = sorted(axis for axis in node.attrs["follows"] if axis is not None)
    extents = [ceil_div(shape[a], _UPDATED_RUN) if a == last else shape[a] for a in shared]
    # A row of updates that lands in one row of the data can move as vectors.
    moves_rows = last in shared and not _indices_vary_along_rows(node)
    tasks = task_count(context.knobs, product(extents), (16 if moves_rows else 64) * updates.size)
    with indices.share(product(extents), e.task, tasks) as unit, ExitStack() as loops:
        position = dict(zip(shared, unravel(unit, extents), strict=True))
        index = [
            position[axis] if axis in shared else loops.enter_context(indices.loop(size))
            for axis, size in enumerate(shape)
        ]
        if moves_rows:
            run = _UPDATED_RUN // indices.lanes
            start, stop = (indices.value((position[last] + n) * run) for n in (0, 1))
            indices.sweep(shape[last], lambda i, *_: apply_update(e, (*index[:-1], i)), start, stop)
        else:
            if last in shared:
                start = indices.value(position[last] * _UPDATED_RUN)
                stop = f.min(start + _UPDATED_RUN, indices.value(shape[last]))
                index[last] = loops.enter_context(indices.loop(shape[last], start, stop))
            apply_update(e, tuple(index))
    return e.finish("scatter", tasks, updates.size)


def generate_scatter(group: Group, context: Context) -> list[Kernel]:
    return [_copying(group, context), _updating(group, context)]
