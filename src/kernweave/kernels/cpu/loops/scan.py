"""Scans, such as a cumulative sum.

The elements along the scanned axis form a line. A line is taken strictly in order, so that it
rounds as a plain loop does, and threads share out whole lines.
"""

from __future__ import annotations

from functools import partial

from kernweave.contract.symbolic import Dim, at_least, ceil_div, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.scanning import Totals
from kernweave.loopir.function import I64, Value
from kernweave.loopir.indices import THREADS
from kernweave.passes.attention import LONGEST_PLAIN_SUM

_STRIP = 64  # vectors of neighbouring lines that go down the axis together
_PARTED = 1 << 17  # elements from which a second thread is worth waking
_COST = 16  # of an element, in multiply-adds


def _along_rows(e: Emitter, node: Node, totals: Totals) -> Dim:
    """Scans the innermost axis, one element at a time, and returns the number of tasks.

    A row passes through scratch, so that its prologue and epilogue are still vectorised.
    """
    f, indices, axis, held = e.f, e.indices, node.attrs["axis"], totals.held
    outer, length, ones = node.shape[:axis], node.shape[axis], (0,) * (node.rank - axis - 1)
    row, vector = e.scratch((length + indices.lanes) * (held.bits // 8)), held.of(indices.lanes)
    tasks = task_count(e.context.knobs, product(outer), 4 * _COST * node.size)
    with indices.share(product(outer), e.task, tasks) as unit:
        position = unravel(unit, outer)

        def fetch(index: Dim, number: Value, _: int) -> None:
            values = e.read(node.inputs[0], (*position, index, *ones)).to(held)
            f.store(row.at(number * indices.lanes, held), f.value(values, vector))

        def finish(index: Dim, number: Value, _: int) -> None:
            values = f.load(row.at(number * indices.lanes, held), vector)
            e.epilogue((*position, index, *ones), totals.result(values))

        indices.sweep(length, fetch)
        total = f.variable(totals.start, held)
        with indices.loop(length) as step:
            slot = row.at(indices.value(totals.place(step)), held)
            next_total, result = totals.advance(total.get(), f.load(slot, held))
            total.set(next_total)
            f.store(slot, result)
        indices.sweep(length, finish)
    return tasks


def _down_columns(e: Emitter, node: Node, totals: Totals) -> Dim:
    """Scans an outer axis, with neighbouring lines in the lanes. Returns the number of tasks.

    Where threads are left over, a strip has two parts. The second adds up the first again, which
    is quick because it stores nothing, so that every total is rounded as it is on one thread.
    """
    f, indices, axis, held = e.f, e.indices, node.attrs["axis"], totals.held
    outer, inner, vector = node.shape[:axis], node.shape[axis + 1 :], held.of(indices.lanes)
    along = max(a for a, size in enumerate(inner) if size != 1)
    width, ones = inner[along], (0,) * (len(inner) - along - 1)
    extents = (*outer, *inner[:along], ceil_div(width, _STRIP * indices.lanes))
    strip = e.scratch(_STRIP * indices.lanes * (held.bits // 8))
    steps, strips = node.shape[axis], product(extents)
    # An in-place result would change the elements that the second part still has to add up.
    may_part = e.context.overwriting.isdisjoint(e.group.stored)
    parts = 1 + at_least(THREADS.expr, 2 * strips) * at_least(node.size, _PARTED) if may_part else 1
    tasks = task_count(e.context.knobs, parts * strips, _COST * node.size)
    with indices.share(parts * strips, e.task, tasks) as unit:
        part, *position, number = unravel(unit, (parts, *extents))
        first = indices.value(number * _STRIP)
        with f.loop(0, _STRIP) as place:
            f.store(strip.at(place * indices.lanes, held), f.value(totals.start, vector))

        def advance(step: Dim, stores: bool, column: Dim, place: Value, _: int) -> None:
            point = (*position[:axis], totals.place(step), *position[axis:], column, *ones)
            slot = strip.at((place - first) * indices.lanes, held)
            next_total, result = totals.advance(f.load(slot, vector), e.read(node.inputs[0], point))
            f.store(slot, next_total)
            if stores:
                e.epilogue(point, totals.result(result))

        cut, end = indices.value(steps * 5 // 8), indices.value(steps)
        start = cut * indices.value(part)
        stop = f.select(indices.value(parts - part).eq(1), end, cut)
        for stores, low, high in ((False, f.value(0, I64), start), (True, start, stop)):
            with indices.loop(steps, low, high) as step:
                indices.sweep(width, partial(advance, step, stores), first, first + _STRIP)
    return tasks


def generate_scan(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    axis, totals = node.attrs["axis"], Totals(node, context.target)
    short = Totals(node, context.target, is_short=True)
    if product(node.shape[axis + 1 :]) == 1:
        tasks = _along_rows(e, node, totals)
    elif short.held == totals.held or isinstance(node.shape[axis], int):
        tasks = _down_columns(e, node, totals)
    else:  # Converting to float64 slows vectors down, so the call's length decides.
        with e.f.when(e.indices.value(node.shape[axis]) <= LONGEST_PLAIN_SUM):
            _down_columns(e, node, short)
        with e.f.otherwise():
            tasks = _down_columns(e, node, totals)
    return e.finish("scan", tasks, node.size)
