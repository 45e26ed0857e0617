"""Matmuls and convolution, each described as a batch of rows x depth x columns products."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from kernweave.contract.symbolic import Dim, Shape, ceil_div, minimum, product, unravel
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops.windows import Window
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, I64, Value


class ProductView(ABC):
    batch: Shape
    rows: Shape
    columns: Dim
    groups = 1
    segments = 1  # runs of the depth; within one, a row's elements are neighbours in memory
    length: Dim  # of one segment, in 32-bit words of the left operand

    def __init__(self, e: Emitter, node: Node) -> None:
        self.e, (self.left, self.right) = e, node.inputs[:2]
        self.dot = 4 // self.left.dtype.itemsize  # numbers in a word

    def prepare(self) -> None:  # noqa: B027
        """Runs once at the start of each task."""

    def choose(self, number: Dim) -> tuple[Dim, Dim]:
        """Which matrix one product of the batch multiplies, and by how many rows."""
        return number, product(self.rows)

    @abstractmethod
    def row_address(self, batch: Shape, row: Shape, segment: Dim) -> Value: ...

    @abstractmethod
    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape: ...

    @abstractmethod
    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape: ...


class MatmulView(ProductView):
    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        self.batch = self.right.shape[:-2]
        self.rows = node.shape[len(self.batch) : -1]
        self.length, self.columns = self.right.shape[-2] // self.dot, self.right.shape[-1]

    def row_address(self, batch: Shape, row: Shape, segment: Dim) -> Value:
        return self.e.address(self.left, (*batch, *row, 0))

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        return (*batch, k, column)

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*batch, *row, column)


class ConvView(ProductView):
    """Rows are output pixels and segments are taps. A tap in the padding points at zeros."""

    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        self.window: Window = node.attrs["window"]
        self.groups, window, channels = node.attrs["groups"], self.window, self.left.shape[-1]
        self.batch, self.rows = (self.groups,), node.shape[:-1]
        self.columns, self.length = node.shape[-1] // self.groups, channels // self.groups
        self.taps = window.sizes
        pixel_step = element_steps(self.left, e.context.strides_of(base_of(self.left)))[-2]
        unbroken = window.before[-1] == window.after[-1] == 0 and window.dilations[-1] == 1
        if unbroken and pixel_step == self.length == channels:
            self.taps, self.length = (*window.sizes[:-1], 1), self.length * window.sizes[-1]
        self.length //= self.dot
        self.segments = math.prod(self.taps)
        self.zeros: Value | None = None

    def prepare(self) -> None:
        e, lanes = self.e, self.e.indices.lanes
        if any(pad != 0 for pad in self.window.before + self.window.after):
            self.zeros = e.scratch(self.length * 4)
            with e.f.loop(0, e.indices.value(ceil_div(self.length, lanes))) as number:
                e.f.store(self.zeros.at(number * lanes), e.f.value(0.0, F32.of(lanes)))

    def row_address(self, batch: Shape, row: Shape, segment: Dim) -> Value:
        spatial = self.window.source(row[1:], unravel(segment, self.taps))
        channel = batch[0] * (self.left.shape[-1] // self.groups)
        address = self.e.address(self.left, (row[0], *spatial, channel))
        if self.zeros is None:
            return address
        sizes = self.left.shape[1:-1]
        inside = self.e.indices.holds(
            *spatial, *(n - 1 - i for n, i in zip(sizes, spatial, strict=True))
        )
        return address if inside is None else self.e.f.select(inside, address, self.zeros)

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        return (k, batch[0] * self.columns + column)

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*row, batch[0] * self.columns + column)


class RoutedView(ProductView):
    """A batch of products, each of the rows that picked one matrix, so that it is read once.

    There is one for each matrix or, if rows are fewer, for each row that is the first to pick one.
    """

    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        self.picks, (self.matrices, self.length, self.columns) = node.inputs[2], self.right.shape
        self.rows, self.batch = (self.picks.size,), (minimum(self.matrices, self.picks.size),)
        self.members = e.scratch(8 * self.picks.size + 8)

    def _pick(self, row: Value) -> Value:
        index = unravel(self.e.indices.bind(row, self.picks.size), self.picks.shape)
        return self.e.read(self.picks, index).to(I64)

    def choose(self, number: Dim) -> tuple[Dim, Dim]:
        f, indices = self.e.f, self.e.indices
        own, rows, count = indices.value(number), indices.value(self.picks.size), f.variable(0)
        by_row = rows < indices.value(self.matrices)
        matrix = f.select(by_row, self._pick(own), own)
        with f.loop(0, rows) as row:
            f.store(self.members.at(count.get(), I64), row)
            count.set(count.get() + self._pick(row).eq(matrix).to(I64))
        taken = f.select(by_row & f.load(self.members, I64).ne(own), 0, count.get())
        return indices.bind(matrix, self.matrices), indices.bind(taken, self.picks.size + 1)

    def _member(self, row: Shape) -> Shape:
        number = self.e.f.load(self.members.at(self.e.indices.value(row[0]), I64), I64)
        return unravel(self.e.indices.bind(number, self.picks.size), self.picks.shape)

    def row_address(self, batch: Shape, row: Shape, segment: Dim) -> Value:
        return self.e.address(self.left, (*self._member(row), 0))

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        raise AssertionError("its matrices are constants, and so are packed already")

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*self._member(row), column)
