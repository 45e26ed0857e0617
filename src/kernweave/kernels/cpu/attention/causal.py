"""Causal attention over a cache, dense or over chosen blocks, with a running softmax.

Decoding has too few queries to fill the lanes, as `attention` does with them. So the heads that
share keys, and a few tokens, are the rows of small products, and the keys lie along the lanes.
While there are few tokens their keys are split into parts, which a second kernel combines.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, Node
from kernweave.kernels.cpu.attention.key_scores import CachedRows, KeyScores, Rows
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.register_tile import TileCall, even_sizes, run_tiles
from kernweave.kernels.cpu.schedule import cached_schedule, key_parts, register_tiles, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, I32, I64, Value
from kernweave.loopir.math import exp2_of_negative, fma, softmax_shift

_FETCH_WORK = 32  # multiply-adds that take as long as fetching one cached number


@dataclass(frozen=True, eq=False)
class _Unit:
    """Some tokens' heads that share keys, and the range of the keys they see that is taken."""

    token: Value
    rows: Value
    head: Dim
    seen: Value  # by the first token; each later one sees one more
    start: Value
    end: Value


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes, self.vector = (
            e.f,
            e.indices,
            e.indices.lanes,
            F32.of(e.indices.lanes),
        )
        self.q, self.k, self.v, *chosen = group.anchor.inputs
        self.blocks, self.ratio = chosen[0] if chosen else None, group.anchor.attrs.get("ratio", 1)
        self.tokens, self.positions = self.q.shape[0], self.k.shape[1]
        self.heads = estimate(self.q.shape[1] // self.k.shape[0])
        self.features = estimate(self.q.shape[2])
        self.plan = plan = cached_schedule(
            e.target, context.knobs, self.heads, self.features, shares_keys=not chosen
        )
        self.scorer = KeyScores(e, self.q, self.k, self.heads, plan.tokens, plan.keys)
        # A row of sums ends in a vector that holds its peak and its total.
        self.pitch = self.scorer.padded + self.lanes
        rows = self.heads * plan.tokens
        self.sums, self.values = (e.scratch(n * self.pitch * 4) for n in (rows, plan.keys))
        self.totals = e.scratch(rows * self.lanes * 4)
        self.most_keys = self.positions
        if self.blocks:
            self.most_keys = minimum(self.positions, (self.blocks.shape[1] + 1) * self.ratio)
        self.batches = ceil_div(self.tokens, plan.tokens)
        self.parts = key_parts(self.most_keys, self.batches * self.k.shape[0])
        shape = (*self.q.shape[:2], self.parts, self.pitch)
        self.partials = Node("partials", (), {}, FLOAT32, shape, (), False)

    def _split(self, token: Value) -> tuple[Value, Value]:
        """How many keys a token sees in its chosen blocks, and how many it passes over."""
        assert self.blocks is not None
        whole = (self.indices.value(self.positions - self.tokens) + token + 1) / self.ratio
        chosen = self.f.min(whole, self.indices.value(self.blocks.shape[1]))
        return chosen * self.ratio, (whole - chosen) * self.ratio

    def _rows_of(self, cached: Node, unit: _Unit, start: Value) -> Rows:
        """Numbers past the unit's last key stand for that key."""
        e, f, indices, blocks = self.e, self.f, self.indices, self.blocks

        def address(number: Value) -> Value:
            position = number = f.min(start + number, unit.end - 1)
            if blocks is not None:
                (chosen, skipped), found = self._split(unit.token), f.variable(0)
                with f.when(number < chosen):
                    slot = indices.bind(number / self.ratio, blocks.shape[1])
                    block = e.read(blocks, (indices.bind(unit.token, self.tokens), slot)).to(I64)
                    found.set(block * self.ratio + number % self.ratio)
                position = f.select(number < chosen, found.get(), number + skipped)
            return e.address(cached, (unit.head, indices.bind(position, self.positions), 0))

        return address

    def _unit(self, batch: Dim, head: Dim, part: Dim) -> _Unit:
        f, indices = self.f, self.indices
        token = indices.value(batch * self.plan.tokens)
        count = f.min(indices.value(self.tokens) - token, self.plan.tokens)
        seen = indices.value(self.positions - self.tokens) + token + 1
        if self.blocks:
            seen = seen - self._split(token)[1]
        scale = 1 / math.log(2) / math.sqrt(self.features)
        self.scorer.take_queries(token, count, head * self.heads, scale)
        keys = seen + count - 1
        start, end = (keys * indices.value(part + n) / indices.value(self.parts) for n in (0, 1))
        return _Unit(token, count * self.heads, head, seen, start, end)

    def _peak_at(self, row: Value) -> Value:
        return self.sums.at(row * self.pitch + self.scorer.padded)

    def generate(self) -> Kernel:
        e, f, indices, block = self.e, self.f, self.indices, self.plan.keys
        extents = (self.k.shape[0], self.batches, self.parts)
        work = 2 * self.q.size * self.most_keys
        fetched = 2 * product(extents[:2]) * self.most_keys * self.features
        effort = work + _FETCH_WORK * fetched
        tasks = task_count(e.context.knobs, product(extents), effort, per_thread=32)
        flush_denormals(e)
        with indices.share(product(extents), e.task, tasks) as number:
            head, batch, part = unravel(number, extents)
            unit = self._unit(batch, head, part)
            with f.loop(0, unit.rows) as row:
                with f.loop(0, self.scorer.padded, self.lanes) as feature:
                    f.store(self.sums.at(row * self.pitch + feature), f.value(0.0, self.vector))
                f.store(self._peak_at(row), f.value(-math.inf, self.vector))
                f.store(self.totals.at(row * self.lanes), f.value(0.0, self.vector))
            with f.loop(unit.start, unit.end, block) as start:
                count = f.min(unit.end - start, block)
                keys, values = (self._rows_of(x, unit, start) for x in (self.k, self.v))
                later = self._rows_of(self.k, unit, start + block)
                self.scorer.compute(keys, count, unit.rows, [values, later])
                with f.loop(0, unit.rows) as row:
                    self._soften(row, count, f.min(unit.seen + row / self.heads - start, count))
                self._weigh(values, count, unit.rows)
                step, steps = ((n - unit.start) / block for n in (start, unit.end + (block - 1)))
                for carry in Carries(self.most_keys, block).after(step, steps):
                    self._carry(carry, unit.rows)
            self._hand_over(unit, part)
        return e.finish("causal_attention", tasks, 2 * work)

    def _soften(self, row: Value, count: Value, visible: Value) -> None:
        """Turn one row's scores into weights, and rescale what came before them."""
        f, lanes, vector = self.f, self.lanes, self.vector
        old_peak = f.load(self._peak_at(row), vector)
        peaks = f.variable(old_peak)
        with f.loop(0, visible - (lanes - 1), lanes) as key:
            peaks.set(f.max(peaks.get(), f.load(self.scorer.at(row, key), vector)))
        with f.loop(f.max(visible, 0) & -lanes, count, lanes) as key:
            place, shown = self.scorer.at(row, key), (visible - key).to(I32)
            score = f.select(f.lane_numbers(lanes, I32) < shown, f.load(place, vector), -math.inf)
            f.store(place, score)
            peaks.set(f.max(peaks.get(), score))  # a NaN shows in the total instead
        peak = f.value(f.across(peaks.get(), f.max), vector)
        shift = softmax_shift(peak)
        fade = exp2_of_negative(old_peak - shift, self.e.target)
        total = f.variable(f.load(self.totals.at(row * lanes), vector) * fade)
        with f.loop(0, count, lanes) as key:
            place = self.scorer.at(row, key)
            weight = exp2_of_negative(f.load(place, vector) - shift, self.e.target)
            f.store(place, weight)
            total.set(total.get() + weight)
        f.store(self.totals.at(row * lanes), total.get())
        f.store(self._peak_at(row), peak)
        with f.loop(0, self.scorer.padded, lanes) as feature:
            place = self.sums.at(row * self.pitch + feature)
            f.store(place, f.load(place, vector) * fade)

    def _weigh(self, values: Rows, count: Value, rows: Value) -> None:
        e, f, lanes, block = self.e, self.f, self.lanes, self.plan.keys
        cached, shape = CachedRows(e, self.v), register_tiles(e.target)[0]
        with f.loop(0, count) as key:
            address = values(key)

            def widen(_: Dim, part: Value, __: int) -> None:
                place = self.values.at(key * self.pitch + part * lanes)
                f.store(place, cached.vector(address, part))

            self.indices.sweep(self.features, widen)
        whole = self.scorer.padded // lanes
        widths = (min(whole, shape.vectors), whole % shape.vectors)
        counts = range(self.heads, self.heads * self.plan.tokens + 1, self.heads)
        heights = {height for total in counts for height in even_sizes(total, shape.rows)}
        with f.loop(0, whole, shape.vectors) as first:

            def call(top: Value) -> TileCall:
                a, c = self.scorer.scores.at(top * block), self.sums.at(top * self.pitch)
                return TileCall(a, self.values.at(first * lanes), c.at(first * lanes), count, 1)

            across = f.min(whole - first, shape.vectors), widths
            run_tiles(e.context, (rows, heights), across, self.pitch, (block, 1), call)

    def _carry(self, carry: Carry, rows: Value) -> None:
        """The totals are rescaled from the peak that they were last carried at."""
        f, lanes, most_rows = self.f, self.lanes, self.heads * self.plan.tokens
        old_peaks = self.e.scratch(most_rows * lanes * 4)
        carried = self.e.scratch(most_rows * self.pitch * 8)
        with f.loop(0, rows) as row:
            peak, old_peak_at = f.load(self._peak_at(row), self.vector), old_peaks.at(row * lanes)
            shift = softmax_shift(peak)
            fade = exp2_of_negative(f.load(old_peak_at, self.vector) - shift, self.e.target)
            f.store(old_peak_at, peak)
            own = carried.at(row * self.pitch, F64)
            carry.move(self.totals.at(row * lanes), own.at(self.scorer.padded, F64), lanes, fade)
            with f.loop(0, self.scorer.padded, lanes) as n:
                carry.move(self.sums.at(row * self.pitch + n), own.at(n, F64), lanes, fade)

    def _hand_over(self, unit: _Unit, part: Dim) -> None:
        f, indices = self.f, self.indices
        with f.loop(0, unit.rows) as row:
            total = f.across(f.load(self.totals.at(row * self.lanes), self.vector), Value.__add__)
            token = indices.bind(unit.token + row / self.heads, self.tokens)
            head = unit.head * self.heads + indices.bind(row % self.heads, self.heads)
            place = self.e.address(self.partials, (token, head, part, 0))
            with f.loop(0, self.pitch, self.lanes) as n:
                f.store(place.at(n), f.load(self.sums.at(row * self.pitch + n), self.vector))
            f.store(place.at(self.scorer.padded + 1), total)


def _combine(group: Group, context: Context, partials: Node) -> Kernel:
    e = Emitter(group, context)
    f, indices, vector = e.f, e.indices, F32.of(e.indices.lanes)
    *rows, parts, pitch = partials.shape
    shares = e.scratch(parts * indices.lanes * 4)
    tasks = task_count(None, product(rows), 16 * partials.size)
    flush_denormals(e)
    with indices.share(product(rows), e.task, tasks) as number:
        row = unravel(number, rows)

        def summary(part: Dim, word: int) -> Value:
            place = e.address(partials, (*row, part, pitch - indices.lanes + word))
            return f.value(f.load(place, F32), vector)

        peak, total = f.variable(-math.inf, vector), f.variable(0.0, vector)
        with indices.loop(parts) as part:
            peak.set(f.max(peak.get(), summary(part, 0)))
        with indices.loop(parts) as part:
            share = exp2_of_negative(summary(part, 0) - peak.get(), e.target)
            f.store(shares.at(indices.value(part * indices.lanes)), share)
            total.set(fma(share, summary(part, 1), total.get()))
        inverse = 1.0 / total.get()

        def finish(feature: Dim, place: Value, _: int) -> None:
            result = f.variable(0.0, vector)
            with indices.loop(parts) as part:
                sums = f.load(
                    e.address(partials, (*row, part, 0)).at(place * indices.lanes), vector
                )
                share = f.load(shares.at(indices.value(part * indices.lanes)), vector)
                result.set(fma(sums, share, result.get()))
            e.epilogue((*row, feature), result.get() * inverse)

        indices.sweep(group.domain[2], finish)
    return e.finish("combine", tasks, 2 * partials.size)


def generate_causal_attention(group: Group, context: Context) -> list[Kernel]:
    main = _Generator(group, context)
    return [main.generate(), _combine(group, context, main.partials)]
