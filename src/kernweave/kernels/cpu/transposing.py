"""Transposes squares of elements in registers, so that strided tensors move as whole vectors."""

from __future__ import annotations

from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.nest import Counters, Loop, Nest
from kernweave.loopir.function import Function, Operand, Value


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors, by interleaving its two halves log2(lanes) times."""
    lanes, half = len(rows), len(rows) // 2
    picks = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + half], pick) for i in range(half) for pick in picks]
    return rows


class Bands:
    """Lets a map treat its crossed tensors like the others, by passing them through scratch.

    A crossed tensor is strided `along` the vectorised loop and contiguous `across` it. The map
    works in bands that are as high as a vector is wide, and `run` vectors long. A crossed tensor's
    band is transposed square by square on its way into scratch or out of it.
    """

    def __init__(self, e: Emitter, nest: Nest, along: Loop, across: Loop, run: int) -> None:
        self._e, self._nest, self._along, self._across, self._run = e, nest, along, across, run
        self._accesses, lanes = nest.crossed(along, across), e.indices.lanes
        self._types = {x: elementwise.memory_type(x.dtype).of(lanes) for x in self._accesses}
        self._buffers = {x: e.scratch(lanes * run * lanes * x.dtype.itemsize) for x in self._types}

    def _place(self, node: Node, row: Operand, vector: Value) -> Value:
        return self._buffers[node].at(vector + row * self._run, self._types[node])

    def redirect(self, row: Value, vector: Value) -> None:
        """Sends the crossed tensors' next accesses to this place in the band."""
        self._e.redirected = {node: self._place(node, row, vector) for node in self._accesses}

    def transfer(self, counters: Counters, top: Value, first: Value, out: bool) -> None:
        """Brings in the band that starts at row `top` and vector `first`, or writes it `out`."""
        f, indices, rows = self._e.f, self._e.indices, self._across.extent
        nodes = [node for node in self._accesses if (node in self._e.group.stored) == out]
        if not nodes:
            return

        def squares(row_mask: Value | None, _: Dim, vector: Value, __: int) -> None:
            left = vector * indices.lanes
            width = indices.value(self._along.extent) - left
            corner = {
                **counters,
                self._along: indices.bind(left, self._along.extent),
                self._across: indices.bind(top, rows),
            }
            for node in nodes:
                lines = self._lines_in_tensor(node, corner, width)
                places = [self._place(node, row, vector - first) for row in range(indices.lanes)]
                if out:
                    self._write_square(node, places, lines, row_mask, width)
                else:
                    self._read_square(node, lines, places, row_mask)

        with f.when(top + indices.lanes <= indices.value(rows)):
            indices.sweep(self._along.extent, partial(squares, None), first, first + self._run)
        if rows % indices.lanes != 0:
            with f.otherwise():
                mask = indices.last_lanes(rows)
                indices.sweep(self._along.extent, partial(squares, mask), first, first + self._run)

    def _lines_in_tensor(self, node: Node, corner: Counters, width: Value) -> list[Value]:
        """Returns the addresses of a square's columns. Those past `width` repeat the last."""
        e, indices, access = self._e, self._e.indices, self._accesses[node]
        start = indices.value(self._nest.offset(access, corner))
        step = indices.value(self._along.steps[access] or 0)
        is_ragged = indices.mask is not None
        columns = (e.f.min(i, width - 1) if is_ragged else i for i in range(indices.lanes))
        return [e.argument(node).at(start + step * i, self._types[node].of(1)) for i in columns]

    def _read_square(
        self, node: Node, lines: list[Value], places: list[Value], row_mask: Value | None
    ) -> None:
        f = self._e.f
        columns = [f.load(line, self._types[node], row_mask) for line in lines]
        for place, row in zip(places, transposed(f, columns), strict=True):
            f.store(place, row)

    def _write_square(
        self,
        node: Node,
        places: list[Value],
        lines: list[Value],
        row_mask: Value | None,
        width: Value,
    ) -> None:
        f, indices = self._e.f, self._e.indices
        rows = [f.load(place, self._types[node]) for place in places]
        for i, column in enumerate(transposed(f, rows)):
            with indices.only_where(None if indices.mask is None else width > i):
                f.store(lines[i], column, row_mask)
