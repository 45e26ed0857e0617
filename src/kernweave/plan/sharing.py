"""Stores the weights of several programs once: a model's segments, or its several builds."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import Node, ancestors
from kernweave.kernels.emitter import aligned
from kernweave.plan.program import Program, StoredWeight


class WeightStore:
    def __init__(self) -> None:
        self.placed: list[tuple[StoredWeight, int]] = []  # by rising offset
        self._size = 0
        self._offsets: dict[Hashable, int] = {}
        self._expressions: dict[Hashable, int] = {}

    def _identity(self, constant: Node) -> int:
        """Numbers a constant by how it is made, since each program has nodes of its own."""
        numbers: dict[Node, int] = {}
        for node in ancestors([constant]):
            inputs = tuple(numbers[x] for x in node.inputs)
            key = node.op, inputs, tuple(sorted(node.attrs.items()))
            numbers[node] = self._expressions.setdefault(key, len(self._expressions))
        return numbers[constant]

    def add(self, program: Program) -> tuple[Program, list[int]]:
        """Adds a program's weights.

        Returns the program with its offsets moved into the store, and the range of bytes that it
        reads.
        """
        start = 0
        if program.target.is_gpu:  # each program uploads its whole range
            start, self._offsets = self._size, {}
        moved = {}
        for weight, offset in program.weights.items():
            key = self._identity(weight.node), weight.packing
            if key not in self._offsets:
                self._offsets[key] = self._size
                self.placed.append((weight, self._size))
                self._size += estimate(aligned(weight.size))
            moved[weight, offset] = self._offsets[key] - start
        # An empty weight has its neighbour's offset, and may lie anywhere.
        offsets = {old: new for (_, old), new in sorted(moved.items(), key=lambda x: x[0][0].size)}
        weights = {weight: new for (weight, _), new in moved.items()}
        return replace(program.with_weights_at(offsets), weights=weights), [start, self._size]
