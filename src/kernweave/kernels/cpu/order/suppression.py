"""Non-maximum suppression. Each candidate in turn faces the kept boxes, a vector at a time."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.order.sorting import ranks_of, sort_by_rank
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I32, I64, Value


def _area(box: list[Value]) -> Value:
    return (box[2] - box[0]) * (box[3] - box[1])


def _intersection_over_union(a: list[Value], b: list[Value]) -> Value:
    f = a[0].function
    high, wide = (f.max(f.min(a[n + 2], b[n + 2]) - f.max(a[n], b[n]), 0.0) for n in (0, 1))
    shared = high * wide
    return shared / (_area(a) + _area(b) - shared)


def generate_suppress(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (boxes, scores, most, overlap) = Emitter(group, context), group.anchor.inputs
    f, indices, lanes = e.f, e.indices, e.indices.lanes
    (images, classes, length), room = scores.shape, group.domain[2]
    ranks, places = (e.scratch(4 * (length + lanes)) for _ in range(2))
    chosen, *kept_edges = (e.scratch(4 * (room + lanes)) for _ in range(5))
    tasks = task_count(context.knobs, images * classes, 64 * scores.size)
    with indices.share(images * classes, e.task, tasks) as unit:
        image, kind = unravel(unit, (images, classes))
        candidates, kept = f.variable(0), f.variable(0)

        def collect(index: Dim, number: Value, _: int) -> None:
            values, first = (
                f.value(e.read(scores, (image, kind, index)), F32.of(lanes)),
                number * lanes,
            )
            with f.when(f.any(values.eq(values))):
                f.store(ranks.at(first), values)
                with f.loop(first, f.min(first + lanes, indices.value(length))) as place:
                    score = f.load(ranks.at(place), F32)
                    f.store(ranks.at(place), ranks_of(score))
                    f.store(places.at(candidates.get()), place.to(I32))
                    candidates.set(candidates.get() + score.eq(score).to(I64))

        def finish(index: Dim, number: Value, _: int) -> None:
            real = f.lane_numbers(lanes) + number * lanes < kept.get()
            values = f.load(chosen.at(number * lanes), I32.of(lanes))
            e.epilogue((image, kind, index), f.select(real, values, -1))

        indices.sweep(length, collect)
        sort_by_rank(e, places, ranks, I32, candidates.get(), length)
        limit, threshold = f.min(e.read(most, ()), indices.value(room)), e.read(overlap, ())
        with f.loop(0, candidates.get()) as turn:
            indices.leave_if_stopped()
            count, place = kept.get(), f.load(places.at(turn), I32)
            f.leave_if(count >= limit)
            own = indices.bind(place.to(I64), length)
            box, survives = [e.read(boxes, (image, own, n)) for n in range(4)], f.variable(1)
            with f.loop(0, count, lanes) as first:
                others = [f.load(edge.at(first), F32.of(lanes)) for edge in kept_edges]
                real = f.lane_numbers(lanes, I32) < (count - first).to(I32)
                beaten = f.any(real & (_intersection_over_union(box, others) > threshold))
                survives.set((~beaten).to(I64))
                f.leave_if(beaten)
            for column, value in zip((chosen, *kept_edges), (place, *box), strict=True):
                f.store(column.at(count), value)
            kept.set(count + survives.get())
        indices.sweep(room, finish)
    return e.finish("suppress", tasks, 32 * scores.size)
