"""Attention with a running softmax, as in FlashAttention, so that no score reaches global memory.

A warp takes 16 queries, and walks over the keys a step at a time. In each step it multiplies the
queries by the keys, turns the scores into weights relative to the largest score so far, and adds
the weighted values to its results. It divides by the total weight only at the end.
"""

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
from kernweave.kernels.knobs import Knobs
from kernweave.kernels.long_sums import Carries, Carry
from kernweave.loopir.function import F32, F64, Value, Variable
from kernweave.loopir.grid import MOST_SHARED_BYTES, WARP, Triple
from kernweave.loopir.math import softmax_shift

_STAGES = 2
_QUAD = (1, 2)  # the butterfly distances that join the four threads which share a query


def _matrix(x: Node, head: Shape, is_swapped: bool = False) -> Matrix:
    """Returns one head of a tensor as an operand. Its last axis is summed, unless `is_swapped`."""
    rows, columns = x.shape[-2:]
    if is_swapped:
        return Matrix(columns, rows, lambda outer, depth: Element(x, (*head, depth, outer)))
    return Matrix(rows, columns, lambda outer, depth: Element(x, (*head, outer, depth)))


def _rough_exp(x: Value) -> Value:
    return x.function.op("rough_exp2", x * math.log2(math.e))


def _choose_warps(context: Context, heads: Shape, queries: Dim) -> Triple:
    """Chooses a block of up to four warps. A small problem gets fewer, and so more blocks."""
    warps_per_head = -(-max(estimate(queries), 1) // SIDE)
    is_large = estimate(product(heads)) * warps_per_head >= 2 * context.target.multiprocessors
    warps = power_above(min(4 if is_large else 2, warps_per_head))
    totals = [WARP, 2 * WARP, 4 * WARP]
    return choose_block(context.knobs, (WARP * warps, 1), (totals, ()), totals)


class _RunningSoftmax:
    """A thread's state for the queries of which it holds a part. Each list has one per query."""

    def __init__(self, e: GridEmitter, corner: tuple[Dim, Dim], width: int) -> None:
        self._e = e
        self.results = Sums(e, FLOAT32, corner, SIDE, width)  # the weighted sums of the values
        rows = self.results.rows
        self.peaks = [e.f.variable(-math.inf, F32) for _ in rows]  # the largest scores so far
        self.totals = [e.f.variable(0, F32) for _ in rows]  # the sums of this thread's weights
        self.carried_peaks = [e.f.variable(-math.inf, F32) for _ in rows]  # at the last carry

    def absorb(self, row: int, scores: list[Value], cells: list[Variable]) -> None:
        """Takes in one query's new scores, and puts their weights in `cells`.

        If the peak rises, the earlier total and results shrink to match.
        """
        f = self._e.f
        peak = reduce(f.max, scores, self.peaks[row].get())  # never NaN
        peak = reduce(lambda x, distance: f.max(x, f.butterfly(x, distance)), _QUAD, peak)
        shift = softmax_shift(peak)
        shrink = _rough_exp(self.peaks[row].get() - shift)
        weights = [_rough_exp(score - shift) for score in scores]
        self.peaks[row].set(peak)
        self.totals[row].set(sum(weights, self.totals[row].get() * shrink))
        for cell, weight in zip(cells, weights, strict=True):
            cell.set(weight)
        for cell in self.results.cells[row]:
            cell.set(cell.get() * shrink)

    def carry(self, carry: Carry, copies: Dim, tile: Dim, tiles: Dim) -> None:
        """Carries the sums into float64 totals, which it rescales from the last carry's peaks."""
        e, pairs = self._e, zip(self.totals, self.results.cells, strict=True)
        rows = [[total, *cells] for total, cells in pairs]
        carried = private_array(e, FLOAT64, tile, (copies, tiles, sum(map(len, rows))))
        places = itertools.count(0, e.threads)
        for peak, old_peak, row in zip(self.peaks, self.carried_peaks, rows, strict=True):
            fade = _rough_exp(old_peak.get() - softmax_shift(peak.get()))
            old_peak.set(peak.get())
            for cell in row:
                e.f.barrier()  # or the assembler takes registers to load all the totals at once
                carry.move(cell.address, carried.at(next(places), F64), 1, fade)


class _Generator:
    """Generates the kernel. A block's tile is some queries of one head, 16 for each warp."""

    def __init__(self, group: Group, context: Context, node: Node) -> None:
        self.node, (q, k, v, *self.extras) = node, node.inputs
        self.heads, self.queries, self.keys = node.shape[:-2], q.shape[-2], k.shape[-2]
        # The features of a key and of a value, padded to whole fragments.
        self.depth, self.width = (-(-estimate(x.shape[-1]) // SIDE) * SIDE for x in (q, v))
        block = _choose_warps(context, self.heads, self.queries)
        self.rows = math.prod(block) // WARP * SIDE
        self.step = self._choose_step(context.knobs, q.dtype.itemsize)
        access, head = choose_access_bytes(context.knobs), generic_index(self.heads)
        self.e = e = GridEmitter(group, context, block, dividing_lanes(access // 4, v.shape[-1]))
        staged = partial(StagedMatrix, e, dtype=q.dtype, access_bytes=access)
        self.q = staged(_matrix(q, head), sides=(self.rows, self.depth), stages=1)
        self.k = staged(_matrix(k, head), sides=(self.step, self.depth), stages=_STAGES)
        self.v = staged(_matrix(v, head, True), sides=(self.width, self.step), stages=_STAGES)
        self.corner: tuple[Dim, Dim] = e.thread // WARP * SIDE, 0  # of the warp's part of a tile

    def _choose_step(self, knobs: Knobs, itemsize: int) -> int:
        """Chooses the number of keys in a step, such that all the tiles fit in shared memory."""

        def fits(keys: int) -> bool:
            queries = tile_bytes(self.rows, self.depth, itemsize)
            weights = tile_bytes(self.rows, keys, 4) if itemsize == 4 else 0
            stage = sum(tile_bytes(keys, n, itemsize) for n in (self.depth, self.width))
            return queries + weights + _STAGES * stage <= MOST_SHARED_BYTES

        options = [n for n in (16, 32, 64) if fits(n)]
        default = min(options[-1], max(power_above(estimate(self.keys)), SIDE), 128 // itemsize)
        return knobs.choose("keys", default, options)

    def _score(self, raw: Value, head: Shape, query: Dim, key: Dim) -> Value:
        """Scales a product and applies the fused steps, such as a mask.

        A key past the end gets -inf.
        """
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
        """Adds the product of one step's weights and values to the results."""
        e, f = self.e, self.e.f
        if self.v.dtype == FLOAT32:
            tile = SharedTile(e, FLOAT32, self.rows, self.step, 1, True)
            weights.put(lambda row, key: tile.address(0, row, key, 2))
            f.barrier()
            results.add_product(tile, 0, self.v, stage)
            return
        # The weights need no shared memory: each thread holds just those that `mma` takes from it.
        for first in range(0, self.step, SIDE):
            left = [
                f.two_halves(row[place].get(), row[place + 1].get(), self.v.dtype)
                for place in (first // 4, first // 4 + 2)
                for row in weights.cells
            ]
            results.add_fragments([left], self.v, stage, first)

    def _take_step(
        self, softmax: _RunningSoftmax, head: Shape, top: Dim, stage: Dim, step: Dim
    ) -> None:
        """Scores one step's keys, turns the scores into weights, and adds the weighted values."""
        sums = Sums(self.e, FLOAT32, self.corner, SIDE, self.step)
        sums.add_product(self.q, 0, self.k, stage)
        keys = [step * self.step + first + n for first in sums.pairs for n in range(2)]
        for number, (row, cells) in enumerate(zip(sums.rows, sums.cells, strict=True)):
            pairs = zip(cells, keys, strict=True)
            scores = [self._score(cell.get(), head, top + row, key) for cell, key in pairs]
            softmax.absorb(number, scores, cells)
        self._weigh(softmax.results, sums, stage)

    def _normalise(self, softmax: _RunningSoftmax) -> None:
        """Divides each query's results by its total weight. Without keys, the results are 0."""
        f, zeroes_nan = self.e.f, self.node.attrs["zero_nan"]
        for part, cells in zip(softmax.totals, softmax.results.cells, strict=True):
            total = reduce(lambda x, distance: x + f.butterfly(x, distance), _QUAD, part.get())
            is_void = ~(total > 0) if zeroes_nan else self.e.indices.value(self.keys).eq(0)
            reciprocal = 1 / total
            for cell in cells:
                cell.set(f.select(is_void, 0, cell.get() * reciprocal))

    def _attend(self, head: Shape, top: Dim, tile: Dim, tiles: Dim) -> Sums:
        """Walks over all the keys for the queries from `top` on, and returns their results."""
        e, (q, k, v) = self.e, self.node.inputs[:3]
        softmax = _RunningSoftmax(e, self.corner, self.width)
        steps, carries = ceil_div(self.keys, self.step), Carries(self.keys, self.step)

        def fetch(stage: Dim, step: Dim) -> None:
            self.k.fetch(_matrix(k, head), stage, step * self.step, 0)
            self.v.fetch(_matrix(v, head, True), stage, 0, step * self.step)

        def compute(stage: Dim, step: Dim) -> None:
            self._take_step(softmax, head, top, stage, step)
            for carry in carries.after(e.indices.short(step), e.indices.short(steps)):
                softmax.carry(carry, carries.copies(steps), tile, tiles)

        self.q.fetch(_matrix(q, head), 0, top, 0)
        pipeline(e, steps, _STAGES, fetch, compute)
        self._normalise(softmax)
        return softmax.results

    def kernel(self) -> Kernel:
        e, indices, width = self.e, self.e.indices, self.node.shape[-1]
        extents = (*self.heads, ceil_div(self.queries, self.rows))
        with e.tiles(product(extents)) as tile:
            *head, number = indices.split(tile, extents)
            top = number * self.rows
            results = self._attend(tuple(head), top, tile, product(extents))
            for row, vector, value in results.by_rows(self.rows, self.width):
                limits = self.queries - 1 - top - row, width // indices.lanes - 1 - vector
                with indices.only_where(indices.holds(*limits)):
                    query = indices.within(top + row, self.queries)
                    e.epilogue((*head, query, indices.lanes_from(vector, width)), value)
        pairs = product(self.heads) * self.queries * self.keys
        return e.kernel("attention", 2 * pairs * (self.node.inputs[0].shape[-1] + width))


def generate_attention(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    return _Generator(group, context, group.anchor).kernel()
