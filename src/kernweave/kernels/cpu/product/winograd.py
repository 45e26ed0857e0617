"""The transforms on either side of a Winograd convolution's products.

Winograd's method cuts an image into overlapping tiles, transforms each as `M @ tile @ M.T`,
multiplies them by transformed weights in ordinary matmuls, and transforms the results back. A unit
of work here is one tile. Channels lie along the lanes, and the small matrix M is unrolled into the
code, so its zeros cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from kernweave.contract.symbolic import Dim, Shape, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops.winograd import Matrix
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value
from kernweave.loopir.math import fma


def _dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Returns a weighted sum. It skips factors of 0, and starts from a factor of 1 if it can."""
    terms = [(c, x) for c, x in zip(factors, values, strict=True) if c]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    result = first if factor == 1 else first * factor
    for factor, x in others:
        result = fma(x, factor, result)
    return result


def _transform(
    e: Emitter,
    matrix: Matrix,
    column: Callable[[Dim], list[Value]],
    row_done: Callable[[Dim, list[Value]], None],
) -> None:
    """Computes `matrix @ P @ matrix.T`. `column` reads P, and `row_done` takes each result row."""
    f, indices, vector = e.f, e.indices, F32.of(e.indices.lanes)
    height, width = len(matrix), len(matrix[0])
    halfway = f.local(vector, height * width)
    with indices.loop(width) as j:
        values = [f.value(x, vector) for x in column(j)]
        for i, factors in enumerate(matrix):
            f.store(halfway.at(indices.value(i * width + j), vector), _dot(factors, values))
    with indices.loop(height) as row:
        values = [
            f.load(halfway.at(indices.value(row * width + k), vector), vector) for k in range(width)
        ]
        row_done(row, [_dot(factors, values) for factors in matrix])


def _read_padded(e: Emitter, x: Node, image: Dim, place: Shape, channel: Dim) -> Value:
    """Reads a pixel, or 0 where it lies outside the image."""
    inside = e.indices.holds(*place, *(n - 1 - i for n, i in zip(x.shape[1:3], place, strict=True)))
    return e.choose(x, 0.0, [(inside, partial(e.read, x, (image, *place, channel)))])


def _to_tiles(e: Emitter, node: Node, tile: Shape, channel: Dim, *_: object) -> None:
    """Transforms one tile of the input, for one vector of channels."""
    (x,), matrix = node.inputs, node.attrs["matrix"]

    def element(tap: Shape) -> Value:
        return _read_padded(e, x, tile[0], node.attrs["window"].source(tile[1:], tap), channel)

    def store(row: Dim, values: list[Value]) -> None:
        for j, value in enumerate(values):
            e.epilogue((*tile, row * len(matrix) + j, channel), value)

    _transform(e, matrix, lambda j: [element((i, j)) for i in range(len(matrix))], store)


def _convolve_directly(e: Emitter, node: Node, pixel: Shape, channel: Dim) -> Value:
    """Computes one output vector by direct convolution."""
    (_, x, w), window, indices = node.inputs, node.attrs["window"], e.indices
    total = e.f.variable(0.0, F32.of(indices.lanes))
    with indices.loop(w.shape[0]) as k:
        *tap, source = unravel(k, (*window.sizes, x.shape[-1]))
        value = _read_padded(e, x, pixel[0], window.source(pixel[1:], tuple(tap)), source)
        total.set(fma(value, e.read(w, (k, channel)), total.get()))
    return total.get()


def _from_tiles(e: Emitter, node: Node, tile: Shape, channel: Dim, *_: object) -> None:
    """Transforms one tile of products into output pixels, for one vector of channels."""
    tiles, matrix, f, indices = node.inputs[0], node.attrs["matrix"], e.f, e.indices
    side, width, vector = len(matrix), len(matrix[0]), F32.of(indices.lanes)
    results = f.local(vector, side)

    def store(row: Dim, values: list[Value]) -> None:
        y, left = tile[1] * side + row, tile[2] * side
        for j, value in enumerate(values):
            f.store(results.at(j, vector), value)
        # The transforms smear an infinity or a NaN over its whole tile, so a row that is not finite
        # is computed again directly. x - x is 0 only for a finite x.
        summed = reduce(Value.__add__, values)
        with f.when(f.any((summed - summed).ne(0.0))), indices.loop(side) as column:
            direct = _convolve_directly(e, node, (tile[0], y, left + column), channel)
            f.store(results.at(indices.value(column), vector), direct)
        for j in range(side):
            is_inside = indices.holds(node.shape[1] - 1 - y, node.shape[2] - 1 - left - j)
            with indices.only_where(is_inside):
                e.epilogue((tile[0], y, left + j, channel), f.load(results.at(j, vector), vector))

    def column_of(j: Dim) -> list[Value]:
        return [e.read(tiles, (*tile, i * width + j, channel)) for i in range(width)]

    _transform(e, matrix, column_of, store)


def generate_tile_transform(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    tiled, body = (node, _to_tiles) if node.op == "to_tiles" else (node.inputs[0], _from_tiles)
    grid = tiled.shape[:3]
    tasks = task_count(context.knobs, product(grid), 32 * tiled.size)
    flush_denormals(e)
    with e.indices.share(product(grid), e.task, tasks) as unit:
        e.indices.sweep(node.shape[-1], partial(body, e, node, unravel(unit, grid)))
    return e.finish("winograd", tasks, 8 * tiled.size)
