"""Attention with a running softmax. A warp takes 16 queries, and no score reaches memory."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, FLOAT64, Node
from kernweave.ir.indexing import generic_index
from kernweave.ir.ops.attention import apply_steps
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.launch import (
    choose_access_bytes,
    choose_block,
    dividing_lanes,
    power_above,
)
from kernweave.kernels.gpu.staging import (
    Element,
    Matrix,
    SharedTile,
    StagedMatrix,
    pipeline,
    tile_bytes,
)
from kernweave.kernels.gpu.sums import SIDE, Sums, private_array
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, Value
from kernweave.loopir.grid import MOST_SHARED_BYTES, WARP
from kernweave.loopir.math import softmax_shift

_STAGES = 2
_QUAD = (1, 2)  # the distances between the four lanes that share a row


def _matrix(x: Node, head: Shape, is_swapped: bool = False) -> Matrix:
    rows, columns = x.shape[-2:]
    if is_swapped:
        return Matrix(columns, rows, lambda outer, depth: Element(x, (*head, depth, outer)))
    return Matrix(rows, columns, lambda outer, depth: Element(x, (*head, outer, depth)))


class _Generator:
    def __init__(self, group: Group, context: Context, node: Node) -> None:
        self.node, knobs, (q, k, v, *self.extras) = node, context.knobs, node.inputs
        self.heads, self.queries, self.keys = node.shape[:-2], q.shape[-2], k.shape[-2]
        depth, self.width = (-(-estimate(x.shape[-1]) // SIDE) * SIDE for x in (q, v))
        size, queries = q.dtype.itemsize, max(estimate(self.queries), 1)
        all_warps = estimate(product(self.heads)) * -(-queries // SIDE)
        warps = min(
            4 if all_warps >= 2 * context.target.multiprocessors else 2, -(-queries // SIDE)
        )
        totals = [WARP, 2 * WARP, 4 * WARP]
        block = choose_block(knobs, (WARP * power_above(warps), 1), (totals, ()), totals)
        self.rows = math.prod(block) // WARP * SIDE

        def fits(keys: int) -> bool:
            own = tile_bytes(self.rows, depth, size) + tile_bytes(self.rows, keys, 4) * (size == 4)
            staged = sum(tile_bytes(keys, n, size) for n in (depth, self.width))
            return own + _STAGES * staged <= MOST_SHARED_BYTES

        options = [n for n in (16, 32, 64) if fits(n)]
        default = min(options[-1], max(power_above(estimate(self.keys)), SIDE), 128 // size)
        self.step = knobs.choose("keys", default, options)
        access, head = choose_access_bytes(knobs), generic_index(self.heads)
        self.e = e = GridEmitter(group, context, block, dividing_lanes(access // 4, v.shape[-1]))
        staged = partial(StagedMatrix, e, dtype=q.dtype, access_bytes=access)
        self.q = staged(_matrix(q, head), sides=(self.rows, depth), stages=1)
        self.k = staged(_matrix(k, head), sides=(self.step, depth), stages=_STAGES)
        self.v = staged(_matrix(v, head, True), sides=(self.width, self.step), stages=_STAGES)
        self.corner: tuple[Dim, Dim] = e.thread // WARP * SIDE, 0

    def _score(self, raw: Value, head: Shape, query: Dim, key: Dim) -> Value:
        e, attrs = self.e, self.node.attrs
        index = (*head, minimum(key, self.keys - 1), minimum(query, self.queries - 1))
        score: Value = apply_steps(
            attrs["steps"],
            raw * attrs["scale"],
            [e.read(x, index) for x in self.extras],
            lambda op, *operands: elementwise.lower(op, FLOAT32, e.target, *operands),
        )
        is_real = e.indices.holds(self.keys - 1 - key)
        return score if is_real is None else e.f.select(is_real, score, -math.inf)

    def _weigh(self, results: Sums, weights: Sums, stage: Dim) -> None:
        e, f = self.e, self.e.f
        if self.v.dtype == FLOAT32:
            tile = SharedTile(e, FLOAT32, self.rows, self.step, 1, True)
            weights.put(lambda row, key: tile.address(0, row, key, 2))
            f.barrier()
            results.add_product(tile, 0, self.v, stage)
            return
        # A lane's own weights are just those that it has to give to the next product.
        for first in range(0, self.step, SIDE):
            left = [
                f.two_halves(row[place].get(), row[place + 1].get(), self.v.dtype)
                for place in (first // 4, first // 4 + 2)
                for row in weights.cells
            ]
            results.add_fragments([left], self.v, stage, first)

    def _attend(self, head: Shape, top: Dim, tile: Dim, tiles: Dim) -> Sums:
        e, f, (q, k, v) = self.e, self.e.f, self.node.inputs[:3]
        results = Sums(e, FLOAT32, self.corner, SIDE, self.width)
        peaks, totals = ([f.variable(x, F32) for _ in results.rows] for x in (-math.inf, 0))
        carried_peaks = [f.variable(-math.inf, F32) for _ in results.rows]
        steps, carries = ceil_div(self.keys, self.step), Carries(self.keys, self.step)

        def power(x: Value) -> Value:
            return f.op("rough_exp2", x * math.log2(math.e))

        def fetch(stage: Dim, step: Dim) -> None:
            self.k.fetch(_matrix(k, head), stage, step * self.step, 0)
            self.v.fetch(_matrix(v, head, True), stage, 0, step * self.step)

        def carry_over(carry: Carry) -> None:
            """The totals are rescaled from the peaks that they were last carried at."""
            rows = [[own, *cells] for own, cells in zip(totals, results.cells, strict=True)]
            shape = (carries.copies(steps), tiles, sum(map(len, rows)))
            carried, places = private_array(e, FLOAT64, tile, shape), itertools.count(0, e.threads)
            for peak, old_peak, row in zip(peaks, carried_peaks, rows, strict=True):
                fade = power(old_peak.get() - softmax_shift(peak.get()))
                old_peak.set(peak.get())
                for cell in row:
                    f.barrier()  # or the assembler takes registers to load all the totals at once
                    carry.move(cell.address, carried.at(next(places), F64), 1, fade)

        def compute(stage: Dim, step: Dim) -> None:
            sums = Sums(e, FLOAT32, self.corner, SIDE, self.step)
            sums.add_product(self.q, 0, self.k, stage)
            keys = [step * self.step + first + n for first in sums.pairs for n in range(2)]
            for number, (row, cells) in enumerate(zip(sums.rows, sums.cells, strict=True)):
                pairs = zip(cells, keys, strict=True)
                scores = [self._score(cell.get(), head, top + row, key) for cell, key in pairs]
                peak = reduce(f.max, scores, peaks[number].get())  # never NaN
                peak = reduce(lambda x, n: f.max(x, f.butterfly(x, n)), _QUAD, peak)
                base = softmax_shift(peak)
                shrink, weights = (
                    power(peaks[number].get() - base),
                    [power(x - base) for x in scores],
                )
                peaks[number].set(peak)
                totals[number].set(sum(weights, totals[number].get() * shrink))
                for cell, weight in zip(cells, weights, strict=True):
                    cell.set(weight)
                for cell in results.cells[number]:
                    cell.set(cell.get() * shrink)
            self._weigh(results, sums, stage)
            for carry in carries.after(e.indices.short(step), e.indices.short(steps)):
                carry_over(carry)

        self.q.fetch(_matrix(q, head), 0, top, 0)
        pipeline(e, steps, _STAGES, fetch, compute)
        for own, cells in zip(totals, results.cells, strict=True):
            total = reduce(lambda x, n: x + f.butterfly(x, n), _QUAD, own.get())
            is_void = (
                ~(total > 0) if self.node.attrs["zero_nan"] else e.indices.value(self.keys).eq(0)
            )
            share = 1 / total
            for cell in cells:
                cell.set(f.select(is_void, 0, cell.get() * share))
        return results

    def kernel(self) -> Kernel:
        e, indices, width = self.e, self.e.indices, self.node.shape[-1]
        extents = (*self.heads, ceil_div(self.queries, self.rows))
        with e.tiles(product(extents)) as tile:
            *head, number = indices.split(tile, extents)
            top = number * self.rows
            results = self._attend(tuple(head), top, tile, product(extents))
            for row, vector, value in results.by_rows(self.rows, self.width):
                with indices.only_where(
                    indices.holds(self.queries - 1 - top - row, width // indices.lanes - 1 - vector)
                ):
                    query = indices.within(top + row, self.queries)
                    e.epilogue((*head, query, indices.lanes_from(vector, width)), value)
        pairs = product(self.heads) * self.queries * self.keys
        return e.kernel("attention", 2 * pairs * (self.node.inputs[0].shape[-1] + width))


def generate_attention(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    return _Generator(group, context, group.anchor).kernel()
