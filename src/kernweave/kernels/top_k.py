"""The highest scores of each row, without sorting.

Scores become integers of the same order. Counting passes find the lowest one that is taken, bit by
bit, and one more pass writes out the places. Ties are then settled by place, on any machine.
"""

from __future__ import annotations

from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.loop import F32, I32, I64, Value
from kernweave.kernels.schedule import task_count
from kernweave.passes.groups import Group
from kernweave.symbolic import Dim, ceil_div

_LOWEST, _HIGHEST = -(1 << 31), (1 << 31) - 1
_CHAINS = 4


def _ranks(scores: Value) -> Value:
    """Above `_LOWEST`. Both zeros are equal, and every NaN is the highest."""
    f, bits = scores.function, scores.bits_as(I32)
    return f.select(scores.ne(scores), _HIGHEST, f.select(bits < 0, 0 - (bits & _HIGHEST), bits))


def generate_top_k(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (scores,), (rows, count) = Emitter(group, context), group.anchor.inputs, group.domain
    f, ix, lanes, length = e.f, e.ix, e.ix.lanes, scores.shape[1]
    vector, padded = I32.of(lanes), ceil_div(length, _CHAINS * lanes) * _CHAINS * lanes
    ranks, places = e.scratch(4 * padded), e.scratch(4 * (count + 2 * lanes))
    tasks = task_count(context.knobs, rows, 64 * scores.size)

    def count_above(bound: Value) -> Value:
        counts = [f.variable(0, vector) for _ in range(_CHAINS)]
        with f.loop(0, ix.value(padded), _CHAINS * lanes) as place:
            for chain, total in enumerate(counts):
                above = f.load(ranks.at(place + chain * lanes), vector) > bound.to(I32)
                total.set(f.select(above, total.get() + 1, total.get()))
        return f.across(sum((x.get() for x in counts[1:]), counts[0].get()), Value.__add__).to(I64)

    with ix.share(rows, e.task, tasks) as row:
        with f.loop(ix.value(length // lanes * lanes), ix.value(padded), lanes) as place:
            f.store(ranks.at(place), f.value(_LOWEST, vector))

        def convert(index: Dim, number: Value, _: int) -> None:
            values = f.value(e.read(scores, (row, index)), F32.of(lanes))
            f.store(ranks.at(number * lanes), _ranks(values), ix.mask)

        ix.sweep(length, convert)
        # At least `count` ranks lie above the floor, and in the end fewer lie above the next.
        wanted, floor = ix.value(count), f.variable(_LOWEST)
        with f.loop(0, f.select(wanted < ix.value(length), 32, 0)) as bit:
            trial = floor.get() + (f.value(1 << 31, I64) >> bit)
            floor.set(f.select(count_above(trial) >= wanted, trial, floor.get()))
        cutoff = floor.get() + 1
        ties, taken = f.variable(wanted - count_above(cutoff)), f.variable(0)
        with f.loop(0, ix.value(length), lanes) as first:
            bound = f.select(ties.get() > 0, cutoff - 1, cutoff).to(I32)
            with f.when(f.any(f.load(ranks.at(first), vector) > bound)):
                with f.loop(first, first + lanes) as place:
                    rank = f.load(ranks.at(place), I32).to(I64)
                    tie = rank.eq(cutoff) & (ties.get() > 0)
                    f.store(places.at(taken.get()), place.to(I32))
                    taken.set(taken.get() + (tie | (rank > cutoff)).to(I64))
                    ties.set(ties.get() - tie.to(I64))

        def finish(index: Dim, number: Value, _: int) -> None:
            e.epilogue((row, index), f.load(places.at(number * lanes), vector))

        ix.sweep(count, finish)
    return e.finish("top_k", tasks, 32 * scores.size)
