"""Matmul and convolution, each described as a batch of rows x depth x columns products."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops import Window
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.loop import F32, Value
from kernweave.symbolic import Dim, Shape, ceil_div, unravel


class ProductView(ABC):
    batch: Shape
    rows: Shape
    columns: Dim
    groups = 1
    segments = 1  # runs of the depth; within one, a row's elements are neighbours in memory
    length: Dim  # of one segment, in 32-bit words of the left operand

    def __init__(self, e: Emitter, node: Node) -> None:
        self.e, (self.left, self.right) = e, node.inputs
        self.dot = 4 // self.left.dtype.itemsize  # numbers in a word

    def prepare(self) -> None:  # noqa: B027
        """Runs once at the start of each task."""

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
        e, lanes = self.e, self.e.ix.lanes
        if any(pad != 0 for pad in self.window.before + self.window.after):
            self.zeros = e.scratch(self.length * 4)
            with e.f.loop(0, e.ix.value(ceil_div(self.length, lanes))) as number:
                e.f.store(self.zeros.at(number * lanes), e.f.value(0.0, F32.of(lanes)))

    def row_address(self, batch: Shape, row: Shape, segment: Dim) -> Value:
        spatial = self.window.source(row[1:], unravel(segment, self.taps))
        channel = batch[0] * (self.left.shape[-1] // self.groups)
        address = self.e.address(self.left, (row[0], *spatial, channel))
        if self.zeros is None:
            return address
        sizes = self.left.shape[1:-1]
        inside = self.e.ix.holds(
            *spatial, *(n - 1 - i for n, i in zip(sizes, spatial, strict=True))
        )
        return address if inside is None else self.e.f.select(inside, address, self.zeros)

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        return (k, batch[0] * self.columns + column)

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*row, batch[0] * self.columns + column)
