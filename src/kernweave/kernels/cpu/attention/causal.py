"""Causal attention over a KV cache, either dense or over chosen blocks, with a running softmax.

Decoding has too few queries to fill the lanes, as the `fused` kernel does with them. So here the
keys lie along the lanes, and a *row* is one query head of one token. A unit of work takes the heads
that share one KV head, a few tokens, and one part of the keys:

    load and scale the rows' queries
    peak, total, sums = -inf, 0, 0                  # for each row
    for each block of keys in the part:
        scores = queries @ keys.T                   # see `key_scores`
        for each row:
            hide the keys that come after its token
            turn the scores into weights, and rescale total and sums to the new peak
        sums += weights @ values                    # widened to float32, then register tiles
    write each row's sums, peak and total to the partials

While there are few tokens, the keys are split into several parts so that threads have work, as in
flash decoding. A second kernel rescales the parts to a common peak, adds them and divides.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, Node
from kernweave.kernels.cpu.attention.key_scores import CachedRows, KeyScores, RowAddress
from kernweave.kernels.cpu.attention.schedule import cached_schedule, key_parts
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import even_sizes
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.schedule import task_count, tile_shapes
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, I32, I64, Value
from kernweave.loopir.math import exp2_of_negative, fma, softmax_shift

_FETCH_WORK = 32  # multiply-adds that take as long as fetching one cached number
_PEAK, _TOTAL = 0, 1  # their places in the vector that ends a row of the partials


@dataclass(frozen=True, eq=False)
class _Unit:
    """A unit of work: some rows, and the range of keys that they attend to here.

    Keys are numbered among those that the rows see, which skips the blocks that were not chosen.
    """

    token: Value  # the first
    rows: Value
    head: Dim  # of the cache
    seen: Value  # keys that the first token sees; each later token sees one more
    start: Value
    end: Value


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.vector = F32.of(self.lanes)
        self.q, self.k, self.v, *chosen = group.anchor.inputs
        # Sparse attention names the blocks that each token sees. A block holds `ratio` positions.
        self.chosen, self.ratio = chosen[0] if chosen else None, group.anchor.attrs.get("ratio", 1)
        self.tokens, self.positions = self.q.shape[0], self.k.shape[1]
        self.heads = estimate(self.q.shape[1] // self.k.shape[0])  # that share a KV head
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
        if self.chosen:
            self.most_keys = minimum(self.positions, (self.chosen.shape[1] + 1) * self.ratio)
        self.batches = ceil_div(self.tokens, plan.tokens)
        self.parts = key_parts(self.most_keys, self.batches * self.k.shape[0])
        shape = (*self.q.shape[:2], self.parts, self.pitch)
        self.partials = Node("partials", (), {}, FLOAT32, shape, (), False)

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
            unit = self._start_unit(batch, head, part)
            self._clear_rows(unit.rows)
            with f.loop(unit.start, unit.end, block) as start:
                self._attend_to_block(unit, start)
                step, steps = ((n - unit.start) / block for n in (start, unit.end + (block - 1)))
                for carry in Carries(self.most_keys, block).after(step, steps):
                    self._carry(carry, unit.rows)
            self._write_partials(unit, part)
        return e.finish("causal_attention", tasks, 2 * work)

    def _chosen_and_skipped(self, token: Value) -> tuple[Value, Value]:
        """Returns how many keys lie in a token's chosen blocks, and how many in its others."""
        assert self.chosen is not None
        whole = (self.indices.value(self.positions - self.tokens) + token + 1) / self.ratio
        chosen = self.f.min(whole, self.indices.value(self.chosen.shape[1]))
        return chosen * self.ratio, (whole - chosen) * self.ratio

    def _row_addresses(self, cached: Node, unit: _Unit, start: Value) -> RowAddress:
        """Returns a function that finds the cached rows of the block that begins at key `start`.

        Numbers past the unit's last key stand for that key, so reading ahead is safe.
        """
        e, f, indices, table = self.e, self.f, self.indices, self.chosen

        def address(number: Value) -> Value:
            position = number = f.min(start + number, unit.end - 1)
            if table is not None:
                (chosen, skipped), found = self._chosen_and_skipped(unit.token), f.variable(0)
                with f.when(number < chosen):
                    slot = indices.bind(number / self.ratio, table.shape[1])
                    block = e.read(table, (indices.bind(unit.token, self.tokens), slot)).to(I64)
                    found.set(block * self.ratio + number % self.ratio)
                position = f.select(number < chosen, found.get(), number + skipped)
            return e.address(cached, (unit.head, indices.bind(position, self.positions), 0))

        return address

    def _start_unit(self, batch: Dim, head: Dim, part: Dim) -> _Unit:
        """Loads a unit's queries, and works out which keys it takes."""
        f, indices = self.f, self.indices
        token = indices.value(batch * self.plan.tokens)
        count = f.min(indices.value(self.tokens) - token, self.plan.tokens)
        seen = indices.value(self.positions - self.tokens) + token + 1
        if self.chosen:
            seen = seen - self._chosen_and_skipped(token)[1]
        scale = 1 / math.log(2) / math.sqrt(self.features)  # the softmax then takes powers of 2
        self.scorer.take_queries(token, count, head * self.heads, scale)
        keys = seen + count - 1
        start, end = (keys * indices.value(part + n) / indices.value(self.parts) for n in (0, 1))
        return _Unit(token, count * self.heads, head, seen, start, end)

    def _peak_at(self, row: Value) -> Value:
        return self.sums.at(row * self.pitch + self.scorer.padded)

    def _clear_rows(self, rows: Value) -> None:
        f = self.f
        with f.loop(0, rows) as row:
            with f.loop(0, self.scorer.padded, self.lanes) as feature:
                f.store(self.sums.at(row * self.pitch + feature), f.value(0.0, self.vector))
            f.store(self._peak_at(row), f.value(-math.inf, self.vector))
            f.store(self.totals.at(row * self.lanes), f.value(0.0, self.vector))

    def _attend_to_block(self, unit: _Unit, start: Value) -> None:
        f, block = self.f, self.plan.keys
        count = f.min(unit.end - start, block)
        keys, values = (self._row_addresses(x, unit, start) for x in (self.k, self.v))
        next_keys = self._row_addresses(self.k, unit, start + block)
        self.scorer.compute(keys, count, unit.rows, prefetched=[values, next_keys])
        with f.loop(0, unit.rows) as row:
            self._update_softmax(row, count, f.min(unit.seen + row / self.heads - start, count))
        self._widen_values(values, count)
        self._add_values(count, unit.rows)

    def _mask_and_find_peak(
        self, row: Value, count: Value, visible: Value, old_peak: Value
    ) -> Value:
        """Sets all but a row's first `visible` scores to -inf, and returns the row's new peak."""
        f, lanes, vector = self.f, self.lanes, self.vector
        peaks = f.variable(old_peak)
        with f.loop(0, visible - (lanes - 1), lanes) as key:
            peaks.set(f.max(peaks.get(), f.load(self.scorer.at(row, key), vector)))
        with f.loop(f.max(visible, 0) & -lanes, count, lanes) as key:
            place, shown = self.scorer.at(row, key), (visible - key).to(I32)
            score = f.select(f.lane_numbers(lanes, I32) < shown, f.load(place, vector), -math.inf)
            f.store(place, score)
            peaks.set(f.max(peaks.get(), score))  # this ignores a NaN, which shows in the total
        return f.value(f.across(peaks.get(), f.max), vector)

    def _update_softmax(self, row: Value, count: Value, visible: Value) -> None:
        """Turns one row's scores into weights, and rescales what came before them."""
        f, lanes, vector = self.f, self.lanes, self.vector
        old_peak = f.load(self._peak_at(row), vector)
        peak = self._mask_and_find_peak(row, count, visible, old_peak)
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

    def _widen_values(self, values: RowAddress, count: Value) -> None:
        """Copies a block's values from the cache into scratch, as float32."""
        cached = CachedRows(self.e, self.v)
        with self.f.loop(0, count) as key:
            address = values(key)

            def widen(_: Dim, number: Value, __: int) -> None:
                place = self.values.at(key * self.pitch + number * self.lanes)
                self.f.store(place, cached.vector(address, number))

            self.indices.sweep(self.features, widen)

    def _add_values(self, count: Value, rows: Value) -> None:
        """Computes sums += weights @ values."""
        e, f, lanes, block = self.e, self.f, self.lanes, self.plan.keys
        shape, vectors = tile_shapes(e.target)[0], self.scorer.padded // lanes
        widths = (min(vectors, shape.vectors), vectors % shape.vectors)
        row_counts = range(self.heads, self.heads * self.plan.tokens + 1, self.heads)
        heights = {height for total in row_counts for height in even_sizes(total, shape.rows)}
        with f.loop(0, vectors, shape.vectors) as first:

            def call_at(top: Value) -> TileCall:
                weights, sums = self.scorer.scores.at(top * block), self.sums.at(top * self.pitch)
                values = self.values.at(first * lanes)
                return TileCall(weights, values, sums.at(first * lanes), count, accumulate=1)

            width = f.min(vectors - first, shape.vectors)
            run_tiles(e.context, (rows, heights), (width, widths), self.pitch, (block, 1), call_at)

    def _carry(self, carry: Carry, rows: Value) -> None:
        """Moves the totals and the sums into float64, where the keys are very many.

        What was carried before is first rescaled from the peak at which it was carried.
        """
        f, lanes, most_rows = self.f, self.lanes, self.heads * self.plan.tokens
        old_peaks = self.e.scratch(most_rows * lanes * 4)
        carried = self.e.scratch(most_rows * self.pitch * 8)
        with f.loop(0, rows) as row:
            peak, old_peak_at = f.load(self._peak_at(row), self.vector), old_peaks.at(row * lanes)
            shift = softmax_shift(peak)
            fade = exp2_of_negative(f.load(old_peak_at, self.vector) - shift, self.e.target)
            f.store(old_peak_at, peak)
            sums = carried.at(row * self.pitch, F64)
            carry.move(self.totals.at(row * lanes), sums.at(self.scorer.padded, F64), lanes, fade)
            with f.loop(0, self.scorer.padded, lanes) as n:
                carry.move(self.sums.at(row * self.pitch + n), sums.at(n, F64), lanes, fade)

    def _write_partials(self, unit: _Unit, part: Dim) -> None:
        f, indices = self.f, self.indices
        with f.loop(0, unit.rows) as row:
            total = f.across(f.load(self.totals.at(row * self.lanes), self.vector), Value.__add__)
            token = indices.bind(unit.token + row / self.heads, self.tokens)
            head = unit.head * self.heads + indices.bind(row % self.heads, self.heads)
            place = self.e.address(self.partials, (token, head, part, 0))
            with f.loop(0, self.pitch, self.lanes) as n:
                f.store(place.at(n), f.load(self.sums.at(row * self.pitch + n), self.vector))
            f.store(place.at(self.scorer.padded + _TOTAL), total)


def _rescale_parts(e: Emitter, partials: Node, row: Shape, fades: Value) -> Value:
    """Stores the factor that brings each of a row's parts to their common peak.

    Returns the row's total at that peak.
    """
    f, indices, vector = e.f, e.indices, F32.of(e.indices.lanes)
    *_, parts, pitch = partials.shape

    def read(part: Dim, word: int) -> Value:
        place = e.address(partials, (*row, part, pitch - indices.lanes + word))
        return f.value(f.load(place, F32), vector)

    peak, total = f.variable(-math.inf, vector), f.variable(0.0, vector)
    with indices.loop(parts) as part:
        peak.set(f.max(peak.get(), read(part, _PEAK)))
    with indices.loop(parts) as part:
        fade = exp2_of_negative(read(part, _PEAK) - peak.get(), e.target)
        f.store(fades.at(indices.value(part * indices.lanes)), fade)
        total.set(fma(fade, read(part, _TOTAL), total.get()))
    return total.get()


def _combine(group: Group, context: Context, partials: Node) -> Kernel:
    """Returns the kernel that merges each row's parts and runs the epilogue."""
    e = Emitter(group, context)
    f, indices, vector = e.f, e.indices, F32.of(e.indices.lanes)
    *rows, parts, _ = partials.shape
    fades = e.scratch(parts * indices.lanes * 4)
    tasks = task_count(None, product(rows), 16 * partials.size)
    flush_denormals(e)
    with indices.share(product(rows), e.task, tasks) as number:
        row = unravel(number, rows)
        inverse = 1.0 / _rescale_parts(e, partials, row, fades)

        def finish(feature: Dim, place: Value, _: int) -> None:
            result = f.variable(0.0, vector)
            with indices.loop(parts) as part:
                start = e.address(partials, (*row, part, 0))
                sums = f.load(start.at(place * indices.lanes), vector)
                fade = f.load(fades.at(indices.value(part * indices.lanes)), vector)
                result.set(fma(sums, fade, result.get()))
            e.epilogue((*row, feature), result.get() * inverse)

        indices.sweep(group.domain[2], finish)
    return e.finish("combine", tasks, 2 * partials.size)


def generate_causal_attention(group: Group, context: Context) -> list[Kernel]:
    main = _Generator(group, context)
    return [main.generate(), _combine(group, context, main.partials)]
