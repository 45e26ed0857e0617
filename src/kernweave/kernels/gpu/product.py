"""Matmul, and convolution as a matmul whose left operand is gathered as it is fetched.

Where the tiles are too few to fill the GPU the depth is split, and a second kernel adds the parts.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.contract.symbolic import Dim, Shape, Symbol, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32, Node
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
    """What one tap of a window reads for an image and a place in it."""
    x, window = node.inputs[0], node.attrs["window"]
    spatial = window.source(position[1:], unravel(tap, window.sizes))
    ends = (n - 1 - i for n, i in zip(x.shape[1:-1], spatial, strict=True))
    return Element(x, (position[0], *spatial, channel), (*spatial, *ends))


class _Problem:
    """A batch of rows x depth by depth x columns products. A convolution's batch is its groups."""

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
            own = x.shape[-1] // self.batch
            return seen_by(self._node, unravel(row, self._rows), k // own, number * own + k % own)

        return Matrix(self.rows, self.depth, at)

    def right(self, number: Dim) -> Matrix:
        def at(column: Dim, k: Dim) -> Element:
            if self._is_conv:
                return Element(self._right, (k, number * self.columns + column))
            return Element(self._right, (*unravel(number, self._batch), k, column))

        return Matrix(self.columns, self.depth, at)

    def result(self, number: Dim, row: Dim, column: Dim) -> Shape:
        if self._is_conv:
            return (*unravel(row, self._rows), number * self.columns + column)
        return (*unravel(number, self._batch), *unravel(row, self._rows), column)


def _unstaged(group: Group, context: Context, node: Node, problem: _Problem) -> Kernel:
    """Each thread sums a vector of the result by itself, straight from the operands."""

    def body(e: GridEmitter, index: Shape) -> None:
        (number, row, column), type = index, elementwise.register_type(node.dtype)
        total, carried = (
            e.f.variable(0, type.of(e.indices.lanes)),
            e.f.local(F64.of(e.indices.lanes)),
        )
        carries = Carries(problem.depth if node.dtype == FLOAT32 else 0)
        with e.indices.repeat(problem.depth) as k:
            x, place, limits = problem.left(number).at(row, k)
            left = e.f.variable(0, type)
            with e.indices.only_where(e.indices.holds(*limits)):
                left.set(e.read(x, place).to(type))
            a, b = left.get(), e.read(*problem.right(number).at(column, k)[:2]).to(type)
            total.set(fma(a, b, total.get()) if type.kind == "f" else a * b + total.get())
            for carry in carries.after(e.indices.short(k), e.indices.short(problem.depth)):
                carry.move(total.address, carried, e.indices.lanes)
        e.epilogue(problem.result(*index), total.get())

    extents = problem.batch, problem.rows, problem.columns
    return sweep(group, context, extents, 4, body).kernel(node.op, problem.flops)


def _combination(group: Group, context: Context, partials: Node) -> Kernel:
    def body(e: GridEmitter, point: Shape) -> None:
        first, *rest = (e.read(partials, (n, *point)) for n in range(estimate(partials.shape[0])))
        e.epilogue(point, sum(rest, first))

    return sweep(group, context, group.domain, 4, body).kernel("combine", partials.size)


def generate_product(group: Group, context: Context) -> list[Kernel]:
    node, knobs = group.anchor, context.knobs
    assert node is not None
    problem, held = _Problem(node), node.inputs[0].dtype
    if not knobs.switch("shared", True, searched=False):
        return [_unstaged(group, context, node, problem)]
    is_half = node.dtype == FLOAT32 != held and knobs.switch("tensor_core", True, searched=False)
    held = held if is_half else node.dtype
    sizes = (problem.batch, problem.rows, problem.columns, problem.depth)
    batch, m, n, k = (max(estimate(size), 1) for size in sizes)
    s = product_schedule(context, batch, m, n, k, held.itemsize)
    access = choose_access_bytes(knobs)
    e = GridEmitter(group, context, s.block, dividing_lanes(access // 4, problem.columns))
    indices, any_product = e.indices, Symbol("product", problem.batch).expr * (problem.batch != 1)
    left = StagedMatrix(e, problem.left(any_product), held, (s.rows, s.depth), s.stages, access)
    right = StagedMatrix(
        e, problem.right(any_product), held, (s.columns, s.depth), s.stages, access
    )
    partials = partials_of(node, (s.parts, *node.shape))
    steps = ceil_div(problem.depth, s.depth * s.parts)
    counts = [ceil_div(problem.rows, s.rows), ceil_div(problem.columns, s.columns)]
    order = 1 if m >= n else -1  # blocks that run together share the larger operand's tiles
    tiles = problem.batch * s.parts * product(counts)
    carries = Carries(steps * s.depth if node.dtype == FLOAT32 else 0, s.depth)
    with e.tiles(tiles) as tile:
        number, part, *corner = indices.split(tile, (problem.batch, s.parts, *counts[::order]))
        top, start = corner[::order][0] * s.rows, corner[::order][1] * s.columns
        (high, wide), warp = s.warp_sides, e.thread // WARP
        down, across = unravel(warp, (s.rows // high, s.columns // wide))
        sums = Sums(e, node.dtype, (down * high, across * wide), high, wide)

        def fetch(stage: Dim, step: Dim) -> None:
            first = (part * steps + step) * s.depth
            left.fetch(problem.left(number), stage, top, first)
            right.fetch(problem.right(number), stage, start, first)

        def compute(stage: Dim, step: Dim) -> None:
            sums.add_product(left, stage, right, stage)
            for carry in carries.after(indices.short(step), indices.short(steps)):
                sums.carry(carry, carries.copies(steps), tile, tiles)

        pipeline(e, steps, s.stages, fetch, compute)
        for row, vector, value in sums.by_rows(s.rows, s.columns):
            row, vector = top + row, start // indices.lanes + vector
            limits = problem.rows - 1 - row, problem.columns // indices.lanes - 1 - vector
            with indices.only_where(indices.holds(*limits)):
                column = indices.lanes_from(vector, problem.columns)
                point = problem.result(number, indices.within(row, problem.rows), column)
                if s.parts == 1:
                    e.epilogue(point, value)
                else:
                    e.write(partials, (part, *point), value)
    kernels = [e.kernel(node.op, problem.flops)]
    if s.parts > 1:
        kernels.append(_combination(group, replace(context, knobs=Knobs()), partials))
    return kernels
