"""Transposing squares of elements in registers, so that strided tensors move as whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.loop import Function, Value
from kernweave.kernels.nest import Loop, Nest
from kernweave.symbolic import Dim


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of the rows, log2(lanes) times over, transposes a square."""
    lanes, half = len(rows), len(rows) // 2
    picks = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + half], pick) for i in range(half) for pick in picks]
    return rows


class Squares:
    """A map in square tiles. Each crossed tensor passes through a small transposed buffer."""

    def __init__(self, e: Emitter, nest: Nest, along: Loop, across: Loop) -> None:
        self.e, self.nest, self.along, self.across = e, nest, along, across
        self.accesses = nest.crossed(along, across)
        self.types = {x: elementwise.memory_type(x.dtype).of(e.ix.lanes) for x in self.accesses}
        self.buffers = {x: e.f.local(type, e.ix.lanes) for x, type in self.types.items()}

    def tile(
        self, indices: Mapping[Loop, Dim], vector: Value, band: Value, body: Callable[[Dim], None]
    ) -> None:
        """`body` computes one vector, given its index across. The two numbers place the tile."""
        e, f, ix, lanes = self.e, self.e.f, self.e.ix, self.e.ix.lanes
        left, top = vector * lanes, band * lanes
        width = f.min(ix.value(self.along.extent) - left, lanes)
        height = f.min(ix.value(self.across.extent) - top, lanes)
        corner = {
            **indices,
            self.along: ix.bind(left, self.along.extent),
            self.across: ix.bind(top, self.across.extent),
        }
        ragged = ix.mask is not None

        def line(node: Node, number: int) -> Value:
            access = self.accesses[node]
            column = f.min(number, width - 1) if ragged else number
            offset = ix.value(self.nest.offset(access, corner))
            offset += ix.value(self.along.steps[access] or 0) * column
            return e.argument(node).at(offset, self.types[node].of(1))

        def load(mask: Value | None) -> None:
            for node in (x for x in self.accesses if x not in e.group.stored):
                type = self.types[node]
                lines = [f.load(line(node, i), type, mask) for i in range(lanes)]
                for i, row in enumerate(transposed(f, lines)):
                    f.store(self.buffers[node].at(i, type), row)

        def store(mask: Value | None) -> None:
            for node in (x for x in self.accesses if x in e.group.stored):
                type = self.types[node]
                rows = [f.load(self.buffers[node].at(i, type), type) for i in range(lanes)]
                for i, column in enumerate(transposed(f, rows)):
                    with ix.only_where(width > i if ragged else None):
                        f.store(line(node, i), column, mask)

        def for_this_height(move: Callable[[Value | None], None]) -> None:
            with f.when(height.eq(lanes)):
                move(None)
            if self.across.extent % lanes != 0:
                with f.otherwise():
                    move(ix.last_lanes(self.across.extent))

        for_this_height(load)
        with f.loop(0, height) as row:
            e.redirected = {x: buffer.at(row, self.types[x]) for x, buffer in self.buffers.items()}
            body(ix.bind(top + row, self.across.extent))
            e.redirected = {}
        for_this_height(store)
