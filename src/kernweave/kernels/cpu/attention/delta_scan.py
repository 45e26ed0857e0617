"""The gated delta rule. Columns of a state are independent, so each task takes a strip of them
through all the tokens while it stays in the nearest cache."""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.contract.symbolic import Dim, estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value
from kernweave.loopir.math import fma


def generate_delta_scan(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (q, k, v, decay, rate, state) = Emitter(group, context), group.anchor.inputs
    f, indices, lanes, vector = e.f, e.indices, e.indices.lanes, F32.of(e.indices.lanes)
    (heads, depth, width), tokens = map(estimate, state.shape), q.shape[0]
    vectors = -(-width // lanes)
    strip = max(n for n in range(1, 5) if vectors % n == 0)
    held, extents = e.scratch(depth * strip * lanes * 4), (heads, vectors // strip)
    work = 4 * tokens * state.size
    tasks = task_count(context.knobs, heads * extents[1], work + 32 * state.size)

    def place(row: Dim, number: int) -> Value:
        return held.at(indices.value((row * strip + number) * lanes))

    flush_denormals(e)
    with indices.share(heads * extents[1], e.task, tasks) as unit:
        head, part = unravel(unit, extents)
        shared = head // (heads // q.shape[1])

        def columns() -> Iterator[tuple[int, Dim]]:
            for number in range(strip):
                with indices.vector(indices.value(part * strip + number), width) as column:
                    yield number, column

        with indices.loop(depth) as row:
            for n, column in columns():
                f.store(place(row, n), f.value(e.read(state, (head, row, column)), vector))
        with indices.loop(tokens) as token:
            fade, step = (e.read(x, (token, head)) for x in (decay, rate))
            recalled, readings = ([f.variable(0.0, vector) for _ in range(strip)] for _ in "rr")
            with indices.loop(depth) as row:
                key = e.read(k, (token, shared, row))
                for n, total in enumerate(recalled):
                    total.set(fma(f.load(place(row, n), vector), key, total.get()))
            changes = [
                (e.read(v, (token, head, column)) - recalled[n].get() * fade) * step
                for n, column in columns()
            ]
            with indices.loop(depth) as row:
                key, query = (e.read(x, (token, shared, row)) for x in (k, q))
                for n, total in enumerate(readings):
                    new = fma(changes[n], key, f.load(place(row, n), vector) * fade)
                    f.store(place(row, n), new)
                    total.set(fma(new, query, total.get()))
            for n, column in columns():
                e.epilogue((head, token, column), readings[n].get())
            kept = group.anchor.attrs["kept"]
            slot = indices.value(token - tokens + kept)
            with f.when(slot >= 0), indices.loop(depth) as row:
                line = tokens + indices.bind(slot, kept) * depth + row
                for n, column in columns():
                    e.epilogue((head, line, column), f.load(place(row, n), vector))
    return e.finish("delta_scan", tasks, 2 * work)
