"""Matmul, and convolution as a matmul whose left operand is gathered as it is fetched.

Each block computes a tile of the result. It copies a slice of both operands into shared memory for
each step along the depth, a few steps ahead of the one that it multiplies. Each warp keeps the sums
of one rectangle of the tile in registers. If the tiles are too few to fill the GPU, the depth is
split into parts, and a second kernel adds those up.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, Symbol, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.launch import choose_access_bytes, dividing_lanes
from kernweave.kernels.gpu.map import sweep
from kernweave.kernels.gpu.product_schedule import product_schedule
from kernweave.kernels.gpu.staging import Element, Matrix, StagedMatrix, pipeline
from kernweave.kernels.gpu.sums import Sums
from kernweave.kernels.knobs import Knobs
from kernweave.kernels.long_sums import Carries
from kernweave.kernels.partials import partials_of
from kernweave.loopir.function import F64
from kernweave.loopir.grid import WARP
from kernweave.loopir.math import fma


def seen_by(node: Node, position: Shape, tap: Dim, channel: Dim) -> Element:
    """Returns the element that one tap of a window reads, for an image and a position in it."""
    x, window = node.inputs[0], node.attrs["window"]
    spatial = window.source(position[1:], unravel(tap, window.sizes))
    ends = (n - 1 - i for n, i in zip(x.shape[1:-1], spatial, strict=True))
    return Element(x, (position[0], *spatial, channel), (*spatial, *ends))


class _Problem:
    """A matmul or a convolution, seen as a batch of rows x depth by depth x columns products.

    A convolution's batch is its groups. Each method takes the number of a product in the batch.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._right, self._is_conv = node, node.inputs[1], node.op == "conv"
        self._batch = (node.attrs["groups"],) if self._is_conv else self._right.shape[:-2]
        self._rows = node.shape[0 if self._is_conv else len(self._batch) : -1]
        self.batch, self.rows = product(self._batch), product(self._rows)
        self.columns = node.shape[-1] // self.batch if self._is_conv else node.shape[-1]
        self.depth = self._right.shape[-2]
        self.flops = 2 * node.size * self.depth

    def left(self, number: Dim) -> Matrix:
        x = self._node.inputs[0]

        def at(row: Dim, k: Dim) -> Element:
            if not self._is_conv:
                return Element(x, (*unravel(number, self._batch), *unravel(row, self._rows), k))
            channels = x.shape[-1] // self.batch  # of one group
            tap, channel = k // channels, number * channels + k % channels
            return seen_by(self._node, unravel(row, self._rows), tap, channel)

        return Matrix(self.rows, self.depth, at)

    def right(self, number: Dim) -> Matrix:
        def at(column: Dim, k: Dim) -> Element:
            if self._is_conv:
                return Element(self._right, (k, number * self.columns + column))
            return Element(self._right, (*unravel(number, self._batch), k, column))

        return Matrix(self.columns, self.depth, at)

    def result(self, number: Dim, row: Dim, column: Dim) -> Shape:
        """Returns the index in the node's result of a product's row and column."""
        if self._is_conv:
            return (*unravel(row, self._rows), number * self.columns + column)
        return (*unravel(number, self._batch), *unravel(row, self._rows), column)


def _unstaged(group: Group, context: Context, node: Node, problem: _Problem) -> Kernel:
    """Generates a product without shared memory: each thread sums one vector of the result."""

    def body(e: GridEmitter, index: Shape) -> None:
        f, indices, (number, row, column) = e.f, e.indices, index
        type = elementwise.register_type(node.dtype)
        total = f.variable(0, type.of(indices.lanes))
        carried = f.local(F64.of(indices.lanes))
        carries = Carries(problem.depth if node.dtype == FLOAT32 else 0)
        with indices.repeat(problem.depth) as k:
            x, place, limits = problem.left(number).at(row, k)
            left = f.variable(0, type)
            with indices.only_where(indices.holds(*limits)):
                left.set(e.read(x, place).to(type))
            a, b = left.get(), e.read(*problem.right(number).at(column, k)[:2]).to(type)
            total.set(fma(a, b, total.get()) if type.kind == "f" else a * b + total.get())
            for carry in carries.after(indices.short(k), indices.short(problem.depth)):
                carry.move(total.address, carried, indices.lanes)
        e.epilogue(problem.result(*index), total.get())

    extents = problem.batch, problem.rows, problem.columns
    return sweep(group, context, extents, 4, body).kernel(node.op, problem.flops)


class _Tile(NamedTuple):
    """Where a block's tile lies."""

    number: Dim  # among all the kernel's tiles
    product: Dim  # in the batch
    part: Dim  # of the depth
    top: Dim  # the first row
    left: Dim  # the first column


class _StagedProduct:
    """Generates a product whose blocks stage their operands in shared memory."""

    def __init__(self, group: Group, context: Context, node: Node, problem: _Problem) -> None:
        self._node, self._problem = node, problem
        dtype = _staged_dtype(node, context.knobs)
        sizes = (problem.batch, problem.rows, problem.columns, problem.depth)
        batch, m, n, k = (max(estimate(size), 1) for size in sizes)
        self.schedule = schedule = product_schedule(context, batch, m, n, k, dtype.itemsize)
        access_bytes = choose_access_bytes(context.knobs)
        lanes = dividing_lanes(access_bytes // 4, problem.columns)
        self._e = e = GridEmitter(group, context, schedule.block, lanes)

        def staged(matrix: Matrix, outer: int) -> StagedMatrix:
            sides = outer, schedule.depth
            return StagedMatrix(e, matrix, dtype, sides, schedule.stages, access_bytes)

        any_product = Symbol("product", problem.batch).expr * (problem.batch != 1)
        self._left = staged(problem.left(any_product), schedule.rows)
        self._right = staged(problem.right(any_product), schedule.columns)
        self.partials = partials_of(node, (schedule.parts, *node.shape))
        self._row_tiles = ceil_div(problem.rows, schedule.rows)
        self._column_tiles = ceil_div(problem.columns, schedule.columns)
        self._tile_count = problem.batch * schedule.parts * self._row_tiles * self._column_tiles
        self._is_tall = m >= n

    def kernel(self) -> Kernel:
        with self._e.tiles(self._tile_count) as number:
            tile = self._locate(number)
            self._store(tile, self._multiply(tile))
        return self._e.kernel(self._node.op, self._problem.flops)

    def _locate(self, number: Dim) -> _Tile:
        """Orders the tiles so that blocks which run together share the larger operand's tiles."""
        split, schedule = self._e.indices.split, self.schedule
        outer = self._problem.batch, schedule.parts
        if self._is_tall:
            which, part, row, column = split(number, (*outer, self._row_tiles, self._column_tiles))
        else:
            which, part, column, row = split(number, (*outer, self._column_tiles, self._row_tiles))
        return _Tile(number, which, part, row * schedule.rows, column * schedule.columns)

    def _warp_sums(self) -> Sums:
        """Makes the sums of this warp's rectangle of the tile."""
        e, schedule = self._e, self.schedule
        height, width = schedule.warp_sides
        warps = schedule.rows // height, schedule.columns // width
        down, across = unravel(e.thread // WARP, warps)
        return Sums(e, self._node.dtype, (down * height, across * width), height, width)

    def _multiply(self, tile: _Tile) -> Sums:
        """Walks along the tile's part of the depth, fetching later steps as it multiplies one."""
        problem, schedule, indices = self._problem, self.schedule, self._e.indices
        steps = ceil_div(problem.depth, schedule.depth * schedule.parts)
        terms = steps * schedule.depth if self._node.dtype == FLOAT32 else 0
        carries, sums = Carries(terms, schedule.depth), self._warp_sums()

        def fetch(stage: Dim, step: Dim) -> None:
            first = (tile.part * steps + step) * schedule.depth
            self._left.fetch(problem.left(tile.product), stage, tile.top, first)
            self._right.fetch(problem.right(tile.product), stage, tile.left, first)

        def compute(stage: Dim, step: Dim) -> None:
            sums.add_product(self._left, stage, self._right, stage)
            for carry in carries.after(indices.short(step), indices.short(steps)):
                sums.carry(carry, carries.copies(steps), tile.number, self._tile_count)

        pipeline(self._e, steps, schedule.stages, fetch, compute)
        return sums

    def _store(self, tile: _Tile, sums: Sums) -> None:
        """Runs the epilogue on the sums or, if the depth is split, stores them as partial sums."""
        e, indices, problem, schedule = self._e, self._e.indices, self._problem, self.schedule
        for row, vector, value in sums.by_rows(schedule.rows, schedule.columns):
            row, vector = tile.top + row, tile.left // indices.lanes + vector
            limits = problem.rows - 1 - row, problem.columns // indices.lanes - 1 - vector
            with indices.only_where(indices.holds(*limits)):
                column = indices.lanes_from(vector, problem.columns)
                point = problem.result(tile.product, indices.within(row, problem.rows), column)
                if schedule.parts == 1:
                    e.epilogue(point, value)
                else:
                    e.write(self.partials, (tile.part, *point), value)


def _staged_dtype(node: Node, knobs: Knobs) -> DType:
    """Returns the operands' dtype in shared memory. 16-bit floats stay so for the tensor cores."""
    operand = node.inputs[0].dtype
    is_half = node.dtype == FLOAT32 and operand != FLOAT32
    return operand if is_half and knobs.switch("tensor_core", True, searched=False) else node.dtype


def _combination(group: Group, context: Context, partials: Node) -> Kernel:
    """Generates the kernel that adds up the parts of a split depth and runs the epilogue."""

    def body(e: GridEmitter, point: Shape) -> None:
        first, *rest = (e.read(partials, (n, *point)) for n in range(estimate(partials.shape[0])))
        e.epilogue(point, sum(rest, first))

    return sweep(group, context, group.domain, 4, body).kernel("combine", partials.size)


def generate_product(group: Group, context: Context) -> list[Kernel]:
    node = group.anchor
    assert node is not None
    problem = _Problem(node)
    if not context.knobs.switch("shared", True, searched=False):
        return [_unstaged(group, context, node, problem)]
    staged = _StagedProduct(group, context, node, problem)
    kernels = [staged.kernel()]
    if staged.schedule.parts > 1:
        kernels.append(_combination(group, replace(context, knobs=Knobs()), staged.partials))
    return kernels
