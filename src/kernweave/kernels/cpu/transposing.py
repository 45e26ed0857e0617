"""Transposing squares of elements in registers, so that strided tensors move as whole vectors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import Node
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.nest import Loop, Nest
from kernweave.loopir.function import Function, Operand, Value


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of the rows, log2(lanes) times over, transposes a square."""
    lanes, half = len(rows), len(rows) // 2
    picks = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + half], pick) for i in range(half) for pick in picks]
    return rows


class Bands:
    """A map in bands as high as a vector is wide. Crossed tensors pass through scratch, where
    they lie like the others, and are transposed square by square on their way in or out."""

    def __init__(self, e: Emitter, nest: Nest, along: Loop, across: Loop, run: int) -> None:
        self._e, self._nest, self._along, self._across, self._run = e, nest, along, across, run
        self._accesses, lanes = nest.crossed(along, across), e.indices.lanes
        self._types = {x: elementwise.memory_type(x.dtype).of(lanes) for x in self._accesses}
        self._buffers = {x: e.scratch(lanes * run * lanes * x.dtype.itemsize) for x in self._types}

    def _place(self, node: Node, row: Operand, vector: Value) -> Value:
        return self._buffers[node].at(vector + row * self._run, self._types[node])

    def redirect(self, row: Value, vector: Value) -> None:
        """Have the crossed tensors' next accesses go to this place in the band."""
        self._e.redirected = {node: self._place(node, row, vector) for node in self._accesses}

    def transfer(self, counters: Mapping[Loop, Dim], top: Value, first: Value, out: bool) -> None:
        """Bring in the band from row `top` and vector `first` on, or with `out` write it back."""
        e, f, indices, lanes = self._e, self._e.f, self._e.indices, self._e.indices.lanes
        along, across = self._along, self._across
        nodes = [node for node in self._accesses if (node in e.group.stored) == out]

        def square(mask: Value | None, _: Dim, vector: Value, __: int) -> None:
            left, ragged = vector * lanes, indices.mask is not None
            width = indices.value(along.extent) - left
            corner = {
                along: indices.bind(left, along.extent),
                across: indices.bind(top, across.extent),
            }
            for node in nodes:
                type, access = self._types[node], self._accesses[node]
                start = indices.value(self._nest.offset(access, {**counters, **corner}))
                step = indices.value(along.steps[access] or 0)
                numbers = (f.min(i, width - 1) if ragged else i for i in range(lanes))
                lines = [e.argument(node).at(start + step * i, type.of(1)) for i in numbers]
                places = [self._place(node, row, vector - first) for row in range(lanes)]
                sources, destinations = (places, lines) if out else (lines, places)
                rows = [f.load(source, type, None if out else mask) for source in sources]
                for i, value in enumerate(transposed(f, rows)):
                    with indices.only_where(width > i if ragged and out else None):
                        f.store(destinations[i], value, mask if out else None)

        if not nodes:
            return
        with f.when(top + lanes <= indices.value(across.extent)):
            indices.sweep(along.extent, partial(square, None), first, first + self._run)
        if across.extent % lanes != 0:
            with f.otherwise():
                mask = indices.last_lanes(across.extent)
                indices.sweep(along.extent, partial(square, mask), first, first + self._run)
