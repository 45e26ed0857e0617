"""What every GPU kernel has: its parameters, its blocks' and threads' shares, and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernweave.contract.symbolic import Dim, Shape, minimum, product
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import offset_of
from kernweave.kernels.emitter import Context, Emitter, Kernel, Launch
from kernweave.kernels.gpu.indices import GridIndices
from kernweave.kernels.gpu.launch import choose_grid, dividing_lanes
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import I64, POINTER, U8, Value
from kernweave.loopir.grid import MOST_SHARED_BYTES, WIDEST_ACCESS, GridFunction, Triple


def _padded_size(anchor: Node | None) -> list[Dim]:
    """Returns the size of a window's padded input, which indices cover but no tensor holds."""
    if anchor is None or "window" not in anchor.attrs:
        return []
    window, (images, *spatial, channels) = anchor.attrs["window"], anchor.inputs[0].shape
    sides = zip(spatial, window.before, window.after, strict=True)
    return [product([images, *(n + low + high for n, low, high in sides), channels])]


class GridEmitter(Emitter):
    """The emitter of one GPU kernel. `thread` is a thread's number within its block."""

    f: GridFunction
    indices: GridIndices

    def __init__(self, group: Group, context: Context, block: Triple, lanes: int) -> None:
        super().__init__(group, context, lanes)
        self.f = f = GridFunction(block)
        self._status, self._step = Value(f, POINTER), Value(f, I64)
        self.indices = GridIndices(f, self._status, lanes)
        self.threads, self._fixed_grid = math.prod(block), choose_grid(context.knobs)
        self.thread = self.indices.bind(f.linear("tid", block), self.threads)
        self._grid: Shape = (0, 1, 1)
        self._extents: list[Dim] = []
        self._shared, self.shared_top, self._shared_bytes = f.shared_memory(), 0, 0
        f.has_aliases = not context.overwriting.isdisjoint(group.stored)
        if f.has_aliases:
            # Later kernels run even after a failed index check, but must leave the inputs alone.
            with f.when(f.load(self._status, I64).ne(0)):
                f.effect("return")

    def argument(self, node: Node, packing: Packing | None = None) -> Value:
        return self._arguments.setdefault((node, packing), Value(self.f, POINTER))

    def _check_code(self, number: int) -> Value:
        """Puts the step's number in a failed check's code, since later kernels still run."""
        return (self._step << 32) + number

    def _access(self, node: Node, index: Shape) -> tuple[Value, int]:
        address, lanes = super()._access(node, index)
        start = self.indices.run_start(offset_of(index, self.context.strides_of(node)))
        if lanes == 1 or start is None:
            return address, lanes
        return self.f.aligned(address, dividing_lanes(lanes, start) * node.dtype.itemsize), lanes

    def shared(self, size: int) -> Value:
        """Allocates bytes of the block's shared memory. Setting `shared_top` back frees them."""
        start = self.shared_top
        self.shared_top += -(-size // WIDEST_ACCESS) * WIDEST_ACCESS
        self._shared_bytes = max(self._shared_bytes, self.shared_top)
        assert self._shared_bytes <= MOST_SHARED_BYTES
        return self._shared.at(start, U8)

    @contextmanager
    def tiles(self, count: Dim, most_blocks: int | None = None) -> Iterator[Dim]:
        """Opens a loop over this block's share of `count` tiles, and sizes the grid.

        By default each tile has a block of its own.
        """
        f, indices = self.f, self.indices
        self._extents.append(count)
        self._grid = self._fixed_grid or (minimum(count, most_blocks or count), 1, 1)
        if self._grid == (count, 1, 1):
            yield indices.bind(f.special("ctaid.x"), count)
            return
        first = f.linear("ctaid", self._fixed_grid or (1, 1, 1))
        with indices.stride(first, count, indices.short(product(self._grid))) as tile:
            yield tile

    def each(self, count: int, unrolled: int = 1) -> Iterator[Dim]:
        """Yields this thread's share of `count` places. Neighbouring threads take neighbours.

        It unrolls up to `unrolled` places for each thread, and makes a loop for more.
        """
        if count > unrolled * self.threads:
            with self.indices.stride(self.indices.short(self.thread), count, self.threads) as place:
                yield place
            return
        for first in range(0, count, self.threads):
            with self.indices.only_where(self.indices.holds(count - 1 - first - self.thread)):
                yield first + self.thread

    def kernel(self, kind: str, flops: Dim) -> Kernel:
        """Finishes the kernel. Only now are all of its parameters known."""
        scalars, tensors = self.indices.scalars, [node.size for node, _ in self._arguments]
        self.f.parameters = [self._status, self._step, *scalars.values(), *self._arguments.values()]
        sizes = (x.size for x in (*self.group.members, *self.group.inlined))
        spans = [product(self.group.domain), *_padded_size(self.group.anchor), *self._extents]
        extents = dict.fromkeys([*spans, *tensors, *sizes])
        launch = Launch(self._grid, self.f.block, self._shared_bytes, list(scalars), list(extents))
        return replace(self.finish(kind, product(self._grid), flops), launch=launch)
