"""Multiplies a few rows by a right operand that is computed at run time, without packing it.

Such a product takes about as long as reading the operand, so the loops follow its order in memory.
A unit of work is a span of columns in one product of the batch, whose sums lie in scratch. If the
operand's rows are dense, a unit takes a few of them at a time and sweeps along them. If its columns
are dense, it takes the dot products of a few columns at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    ceil_div,
    clamp,
    estimate,
    maximum,
    minimum,
    product,
    unravel,
)
from kernweave.ir.graph import FLOAT32
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import even_sizes
from kernweave.kernels.cpu.product.views import ProductView
from kernweave.kernels.cpu.row_products import (
    dots,
    either_way,
    first_lanes,
    is_few,
    lane_totals,
    lookahead,
    sum_of_rows,
)
from kernweave.kernels.cpu.schedule import TASK_WORK, task_count
from kernweave.kernels.emitter import Kernel
from kernweave.kernels.long_sums import BLOCK_TERMS, Carries
from kernweave.loopir.function import F32, F64, POINTER, Value
from kernweave.loopir.indices import THREADS

_ROW_COUNTS = (0, 1, 2, 4, 8, 16)  # the limits that the tuner tries
_SUMS = 4096  # in one unit, so that they stay in the L1 cache
_NARROWEST_SPAN = 32  # columns
# A sweep takes about so many elements of each block, and at least so many rows of the operand.
# More long rows at once would evict each other, since they often share the L1 cache's sets.
_SWEPT, _FEWEST_STEPS = 4096, 4
_DOTS = 4  # columns whose dot products share the loads of a row


def most_rows_in_place(view: ProductView) -> int:
    """Returns the rows up to which the right operand is read where it lies, which may be 0."""
    e, (down, across) = view.e, view.right_strides()
    has_long_columns = down == 1 and estimate(view.depth) >= 2 * e.indices.lanes
    if view.right.static or view.left.dtype != FLOAT32 or None in (down, across):
        return 0
    if across != 1 and not has_long_columns:
        return 0
    # Packing is cheap if the operand is in cache, and then fewer rows repay it.
    is_large = 4 * estimate(view.depth * view.columns) > e.target.l2_bytes // 2
    default = 8 if is_large and across == 1 else 4
    return e.context.knobs.choose("in_place_rows", default, _ROW_COUNTS)


class InPlace:
    """Generates the kernel, for at most `most_rows` rows."""

    def __init__(self, view: ProductView, most_rows: int) -> None:
        self._view, self._e = view, view.e
        self._f, self._indices, self._lanes = view.e.f, view.e.indices, view.e.indices.lanes
        self._rows, self._products = product(view.rows), product(view.batch)
        self._most_rows = self._rows if isinstance(self._rows, int) else most_rows
        down, across = view.right_strides()
        pitch, self._has_dense_rows = down if across == 1 else across, across == 1
        assert pitch is not None
        self._pitch = pitch

        # Columns are taken a strip at a time, and rows as many at a time as fill eight registers.
        needed = ceil_div(view.columns, self._lanes) if self._has_dense_rows else 1
        self._vectors = min(max(needed, 1), 4) if isinstance(needed, int) else 4
        height = 8 // (self._vectors if self._has_dense_rows else _DOTS)
        self._height = max(*even_sizes(self._most_rows, height), 1)

        strip, columns = self._vectors * self._lanes, view.columns
        # With few rows the time goes into reading the operand, not into multiplying.
        self._effort = self._products * view.depth * columns * (self._rows + 8)
        wanted = minimum(self._effort // TASK_WORK + 1, THREADS.expr)
        shares = ceil_div(wanted, maximum(self._products, 1))
        widest = _SUMS // clamp(self._rows, 1, self._most_rows or 1)
        self._spans = minimum(
            shares * ceil_div(columns, widest * shares),
            ceil_div(columns, max(strip, _NARROWEST_SPAN)),
        )
        self._strips = ceil_div(columns, strip)
        width = ceil_div(self._strips, maximum(self._spans, 1)) * strip
        self._sums_pitch = self._f.opaque(self._indices.value(width))
        floats = minimum(self._rows, self._most_rows) * width
        self._blocks = maximum(ceil_div(view.depth, BLOCK_TERMS), 1)
        self._carries = Carries(view.depth, BLOCK_TERMS)
        self._sums = self._e.scratch(4 * floats)
        self._totals = self._e.scratch(8 * floats * self._carries.copies(self._blocks))
        self._table = self._e.scratch(8 * self._most_rows)

    def kernel(self) -> Kernel:
        e, indices, view = self._e, self._indices, self._view
        units = self._products * self._spans
        tasks = task_count(e.context.knobs, units, self._effort) * minimum(self._rows, 1)
        flush_denormals(e)
        with indices.share(units, e.task, tasks) as unit:
            number, span = unravel(unit, (self._products, self._spans))
            first, end = (
                e.f.opaque(indices.value((span + n) * self._strips // self._spans)) * self._vectors
                for n in (0, 1)
            )
            number = indices.bind(e.f.opaque(indices.value(number)), self._products)
            self._compute(unravel(number, view.batch), first, end)
        return e.finish(view.node.op, tasks, 2 * view.node.size * view.depth)

    def _compute(self, batch: Shape, first: Value, end: Value) -> None:
        """Computes and finishes the vectors of columns from `first` to before `end`."""
        f, indices, view, lanes = self._f, self._indices, self._view, self._lanes
        width, blocks = self._sums_pitch, indices.value(self._blocks)
        floats = indices.value(self._rows) * width
        with indices.loop(self._rows) as row:
            address = view.row_address(batch, unravel(row, view.rows), 0)
            f.store(self._table.at(indices.value(row), POINTER), address)
        with f.loop(0, floats, lanes) as place:
            f.store(self._sums.at(place), f.value(0.0, F32.of(lanes)))
        columns = f.min(end * lanes, indices.value(view.columns)) - first * lanes
        add = self._add_rows if self._has_dense_rows else self._add_columns
        with f.loop(0, blocks) as block:
            top = block * BLOCK_TERMS
            matrix = view.right_address(batch, indices.bind(top, view.depth), first * lanes)
            add(matrix, top, f.min(indices.value(view.depth) - top, BLOCK_TERMS), columns)
            for carry in self._carries.after(block, blocks):
                with f.loop(0, floats, lanes) as place:
                    carry.move(self._sums.at(place), self._totals.at(place, F64), lanes)

        def finish(row: Dim, column: Dim, number: Value, _: int) -> None:
            place = self._sums.at(indices.value(row) * width + (number - first) * lanes)
            point = view.result_index(batch, unravel(row, view.rows), column)
            self._e.epilogue(point, f.load(place, F32.of(lanes)))

        with indices.loop(self._rows) as row:
            indices.sweep(view.columns, partial(finish, row), first, end)

    def _row_groups(self, step: Value) -> Iterator[tuple[list[Value], list[Value]]]:
        """Loops over groups of rows, and yields their addresses at a step and those of their sums.

        Rows past the last repeat it.
        """
        f, rows, width = self._f, self._indices.value(self._rows), self._sums_pitch
        for is_single in either_way(is_few(self._indices, self._rows, 1)):
            height = 1 if is_single else self._height
            with f.loop(0, 1 if is_single else rows, height) as top:
                numbers = [top, *(f.min(top + n, rows - 1) for n in range(1, height))]
                starts = [f.load(self._table.at(n, POINTER), POINTER).at(step) for n in numbers]
                yield starts, [self._sums.at(n * width) for n in numbers]

    def _add(self, places: list[Value], vectors: list[Value]) -> None:
        """Adds to the sums. All loads come first, since a repeated row must count only once."""
        f, pairs = self._f, zip(places, vectors, strict=True)
        totals = [f.load(place, vector.type) + vector for place, vector in pairs]
        for place, total in zip(places, totals, strict=True):
            f.store(place, total)

    def _add_rows(self, matrix: Value, top: Value, steps: Value, columns: Value) -> None:
        f, lanes, pitch = self._f, self._lanes, self._indices.value(self._pitch)
        strip, offsets = self._vectors * lanes, range(0, self._vectors * lanes, lanes)
        taken = self._indices.value(
            maximum(_SWEPT // maximum(self._view.columns, 1), _FEWEST_STEPS)
        )
        with f.loop(0, (steps + taken - 1) / taken) as sweep, f.loop(0, columns, strip) as left:
            k = sweep * taken
            corner, count = matrix.at(k * pitch + left), f.min(steps - k, taken)
            is_ragged = self._view.columns % strip != 0 and columns - left < strip
            for is_masked in either_way(is_ragged):
                remaining = columns - left
                masks = [first_lanes(remaining - n, lanes) if is_masked else None for n in offsets]
                for starts, sums in self._row_groups(top + k):
                    added = sum_of_rows(self._e, starts, count, corner, pitch, masks)
                    self._add([row.at(left + n) for row in sums for n in offsets], added)

    def _add_columns(self, matrix: Value, top: Value, steps: Value, columns: Value) -> None:
        f, lanes, pitch = self._f, self._lanes, self._indices.value(self._pitch)
        ahead = lookahead(pitch, self._indices.value(self._view.right.size))
        with f.loop(0, columns, _DOTS) as left:
            lines = [matrix.at(f.min(left + n, columns - 1) * pitch) for n in range(_DOTS)]
            for starts, sums in self._row_groups(top):
                partial_sums = dots(lines, starts, steps, lanes, ahead)
                totals = map(lane_totals, zip(*partial_sums, strict=True))
                added = [f.shuffle(x, x, range(_DOTS)) for x in totals]
                self._add([row.at(left) for row in sums], added)
