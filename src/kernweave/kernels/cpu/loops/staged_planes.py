"""Copies the input under a block of a window's results into scratch, in a form without edges.

The copy includes the padding, and is split by the remainder of each row and column modulo the
stride, its *phase*. All its rows are `pitch` long. Result (row, column) of the block then has the
*place* `row * pitch + column`, and a tap reads that place plus a distance of its own. The last few
places of each row belong to no result.

Blocks cut up the last two axes. Along any earlier axis a block has one result, and each tap has a
copy of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, ceil_div, maximum, minimum, unravel
from kernweave.ir.graph import Node
from kernweave.ir.ops.windows import Window
from kernweave.kernels.cpu.row_products import first_lanes
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.knobs import doublings
from kernweave.loopir.function import F32, I32, Operand, Value
from kernweave.loopir.indices import Indices

# A block's sums should fit the L1 cache, and its copies the L2 cache. Both count floats.
_BLOCK_PLACES, _STAGED_FLOATS = 1024, 40 << 10
_FEWEST_PLACES = 96
_WIDEST_SHUFFLED = 4  # Columns that lie further apart are gathered.


def along_row(
    indices: Indices,
    start: Value,
    count: Value,
    extent: Dim,
    body: Callable[[Value, Dim], None],
    may_repeat: bool = True,
) -> None:
    """Runs `body(elements done, index)` for vectors that cover `count` elements of an axis.

    If it `may_repeat` elements, the last vector overlaps the one before it, and needs no mask.
    """
    f, lanes = indices.f, indices.lanes

    def run(done: Value, mask: Value | None) -> None:
        with indices.only_where(mask):
            body(done, indices.vector_from(indices.bind(start + done, extent), extent))

    if may_repeat and not (isinstance(extent, int) and extent < lanes):
        with f.when(count >= lanes), f.loop(0, count, lanes) as done:
            run(f.min(done, count - lanes), None)
        count = f.select(count >= lanes, 0, count)
    with f.loop(0, count, lanes) as done:
        run(done, first_lanes(count - done, lanes))


class _Axis(NamedTuple):
    """How the window slides along one of the two axes that blocks cut up."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    size: Dim = 1  # of the input

    @property
    def halo(self) -> int:
        """How many more elements than results a block needs of each phase."""
        return (self.taps - 1) * self.dilation // self.stride

    @property
    def phases(self) -> int:
        return min(self.stride, (self.taps - 1) * self.dilation + 1)


@dataclass(frozen=True, eq=False)
class Block:
    """Where a block lies among the results."""

    outer: Shape  # along the axes before the last two
    top: Value
    height: Value
    left: Value
    width: Value


def _even_part(size: Dim, most: Dim) -> tuple[Dim, Dim]:
    """Returns how many parts of at most `most` cover a size, and the length of a whole one."""
    parts = ceil_div(size, most)
    return parts, maximum(ceil_div(size, maximum(parts, 1)), 1)


class StagedPlanes:
    """The copies for `channels` channels of `x`. `results` are the result's spatial sizes."""

    def __init__(
        self, e: Emitter, x: Node, window: Window, channels: int, results: Shape, fill: float
    ) -> None:
        self._e, self._x, self._window, self.channels = e, x, window, channels
        self._fill = e.f.value(fill, F32.of(e.indices.lanes))
        self._nans = e.f.variable(0, I32.of(e.indices.lanes))  # LLVM drops it if nobody asks.
        fields = window.sizes, window.strides, window.dilations, window.before, x.shape[2:]
        *_, self._down, self._across = _Axis(), *map(_Axis._make, zip(*fields, strict=True))
        self._outer_taps, self._results = window.sizes[:-2], (1, *results)[-2:]
        down, across = self._down, self._across
        self._copies = channels * math.prod(self._outer_taps) * down.phases

        places = min(_BLOCK_PLACES, _STAGED_FLOATS // (self._copies * across.phases))
        places = e.context.knobs.choose("pixels", max(places, _FEWEST_PLACES), doublings(64, 4096))
        # A block is several times its halo, or it would mostly copy what its neighbours copy too.
        fewest_rows = 1 + 3 * down.halo
        widest = max(places // fewest_rows, _FEWEST_PLACES, 8 * across.halo)
        columns, self.width = _even_part(self._results[1], widest)
        self.pitch = self.width + across.halo
        rows, self.height = _even_part(self._results[0], maximum(places // self.pitch, fewest_rows))
        self.blocks = (*results[:-2], rows, columns)
        self.places = self.height * self.pitch - across.halo
        self._copy_floats = (self.height + down.halo) * self.pitch

    def reserve(self, spare: int) -> None:
        """Reserves the scratch, so that taps may read `spare` places past a block's last one."""
        e, across = self._e, self._across
        floats = self._copies * across.phases * self._phase_pitch + spare
        self._buffer = self._rows = e.scratch(4 * floats)
        if across.stride > 1:
            self._rows = e.scratch(4 * across.stride * self._phase_pitch)

    @property
    def _phase_pitch(self) -> Dim:
        """An odd number of cache lines, with room for the vector that a fill may overrun by."""
        return ceil_div(self._copy_floats, 32) * 32 + 16

    def block_at(self, place: Sequence[Dim]) -> Block:
        *outer, row, column = place
        top, left = row * self.height, column * self.width
        height = minimum(self._results[0] - top, self.height)
        width = minimum(self._results[1] - left, self.width)
        return Block(tuple(outer), *map(self._e.indices.value, (top, height, left, width)))

    def places_in(self, block: Block) -> Value:
        return (block.height - 1) * self._e.indices.value(self.pitch) + block.width

    def under(self, channel: Dim, tap: Shape) -> Value:
        """Returns the address that a tap reads for the block's first result."""
        *outer, row, column = tap if len(tap) > 1 else (0, *tap)
        down, across, copy = self._down, self._across, channel
        for size, place in zip(self._outer_taps, outer, strict=True):
            copy = copy * size + place
        row, column = row * down.dilation, column * across.dilation
        phase = (copy * down.phases + row % down.stride) * across.phases + column % across.stride
        distance = row // down.stride * self.pitch + column // across.stride
        return self._buffer.at(self._e.indices.value(phase * self._phase_pitch + distance))

    def has_nan(self) -> Value:
        """Tells whether the last block's copies hold a NaN."""
        return self._e.f.any(self._nans.get().ne(0))

    def stage(self, image: Dim, group: Dim, block: Block) -> None:
        """Makes all the copies for one block."""
        indices, down, across = self._e.indices, self._down, self._across
        rows = block.height + down.halo
        self._nans.set(0)
        with indices.loop(self._copies) as copy:
            channel, *taps, phase = unravel(copy, (self.channels, *self._outer_taps, down.phases))
            plane = (
                (image, group * self.channels + channel),
                self._window.source(block.outer, tuple(taps)),
            )
            target = self._buffer.at(indices.value(copy * across.phases * self._phase_pitch))
            whole = target if across.stride == 1 else self._rows
            with self._e.f.loop(0, rows) as row:
                y = (block.top + row) * down.stride + indices.value(phase - down.before)
                line = whole.at(row * indices.value(across.stride * self.pitch))
                self._copy_row(line, *plane, y, block.left)
            if across.stride > 1:
                self._split_phases(target, rows * indices.value(self.pitch))

    def _copy_row(self, line: Value, plane: Shape, outer: Shape, y: Value, left: Value) -> None:
        """Writes one padded row. Each store may run over into what is written next."""
        f, indices, x, across = self._e.f, self._e.indices, self._x, self._across
        length = indices.value(across.stride * self.pitch)
        first = left * across.stride - indices.value(across.before)
        low = f.min(f.max(0 - first, 0), length)
        high = f.max(f.min(indices.value(across.size) - first, length), low)
        inside = (y >= 0) & (y < indices.value(self._down.size))
        ends = (size - 1 - place for size, place in zip(x.shape[2:], outer, strict=False))
        if (outer_inside := indices.holds(*outer, *ends)) is not None:
            inside = inside & outer_inside
        with f.when(inside):
            row = (*plane, *outer, indices.bind(y, self._down.size))[: x.rank - 1]

            def copy(done: Value, column: Dim) -> None:
                pixels = f.value(self._e.read(x, (*row, column)), self._fill.type)
                f.store(line.at(low + done), pixels)
                self._nans.set(self._nans.get() | (0 - pixels.ne(pixels).to(I32)))

            self._pad(line, 0, low)
            along_row(indices, first + low, high - low, across.size, copy)
            self._pad(line, high, length)
        with f.otherwise():
            self._pad(line, 0, length)

    def _pad(self, line: Value, start: Operand, stop: Value) -> None:
        with self._e.f.loop(start, stop, self._e.indices.lanes) as place:
            self._e.f.store(line.at(place), self._fill)

    def _split_phases(self, target: Value, places: Value) -> None:
        f, indices, stride = self._e.f, self._e.indices, self._across.stride
        lanes, phases = indices.lanes, self._across.phases
        with f.loop(0, places, lanes) as place:
            source = self._rows.at(place * stride)

            def put(phase: Dim, vector: Value) -> None:
                f.store(target.at(indices.value(phase * self._phase_pitch) + place), vector)

            if stride <= _WIDEST_SHUFFLED:
                mixed = f.load(source, F32.of(stride * lanes))
                for n in range(phases):
                    put(n, f.shuffle(mixed, mixed, range(n, stride * lanes, stride)))
            else:
                with indices.loop(phases) as phase:
                    apart = f.lane_numbers(lanes) * stride + indices.value(phase)
                    put(phase, f.load(source.at(apart), F32.of(lanes)))
