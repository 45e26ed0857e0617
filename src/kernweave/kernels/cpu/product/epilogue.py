"""Runs the ops that are fused after a product on its sums, and stores the results."""

from __future__ import annotations

from kernweave.contract.symbolic import Shape, ceil_div, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.product.blocking import Blocking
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

    def finish_tile(self, sums: Value, top: Value, bottom: Value, panel: Value) -> None:
        """Finishes a tile whose sums lie in memory. Only the last panel can need masked vectors."""
        f, indices, columns = self._f, self._indices, self._view.columns
        width, vectors, lanes = (
            self._blocking.width,
            self._blocking.plan.tile.vectors,
            indices.lanes,
        )
        first, element = panel * vectors, sum_type(self._view.kernel)

        def finish(row: Value, number: Value, is_last: bool = False) -> None:
            place = sums.at((row - top) * width + (number - first) * lanes, element)
            self.finish(row, number, f.load(place, element.of(lanes)), is_last)

        whole = indices.value(columns // lanes)  # vectors in a row
        is_whole = (panel + 1) * width <= indices.value(columns)
        with f.when(is_whole), f.loop(top, bottom) as row:
            for place in f.interleaved(vectors):
                finish(row, first + place)
        if columns % width != 0:
            with f.otherwise(), f.loop(top, bottom) as row:
                if not isinstance(columns, int) or columns % width >= lanes:
                    with f.loop(first, whole) as number:
                        finish(row, number)
                if columns % lanes != 0:
                    with f.when(whole < indices.value(ceil_div(columns, lanes))):
                        finish(row, whole, is_last=True)
