"""Attention without a KV cache, with a running (online) softmax as in FlashAttention.

Only one block of scores exists at a time. A unit of work is a few vectors of one head's queries:

    transpose and scale the queries
    peak, total, sums = -inf, 0, 0                  # for each query
    for each block of keys:
        scores = keys @ queries                     # register tiles; then any mask or bias
        new_peak = max(peak, scores)
        weights = exp(scores - new_peak)
        fade = exp(peak - new_peak)                 # rescales all that came before
        total = total * fade + sum(weights)
        sums = sums * fade + values.T @ weights     # register tiles
        peak = new_peak
    transpose sums / total, and run the epilogue

Queries lie along the lanes. Keys and values can then be read where they are, one broadcast element
at a time, and the softmax needs no operation across lanes. Only the queries and the results are
transposed. One or two queries, which would leave most lanes idle, are left to `few_queries`.

With bfloat16 operands, the micro-kernel sums over pairs of numbers. Queries and keys have their
pairs side by side already. Values and weights are summed over the keys, so the rows of each two
keys are interleaved in scratch, and the weights are rounded to bfloat16 on the way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops.attention import apply_steps
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.attention.few_queries import FewQueries
from kernweave.kernels.cpu.attention.schedule import AttentionSchedule
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import even_sizes, even_start
from kernweave.kernels.cpu.register_tile import TileCall, run_tiles
from kernweave.kernels.cpu.row_products import either_way, is_few
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, U16, U32, Operand, Value
from kernweave.loopir.math import exp2_of_negative, fma, softmax_shift
from kernweave.loopir.shuffles import transposed

_CHAINS = 3  # running maxima or totals, to hide the latency of their instruction
_LOG2_E = 1 / math.log(2)


@dataclass(frozen=True, eq=False)
class KeyBlock:
    """Some neighbouring keys of one head."""

    head: Shape
    start: Value
    count: Value


class _Factors(NamedTuple):
    """Where the scale, and the change to base 2 that makes `exp` cheaper, are applied."""

    queries: float = 1.0
    scores: float = 1.0  # before the ops that precede the softmax
    exponents: float = 1.0  # after the peak is subtracted


def _factors(node: Node) -> _Factors:
    """Folds the two factors into one if no op lies between the product and the softmax."""
    scale, has_steps = node.attrs["scale"], bool(node.attrs["steps"])
    if node.inputs[0].dtype == FLOAT32:
        return _Factors(scale, 1.0, _LOG2_E) if has_steps else _Factors(scale * _LOG2_E)
    # Scaling narrow queries would round them again. Only a positive scale keeps the peak's place.
    if has_steps or scale <= 0:
        return _Factors(scores=scale, exponents=_LOG2_E)
    return _Factors(exponents=scale * _LOG2_E)


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _paired(first: Value, second: Value) -> Value:
    """Returns words that hold the upper halves of two vectors' float32 numbers, as bfloat16."""
    lanes = first.type.lanes
    picks = [2 * (lane + vector * lanes) + 1 for lane in range(lanes) for vector in (0, 1)]
    return first.function.shuffle(first.regrouped(U16), second.regrouped(U16), picks).regrouped(U32)


class AttentionGenerator:
    def __init__(self, group: Group, context: Context, plan: AttentionSchedule) -> None:
        assert group.anchor is not None
        self.node, self.e = group.anchor, Emitter(group, context)
        self.f, self.indices, self.lanes = self.e.f, self.e.indices, self.e.indices.lanes
        self.vector = F32.of(self.lanes)
        self.q, self.k, self.v, *self.extras = self.node.inputs
        self.queries, self.keys = self.q.shape[-2], self.k.shape[-2]
        self.depth, self.features = estimate(self.q.shape[-1]), estimate(self.v.shape[-1])
        self.kernel = context.target.micro_kernel(self.q.dtype)
        self.dot, self.factors = self.kernel.dot, _factors(self.node)
        self.plan, self.pitch = plan, plan.tile.vectors * self.lanes + plan.padding
        self.query_vectors = ceil_div(self.queries, self.lanes)
        self.padded_features = -(-self.features // self.lanes) * self.lanes

        def rows(count: int) -> Value:
            return self.e.scratch(count * self.pitch * 4)

        # Each of these buffers is [rows, queries]. A column is one vector of queries.
        self.scaled_queries = rows(self.depth // self.dot + self.lanes)
        self.scores = rows(self.plan.keys + self.dot - 1)
        self.sums = rows(-(-self.padded_features // plan.row_grain) * plan.row_grain)
        self.peaks, self.totals = rows(1), rows(1)

    def _at(self, buffer: Value, row: Operand, column: Value) -> Value:
        return buffer.at(column * self.lanes + row * self.pitch)

    def generate(self) -> Kernel:
        e, heads = self.e, self.q.shape[:-2]
        blocks = ceil_div(self.query_vectors, self.plan.tile.vectors)
        work = product(heads) * self.queries * self.keys * (self.depth + self.features)
        tasks = task_count(e.context.knobs, product(heads) * blocks, 2 * work, per_thread=32)
        flush_denormals(e)
        self._run_units(blocks, tasks)
        return e.finish("attention", tasks, 2 * work)

    def _run_units(self, blocks: Dim, tasks: Dim) -> None:
        """Computes the running task's share of the heads, each of which has so many `blocks`."""
        f, indices, heads = self.f, self.indices, self.q.shape[:-2]
        with indices.share(product(heads) * blocks, self.e.task, tasks) as unit:
            flat_head, block = unravel(unit, (product(heads), blocks))
            for are_few in either_way(self._has_few_queries()):
                if are_few:
                    self._attend_one_by_one(unravel(flat_head, heads))
                    continue
                split = (indices.value(self.query_vectors), f.max(indices.value(blocks), 1))
                first = even_start(indices.value(block), *split)
                vectors = even_start(indices.value(block + 1), *split) - first
                self._attend(unravel(flat_head, heads), first, vectors)

    def _has_few_queries(self) -> Value | bool:
        is_dense = self.dot == 1 and all(self._strides(x)[1] == 1 for x in (self.k, self.v))
        return is_dense and is_few(self.indices, self.queries, max(self.lanes // 8, 1))

    def _attend_one_by_one(self, head: Shape) -> None:
        pitches = self._strides(self.k)[0], self._strides(self.v)[0]
        few = FewQueries(self.e, pitches, self.factors.queries, self._exp)
        with self.indices.loop(self.queries) as query:
            few.attend(head, query)

    def _attend(self, head: Shape, first: Value, vectors: Value) -> None:
        """Computes the results of so many vectors of queries, from vector `first` on."""
        f, indices = self.f, self.indices
        with f.loop(0, vectors) as column:
            self._load_queries(head, first + column, column)
            f.store(self._at(self.peaks, 0, column), f.value(-math.inf, self.vector))
            f.store(self._at(self.totals, 0, column), f.value(0.0, self.vector))
        key_blocks = indices.value(ceil_div(self.keys, self.plan.keys))
        with f.loop(0, key_blocks) as number:
            start = number * self.plan.keys
            block = KeyBlock(head, start, f.min(indices.value(self.keys) - start, self.plan.keys))
            self._score_keys(block, vectors)
            with f.loop(0, vectors) as column:
                self._update_softmax(block, first + column, column)
            self._add_values(block, vectors)
            for carry in Carries(self.keys, self.plan.keys).after(number, key_blocks):
                self._carry(carry, vectors)
        with f.loop(0, vectors) as column:
            self._run_epilogue(head, first + column, column)

    def _load_queries(self, head: Shape, number: Value, column: Value) -> None:
        """Transposes and scales vector `number` of the queries into a column of scratch."""
        f, indices, lanes = self.f, self.indices, self.lanes
        last, steps = indices.value(self.queries - 1), self.depth // self.dot
        with f.loop(0, -(-steps // lanes)) as part, indices.vector(part, steps) as step:
            # Lanes past the last query repeat it, and are never stored.
            rows = [
                indices.bind(f.min(number * lanes + i, last), self.queries) for i in range(lanes)
            ]
            square = [self._query_words((*head, row), part, step) for row in rows]
            for i, line in enumerate(transposed(f, square)):
                place = self._at(self.scaled_queries, part * lanes + i, column)
                f.store(place, _times(line, self.factors.queries))

    def _query_words(self, query: Shape, part: Value, step: Dim) -> Value:
        """Reads vector `part` of a query's words, whose index is `step`."""
        if self.dot == 1:
            return self.f.value(self.e.read(self.q, (*query, step)), self.vector)
        start = self.e.address(self.q, (*query, 0)).at(part * self.lanes)
        return self.f.load(start, U32.of(self.lanes), self.indices.mask)

    def _strides(self, operand: Node) -> tuple[int, int]:
        """Returns the strides of the keys or the values, along the keys and the features."""
        strides = element_steps(operand, self.e.context.strides_of(base_of(operand)))
        along_keys, along_features = strides[-2:]
        assert isinstance(along_keys, int) and isinstance(along_features, int)
        return along_keys, along_features

    def _first_row(self, operand: Node, block: KeyBlock) -> Value:
        return self.e.address(operand, (*block.head, self.indices.bind(block.start, self.keys), 0))

    def _multiply(
        self,
        rows: tuple[Value, list[int]],
        vectors: Value,
        strides: tuple[int, int],
        call_at: Callable[[Value], TileCall],
    ) -> None:
        widths = even_sizes(self.query_vectors, self.plan.tile.vectors)
        context = self.e.context
        run_tiles(context, rows, (vectors, widths), self.pitch, strides, call_at, self.kernel)

    def _score_keys(self, block: KeyBlock, vectors: Value) -> None:
        """Computes scores = keys @ queries."""
        (along_keys, along_features), keys = self._strides(self.k), self._first_row(self.k, block)
        strides, steps = (along_keys // self.dot, along_features), self.depth // self.dot

        def call_at(top: Value) -> TileCall:
            scores = self.scores.at(top * self.pitch)
            return TileCall(keys.at(top * strides[0]), self.scaled_queries, scores, steps, 0)

        most = self.plan.tile.rows
        heights = [most, *even_sizes(self.keys % self.plan.keys, most)]
        self._multiply((block.count, heights), vectors, strides, call_at)

    def _steps(self, block: KeyBlock) -> Value:
        """Returns the steps that the micro-kernel takes to sum over a block's keys."""
        return block.count if self.dot == 1 else (block.count + 1) >> 1

    def _pair_values(self, block: KeyBlock) -> Value:
        """Interleaves the values of each two keys in scratch. A last, lone key gets zeros."""
        e, f, indices = self.e, self.f, self.indices
        pairs = e.scratch(-(-self.plan.keys // 2) * self.padded_features * 4)

        def interleave(step: Value, count: int, feature: Dim, part: Value, _: int) -> None:
            keys = (indices.bind(block.start + step * 2 + n, self.keys) for n in range(count))
            rows = [f.value(e.read(self.v, (*block.head, k, feature)), self.vector) for k in keys]
            first, second, *__ = *rows, f.value(0.0, self.vector)
            words = first.bits_as(U32) >> 16 | second.bits_as(U32)
            f.store(pairs.at(step * self.padded_features + part * self.lanes), words)

        with f.loop(0, block.count >> 1) as step:
            indices.sweep(self.features, partial(interleave, step, 2))
        with f.when((block.count & 1).ne(0)):
            indices.sweep(self.features, partial(interleave, block.count >> 1, 1))
        return pairs

    def _add_values(self, block: KeyBlock, vectors: Value) -> None:
        """Computes sums += values.T @ weights. The first block starts the sums from zero."""
        if self.dot == 1:
            values, strides = self._first_row(self.v, block), self._strides(self.v)
        else:
            values, strides = self._pair_values(block), (self.padded_features, 1)
        along_keys, along_features = strides

        def call_at(top: Value) -> TileCall:
            sums = self.sums.at(top * self.pitch)
            features = values.at(top * along_features)
            return TileCall(features, self.scores, sums, self._steps(block), accumulate=block.start)

        rows = self.indices.value(self.features), even_sizes(self.features, self.plan.tile.rows)
        self._multiply(rows, vectors, (along_features, along_keys), call_at)

    def _each_key(self, count: Value) -> Iterator[tuple[Value, int]]:
        """Loops over a block's keys, unrolled, and yields each key with the chain it feeds."""
        with self.f.loop(0, count - (_CHAINS - 1), _CHAINS) as key:
            for chain in range(_CHAINS):
                yield key + chain, chain
        with self.f.loop(count / _CHAINS * _CHAINS, count) as key:
            yield key, 0

    def _exp(self, x: Value) -> Value:
        return exp2_of_negative(_times(x, self.factors.exponents), self.e.target)

    def _final_score(self, block: KeyBlock, key: Value, query: Dim, column: Value) -> Value:
        """Returns a score after the ops that precede the softmax, such as a mask, and saves it."""
        e, steps = self.e, self.node.attrs["steps"]
        place = self._at(self.scores, key, column)
        index = (*block.head, self.indices.bind(block.start + key, self.keys), query)
        score = _times(self.f.load(place, self.vector), self.factors.scores)
        if steps or self.factors.scores != 1:
            extras = [e.read(extra, index) for extra in self.extras]
            score = apply_steps(
                steps, score, extras, lambda op, *x: elementwise.apply(op, e.target, *x)
            )
            self.f.store(place, score)
        return score

    def _store_weights(self, step: Value, column: Value, shift: Value) -> Value:
        """Replaces the scores of one step's keys by a row of their weights. Returns their sum."""
        f, place = self.f, self._at(self.scores, step, column)
        if self.dot == 1:
            f.store(place, weight := self._exp(f.load(place, self.vector) - shift))
            return weight
        scores = (f.load(self._at(self.scores, step * 2 + n, column), self.vector) for n in (0, 1))
        first, second = (self._exp(score - shift) for score in scores)
        # Adding half a step rounds to nearest. It may spoil a NaN, but that shows in the total.
        f.store(place, _paired(first.bits_as(U32) + 0x8000, second.bits_as(U32) + 0x8000))
        return first + second

    def _update_softmax(self, block: KeyBlock, number: Value, column: Value) -> None:
        """Turns one vector of queries' scores into weights, and rescales what came before them."""
        f, vector = self.f, self.vector
        peak_at, total_at = self._at(self.peaks, 0, column), self._at(self.totals, 0, column)
        old_peak = f.load(peak_at, vector)
        peaks = [f.variable(old_peak) for _ in range(_CHAINS)]
        totals = [f.variable(0.0, vector) for _ in range(_CHAINS)]

        with self.indices.vector(number, self.queries) as query:
            for key, chain in self._each_key(block.count):
                score = self._final_score(block, key, query, column)
                # The maximum ignores a NaN, which shows in the total instead.
                peaks[chain].set(f.max(peaks[chain].get(), score))
        peak = reduce(f.max, [chain.get() for chain in peaks])
        shift = softmax_shift(peak)

        if self.dot > 1:  # a last, lone key is paired with one of no weight
            f.store(self._at(self.scores, block.count, column), f.value(-math.inf, vector))
        for step, chain in self._each_key(self._steps(block)):
            added = self._store_weights(step, column, shift)
            totals[chain].set(totals[chain].get() + added)

        fade = self._exp(old_peak - shift)
        added = reduce(Value.__add__, [chain.get() for chain in totals])
        f.store(total_at, fma(f.load(total_at, vector), fade, added))
        f.store(peak_at, peak)
        with f.when((block.start > 0) & f.any(peak.ne(old_peak))):
            with f.loop(0, self.features) as feature:
                place = self._at(self.sums, feature, column)
                f.store(place, f.load(place, vector) * fade)

    def _carry(self, carry: Carry, vectors: Value) -> None:
        """Moves the totals and the sums into float64, where the keys are very many.

        What was carried before is first rescaled from the peaks at which it was carried.
        """
        f, lanes, vector = self.f, self.lanes, self.vector
        old_peaks = self.e.scratch(self.pitch * 4)
        carried = self.e.scratch((self.features + 1) * self.pitch * 8)
        with f.loop(0, vectors) as column:
            peak = f.load(self._at(self.peaks, 0, column), vector)
            old_peak_at = self._at(old_peaks, 0, column)
            total_at = carried.at(column * lanes, F64)  # the sums follow in the rows below
            shift = softmax_shift(peak)
            fade = self._exp(f.load(old_peak_at, vector) - shift)
            f.store(old_peak_at, peak)
            carry.move(self._at(self.totals, 0, column), total_at, lanes, fade)
            with f.loop(0, self.features) as feature:
                sum_at = total_at.at((feature + 1) * self.pitch, F64)
                carry.move(self._at(self.sums, feature, column), sum_at, lanes, fade)

    def _run_epilogue(self, head: Shape, number: Value, column: Value) -> None:
        """Divides one column of sums by its totals, transposes it back and finishes each query."""
        f, indices, lanes, vector = self.f, self.indices, self.lanes, self.vector
        total = f.load(self._at(self.totals, 0, column), vector)
        is_valid = total > 0.0 if self.node.attrs["zero_nan"] else indices.value(self.keys) > 0
        inverse, results = 1.0 / total, self.e.scratch(lanes * self.padded_features * 4)
        with f.loop(0, self.padded_features, lanes) as part:
            lines = [f.load(self._at(self.sums, part + i, column), vector) for i in range(lanes)]
            square = transposed(f, [f.select(is_valid, line * inverse, 0.0) for line in lines])
            for i, line in enumerate(square):
                f.store(results.at(part + i * self.padded_features), line)
        with f.loop(0, f.min(indices.value(self.queries) - number * lanes, lanes)) as lane:
            query = indices.bind(number * lanes + lane, self.queries)

            def finish(feature: Dim, part: Value, _: int) -> None:
                value = f.load(results.at(lane * self.padded_features + part * lanes), vector)
                self.e.epilogue((*head, query, feature), value)

            indices.sweep(self.features, finish)
