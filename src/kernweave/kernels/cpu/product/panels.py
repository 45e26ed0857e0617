"""A product's right operand, as panels of columns that the register tile reads.

A constant is packed while compiling. An operand that is computed at run time is packed by a kernel
of its own before the product if it is large and many rows use it, and otherwise by each task, one
block at a time.
"""

from __future__ import annotations

from functools import partial

from kernweave.contract.symbolic import Dim, Shape, ceil_div, product, unravel
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.ops.products import HALF_FLOATS
from kernweave.kernels.cpu.product.views import ProductView
from kernweave.kernels.cpu.row_products import either_way
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Kernel
from kernweave.loopir.function import F32, I32, I64, U8, Operand, Value
from kernweave.loopir.shuffles import transposed

_STEPS_PER_UNIT = 16  # of a panel, in one unit of work of the packing kernel
# The steps that a task packs of one panel before it turns to the next, if the operand's rows are
# dense and if its columns are.
_STEPS_ACROSS, _STEPS_DOWN = 4, 4096


class Panels:
    """Finds or packs the panels, each of which is `width` columns wide."""

    def __init__(self, view: ProductView, width: int, tensor: Node | None) -> None:
        """`tensor` holds the panels if an earlier kernel packs them."""
        self._view, self._e, self._tensor = view, view.e, tensor
        packing = view.packing(width)
        self.packing = packing if view.right.static else packing.widened
        self.are_ready = view.right.static or tensor is not None  # packed before the product starts
        self._count, self._depth = ceil_div(view.columns, width), view.depth

    @staticmethod
    def tensor_for(view: ProductView, width: int) -> Node:
        """Returns a tensor, outside the graph, with room for all the panels."""
        panels = product(view.batch) * ceil_div(view.columns, width)
        shape = (panels, view.depth * width * view.kernel.word_bytes // 4)
        return Node("panels", (), {}, FLOAT32, shape, (), False)

    def bytes_in(self, steps: Value) -> Value:
        """Returns the size of so many steps of a panel, with their headers."""
        packing = self.packing
        headers = (steps + (packing.group - 1)) / packing.group if packing.group else 0
        return steps * packing.step_bytes + headers * packing.header_bytes

    def address(self, matrix: Dim, panel: Value, step: Value) -> Value:
        """Returns where a step lies in panels that are ready."""
        e, indices = self._e, self._e.indices
        tensor = self._tensor
        start = e.argument(tensor) if tensor else e.argument(self._view.right, self.packing)
        number = indices.value(matrix * self._count) + panel
        before = number * indices.value(self.packing.panel_bytes(self._depth))
        return start.at(before + self.bytes_in(step), U8)

    def _lane_words(self, batch: Shape, step: Dim, column: Dim) -> Value:
        """Reads a step's `dot` rows, and packs each column's numbers into one 32-bit word."""
        view, bits = self._view, 32 // self._view.dot
        e, depth = self._e, view.right.shape[-2]

        def number(place: int) -> Value:
            k = step * view.dot + place
            read = partial(e.read, view.right, view.right_index(batch, k, column))
            if place == 0 or depth % view.dot == 0:
                return read()
            return e.choose(view.right, 0, [(e.indices.holds(depth - 1 - k), read)])

        word, *others = map(number, range(view.dot))
        for place, other in enumerate(others, 1):
            word = word.to(I32) & (1 << bits * place) - 1 | other.to(I32) << bits * place
        return word

    def _pack_squares(
        self, into: Value, batch: Shape, panel: Value, top: Value, count: Value
    ) -> None:
        """Packs by transposing squares in registers. Places past the last column repeat it."""
        f, indices, view = self._e.f, self._e.indices, self._view
        width, lanes = self.packing.width, indices.lanes
        with f.loop(0, width, lanes) as left, f.loop(0, count, lanes) as k:
            step, first = indices.bind(top + k, self._depth), panel * width + left
            columns = (f.min(first + n, indices.value(view.columns - 1)) for n in range(lanes))
            places = [view.right_address(batch, step, column) for column in columns]
            lines = [f.load(place, F32.of(lanes)) for place in places]
            # The hardware prefetcher does not follow these jumps, so later squares are prefetched.
            ahead = (places[1].to(I64) - places[0].to(I64)) * (2 * lanes)
            for place in places:
                f.prefetch(place.at(ahead, U8), level=2)
            for n, row in enumerate(transposed(f, lines)):
                f.store(into.at((k + n) * width + left), row)

    def pack(self, into: Value, batch: Shape, panel: Value, top: Value, count: Value) -> None:
        """Packs `count` steps of one panel from step `top` on. Columns past the end are padding."""
        f, indices, view, width = self._e.f, self._e.indices, self._view, self.packing.width
        lanes = indices.lanes
        vector = view.word.of(lanes)
        down, across = view.right_strides()
        done: Operand = 0
        if down == 1 and across not in (0, 1):  # stored transposed, as the keys of a KV cache are
            done = count / lanes * lanes
            self._pack_squares(into, batch, panel, top, done)

        def copy(k: Value, j: Value, is_whole: bool) -> None:
            number = panel * (width // lanes) + j  # of the vector, in the whole row
            step = indices.bind(top + k, self._depth)
            place = into.at(k * width + j * lanes, view.word)
            with indices.vector(number, view.columns, partial=not is_whole) as column:
                f.store(place, f.value(self._lane_words(batch, step, column), vector))
            if across == 1 and down is not None:
                here = view.right_address(batch, step, number * lanes)
                ahead = 2 * f.min(count, _STEPS_PER_UNIT)
                f.prefetch(here.at(indices.value(down) * ahead), level=2)

        remaining = indices.value(view.columns) - panel * width
        is_dense = across == 1 or (view.dot == 1 and view.right.dtype in HALF_FLOATS)
        is_plain = is_dense and (view.columns % width == 0 or remaining >= width)
        for is_whole in either_way(is_plain):
            with f.loop(done, count) as k:
                if is_whole:
                    for n in range(width // lanes):
                        copy(k, f.value(n, I64), is_whole)
                    continue
                with f.loop(0, width // lanes) as j:
                    f.store(into.at(k * width + j * lanes, view.word), f.value(0, vector))
                    with f.when(j * lanes < remaining):
                        copy(k, j, is_whole)

    def pack_span(
        self, into: Value, batch: Shape, panels: tuple[Value, Value], top: Value, count: Value
    ) -> None:
        """Packs the same steps of a range of panels, one panel's after the other's.

        It goes across the panels a few steps at a time, and so reads dense rows in their order.
        """
        f, width, word = self._e.f, self.packing.width, self._view.word
        taken = _STEPS_DOWN if self._view.right_strides()[0] == 1 else _STEPS_ACROSS
        with f.loop(0, count, taken) as k, f.loop(*panels) as panel:
            place = into.at(((panel - panels[0]) * count + k) * width, word)
            self.pack(place, batch, panel, top + k, f.min(count - k, taken))

    def packing_kernel(self) -> Kernel:
        """Returns the kernel that packs the whole operand into the tensor."""
        e, f, indices, batch = self._e, self._e.f, self._e.indices, self._view.batch
        extents = (product(batch), ceil_div(self._depth, _STEPS_PER_UNIT), self._count)
        tasks = task_count(None, product(extents), 16 * self._view.right.size)
        with indices.share(product(extents), e.task, tasks) as unit:
            matrix, block, column = unravel(unit, extents)
            top, panel = indices.value(block * _STEPS_PER_UNIT), indices.value(column)
            count = f.min(indices.value(self._depth) - top, _STEPS_PER_UNIT)
            self.pack(self.address(matrix, panel, top), unravel(matrix, batch), panel, top, count)
        return e.finish("pack", tasks, 0)
