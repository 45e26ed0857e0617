"""Top-k: finds the places of each row's highest scores without sorting the row.

Scores become ranks, which are integers of the same order (see `sorting`). Counting passes find the
lowest rank that is taken, one bit at a time, and one more pass writes out the places. Ties go to
the earlier place, on any machine. If the results have to be in order, only those are then sorted.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.order.sorting import highest_rank, rank_type, ranks_of, sort_by_rank
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.elementwise import register_type
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import I32, I64, U32, Type, Value

_CHAINS = 4  # running counts, to hide the latency of their instruction
_FEW = 12  # up to this many ordered results are found one by one
_SIFTED = 16  # a row that is this many times longer than its result is sifted first


class RankedRow:
    """One row's ranks in scratch, padded to whole blocks with the lowest rank."""

    def __init__(self, e: Emitter, rank: Type, length: Dim) -> None:
        self.f, self.lanes, self.block = e.f, e.indices.lanes, _CHAINS * e.indices.lanes
        self.rank = rank
        self.vector, self.lowest = self.rank.of(self.lanes), ~highest_rank(self.rank)
        self.ranks = e.scratch(ceil_div(length, self.block) * self.block * self.rank.bits // 8)
        self.length = e.f.variable(0)

    def at(self, place: Value) -> Value:
        return self.ranks.at(place, self.rank)

    def end_at(self, length: Value) -> None:
        """Sets the row's length, and pads what follows."""
        self.length.set(length)
        f, end = self.f, (length + (self.block - 1)) & -self.block
        with f.loop(length & -self.lanes, end, self.lanes) as first:
            is_inside = f.lane_numbers(self.lanes, I32) < (length - first).to(I32)
            f.store(
                self.at(first),
                f.select(is_inside, f.load(self.at(first), self.vector), self.lowest),
            )

    def _count_above(self, bound: Value) -> Value:
        f = self.f
        counts = [f.variable(0, self.vector) for _ in range(_CHAINS)]
        with f.loop(0, self.length.get(), self.block) as place:
            for chain, total in enumerate(counts):
                above = f.load(self.at(place + chain * self.lanes), self.vector) > bound
                total.set(f.select(above, total.get() + 1, total.get()))
        return f.across(sum((x.get() for x in counts[1:]), counts[0].get()), Value.__add__).to(I64)

    def sift(self, wanted: Value, origins: Value) -> None:
        """Drops most of the ranks that cannot be taken. `origins` gets the others' old places.

        The row is cut into at least `wanted` sets: each lane of each part is one. Every set has
        a rank that reaches the lowest of the sets' maxima, so no rank below that can be taken.
        """
        f, lanes, length = self.f, self.lanes, self.length.get()
        floor = f.variable(~self.lowest, self.vector)
        parts = f.max((wanted + (lanes - 1)) / lanes, 1)
        span = length / lanes / parts * lanes
        with f.loop(0, parts) as part:
            best = f.variable(self.lowest, self.vector)
            with f.loop(part * span, (part + 1) * span, lanes) as place:
                best.set(f.max(best.get(), f.load(self.at(place), self.vector)))
            floor.set(f.min(floor.get(), best.get()))
        bound, kept = f.across(floor.get(), f.min), f.variable(0)
        with f.loop(0, length, lanes) as first:
            with f.when(f.any(f.load(self.at(first), self.vector) >= bound)):
                with f.loop(first, f.min(first + lanes, length)) as place:
                    rank = f.load(self.at(place), self.rank)
                    f.store(self.at(kept.get()), rank)
                    f.store(origins.at(kept.get(), I32), place.to(I32))
                    kept.set(kept.get() + (rank >= bound).to(I64))
        self.end_at(kept.get())

    def take_one_by_one(self, wanted: Value, places: Value) -> None:
        """Writes the places of the highest ranks in falling order, with two passes for each."""
        f, lanes, length = self.f, self.lanes, self.length.get()
        last_rank, last_place = f.variable(~self.lowest, self.rank), f.variable(-1, I32)

        def remaining(first: Value) -> tuple[Value, Value, Value]:
            """Returns a vector of ranks, their places, and which of them are not yet taken."""
            ranks = f.load(self.at(first), self.vector)
            here = f.lane_numbers(lanes, I32) + first.to(I32)
            is_later_tie = ranks.eq(last_rank.get()) & (here > last_place.get())
            return ranks, here, (ranks < last_rank.get()) | is_later_tie

        with f.loop(0, wanted) as k:
            best, earliest = f.variable(self.lowest, self.vector), f.variable(-1, U32.of(lanes))
            with f.loop(0, length, lanes) as first:
                ranks, _, is_left = remaining(first)
                best.set(f.max(best.get(), f.select(is_left, ranks, self.lowest)))
            rank = f.across(best.get(), f.max)
            with f.loop(0, length, lanes) as first:
                ranks, here, is_left = remaining(first)
                found = f.select(is_left & ranks.eq(rank), here, -1).to(U32)
                earliest.set(f.min(earliest.get(), found))
            last_rank.set(rank)
            last_place.set(f.across(earliest.get(), f.min).to(I32))
            f.store(places.at(k), last_place.get())

    def lowest_taken(self, wanted: Value, length: Value) -> Value:
        """Returns the highest rank that `wanted` of the ranks reach, by a binary search."""
        f, bits = self.f, self.rank.bits
        floor = f.variable(self.lowest, self.rank)
        with f.loop(0, f.select(wanted < length, bits, 0)) as bit:
            trial = floor.get() + (f.value(1, I64) << (bits - 1 - bit)).to(self.rank)
            floor.set(f.select(self._count_above(trial - 1) >= wanted, trial, floor.get()))
        return floor.get()

    def take(self, wanted: Value, places: Value) -> None:
        """Writes the places of the `wanted` highest ranks, in rising order of place."""
        f, lanes, length = self.f, self.lanes, self.length.get()
        cutoff = self.lowest_taken(wanted, length)
        ties, taken = f.variable(wanted - self._count_above(cutoff)), f.variable(0)
        with f.loop(0, length, lanes) as first:
            bound = f.select(ties.get() > 0, cutoff, cutoff + 1)
            with f.when(f.any(f.load(self.at(first), self.vector) >= bound)):
                with f.loop(first, first + lanes) as place:
                    rank = f.load(self.at(place), self.rank)
                    tie = rank.eq(cutoff) & (ties.get() > 0)
                    f.store(places.at(taken.get()), place.to(I32))
                    taken.set(taken.get() + (tie | (rank > cutoff)).to(I64))
                    ties.set(ties.get() - tie.to(I64))


def _take_in_order(e: Emitter, line: RankedRow, wanted: Value, places: Value) -> None:
    """Writes the places of the highest ranks in falling order, by the quickest method."""
    assert e.group.anchor is not None
    f, length, count = e.f, e.group.anchor.inputs[0].shape[1], e.group.domain[1]
    origins = e.scratch(4 * length)
    is_sifted = f.max(wanted, e.indices.lanes) * _SIFTED <= e.indices.value(length)
    with f.when(is_sifted):
        line.sift(wanted, origins)
    with f.when(wanted <= _FEW):
        line.take_one_by_one(wanted, places)
    with f.otherwise():
        line.take(wanted, places)
        sort_by_rank(e, places, line.ranks, line.rank, wanted, count)
    with f.loop(0, f.select(is_sifted, wanted, 0)) as k:  # undo the renumbering that sifting did
        place = f.load(places.at(k), I32).to(I64)
        f.store(places.at(k), f.load(origins.at(place), I32))


def generate_top_k(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (scores,), (rows, count) = Emitter(group, context), group.anchor.inputs, group.domain
    f, indices, lanes, length = e.f, e.indices, e.indices.lanes, scores.shape[1]
    order = group.anchor.attrs.get("order")
    line = RankedRow(e, rank_type(register_type(scores.dtype)), length)
    places, wanted = e.scratch(4 * (count + 2 * lanes)), indices.value(count)
    tasks = task_count(context.knobs, rows, 64 * scores.size)

    with indices.share(rows, e.task, tasks) as row:

        def convert(index: Dim, number: Value, _: int) -> None:
            ranks = f.value(ranks_of(e.read(scores, (row, index))), line.vector)
            f.store(line.at(number * lanes), ~ranks if order == "rising" else ranks)

        def finish(index: Dim, number: Value, _: int) -> None:
            e.epilogue((row, index), f.load(places.at(number * lanes), I32.of(lanes)))

        indices.sweep(length, convert)
        line.end_at(indices.value(length))
        if order is None:
            line.take(wanted, places)
        else:
            _take_in_order(e, line, wanted, places)
        indices.sweep(count, finish)
    return e.finish("top_k", tasks, 32 * scores.size)
