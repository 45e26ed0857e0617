"""Multiplies a single row by a right operand that is computed at run time, without packing it."""

from __future__ import annotations

from kernweave.contract.symbolic import Shape, estimate
from kernweave.ir.graph import FLOAT32
from kernweave.kernels.cpu.product.blocking import Blocking, DepthBlock
from kernweave.kernels.cpu.row_products import dot_products, first_lanes, is_few, sum_of_rows
from kernweave.loopir.function import F32, Value


class InPlace:
    """Adds blocks of depth to the row's sums, which are laid out as a register tile leaves them."""

    def __init__(self, blocking: Blocking, batch: Shape) -> None:
        self._blocking, self._batch, self._view = blocking, batch, blocking.view
        self._e, self._f, self._indices = blocking.e, blocking.e.f, blocking.e.indices
        right, view = blocking.right, blocking.view
        down, across = (None, None) if right.are_ready else right.strides()
        self._has_dense_rows = across == 1
        has_long_columns = down == 1 and estimate(view.depth) >= 2 * self._indices.lanes
        self._pitch = down if self._has_dense_rows else across if has_long_columns else None
        is_possible = self._pitch is not None and view.left.dtype == FLOAT32
        # Whether the product is computed in this way, which the sizes may decide at run time.
        self.applies = is_possible and is_few(self._indices, blocking.rows, 1)

    def add_block(self, block: DepthBlock, panel: Value, row: Value, sums: Value) -> None:
        """`row` is the address of the block's part of the row."""
        e, f, indices, view = self._e, self._f, self._indices, self._view
        assert self._pitch is not None
        width, lanes, pitch = self._blocking.width, indices.lanes, indices.value(self._pitch)
        step, remaining = indices.bind(block.start, view.depth), indices.value(view.columns)
        matrix = self._blocking.right.element_address(self._batch, step, panel * width)
        remaining -= panel * width

        def add(place: Value, added: Value) -> None:
            earlier = f.select(block.number.ne(0), f.load(place, F32.of(lanes)), 0.0)
            f.store(place, earlier + added)

        def add_rows(masks: list[Value | None]) -> None:
            for number, total in enumerate(sum_of_rows(e, row, block.length, matrix, pitch, masks)):
                add(sums.at(number * lanes), total)

        if self._has_dense_rows:
            with f.when(remaining >= width):
                add_rows([None] * (width // lanes))
            if view.columns % width != 0:
                with f.otherwise():
                    add_rows([first_lanes(remaining - n, lanes) for n in range(0, width, lanes)])
        else:
            with f.loop(0, f.min(remaining, width), lanes) as first:
                start, columns = matrix.at(first * pitch), remaining - first
                add(sums.at(first), dot_products(e, row, block.length, start, pitch, columns))
