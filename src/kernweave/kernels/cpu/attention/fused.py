"""Attention with a running softmax, so that only one block of scores exists at a time.

Queries lie along the lanes. Keys and values are then read where they are, one broadcast element
at a time, and the softmax needs no operation across lanes. Only the queries and the results are
transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops.attention import apply_steps
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.register_tile import TileCall, even_sizes, even_start, run_tiles
from kernweave.kernels.cpu.schedule import attention_schedule, task_count
from kernweave.kernels.cpu.transposing import transposed
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, Operand, Value
from kernweave.loopir.math import exp2_of_negative, fma, softmax_shift

_CHAINS = 3
_LOG2_E = 1 / math.log(2)


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.node, self.e = group.anchor, Emitter(group, context)
        self.f, self.indices, self.lanes = self.e.f, self.e.indices, self.e.indices.lanes
        self.vector = F32.of(self.lanes)
        self.q, self.k, self.v, *self.extras = self.node.inputs
        self.queries, self.keys = self.q.shape[-2], self.k.shape[-2]
        self.depth, self.features = estimate(self.q.shape[-1]), estimate(self.v.shape[-1])
        # With nothing between the product and the softmax, the change of base joins the scale.
        self.base_two = not self.node.attrs["steps"]
        self.scale = self.node.attrs["scale"] * (_LOG2_E if self.base_two else 1)
        self.plan = attention_schedule(context.target, context.knobs)
        self.pitch = self.plan.tile.vectors * self.lanes
        self.query_vectors = ceil_div(self.queries, self.lanes)
        self.padded_features = -(-self.features // self.lanes) * self.lanes

        def rows(count: int) -> Value:
            return self.e.scratch(count * self.pitch * 4)

        # Each is [rows, queries].
        self.scaled = rows(self.depth + self.lanes)
        self.scores, self.sums = rows(self.plan.keys), rows(self.padded_features)
        self.peaks, self.totals = rows(1), rows(1)

    def _at(self, buffer: Value, row: Operand, column: Value) -> Value:
        return buffer.at(column * self.lanes + row * self.pitch)

    def generate(self) -> Kernel:
        e, f, indices = self.e, self.f, self.indices
        heads = self.q.shape[:-2]
        blocks = ceil_div(self.query_vectors, self.plan.tile.vectors)
        work = product(heads) * self.queries * self.keys * (self.depth + self.features)
        tasks = task_count(e.context.knobs, product(heads) * blocks, 2 * work, per_thread=32)
        flush_denormals(e)
        with indices.share(product(heads) * blocks, e.task, tasks) as unit:
            flat_head, block = unravel(unit, (product(heads), blocks))
            head = unravel(flat_head, heads)
            split = (indices.value(self.query_vectors), f.max(indices.value(blocks), 1))
            first = even_start(indices.value(block), *split)
            vectors = even_start(indices.value(block + 1), *split) - first
            with f.loop(0, vectors) as column:
                self._begin(head, first + column, column)
            key_blocks = indices.value(ceil_div(self.keys, self.plan.keys))
            with f.loop(0, key_blocks) as number:
                start = number * self.plan.keys
                count = f.min(indices.value(self.keys) - start, self.plan.keys)
                self._score(head, start, count, vectors)
                with f.loop(0, vectors) as column:
                    self._soften(head, start, count, first + column, column)
                self._weigh(head, start, count, vectors)
                for carry in Carries(self.keys, self.plan.keys).after(number, key_blocks):
                    self._carry(carry, vectors)
            with f.loop(0, vectors) as column:
                self._finish(head, first + column, column)
        return e.finish("attention", tasks, 2 * work)

    def _begin(self, head: Shape, number: Value, column: Value) -> None:
        """Transpose and scale one vector of queries, and clear its running state."""
        f, indices, lanes = self.f, self.indices, self.lanes
        last = indices.value(self.queries - 1)
        with f.loop(0, -(-self.depth // lanes)) as part, indices.vector(part, self.depth) as d:
            # Lanes past the last query repeat it, and are never stored.
            rows = [
                indices.bind(f.min(number * lanes + i, last), self.queries) for i in range(lanes)
            ]
            square = [f.value(self.e.read(self.q, (*head, row, d)), self.vector) for row in rows]
            for i, line in enumerate(transposed(f, square)):
                f.store(self._at(self.scaled, part * lanes + i, column), line * self.scale)
        f.store(self._at(self.peaks, 0, column), f.value(-math.inf, self.vector))
        f.store(self._at(self.totals, 0, column), f.value(0.0, self.vector))

    def _steps(self, operand: Node) -> tuple[int, int]:
        steps = element_steps(operand, self.e.context.strides_of(base_of(operand)))
        along_keys, along_features = steps[-2:]
        assert isinstance(along_keys, int) and isinstance(along_features, int)
        return along_keys, along_features

    def _tiles(
        self,
        rows: Value,
        heights: list[int],
        vectors: Value,
        steps: tuple[int, int],
        call: Callable[[Value], TileCall],
    ) -> None:
        widths = even_sizes(self.query_vectors, self.plan.tile.vectors)
        run_tiles(self.e.context, (rows, heights), (vectors, widths), self.pitch, steps, call)

    def _score(self, head: Shape, start: Value, count: Value, vectors: Value) -> None:
        steps, most = self._steps(self.k), self.plan.tile.rows
        keys = self.e.address(self.k, (*head, self.indices.bind(start, self.keys), 0))

        def call(top: Value) -> TileCall:
            c = self.scores.at(top * self.pitch)
            return TileCall(keys.at(top * steps[0]), self.scaled, c, self.depth, 0)

        heights = [most, *even_sizes(self.keys % self.plan.keys, most)]
        self._tiles(count, heights, vectors, steps, call)

    def _weigh(self, head: Shape, start: Value, count: Value, vectors: Value) -> None:
        along_keys, along_features = self._steps(self.v)
        values = self.e.address(self.v, (*head, self.indices.bind(start, self.keys), 0))

        def call(top: Value) -> TileCall:
            c = self.sums.at(top * self.pitch)
            return TileCall(values.at(top * along_features), self.scores, c, count, start)

        heights = even_sizes(self.features, self.plan.tile.rows)
        self._tiles(
            self.indices.value(self.features), heights, vectors, (along_features, along_keys), call
        )

    def _each_key(self, count: Value, body: Callable[[Value, int], None]) -> None:
        with self.f.loop(0, count - (_CHAINS - 1), _CHAINS) as key:
            for chain in range(_CHAINS):
                body(key + chain, chain)
        with self.f.loop(count / _CHAINS * _CHAINS, count) as key:
            body(key, 0)

    def _power(self, x: Value) -> Value:
        return exp2_of_negative(x if self.base_two else x * _LOG2_E, self.e.target)

    def _soften(
        self, head: Shape, start: Value, count: Value, number: Value, column: Value
    ) -> None:
        """Turn one vector of queries' scores into weights, and rescale what came before them."""
        e, f, indices, vector = self.e, self.f, self.indices, self.vector
        peak_at, total_at = self._at(self.peaks, 0, column), self._at(self.totals, 0, column)
        old_peak = f.load(peak_at, vector)
        peaks = [f.variable(old_peak) for _ in range(_CHAINS)]
        totals = [f.variable(0.0, vector) for _ in range(_CHAINS)]

        def mask(key: Value, chain: int) -> None:
            place, where = (
                self._at(self.scores, key, column),
                (*head, indices.bind(start + key, self.keys)),
            )
            score = f.load(place, vector)
            if self.node.attrs["steps"]:
                extras = [e.read(extra, (*where, query)) for extra in self.extras]
                score = apply_steps(
                    self.node.attrs["steps"],
                    score,
                    extras,
                    lambda op, *x: elementwise.apply(op, e.target, *x),
                )
                f.store(place, score)
            peaks[chain].set(f.max(peaks[chain].get(), score))  # a NaN shows in the total instead

        with indices.vector(number, self.queries) as query:
            self._each_key(count, mask)
        peak = reduce(f.max, [chain.get() for chain in peaks])
        shift = softmax_shift(peak)

        def weigh(key: Value, chain: int) -> None:
            place = self._at(self.scores, key, column)
            weight = self._power(f.load(place, vector) - shift)
            f.store(place, weight)
            totals[chain].set(totals[chain].get() + weight)

        self._each_key(count, weigh)
        fade = self._power(old_peak - shift)
        added = reduce(Value.__add__, [chain.get() for chain in totals])
        f.store(total_at, fma(f.load(total_at, vector), fade, added))
        f.store(peak_at, peak)
        with f.when((start > 0) & f.any(peak.ne(old_peak))), f.loop(0, self.features) as feature:
            place = self._at(self.sums, feature, column)
            f.store(place, f.load(place, vector) * fade)

    def _carry(self, carry: Carry, vectors: Value) -> None:
        """The totals are rescaled from the peaks that they were last carried at."""
        f, lanes, vector = self.f, self.lanes, self.vector
        old_peaks = self.e.scratch(self.pitch * 4)
        carried = self.e.scratch((self.features + 1) * self.pitch * 8)
        with f.loop(0, vectors) as column:
            peak = f.load(self._at(self.peaks, 0, column), vector)
            old_peak_at, own = self._at(old_peaks, 0, column), carried.at(column * lanes, F64)
            shift = softmax_shift(peak)
            fade = self._power(f.load(old_peak_at, vector) - shift)
            f.store(old_peak_at, peak)
            carry.move(self._at(self.totals, 0, column), own, lanes, fade)
            with f.loop(0, self.features) as feature:
                total_at = own.at((feature + 1) * self.pitch, F64)
                carry.move(self._at(self.sums, feature, column), total_at, lanes, fade)

    def _finish(self, head: Shape, number: Value, column: Value) -> None:
        f, indices, lanes, vector = self.f, self.indices, self.lanes, self.vector
        total = f.load(self._at(self.totals, 0, column), vector)
        real = total > 0.0 if self.node.attrs["zero_nan"] else indices.value(self.keys) > 0
        inverse, results = 1.0 / total, self.e.scratch(lanes * self.padded_features * 4)
        with f.loop(0, self.padded_features, lanes) as part:
            lines = [f.load(self._at(self.sums, part + i, column), vector) for i in range(lanes)]
            square = transposed(f, [f.select(real, line * inverse, 0.0) for line in lines])
            for i, line in enumerate(square):
                f.store(results.at(part + i * self.padded_features), line)
        with f.loop(0, f.min(indices.value(self.queries) - number * lanes, lanes)) as lane:
            query = indices.bind(number * lanes + lane, self.queries)

            def body(feature: Dim, part: Value, _: int) -> None:
                value = f.load(results.at(lane * self.padded_features + part * lanes), vector)
                self.e.epilogue((*head, query, feature), value)

            indices.sweep(self.features, body)


def generate_attention(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
