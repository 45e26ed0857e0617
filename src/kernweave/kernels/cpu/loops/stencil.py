"""Depthwise convolution and pooling: a window slides over each channel on its own.

Channels lie along the lanes. A unit of work is a strip of neighbouring outputs in one row:

    for each vector of channels:
        for each row of the window:
            for each input pixel that the strip's windows cover in that row:
                load it once, and add it to every output whose window holds it
        run the epilogue on each output of the strip

The strip's results stay in registers throughout. A strip whose windows reach into the padding takes
a second copy of the inner loop, which checks each pixel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.indexing import base_of
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.ops.windows import Window
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import even_sizes
from kernweave.kernels.cpu.product.epilogue import is_cheap
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries
from kernweave.loopir.function import F32, F64, Value, Variable
from kernweave.loopir.math import fma

_WIDEST_UNROLLED = 11  # the rows of a wider window are looped over, one tap at a time


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.node = node = group.anchor
        self.e = e = Emitter(group, context)
        self.f, self.indices, self.vector = e.f, e.indices, F32.of(e.indices.lanes)
        self.window: Window = node.attrs["window"]
        self.input, *self.weights = node.inputs  # pooling has no weights
        self.kind = node.attrs.get("kind", "sum")
        self.identity = identity_of(self.kind, node.dtype)
        self.width = node.shape[-2]

        registers, sizes = context.target.registers, self.window.sizes
        longest = 8 if registers >= 32 else 7
        longest = context.knobs.choose("strip", longest, range(2, registers - 1, 2))
        self.strip = max(*even_sizes(self.width, longest), 1)
        self.unrolled = sizes[-1] if sizes[-1] <= _WIDEST_UNROLLED else 1  # taps in one step
        self.looped = (*sizes[:-1], sizes[-1] // self.unrolled)
        is_stored = not group.computes(base_of(self.input))
        is_far = 4 * estimate(self.input.size) > context.target.l2_bytes
        is_dense = node.rank == 4 and max(self.window.strides) <= 2
        self.fetches = is_stored and is_dense and context.knobs.switch("fetch", is_far)

        self.results = e.f.local(self.vector, self.strip)
        self.totals = e.f.local(F64.of(e.indices.lanes), self.strip)
        self.carries = Carries(math.prod(sizes) if self.kind == "sum" else 0, self.unrolled)

    def generate(self) -> Kernel:
        e, node = self.e, self.node
        extents = (*node.shape[:-2], ceil_div(self.width, self.strip))
        work = node.size * math.prod(self.window.sizes)
        tasks = task_count(e.context.knobs, product(extents), 4 * work + 32 * node.size)
        if node.op == "conv":
            flush_denormals(e)
        with self.indices.share(product(extents), e.task, tasks) as unit:
            *row, number = unravel(unit, extents)
            # With its bound known, most pixels of a strip need no check even at an edge.
            number = self.indices.bind(self.indices.value(number), extents[-1])
            first_pixel = (*row, number * self.strip)
            self.indices.sweep(node.shape[-1], partial(self._compute_strip, first_pixel))
        return e.finish("depthwise" if node.op == "conv" else "pool", tasks, 2 * work)

    def _fetch_next_strip(self, first_pixel: Shape, vector: Value) -> None:
        """Prefetches a share of the input that the next strip is the first to read.

        The strip itself hops from pixel to pixel, which the processor's prefetcher does not follow.
        """
        (height, _), (down, across) = self.window.sizes, self.window.strides
        share = self.strip * across * self.indices.lanes
        for row in range(max(height - down, 0), height):
            top, left = self.window.source(first_pixel[1:], (row, 0))
            start = self.e.address(self.input, (first_pixel[0], top, left + self.strip * across, 0))
            for offset in range(0, share, CACHE_LINE // 4):
                self.f.prefetch(start.at(vector * share + offset), level=1)

    def _compute_strip(self, first_pixel: Shape, channel: Dim, vector: Value, _: int) -> None:
        if self.fetches:
            self._fetch_next_strip(first_pixel, vector)
        indices, lanes, steps = self.indices, self.indices.lanes, math.prod(self.looped)
        sums = [self.f.variable(self.identity, self.vector) for _ in range(self.strip)]
        with indices.loop(steps) as step:
            self._add_window_row(sums, first_pixel, step, channel)
            for carry in self.carries.after(indices.value(step), steps):
                for i, total in enumerate(sums):
                    carry.move(total.address, self.totals.at(i * lanes, F64), lanes)
        self._run_epilogue(sums, first_pixel, channel)

    def _add_window_row(
        self, sums: list[Variable], first_pixel: Shape, step: Dim, channel: Dim
    ) -> None:
        """Adds one step's taps, unless their input row lies in the padding."""
        indices, window, sizes = self.indices, self.window, self.input.shape[1:-1]
        *row, left = window.source(first_pixel[1:], unravel(step, self.looped))
        to_ends = (n - 1 - i for n, i in zip(sizes, row, strict=False))
        add = partial(self._add_taps, sums, (first_pixel[0], *row), left, step, channel)
        with indices.only_where(indices.holds(*row, *to_ends)):
            reach = self._input_offset(self.strip - 1, self.unrolled - 1)
            is_interior = indices.holds(left, sizes[-1] - 1 - left - reach)
            with indices.only_where(is_interior):
                add(checked=False)
            if is_interior is not None:
                with self.f.otherwise():
                    add(checked=True)

    def _input_offset(self, output: int, tap: int) -> int:
        """Returns how far along the row one tap of one output lies from the strip's first tap."""
        return output * self.window.strides[-1] + tap * self.window.dilations[-1]

    def _add_taps(
        self, sums: list[Variable], row: Shape, left: Dim, step: Dim, channel: Dim, checked: bool
    ) -> None:
        """Loads each input pixel once, and adds it to all the outputs that it belongs to."""
        e, x, taps = self.e, self.input, range(self.unrolled)
        first_tap = step * self.unrolled
        weights = [e.read(w, (first_tap + tap, channel)) for w in self.weights for tap in taps]
        uses = defaultdict(list)
        for output, total in enumerate(sums):
            for tap in taps:
                uses[self._input_offset(output, tap)].append((total, tap))
        for offset in sorted(uses):
            column = left + offset
            inside = self.indices.holds(column, x.shape[-2] - 1 - column) if checked else None
            read = partial(e.read, x, (*row, column, channel))
            value = e.choose(x, self.identity, [(inside, read)])
            for total, tap in uses[offset]:
                if weights:
                    total.set(fma(value, weights[tap], total.get()))
                else:
                    combine = REDUCTIONS[self.kind]
                    total.set(elementwise.apply(combine, e.target, total.get(), value))

    def _run_epilogue(self, sums: list[Variable], first_pixel: Shape, channel: Dim) -> None:
        """Finishes the strip. A long epilogue runs in a loop, so that the code holds it once."""
        f, indices, e = self.f, self.indices, self.e
        if is_cheap(e.group) and self.width % self.strip == 0:
            e.move_to((*first_pixel, channel))
            e.read_what_is_fixed_along([len(first_pixel) - 1])
            for i, total in enumerate(sums):
                e.epilogue((*first_pixel[:-1], first_pixel[-1] + i, channel), total.get())
            return
        for i, total in enumerate(sums):
            f.store(self.results.at(i, self.vector), total.get())
        first = indices.value(first_pixel[-1])
        with f.loop(0, f.min(indices.value(self.width) - first, self.strip)) as pixel:
            point = (*first_pixel[:-1], indices.bind(first + pixel, self.width), channel)
            e.epilogue(point, f.load(self.results.at(pixel, self.vector), self.vector))


def generate_stencil(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
