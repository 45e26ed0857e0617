"""Causal attention over a KV cache, either dense or over chosen blocks.

Decoding has too few queries to fill the lanes, as the `fused` kernel does with them. So here the
keys lie along the lanes, and a *row* is one query head of one token. A unit of work takes the heads
that share one KV head, and a few tokens. For each run of a sequence that begins among those tokens,
it does this:

    load and scale the rows' queries, and list where their keys lie in the cache
    for each stretch of keys:
        scores = queries @ keys.T                   # see `key_scores`
        hide the keys that come after each row's token, or before its window
        turn the scores into weights, and note each row's peak and total
        sums = weights @ values                     # see `value_sums`
        merge each row's record into its running one    # see `softmax_records`
    divide each row's sums by its total

While there are few tokens, each stretch is a unit of its own so that threads have work, as in flash
decoding. A second kernel then merges the records, in the same order.

Stretches begin at fixed positions, and every sum has a fixed order. So a token's result has the
same bits whatever else its step holds. Integer layers would magnify any difference by rounding it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    unravel,
)
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops.cached_attention import extra_operands, most_keys
from kernweave.kernels.cpu.attention.cached_rows import (
    Ahead,
    Listed,
    Pages,
    Run,
    repeat_last,
    start_of,
)
from kernweave.kernels.cpu.attention.key_scores import KeyScores, Stretch
from kernweave.kernels.cpu.attention.schedule import cached_schedule, splits_keys
from kernweave.kernels.cpu.attention.softmax_records import LOG2_E, Records
from kernweave.kernels.cpu.attention.value_sums import ValueSums
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.row_products import either_way, first_lanes, is_few
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.partials import partials_of
from kernweave.loopir.function import F32, I64, Value
from kernweave.loopir.math import exp2_of_negative, softmax_shift, tanh

_FETCH_WORK = 32  # multiply-adds that take as long as fetching one cached number
_TOGETHER = 4  # vectors whose exponentials are interleaved, to hide their latency


@dataclass(frozen=True, eq=False)
class _Unit:
    """A unit's work on one run of tokens: some rows, and the keys that they attend to here.

    Keys are numbered by position, except that the blocks which were not chosen are skipped.
    """

    run: Run
    rows: Value
    head: Dim  # of the cache
    seen: Value  # the key after the first token's own; each later token sees one more
    start: Value
    end: Value


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.vector, self.attrs = F32.of(self.lanes), group.anchor.attrs
        (self.q, self.k, self.v), where = group.anchor.inputs[:3], group.anchor.inputs[3:6]
        self.sinks, self.chosen = extra_operands(group.anchor)
        self.window, self.cap = self.attrs.get("window"), self.attrs.get("cap")
        self.tokens, self.sequences = self.q.shape[0], where[0].shape[0]
        self.heads = estimate(self.q.shape[1] // self.k.shape[1])  # that share a KV head
        self.features = estimate(self.q.shape[2])
        self.plan = plan = cached_schedule(
            context.knobs, self.heads, self.features, shares_keys=not self.chosen
        )
        self.pages = Pages(e, self.k, where, self.attrs["longest"])
        self.scorer = KeyScores(e, self.q, self.k, self.heads, plan, keeps_order=True)
        self.records = Records(e, self.features)
        self.sums = ValueSums(e, self.v, self.scorer, self.records.pitch)
        self.running = e.scratch(self.scorer.most_rows * self.records.pitch * 4)

        self.most_keys = spanned = most_keys(group.anchor)
        if self.window:  # A run sees more than one window, which may begin anywhere in a stretch.
            spanned = minimum(self.attrs["longest"], self.window + plan.tokens + plan.keys)
        self.offsets = e.scratch(8 * (spanned + plan.keys + 4 * self.lanes))
        self.batches = ceil_div(self.tokens, plan.tokens)
        splits = splits_keys(self.batches * self.k.shape[1], product(self.q.shape[:2]))
        self.parts = 1 + splits * (ceil_div(spanned, plan.keys) - 1)
        shape = (*self.q.shape[:2], self.parts, self.records.pitch)
        self.partials = partials_of(group.anchor, shape)

    def generate(self) -> Kernel:
        e, indices = self.e, self.indices
        # Each sequence that is being decoded has units of its own. The heads follow each other, so
        # a unit knows where the next one's keys lie.
        span = minimum(maximum(ceil_div(self.tokens, self.sequences), 1), self.plan.tokens)
        extents = (spans := ceil_div(self.tokens, span), self.parts, self.k.shape[1])
        work = 2 * self.q.size * self.most_keys
        runs = self.batches + self.sequences - 1
        fetched = 2 * self.k.shape[1] * runs * self.most_keys * self.features
        effort = work + _FETCH_WORK * fetched
        tasks = task_count(e.context.knobs, product(extents), effort, per_thread=32)
        flush_denormals(e)
        with indices.share(product(extents), e.task, tasks) as number:
            place, part, head = unravel(number, extents)
            # Later tokens see more keys. They go first, so that the threads end together.
            first = indices.value((spans - 1 - place) * span)
            with self.pages.runs(first, indices.value(span), self.plan.tokens) as run:
                self._attend(self._start_unit(run, head, part), part)
        return e.finish("causal_attention", tasks, 2 * work)

    def _attend(self, unit: _Unit, part: Dim) -> None:
        e, f, records, length = self.e, self.f, self.records, self.plan.keys

        def each_row() -> Iterator[tuple[Value, Value, Shape]]:
            """Yields a row, its record and its index, in the loops for one part and for several."""
            for is_whole in either_way(is_few(self.indices, self.parts, 1)):
                with f.loop(0, unit.rows) as row:
                    token = self.indices.bind(unit.run.token + row / self.heads, self.tokens)
                    head = unit.head * self.heads + self.indices.bind(row % self.heads, self.heads)
                    if is_whole:
                        yield row, self.running.at(row * records.pitch), (token, head)
                    else:
                        yield row, e.address(self.partials, (token, head, part, 0)), ()

        for _, record, index in each_row():
            if index:
                records.start(record, self.sinks, index[1])
            else:
                f.store(records.total_at(record), f.value(0.0, F32))
        with f.loop(unit.start & -length, unit.end, length) as start:
            self._attend_to_stretch(unit, f.max(start, unit.start), f.min(start + length, unit.end))
            for row, record, index in each_row():
                (records.merge if index else records.copy)(record, self.sums.at(row, 0))
        for _, record, index in each_row():
            if index:
                records.finish(record, index)

    def _chosen_and_skipped(self, run: Run) -> tuple[Value, Value]:
        """Returns how many keys lie in a token's chosen blocks, and how many in its others."""
        assert self.chosen is not None
        ratio = self.attrs["ratio"]
        whole = (run.position + 1) / ratio
        chosen = self.f.min(whole, self.indices.value(self.chosen.shape[1]))
        return chosen * ratio, (whole - chosen) * ratio

    def _list_keys(self, run: Run, start: Value, end: Value, offsets: Value) -> None:
        """Lists the offsets in the cache of one or more keys."""
        f, bind, table = self.f, self.indices.bind, self.chosen
        if table is None:
            self.pages.list_offsets(run.sequence, start, end, offsets)
            return
        (chosen, skipped), ratio = self._chosen_and_skipped(run), self.attrs["ratio"]
        with f.loop(start, end) as key:
            position = f.variable(key + skipped)
            with f.when(key < chosen):
                index = (bind(run.token, self.tokens), bind(key / ratio, table.shape[1]))
                named = self.e.read(table, index).to(I64) * ratio + key % ratio
                position.set(f.min(named, run.position))
            offsets.set_word(key - start, self.pages.offset(run.sequence, position.get()))

    def _first_seen(self, end: Value) -> Value:
        return self.f.max(end - self.window, 0) if self.window else self.f.value(0, I64)

    def _start_unit(self, run: Run, head: Dim, part: Dim) -> _Unit:
        """Works out which keys the unit takes and where they lie, and loads the run's queries."""
        f, indices, length, offsets = self.f, self.indices, self.plan.keys, self.offsets
        seen = run.position + 1
        if self.chosen:
            seen = seen - self._chosen_and_skipped(run)[1]
        first = self._first_seen(seen)
        stretch, last = (first & -length) + indices.value(part) * length, seen + run.count - 1
        start = f.max(stretch, first & -self.lanes)
        end = f.select(indices.value(self.parts) > 1, f.min(stretch + length, last), last)
        with f.when(start < end):
            # The next stretch is listed too, for prefetching. This thread is likely to take it.
            room, old = end - start + length + 2 * self.lanes, f.max(first - start, 0)
            self._list_keys(run, start + old, f.min(start + room, last), offsets.at(old, I64))
            repeat_last(offsets, f.min(room, last - start), room)
            with f.loop(0, old) as number:  # Keys before the window may be gone from the cache.
                offsets.set_word(number, offsets.word(old))
            scale = self.attrs["scale"] * (1 / self.cap if self.cap else LOG2_E)
            self.scorer.take_queries(run.token, run.count, head * self.heads, scale)
        return _Unit(run, run.count * self.heads, head, seen, start, end)

    def _attend_to_stretch(self, unit: _Unit, start: Value, end: Value) -> None:
        """Makes each row's record of one stretch, in `sums`."""
        f, count, offsets = self.f, end - start, self.offsets.at(start - unit.start, I64)
        keys, values = (
            Listed(start_of(self.e, x, unit.head, 0), offsets) for x in (self.k, self.v)
        )
        stretch = Stretch(count, unit.rows, unit.seen - start)
        self.scorer.compute(keys, stretch, Ahead.of(values, count))
        with f.loop(0, unit.run.count) as token:
            with f.loop(token * self.heads, (token + 1) * self.heads) as row:
                self._cap_and_hide_old(row, count, unit.seen + token - start)
                self._hide_later(row, count, f.min(unit.seen + token - start, count))
        with f.loop(0, unit.rows) as row:
            self._make_weights(row, count)
        self.sums.compute(values, stretch, Ahead.of(self._next_keys(unit, end), count))

    def _next_keys(self, unit: _Unit, end: Value) -> Listed:
        """Returns the keys that this thread is likely to read after those of one stretch.

        They are the unit's next stretch, or else the next head's keys, or else those of the run
        before this one in the step.
        """
        f, heads, head = self.f, self.k.shape[1], self.indices.value(unit.head)
        is_last, has_next = end.eq(unit.end), head + 1 < self.indices.value(heads)
        head = f.select(is_last, f.select(has_next, head + 1, 0), head)
        skipped = f.select(is_last & has_next, 0, end - unit.start)
        if self.chosen is None:
            ends_run = ~has_next & end.eq(unit.seen + unit.run.count - 1)
            with f.when(ends_run & (unit.run.token > 0)):
                self._list_first_keys(unit.run.token - 1, self.offsets.at(skipped, I64))
        first = start_of(self.e, self.k, self.indices.bind(head, heads), 0)
        return Listed(first, self.offsets).skipping(skipped)

    def _list_first_keys(self, token: Value, offsets: Value) -> None:
        """Lists a stretch of the first keys that a token sees."""
        f, (sequence, position) = self.f, self.pages.place_of(token)
        first = self._first_seen(position + 1)
        count = f.min(position + 1 - first, self.plan.keys)
        self.pages.list_offsets(sequence, first, first + count, offsets)
        repeat_last(offsets, count, f.value(self.plan.keys + 2 * self.lanes, I64))

    def _cap_and_hide_old(self, row: Value, count: Value, seen: Value) -> None:
        """Applies the soft cap to a row's scores, and sets those before its window to -inf."""
        f, lanes, vector = self.f, self.lanes, self.vector
        if self.cap:
            with f.loop(0, count, lanes) as key:
                place = self.scorer.at(row, key)
                f.store(place, tanh(f.load(place, vector)) * (self.cap * LOG2_E))
        if self.window:
            with f.loop(0, f.min(old := seen - self.window, count), lanes) as key:
                place, is_old = self.scorer.at(row, key), first_lanes(old - key, lanes)
                f.store(place, f.select(is_old, -math.inf, f.load(place, vector)))

    def _hide_later(self, row: Value, count: Value, visible: Value) -> None:
        """Sets all but a row's first `visible` scores to -inf, and notes the row's peak."""
        f, lanes, vector = self.f, self.lanes, self.vector
        peaks = f.variable(-math.inf, vector)
        with f.loop(0, visible - (lanes - 1), lanes) as key:
            peaks.set(f.max(peaks.get(), f.load(self.scorer.at(row, key), vector)))
        with f.loop(f.max(visible, 0) & -lanes, count, lanes) as key:
            place = self.scorer.at(row, key)
            score = f.select(first_lanes(visible - key, lanes), f.load(place, vector), -math.inf)
            f.store(place, score)
            peaks.set(f.max(peaks.get(), score))  # this ignores a NaN, which shows in the total
        f.store(self.records.peak_at(self.sums.at(row, 0)), f.across(peaks.get(), f.max))

    def _make_weights(self, row: Value, count: Value) -> None:
        """Turns one row's scores into weights, and notes their total."""
        f, vector, record = self.f, self.vector, self.sums.at(row, 0)
        shift = softmax_shift(f.value(f.load(self.records.peak_at(record), F32), vector))
        total = f.variable(0.0, vector)
        start = f.value(0, I64)
        for vectors, end in [(_TOGETHER, count & -(_TOGETHER * self.lanes)), (1, count)]:
            with f.loop(start, end, vectors * self.lanes) as key:
                places = [self.scorer.at(row, key + n * self.lanes) for n in range(vectors)]
                weights = [
                    exp2_of_negative(f.load(places[n], vector) - shift, self.e.target)
                    for n in f.interleaved(vectors)
                ]
                for place, weight in zip(places, weights, strict=True):
                    f.store(place, weight)
                    total.set(total.get() + weight)
            start = end
        f.store(self.records.total_at(record), f.across(total.get(), Value.__add__))


def _combine(group: Group, context: Context, partials: Node) -> Kernel:
    """Returns the kernel that merges each row's parts, if it has several, and runs the epilogue."""
    assert group.anchor is not None
    e, (*rows, parts, pitch) = Emitter(group, context), partials.shape
    records, record = Records(e, estimate(group.domain[2])), e.scratch(4 * pitch)
    is_used = minimum(parts - 1, 1)
    tasks = is_used * task_count(None, product(rows), 16 * partials.size)
    flush_denormals(e)
    with e.indices.share(product(rows), e.task, tasks) as number:
        row = unravel(number, rows)
        records.start(record, extra_operands(group.anchor)[0], row[1])
        with e.indices.loop(parts) as part:
            records.merge(record, e.address(partials, (*row, part, 0)))
        records.finish(record, row)
    return replace(e.finish("combine", tasks, is_used * 2 * partials.size), is_used=is_used)


def generate_causal_attention(group: Group, context: Context) -> list[Kernel]:
    main = _Generator(group, context)
    return [main.generate(), _combine(group, context, main.partials)]
