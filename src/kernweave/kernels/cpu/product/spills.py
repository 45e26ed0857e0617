"""Adds to a tile the weights that had no headroom; see `passes/precision/headroom.py`."""

from __future__ import annotations

from kernweave.kernels.cpu.product.blocking import Blocking
from kernweave.loopir.function import I32, I64, POINTER, U8, U32, Value


def add_spills(
    blocking: Blocking, rows: tuple[Value, Value], table_pitch: Value, panel: Value, sums: Value
) -> None:
    """`rows` holds the tile's first entry in the table of row addresses, and its height."""
    e, f, view, shape = blocking.e, blocking.e.f, blocking.view, blocking.plan.tile
    packing, lanes, (row_table, height) = blocking.right.packing, e.indices.lanes, rows
    start, vector = e.argument(view.right, packing), I32.of(lanes)
    table = packing.spill_table(view.right)
    starts, spills = start.at(table.starts, U8), start.at(table.spills, U8)
    # A low tile repeats its last row, into sums that nothing reads.
    entries = [row_table.at(f.min(height - 1, n), POINTER) for n in range(shape.rows)]
    first_run = [view.whole_row(f.load(entry, POINTER)) for entry in entries]

    def addresses(step: Value) -> list[Value]:
        if view.runs == 1:
            return [row.at(step.to(I64)) for row in first_run]
        length = e.indices.value(view.run_length).to(U32)
        run, place = (step / length).to(I64) * table_pitch, (step % length).to(I64)
        return [f.load(entry.at(run, POINTER), POINTER).at(place) for entry in entries]

    with f.loop(0, shape.vectors) as column:
        number = panel * shape.vectors + column
        first, end = (f.load(starts.at(number + n), U32).to(I64) for n in (0, 1))
        with f.when(first < end):
            places = [sums.at(column * lanes + n * blocking.width) for n in range(shape.rows)]
            totals = [f.variable(f.load(place, vector)) for place in places]
            with f.loop(first, end) as spill:
                entry = spills.at(spill * (lanes + 1))
                right, step = f.load(entry, vector), f.load(entry.at(lanes), U32)
                for total, row in zip(totals, addresses(step), strict=True):
                    left = f.value(f.load(row, I32), vector)
                    total.set(f.dot(total.get(), [left, right], view.kernel))
            for place, total in zip(places, totals, strict=True):
                f.store(place, total.get())
