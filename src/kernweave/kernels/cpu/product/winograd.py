"""The transforms on either side of a Winograd convolution's products.

Winograd's method cuts an image into overlapping tiles, transforms each as `M @ tile @ M.T`,
multiplies them by transformed weights in ordinary products, and transforms the results back. The
tiles of a signal, which has one axis, are transformed as `M @ tile`. A unit of work here is one
tile. Channels lie along the lanes, and the small matrix M is unrolled into the code, so its zeros
cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from kernweave.contract.symbolic import Dim, Shape, product, ravel, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops.windows import Window
from kernweave.ir.ops.winograd import tile_pixel
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.elementwise import register_type
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value
from kernweave.loopir.math import fma


def _dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Returns a weighted sum. It skips factors of 0, and starts from a factor of 1 if it can."""
    terms = [(c, x) for c, x in zip(factors, values, strict=True) if c]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    if first.type.kind != "f":
        return reduce(Value.__add__, (x * int(factor) for factor, x in terms))
    result = first if factor == 1 else first * factor
    for factor, x in others:
        result = fma(x, factor, result)
    return result


def _transform(
    e: Emitter,
    node: Node,
    element: Callable[[Shape], Value],
    row_done: Callable[[Shape, list[Value]], None],
) -> None:
    """Multiplies a patch by the node's matrix along each axis.

    `element` reads the patch. `row_done` takes each row of the result, after its leading index.
    """
    f, indices, matrix = e.f, e.indices, node.attrs["matrix"]
    vector = register_type(node.dtype).of(indices.lanes)
    height, width = len(matrix), len(matrix[0])

    def column(*last: Dim) -> list[Value]:
        return [f.value(x.to(vector), vector) for x in [element((i, *last)) for i in range(width)]]

    if len(node.attrs["window"].sizes) == 1:
        values = column()
        row_done((), [_dot(factors, values) for factors in matrix])
        return
    halfway = f.local(vector, height * width)
    with indices.loop(width) as j:
        values = column(j)
        for i, factors in enumerate(matrix):
            f.store(halfway.at(indices.value(i * width + j), vector), _dot(factors, values))
    with indices.loop(height) as row:
        values = [
            f.load(halfway.at(indices.value(row * width + k), vector), vector) for k in range(width)
        ]
        row_done((row,), [_dot(factors, values) for factors in matrix])


def _read_padded(e: Emitter, x: Node, image: Dim, place: Shape, channel: Dim) -> Value:
    """Reads a pixel, or 0 where it lies outside the image."""
    inside = e.indices.holds(*place, *_to_ends(x, place))
    return e.choose(
        x,
        0 if x.dtype.kind in "iu" else 0.0,
        [(inside, partial(e.read, x, (image, *place, channel)))],
    )


def _to_ends(x: Node, place: Shape) -> list[Dim]:
    """Returns how many pixels follow this one along each axis."""
    return [n - 1 - i for n, i in zip(x.shape[1:-1], place, strict=True)]


def _pixel(tile: Shape, place: Shape, side: int, window: Window) -> Shape:
    axes = zip(tile[1:], place, window.dilations, strict=True)
    return tuple(tile_pixel(number, i, side, dilation) for number, i, dilation in axes)


def _to_tiles(e: Emitter, node: Node, tile: Shape, channel: Dim, *_: object) -> None:
    """Transforms one tile of the input, for one vector of channels."""
    (x,), window = node.inputs, node.attrs["window"]

    def element(tap: Shape) -> Value:
        padded = zip(_pixel(tile, tap, window.strides[0], window), window.before, strict=True)
        return _read_padded(e, x, tile[0], tuple(i - low for i, low in padded), channel)

    def store(row: Shape, values: list[Value]) -> None:
        for j, value in enumerate(values):
            e.epilogue((*tile, ravel((*row, j), window.sizes), channel), value)

    _transform(e, node, element, store)


def _convolve_directly(e: Emitter, node: Node, pixel: Shape, channel: Dim) -> Value:
    """Computes one output vector by direct convolution."""
    (_, x, w), window, indices = node.inputs, node.attrs["window"], e.indices
    total = e.f.variable(0.0, F32.of(indices.lanes))
    with indices.loop(w.shape[0]) as k:
        *tap, source = unravel(k, (*window.sizes, x.shape[-1]))
        value = _read_padded(e, x, pixel[0], window.source(pixel[1:], tuple(tap)), source)
        total.set(fma(value, e.read(w, (k, channel)).to(F32), total.get()))
    return total.get()


def _from_tiles(e: Emitter, node: Node, tile: Shape, channel: Dim, *_: object) -> None:
    """Transforms one tile of products into output pixels, for one vector of channels."""
    tiles, matrix, f, indices = node.inputs[0], node.attrs["matrix"], e.f, e.indices
    side, patch = len(matrix), (len(matrix[0]),) * (node.rank - 2)
    vector = register_type(node.dtype).of(indices.lanes)
    results = f.local(vector, side)

    def store(row: Shape, values: list[Value]) -> None:
        def pixel(column: Dim) -> Shape:
            return (tile[0], *_pixel(tile, (*row, column), side, node.attrs["window"]))

        for j, value in enumerate(values):
            f.store(results.at(j, vector), value)
        # The transforms smear an infinity or a NaN over its whole tile, so a row that is not finite
        # is computed again directly. x - x is 0 only for a finite x.
        if vector.kind == "f":
            summed = reduce(Value.__add__, values)
            with f.when(f.any((summed - summed).ne(0.0))), indices.loop(side) as column:
                direct = _convolve_directly(e, node, pixel(column), channel)
                f.store(results.at(indices.value(column), vector), direct)
        for j in range(side):
            with indices.only_where(indices.holds(*_to_ends(node, pixel(j)[1:]))):
                e.epilogue((*pixel(j), channel), f.load(results.at(j, vector), vector))

    _transform(e, node, lambda place: e.read(tiles, (*tile, ravel(place, patch), channel)), store)


def generate_tile_transform(group: Group, context: Context) -> Kernel:
    node, lanes = group.anchor, context.target.lanes
    assert node is not None
    takes_two = node.dtype.kind == "i" and node.shape[-1] % (2 * lanes) == 0
    e = Emitter(group, context, lanes * (1 + takes_two))
    tiled, body = (node, _to_tiles) if node.op == "to_tiles" else (node.inputs[0], _from_tiles)
    grid = tiled.shape[:-2]
    tasks = task_count(context.knobs, product(grid), 32 * tiled.size)
    flush_denormals(e)
    with e.indices.share(product(grid), e.task, tasks) as unit:
        e.indices.sweep(node.shape[-1], partial(body, e, node, unravel(unit, grid)))
    return e.finish("winograd", tasks, 8 * tiled.size)
