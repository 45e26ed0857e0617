"""Runs the ops that are fused after a product on its sums, and stores the results."""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.contract.symbolic import Shape, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.product.blocking import Blocking
from kernweave.kernels.cpu.row_products import either_way
from kernweave.loopir.function import Operand, Value, sum_type

_SINGLE_INSTRUCTIONS = {"add", "sub", "mul", "max", "min", "neg", "abs", "copy"}
_MOST_CHEAP_OPS = 6


def is_cheap(group: Group) -> bool:
    """Tells whether the epilogue is so short that its code can be repeated for a whole tile."""
    ops = [node for node in group.members if node is not group.anchor]
    are_simple = all(x.op in _SINGLE_INSTRUCTIONS and x.dtype.itemsize == 4 for x in ops)
    return are_simple and len(ops) <= _MOST_CHEAP_OPS and not group.inlined


class Epilogue:
    """Finishes the results of one product of the batch."""

    def __init__(self, blocking: Blocking, batch: Shape) -> None:
        self._blocking, self._batch, self._view = blocking, batch, blocking.view
        self._e, self._f, self._indices = blocking.e, blocking.e.f, blocking.e.indices

    def finish(self, row: Value, number: Operand, sums: Value, is_last: bool = False) -> None:
        """Finishes one vector of a row. With `is_last`, it is the partial one at the row's end."""
        indices, view = self._indices, self._view
        index = unravel(indices.bind(row, self._blocking.rows), view.rows)
        with indices.vector(number, view.columns, partial=False) as column:
            if is_last:
                indices.mask = indices.last_lanes(view.columns)
            self._e.epilogue(view.result_index(self._batch, index, column), sums)

    def _finish_stored(
        self, sums: Value, row: Value, panel: Value, number: Value, is_last: bool = False
    ) -> None:
        """Finishes one vector of a row whose sums for this panel lie at `sums`."""
        lanes, element = self._indices.lanes, sum_type(self._view.kernel)
        place = sums.at(number * lanes - panel * self._blocking.width, element)
        self.finish(row, number, self._f.load(place, element.of(lanes)), is_last)

    def _each_row(self, sums: Value, top: Value, bottom: Value) -> Iterator[tuple[Value, Value]]:
        """Loops over a tile's rows, and yields the address of each one's sums and its number."""
        with self._f.loop(top, bottom) as row:
            yield sums.at((row - top) * self._blocking.width, self._view.word), row

    def is_whole(self, panel: Value) -> Value | bool:
        """Tests whether all of a panel's columns exist."""
        width, columns = self._blocking.width, self._view.columns
        if isinstance(columns, int) and (columns < width or columns % width == 0):
            return columns >= width
        return (panel + 1) * width <= self._indices.value(columns)

    def finish_ragged(self, sums: Value, top: Value, bottom: Value, panel: Value) -> None:
        """Finishes a tile of a last panel that is not whole."""
        f, columns, lanes = self._f, self._view.columns, self._indices.lanes
        whole = self._indices.value(columns // lanes)  # vectors in a row
        for line, row in self._each_row(sums, top, bottom):
            if not isinstance(columns, int) or columns % self._blocking.width >= lanes:
                with f.loop(panel * self._blocking.plan.tile.vectors, whole) as number:
                    self._finish_stored(line, row, panel, number)
            if columns % lanes != 0:
                with f.when(self._indices.value(columns % lanes) > 0):
                    self._finish_stored(line, row, panel, whole, is_last=True)

    def finish_tile(self, sums: Value, top: Value, bottom: Value, panel: Value) -> None:
        """Finishes a tile whose sums lie in memory."""
        vectors = self._blocking.plan.tile.vectors
        for is_whole in either_way(self.is_whole(panel)):
            if not is_whole:
                self.finish_ragged(sums, top, bottom, panel)
                continue
            for line, row in self._each_row(sums, top, bottom):
                for place in self._f.interleaved(vectors):
                    self._finish_stored(line, row, panel, panel * vectors + place)
