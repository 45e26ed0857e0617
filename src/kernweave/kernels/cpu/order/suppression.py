"""Greedy non-maximum suppression. A unit of work is one class of one image.

    collect the boxes whose score is not NaN
    for ever larger batches of the best of these candidates, until enough are kept:
        sort the batch by falling score
        keep each of its boxes, unless it overlaps a kept box too much

The kept boxes are stored with an array for each edge, so that a vector of them is tested at once.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, Shape, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.order.sorting import highest_rank, ranks_of, sort_by_rank
from kernweave.kernels.cpu.order.top_k import RankedRow
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I32, I64, Value, Variable


def _area(box: list[Value]) -> Value:
    return (box[2] - box[0]) * (box[3] - box[1])


def _intersection_over_union(a: list[Value], b: list[Value]) -> Value:
    f = a[0].function
    height, width = (f.max(f.min(a[n + 2], b[n + 2]) - f.max(a[n], b[n]), 0.0) for n in (0, 1))
    shared = height * width
    return shared / (_area(a) + _area(b) - shared)


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.boxes, self.scores, self.most, self.overlap = group.anchor.inputs
        self.length, self.room = self.scores.shape[2], group.domain[2]
        self.ranks = e.scratch(4 * (self.length + self.lanes))
        self.places = e.scratch(4 * (self.length + self.lanes))  # of the candidates
        self.batch = e.scratch(4 * (self.length + self.lanes))  # the places that are in turn
        self.kept_places = e.scratch(4 * (self.room + self.lanes))
        self.kept_edges = [e.scratch(4 * (self.room + self.lanes)) for _ in range(4)]

    def generate(self) -> Kernel:
        e, grid = self.e, self.scores.shape[:2]
        tasks = task_count(e.context.knobs, product(grid), 64 * self.scores.size)
        with self.indices.share(product(grid), e.task, tasks) as unit:
            row = unravel(unit, grid)  # the image and the class
            candidates, kept = self.f.variable(0), self.f.variable(0)
            self._collect(row, candidates)
            self._take_batches(row[0], candidates.get(), kept)
            self._run_epilogue(row, kept)
        return e.finish("suppress", tasks, 32 * self.scores.size)

    def _collect(self, row: Shape, candidates: Variable) -> None:
        """Lists and ranks the boxes whose score is not NaN."""
        f, lanes = self.f, self.lanes

        def collect(index: Dim, number: Value, _: int) -> None:
            values = f.value(self.e.read(self.scores, (*row, index)), F32.of(lanes))
            first = number * lanes
            with f.when(f.any(values.eq(values))):
                f.store(self.ranks.at(first), values)
                with f.loop(first, f.min(first + lanes, self.indices.value(self.length))) as place:
                    score = f.load(self.ranks.at(place), F32)
                    f.store(self.ranks.at(place), ranks_of(score))
                    f.store(self.places.at(candidates.get()), place.to(I32))
                    candidates.set(candidates.get() + score.eq(score).to(I64))

        self.indices.sweep(self.length, collect)

    def _take_batches(self, image: Dim, count: Value, kept: Variable) -> None:
        """Goes through the `count` candidates, and sorts only about as many as it needs."""
        e, f, row = self.e, self.f, RankedRow(self.e, I32, self.length)
        limit = f.min(e.read(self.most, ()), self.indices.value(self.room))
        with f.loop(0, count) as k:
            f.store(row.at(k), f.load(self.ranks.at(f.load(self.places.at(k), I32).to(I64)), I32))
        row.end_at(count)
        wanted, ceiling = f.variable(2 * f.max(limit, 16)), f.variable(highest_rank(I32), I32)
        with f.forever():
            floor, size = row.lowest_taken(wanted.get(), count), f.variable(0)
            with f.loop(0, count) as k:
                rank = f.load(row.at(k), I32)
                f.store(self.batch.at(size.get()), f.load(self.places.at(k), I32))
                size.set(size.get() + ((rank >= floor) & (rank < ceiling.get())).to(I64))
            sort_by_rank(e, self.batch, self.ranks, I32, size.get(), self.length)
            self._keep_best(image, size.get(), limit, kept)
            f.leave_if((kept.get() >= limit) | (wanted.get() >= count))
            wanted.set(4 * wanted.get())
            ceiling.set(floor)

    def _keep_best(self, image: Dim, size: Value, limit: Value, kept: Variable) -> None:
        e, f, indices = self.e, self.f, self.indices
        threshold = e.read(self.overlap, ())
        with f.loop(0, size) as turn:
            indices.leave_if_stopped()
            count, place = kept.get(), f.load(self.batch.at(turn), I32)
            f.leave_if(count >= limit)
            index = indices.bind(place.to(I64), self.length)
            box = [e.read(self.boxes, (image, index, edge)) for edge in range(4)]
            survives = self._survives(box, count, threshold)
            # The box is always appended. Unless it survives, the next one overwrites it.
            arrays = (self.kept_places, *self.kept_edges)
            for array, value in zip(arrays, (place, *box), strict=True):
                f.store(array.at(count), value)
            kept.set(count + survives.get())

    def _survives(self, box: list[Value], count: Value, threshold: Value) -> Variable:
        """Returns 0 if one of the `count` kept boxes overlaps this one too much, and else 1."""
        f, lanes = self.f, self.lanes
        survives = f.variable(1)
        with f.loop(0, count, lanes) as first:
            others = [f.load(edge.at(first), F32.of(lanes)) for edge in self.kept_edges]
            is_kept = f.lane_numbers(lanes, I32) < (count - first).to(I32)
            is_beaten = f.any(is_kept & (_intersection_over_union(box, others) > threshold))
            survives.set((~is_beaten).to(I64))
            f.leave_if(is_beaten)
        return survives

    def _run_epilogue(self, row: Shape, kept: Variable) -> None:
        """Writes out the places of the kept boxes, followed by -1."""
        f, lanes = self.f, self.lanes

        def finish(index: Dim, number: Value, _: int) -> None:
            is_kept = f.lane_numbers(lanes) + number * lanes < kept.get()
            places = f.load(self.kept_places.at(number * lanes), I32.of(lanes))
            self.e.epilogue((*row, index), f.select(is_kept, places, -1))

        self.indices.sweep(self.room, finish)


def generate_suppress(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
