"""Transposes squares of elements in registers, so that strided tensors move as whole vectors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.nest import Counters, Loop, Nest
from kernweave.loopir.function import Function, Operand, Type, Value
from kernweave.loopir.shuffles import first_lanes, picked, transposed


@dataclass(frozen=True)
class _Square:
    """Moves a square, or the part of one that lies within a tensor, between rows and columns."""

    f: Function
    type: Type  # of a whole row or column
    row: Callable[[Operand], Value]  # gives a row's address
    column: Callable[[Operand], Value]  # gives a column's address in the crossed tensor
    column_step: Dim | None
    out: bool  # whether the rows are read and the columns written

    def move(self, height: int, width: int) -> None:
        f, lanes = self.f, self.type.lanes
        rows = [(self.row(n), width) for n in range(height)]
        # Short columns that follow each other in memory, such as RGB pixels, move as one run.
        is_run = self.column_step == height < lanes
        if is_run:
            size, start = height * width, self.column(0)
            columns = [(start.at(n, self.type.of(1)), size - n) for n in range(0, size, lanes)]
        else:
            columns = [(self.column(n), height) for n in range(width)]
        sources, results = (rows, columns) if self.out else (columns, rows)
        vectors = [f.load(at, self.type, first_lanes(f, count, lanes)) for at, count in sources]
        if not is_run:
            vectors = transposed(f, vectors + vectors[-1:] * (lanes - len(vectors)))
        elif self.out:
            order = [n % height * lanes + n // height for n in range(height * lanes)]
            vectors = [picked(vectors, order[n : n + lanes]) for n in range(0, size, lanes)]
        else:
            vectors = [picked(vectors, range(n, height * lanes, height)) for n in range(height)]
        for (address, count), vector in zip(results, vectors, strict=False):
            f.store(address, vector, first_lanes(f, count, lanes))

    def move_singly(self, height: Operand, width: Operand) -> None:
        """Moves element by element, which takes far less code than masks of open sizes do."""
        f, element = self.f, self.type.of(1)
        with f.loop(0, height) as i, f.loop(0, width) as j:
            places = self.row(i).at(j, element), self.column(j).at(i, element)
            source, result = places if self.out else places[::-1]
            f.store(result, f.load(source, element))


class Bands:
    """Lets a map treat its crossed tensors like the others, by passing them through scratch.

    A crossed tensor is strided `along` the vectorised loop and contiguous `across` it. The map
    works in bands that are as high as a vector is wide, and `run` vectors long. A crossed tensor's
    band is transposed square by square on its way into scratch or out of it. A plain copy
    `is_direct`: its other tensor takes the place of the scratch, and nothing is left to compute.
    """

    def __init__(self, e: Emitter, nest: Nest, along: Loop, across: Loop, run: int) -> None:
        self._e, self._nest, self._along, self._across, self._run = e, nest, along, across, run
        self._accesses, lanes = nest.crossed(along, across), e.indices.lanes
        self._types = {x: elementwise.memory_type(x.dtype).of(lanes) for x in self._accesses}
        self._others = [n for n in range(len(nest.tensors)) if n not in self._accesses.values()]
        self.is_direct = (
            [x.op for x in e.group.nodes] == ["copy"]
            and [along.steps[n] for n in self._others] == [1]
            and across.steps[self._others[0]] is not None
            and None not in nest.tensors
        )
        size = 0 if self.is_direct else lanes * run * lanes
        self._buffers = {x: e.scratch(size * x.dtype.itemsize) for x in self._types}

    def _in_scratch(self, node: Node, row: Operand, vector: Value) -> Value:
        return self._buffers[node].at(vector + row * self._run, self._types[node])

    def redirect(self, row: Value, vector: Value) -> None:
        """Sends the crossed tensors' next accesses to this place in the band."""
        self._e.redirected = {node: self._in_scratch(node, row, vector) for node in self._accesses}

    def transfer(self, counters: Counters, top: Value, first: Value, out: bool) -> None:
        """Brings in the band that starts at row `top` and vector `first`, or writes it `out`."""
        f, indices, lanes = self._e.f, self._e.indices, self._e.indices.lanes
        rows, columns = self._across.extent, self._along.extent
        nodes = [node for node in self._accesses if (node in self._e.group.stored) == out]
        if not nodes:
            return

        def squares(height: int | Value, _: Dim, vector: Value, __: int) -> None:
            left = vector * lanes
            corner = {
                **counters,
                self._along: indices.bind(left, columns),
                self._across: indices.bind(top, rows),
            }
            width = lanes if indices.mask is None else self._remainder(columns)
            for node in nodes:
                square = self._square(node, corner, vector - first, out)
                if isinstance(height, int) and isinstance(width, int):
                    square.move(height, width)
                else:
                    square.move_singly(height, width)

        if not isinstance(rows, int) or rows >= lanes:
            with f.when(top + lanes <= indices.value(rows)):
                indices.sweep(columns, partial(squares, lanes), first, first + self._run)
        if rows % lanes != 0:
            with f.when(top + lanes > indices.value(rows)):
                last = partial(squares, self._remainder(rows))
                indices.sweep(columns, last, first, first + self._run)

    def _square(self, node: Node, corner: Counters, vector: Value, out: bool) -> _Square:
        access = self._accesses[node]
        row: Callable[[Operand], Value] = partial(self._in_scratch, node, vector=vector)
        if self.is_direct:
            row = partial(self._address, self._others[0], corner, self._across)
        column = partial(self._address, access, corner, self._along)
        return _Square(self._e.f, self._types[node], row, column, self._along.steps[access], out)

    def _remainder(self, extent: Dim) -> int | Value:
        rest = extent % self._e.indices.lanes
        return rest if isinstance(rest, int) else self._e.indices.value(rest)

    def _address(self, access: int, corner: Counters, loop: Loop, steps: Operand) -> Value:
        """Returns the address of an access, so many steps of a loop past a square's corner."""
        e, node = self._e, self._nest.tensors[access]
        assert node is not None
        offset = e.indices.value(self._nest.offset(access, corner))
        offset += e.indices.value(loop.steps[access] or 0) * steps
        return e.argument(node).at(offset, elementwise.memory_type(node.dtype))
