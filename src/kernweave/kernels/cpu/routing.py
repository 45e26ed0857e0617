"""Sorts the rows of a routed product into batches, so that each matrix is read only once."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, Shape, minimum, unravel
from kernweave.ir.graph import Node
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import I64, Value


class Routing:
    """Has a batch for each matrix, with the rows that pick it.

    If there are fewer rows than matrices, it has one for each row instead, which is empty unless
    that row is the first to pick its matrix.
    """

    def __init__(self, e: Emitter, picks: Node, matrices: Dim) -> None:
        self.e, self.picks, self.matrices = e, picks, matrices
        self.batches = minimum(matrices, picks.size)
        self._rows = e.scratch(8 * picks.size + 8)

    def _pick(self, row: Value) -> Value:
        index = unravel(self.e.indices.bind(row, self.picks.size), self.picks.shape)
        return self.e.read(self.picks, index).to(I64)

    def matrix_and_rows(self, number: Dim) -> tuple[Dim, Dim]:
        """Lists a batch's rows. Returns which matrix it reads, and how many rows it has."""
        f, indices = self.e.f, self.e.indices
        place, rows, count = indices.value(number), indices.value(self.picks.size), f.variable(0)
        by_row = rows < indices.value(self.matrices)
        matrix = f.select(by_row, self._pick(place), place)
        with f.loop(0, rows) as row:
            f.store(self._rows.at(count.get(), I64), row)
            count.set(count.get() + self._pick(row).eq(matrix).to(I64))
        # An earlier row that picks the same matrix has a batch that covers this row too.
        is_repeat = by_row & f.load(self._rows, I64).ne(place)
        taken = f.select(is_repeat, 0, count.get())
        return indices.bind(matrix, self.matrices), indices.bind(taken, self.picks.size + 1)

    def index(self, row: Value) -> Shape:
        """Returns the index, in the op's own tensors, of one of the listed rows."""
        number = self._rows.word(row)
        return unravel(self.e.indices.bind(number, self.picks.size), self.picks.shape)
