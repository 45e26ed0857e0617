"""Convolution and pooling of channels-first tensors, with neighbouring pixels along the lanes.

A unit of work is one block of the result's pixels, for some filters of one group:

    stage the input under the block, for each channel of the group (see `staged_planes`)
    for a few filters at a time:
        for a few vectors of pixels at a time:
            for each channel and tap: add the pixels under that tap, times each filter's weight
        run the epilogue on each row of the block

The sums of a few filters and a few vectors stay in registers. They run through the block as if it
were one long row, so even a narrow image fills the lanes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, minimum, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.ops.windows import Window
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.loops.staged_planes import Block, StagedPlanes, along_row
from kernweave.kernels.cpu.product.epilogue import is_cheap
from kernweave.kernels.cpu.row_products import either_way
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, U8, Value, Variable
from kernweave.loopir.math import fma

_Combine = Callable[[Value, Value], Value]  # how a pool takes in one more pixel

_WIDEST_UNROLLED = 11  # The rows of a wider window are looped over, one tap at a time.
_LATENCY_SUMS = 8  # Fewer sums at once wait for their own results.
_FEW_FILTERS = 8  # With more, the results take longer to write than the input takes to read.
_UNIT_FILTERS = 64  # So many filters repay staging their input, and more are split among units.


def _tile_shape(registers: int, filters: int, vectors: int) -> tuple[int, int]:
    """Returns how many filters and vectors to sum at once, out of so many in all."""

    def time(shape: tuple[int, int]) -> float:
        rows, width = shape
        step = max(rows * width, _LATENCY_SUMS) + (rows + width) / 4
        return -(-filters // rows) * -(-vectors // width) * step

    shapes = itertools.product(range(1, min(filters, 8) + 1), range(1, 9))
    # Beside the sums and the shorter side, LLVM needs two registers, or it spills a sum.
    return min((x for x in shapes if math.prod(x) + min(x) + 2 <= registers), key=time)


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.node = node = group.anchor
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.lanes = e.f, e.indices, e.indices.lanes
        self.window: Window = node.attrs["window"]
        x, *self.weights = node.inputs  # Pooling has no weights.
        self.groups: Dim = node.attrs.get("groups", x.shape[1])
        self.filters, channels = 1, 1
        if self.weights:
            all_filters, channels, _ = map(estimate, self.weights[0].shape)
            self.filters = all_filters // node.attrs["groups"]
        self.kind = node.attrs.get("kind", "sum")
        self.identity = identity_of(self.kind, node.dtype)

        self.staged = StagedPlanes(e, x, self.window, channels, node.shape[2:], self.identity)
        vectors = max(estimate(ceil_div(self.staged.places, self.lanes)), 1)
        self.rows, self.vectors = _tile_shape(context.target.registers, self.filters, vectors)
        self.run = self.vectors * self.lanes
        self.staged.reserve(spare=self.run)
        self.sums_pitch = ceil_div(self.staged.places, self.run) * self.run
        self.sums = e.scratch(self.rows * self.sums_pitch * 4)
        self.may_repeat = context.overwriting.isdisjoint(group.stored)
        # A signal's places are its results, so a whole tile can be finished from the registers.
        is_signal = node.rank == 3 and node.op == "conv_planes"
        self.finishes_tiles = is_signal and self.may_repeat and is_cheap(group)
        self.tiles = -(-self.filters // self.rows)
        self.unit_tiles = -(-self.tiles // -(-self.filters // _UNIT_FILTERS))

    def generate(self) -> Kernel:
        e, node, staged, indices = self.e, self.node, self.staged, self.indices
        shares = -(-self.tiles // self.unit_tiles)
        extents = (node.shape[0], self.groups, *staged.blocks, shares)
        work = node.size * staged.channels * math.prod(self.window.sizes)
        moved = node.size + node.inputs[0].size
        tasks = task_count(e.context.knobs, product(extents), 2 * work + 16 * moved)
        if self.weights:
            flush_denormals(e)
        with indices.share(product(extents), e.task, tasks) as unit:
            image, group, *place, share = unravel(unit, extents)
            block = staged.block_at(place)
            staged.stage(image, group, block)
            first = indices.value(share * self.unit_tiles)
            with indices.loop(self.tiles, first, e.f.min(first + self.unit_tiles, self.tiles)) as n:
                # The last tile overlaps the one before it, if the filters do not fill it.
                start = minimum(n * self.rows, self.filters - self.rows)
                self._compute((image, group * self.filters + start), block)
                with indices.loop(self.rows, indices.value(n * self.rows - start), self.rows) as i:
                    self._run_epilogue((image, group * self.filters + start + i), i, block)
        return e.finish(node.op, tasks, 2 * work)

    def _compute(self, plane: Shape, block: Block) -> None:
        """Fills the scratch with a few filters' sums for the whole block."""
        exactly = partial(elementwise.apply, REDUCTIONS[self.kind], self.e.target)
        if self.kind != "max":
            self._compute_with(exactly, plane, block)
            return
        # A maximum that passes NaN on takes three instructions, and a plain one takes one.
        with self.f.when(self.staged.has_nan()):
            self._compute_with(exactly, plane, block)
        with self.f.otherwise():
            self._compute_with(self.f.max, plane, block)

    def _compute_with(self, combine: _Combine, plane: Shape, block: Block) -> None:
        f, indices, vector = self.f, self.indices, F32.of(self.lanes)
        *outer, width = self.window.sizes
        unrolled = width if width <= _WIDEST_UNROLLED else 1
        with f.loop(0, self.staged.places_in(block), self.run) as place:
            if self.filters > _FEW_FILTERS and not self.finishes_tiles:
                self._fetch_results(plane, block, place)
            sums = [
                [f.variable(self.identity, vector) for _ in range(self.vectors)]
                for _ in range(self.rows)
            ]
            with indices.loop(self.staged.channels) as channel:
                with indices.loop(math.prod(outer)) as row, indices.loop(width // unrolled) as step:
                    for column in (step + n for n in range(unrolled)):
                        tap, number = (*unravel(row, outer), column), row * width + column
                        pixels = self.staged.under(channel, tap).at(place)
                        self._add_tap(sums, pixels, (plane[1], channel, number), combine)
            self._store_tile(sums, plane, block, place)

    def _store_tile(
        self, sums: list[list[Variable]], plane: Shape, block: Block, place: Value
    ) -> None:
        f, indices, width = self.f, self.indices, self.node.shape[-1]
        for is_final in either_way(self.finishes_tiles and place + self.run <= block.width):
            for i, j in itertools.product(range(self.rows), range(self.vectors)):
                total, offset = sums[i][j].get(), place + j * self.lanes
                if is_final:
                    column = indices.vector_from(indices.bind(block.left + offset, width), width)
                    self.e.epilogue((plane[0], plane[1] + i, column), total)
                else:
                    f.store(self.sums.at(indices.value(i * self.sums_pitch) + offset), total)

    def _fetch_results(self, plane: Shape, block: Block, place: Value) -> None:
        """Prefetches the results near this place, since the epilogue could only wait for them."""
        e, (image, first) = self.e, plane
        column = self.indices.bind(block.left, self.node.shape[-1])
        for i in range(self.rows):
            e.move_to((*self._row((image, first + i), block, block.top), column))
            for node in e.group.stored:
                start, size = e.address(node, e.index_of(node)), node.dtype.itemsize
                for offset in range(0, self.run * size, CACHE_LINE):
                    self.f.prefetch(start.at(place * size + offset, U8), level=2)

    def _row(self, plane: Shape, block: Block, number: Value) -> Shape:
        """Returns the index of a row of the result. A signal has just one for each plane."""
        y = self.indices.bind(number, (1, *self.node.shape[2:])[-2])
        return (*plane, *block.outer, y)[: self.node.rank - 1]

    def _add_tap(
        self, sums: list[list[Variable]], pixels: Value, first: Shape, combine: _Combine
    ) -> None:
        """Combines one tap with each sum. The tile's shorter side stays in registers meanwhile."""
        f, pairs = self.f, list(itertools.product(range(self.rows), range(self.vectors)))
        for i, j in sorted(pairs, key=lambda pair: pair[self.rows < self.vectors]):
            load = partial(f.load, pixels.at(j * self.lanes), F32.of(self.lanes))
            value, total = f.cached((pixels, j), load), sums[i][j]
            if self.weights:
                weight = self.e.read(self.weights[0], (first[0] + i, *first[1:]))
                total.set(fma(value, weight, total.get()))
            else:
                total.set(combine(total.get(), value))

    def _run_epilogue(self, plane: Shape, number: Dim, block: Block) -> None:
        """Finishes one filter's sums, which are those of this number in the scratch."""
        f, indices, staged = self.f, self.indices, self.staged
        skip = block.width - block.width % self.run if self.finishes_tiles else indices.value(0)
        with indices.loop(staged.height, 0, block.height) as row:
            sums = self.sums.at(indices.value(number * self.sums_pitch + row * staged.pitch) + skip)
            outer = self._row(plane, block, block.top + indices.value(row))

            def finish(done: Value, column: Dim) -> None:
                self.e.epilogue((*outer, column), f.load(sums.at(done), F32.of(self.lanes)))

            start, count = block.left + skip, block.width - skip
            along_row(indices, start, count, self.node.shape[-1], finish, self.may_repeat)


def generate_planes(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
