"""The kernels that copy rows into a cache and out of it. A unit of work is one head of one item."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.contract.symbolic import Dim, Shape, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.dtypes import INT8
from kernweave.ir.graph import Node
from kernweave.ir.ops.caches import GROUP, offset_limit, scales_start
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.attention.cached_rows import CachedRows, checked_entry, start_of
from kernweave.kernels.cpu.schedule import element_work, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I32, U8, Value


@contextmanager
def _each_head(e: Emitter, rows: Node, tasks: Dim) -> Iterator[Shape]:
    with e.indices.share(product(rows.shape[:-2]), e.task, tasks) as unit:
        yield unravel(unit, rows.shape[:-2])


def _tasks(e: Emitter, rows: Node) -> Dim:
    return task_count(e.context.knobs, product(rows.shape[:-2]), rows.size * element_work(e.group))


def _write_codes(e: Emitter, cached: CachedRows, rows: Node, index: Shape, row: Value) -> None:
    """Rounds one row to int8, and writes its codes and its scales."""
    width = cached.format.features
    f, indices, lanes, vector = e.f, e.indices, e.indices.lanes, F32.of(e.indices.lanes)
    padded = width + -width % GROUP
    held = e.scratch(4 * padded)
    for place in range(width & -lanes, padded, lanes):
        f.store(held.at(place), f.value(0.0, vector))

    def hold(feature: Dim, number: Value, _: int) -> None:
        numbers = f.value(e.read(rows, (*index, feature)), vector)
        f.store(held.at(number * lanes), numbers, indices.mask)

    def write(_: Dim, number: Value, __: int) -> None:
        ratios = f.load(held.at(number * lanes), vector) / f.load(cached.scale_at(row, number), F32)
        ratios = f.min(f.max(f.select(ratios.eq(ratios), ratios, 0.0), -127.0), 127.0)
        codes = f.op("round", ratios).to(I32).to(elementwise.memory_type(INT8))
        f.store(cached.place(row, number), codes, indices.mask)

    indices.sweep(width, hold)
    with f.loop(0, padded, GROUP) as start:
        # As integers, magnitudes keep their order, and a NaN is the greatest.
        peaks = f.value(0, I32.of(lanes))
        for n in range(0, GROUP, lanes):
            peaks = f.max(peaks, f.op("abs", f.load(held.at(start + n), vector)).bits_as(I32))
        f.store(cached.scale_at(row, start / lanes), f.across(peaks, f.max).bits_as(F32) / 127.0)
    indices.sweep(width, write)
    for place in range(width, scales_start(width)):
        f.store(row.at(place, U8), f.value(0, U8))


def _write_floats(e: Emitter, cached: CachedRows, rows: Node, index: Shape, row: Value) -> None:
    dtype = cached.format.dtype

    def write(feature: Dim, number: Value, _: int) -> None:
        numbers = e.f.value(e.read(rows, (*index, feature)), F32.of(e.indices.lanes))
        stored = elementwise.to_memory(numbers, dtype, e.target)
        e.f.store(cached.place(row, number), stored, e.indices.mask)

    e.indices.sweep(cached.format.features, write)


def generate_write(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (rows, cache, offsets) = Emitter(group, context), group.anchor.inputs
    cached, tasks = CachedRows.of(e, group.anchor, estimate(rows.shape[-1])), _tasks(e, rows)
    write = _write_codes if cache.dtype == INT8 else _write_floats
    with _each_head(e, rows, tasks) as (item, *head), e.f.when(e.read(offsets, (item,)) >= 0):
        offset = checked_entry(e, offsets, (item,), offset_limit(cache, rows.shape[-2]))
        with e.indices.loop(rows.shape[-2]) as row:
            start = start_of(e, group.anchor, *head, row)
            write(e, cached, rows, (item, *head, row), start.at(offset, U8))
    return e.finish("write_cache", tasks, rows.size * len(group.inlined))


def read_rows(
    e: Emitter, cache: Node, offsets: Node, item: Dim, head: Shape, rows: Dim
) -> Iterator[tuple[Dim, Value | None]]:
    """Yields a row's index and its address, inside a loop over the rows at an item's offset.

    It yields again without an address, inside the branch that runs if that offset is negative.
    """
    with e.f.when(e.read(offsets, (item,)) >= 0):
        offset = checked_entry(e, offsets, (item,), offset_limit(cache, rows))
        with e.indices.loop(rows) as row:
            yield row, start_of(e, cache, *head, row).at(offset, U8)
    with e.f.otherwise(), e.indices.loop(rows) as row:
        yield row, None


def generate_read(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, rows, (cache, offsets) = Emitter(group, context), group.anchor, group.anchor.inputs
    cached, tasks = CachedRows.of(e, cache, estimate(rows.shape[-1])), _tasks(e, rows)
    zeros = e.f.value(0.0, F32.of(e.indices.lanes))

    def copy(index: Shape, row: Value | None) -> None:
        def finish(feature: Dim, number: Value, _: int) -> None:
            e.epilogue((*index, feature), zeros if row is None else cached.vector(row, number))

        e.indices.sweep(cached.format.features, finish)

    with _each_head(e, rows, tasks) as (item, *head):
        for row, address in read_rows(e, cache, offsets, item, tuple(head), rows.shape[-2]):
            copy((item, *head, row), address)
    return e.finish("read_cache", tasks, 0)
