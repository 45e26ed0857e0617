"""Puts many matrices side by side. The parts are a table that one loop walks.

A unit of work is a block of the result's rows and columns. It copies what each part has of that.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.contract.symbolic import Dim, ceil_div, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import element_steps, offset_of, resolve
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import I64, POINTER, Type, Value

_ROWS, _COLUMNS = 16, 1 << 14  # of a unit
_SHORTEST_CALL = 4  # elements; fewer are copied one by one


def _records(e: Emitter, parts: tuple[Node, ...]) -> Iterator[tuple[Dim, Dim, Dim, Dim]]:
    """Yields each part's argument number, its offset there, its step along rows and its width."""
    numbers: dict[Node, int] = {}
    for part in parts:
        base, index = resolve(part, (0, 0))
        e.argument(base)
        strides = e.context.strides_of(base)
        step = element_steps(part, strides)[0]
        assert step is not None
        yield numbers.setdefault(base, len(numbers)), offset_of(index, strides), step, part.shape[1]


class _Table:
    """Numbers in a constant table. A negative entry stands for one that the kernel computes."""

    def __init__(self, e: Emitter, records: list[tuple[Dim, Dim, Dim, Dim]]) -> None:
        self._f, self._count, slots = e.f, len(records), dict[Dim, int]()
        entries = [
            x if isinstance(x, int) and x >= 0 else ~slots.setdefault(x, len(slots))
            for record in records
            for x in record
        ]
        self._entries, self._computed = e.f.table(entries), e.f.local(I64, len(slots) + 1)
        for slot, size in enumerate([*slots, 0]):
            self._computed.set_word(slot, e.indices.value(size))

    @contextmanager
    def each_record(self) -> Iterator[list[Value]]:
        f = self._f
        with f.loop(0, self._count) as number:
            entries = [self._entries.word(4 * number + field) for field in range(4)]
            yield [f.select(x < 0, self._computed.word(f.max(~x, 0)), x) for x in entries]


def _copy(to: Value, source: Value, count: Value, element: Type) -> None:
    f = to.function
    with f.when(count < _SHORTEST_CALL), f.loop(0, count) as n:
        f.store(to.at(n, element), f.load(source.at(n, element), element))
    with f.otherwise():
        f.call("memcpy", to, source, count * (element.bits // 8), returns=POINTER)


def generate_join(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    f, indices, (height, width) = e.f, e.indices, node.shape
    table, element = _Table(e, list(_records(e, node.inputs))), Type("u", 8 * node.dtype.itemsize)
    extents = ceil_div(height, _ROWS), ceil_div(width, _COLUMNS)
    tasks = task_count(None, product(extents), 12 * node.size)
    with indices.share(product(extents), e.task, tasks) as unit:
        down, across = map(indices.value, unravel(unit, extents))
        bottom, left = f.min((down + 1) * _ROWS, indices.value(height)), across * _COLUMNS
        next_column = f.variable(0)
        with table.each_record() as (argument, offset, step, columns):
            next_column.set((column := next_column.get()) + columns)
            start = f.max(column, left)
            count = f.min(column + columns, left + _COLUMNS) - start
            with f.when(count > 0), indices.loop(height, down * _ROWS, bottom) as row:
                first = offset + indices.value(row) * step + (start - column)
                source = f.parameters[1].word(argument).to(POINTER).at(first, element)
                for result in group.stored:
                    _copy(e.address(result, (row, 0)).at(start, element), source, count, element)
    return e.finish("copy", tasks, 0)
