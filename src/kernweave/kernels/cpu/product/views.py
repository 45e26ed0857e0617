"""Describes a matmul or a convolution as a batch of [rows, depth] @ [depth, columns] products.

A view maps the product's rows, depth and columns onto the op's own tensors, so one generator serves
all these ops.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from kernweave.contract.symbolic import Dim, Shape, ceil_div, product, unravel
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops.windows import Window
from kernweave.kernels.cpu.routing import Routing
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, Value, word_type
from kernweave.passes.precision.headroom import Fit


class ProductView(ABC):
    """The sizes of an op as a product, and where its operands and results lie."""

    batch: Shape
    rows: Shape
    columns: Dim
    groups = 1  # of a convolution
    runs = 1  # stretches of the depth, within each of which a row is contiguous in memory
    run_length: Dim  # in steps, which are words of the left operand

    def __init__(self, e: Emitter, node: Node) -> None:
        self.e, self.node, (self.left, self.right) = e, node, node.inputs[:2]
        self.headroom: int = node.attrs.get("headroom", 0)
        self.kernel = e.target.micro_kernel(self.left.dtype, self.headroom > 0)
        self.dot, self.word = self.kernel.dot, word_type(self.kernel)

    @property
    def depth(self) -> Dim:
        return self.runs * self.run_length

    def packing(self, width: int) -> Packing:
        """Returns the layout of the right operand as it is stored, in panels of this width."""
        plain = Packing.of(self.right, width, self.groups, self.e.indices.lanes, self.kernel.right)
        fit = Fit.of(self.node.attrs)
        return replace(plain, fit=fit) if fit.spills or fit.outliers else plain

    @property
    def is_plain_float32(self) -> bool:
        """Whether both operands are stored as float32."""
        stored = self.packing(self.e.indices.lanes)
        return self.left.dtype == FLOAT32 and stored == stored.widened

    def right_strides(self) -> tuple[Dim | None, Dim | None]:
        """Returns the strides down a column and across a row, for float32 that lies in memory."""
        return None, None

    def right_address(self, batch: Shape, k: Dim, column: Value) -> Value:
        index = self.right_index(batch, k, self.e.indices.bind(column, self.columns))
        return self.e.address(self.right, index)

    def prepare(self) -> None:  # noqa: B027
        """Emits what each task has to do before it asks for row addresses."""

    def whole_row(self, address: Value) -> Value:
        """Returns where the op's own operand has the row that tiles read at this address."""
        return address

    def matrix_and_rows(self, number: Dim) -> tuple[Dim, Dim]:
        """Returns which matrix one product of the batch reads, and how many rows it has."""
        return number, product(self.rows)

    @abstractmethod
    def row_address(self, batch: Shape, row: Shape, run: Dim) -> Value:
        """Returns the address at which one run of a row of the left operand begins."""

    @abstractmethod
    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        """Returns the index of an element of the right operand. `k` counts numbers, not steps."""

    @abstractmethod
    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        """Returns the index of an element of the op's result."""


class MatmulView(ProductView):
    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        self.batch = self.right.shape[:-2]
        self.rows = node.shape[len(self.batch) : -1]
        # If the depth ends within a word, whatever follows a row meets zeros on the right.
        self.run_length = ceil_div(self.right.shape[-2], self.dot)
        self.columns = self.right.shape[-1]

    def right_strides(self) -> tuple[Dim | None, Dim | None]:
        base = base_of(self.right)
        if self.right.dtype != FLOAT32 or self.e.group.computes(base):
            return None, None
        down, across = element_steps(self.right, self.e.context.strides_of(base))[-2:]
        return down, across

    def row_address(self, batch: Shape, row: Shape, run: Dim) -> Value:
        return self.e.address(self.left, (*batch, *row, 0))

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        return (*batch, k, column)

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*batch, *row, column)


class ConvView(ProductView):
    """A convolution. The batch is its groups, the rows are output pixels, and the runs are taps.

    A tap that falls in the padding points at a row of zeros.
    """

    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        self.window: Window = node.attrs["window"]
        self.groups, window, channels = node.attrs["groups"], self.window, self.left.shape[-1]
        self.batch, self.rows = (self.groups,), node.shape[:-1]
        self.columns, self.run_length = node.shape[-1] // self.groups, channels // self.groups
        self.taps = window.sizes
        pixel_step = element_steps(self.left, e.context.strides_of(base_of(self.left)))[-2]
        is_unbroken = window.before[-1] == window.after[-1] == 0 and window.dilations[-1] == 1
        if is_unbroken and pixel_step == self.run_length == channels:
            # The taps of a row of the window are neighbours in memory, so they form one run.
            self.taps, self.run_length = (*window.sizes[:-1], 1), self.run_length * window.sizes[-1]
        self.run_length //= self.dot
        self.runs = math.prod(self.taps)
        self.zeros: Value | None = None

    def prepare(self) -> None:
        e, lanes = self.e, self.e.indices.lanes
        if any(pad != 0 for pad in self.window.before + self.window.after):
            self.zeros = e.scratch(self.run_length * 4)
            with e.f.loop(0, e.indices.value(ceil_div(self.run_length, lanes))) as number:
                e.f.store(self.zeros.at(number * lanes), e.f.value(0.0, F32.of(lanes)))

    def row_address(self, batch: Shape, row: Shape, run: Dim) -> Value:
        spatial = self.window.source(row[1:], unravel(run, self.taps))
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
    """A matmul in which each row picks its own matrix, as in a mixture of experts."""

    def __init__(self, e: Emitter, node: Node) -> None:
        super().__init__(e, node)
        picks, (matrices, depth, self.columns) = node.inputs[2], self.right.shape
        self.run_length, self.routing = depth // self.dot, Routing(e, picks, matrices)
        self.rows, self.batch = (picks.size,), (self.routing.batches,)

    def matrix_and_rows(self, number: Dim) -> tuple[Dim, Dim]:
        return self.routing.matrix_and_rows(number)

    def _picking_row(self, row: Shape) -> Shape:
        return self.routing.index(self.e.indices.value(row[0]))

    def row_address(self, batch: Shape, row: Shape, run: Dim) -> Value:
        return self.e.address(self.left, (*self._picking_row(row), 0))

    def right_index(self, batch: Shape, k: Dim, column: Dim) -> Shape:
        raise AssertionError("its matrices are constants, and so are packed already")

    def result_index(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*self._picking_row(row), column)


def view_of(e: Emitter) -> ProductView:
    """Returns the view of the op that anchors the emitter's group."""
    assert e.group.anchor is not None
    views = {"matmul": MatmulView, "conv": ConvView, "routed_matmul": RoutedView}
    view: Callable[[Emitter, Node], ProductView] = views[e.group.anchor.op]
    return view(e, e.group.anchor)
