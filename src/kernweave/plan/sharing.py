"""Stores the weights of several programs once: a model's segments, or its several builds.

It also sets apart the weights that other artifacts may share, and names them by how they are made.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from kernweave.contract.container import LINK
from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import Node, Weight, ancestors
from kernweave.ir.interpreter import evaluate_boxes
from kernweave.ir.parts import flat_parts
from kernweave.kernels.emitter import aligned
from kernweave.plan.program import Program, StoredWeight

_LEAST_SHARED = 1 << 16  # bytes; a smaller weight is not worth a file


def _lasting(node: Node, value: object) -> object:
    """Returns a stand-in for an attribute, whose `repr` is the same in every process."""
    if not isinstance(value, Weight):
        return value
    digest = hashlib.sha256()
    for part in () if value.digest else flat_parts(node):
        digest.update(np.ravel(evaluate_boxes([part])[0]).view(np.uint8).data)
    return value.digest or digest.digest()


def recipe(weight: StoredWeight) -> bytes:
    """Returns a digest of all that decides a weight's bytes, without packing it."""
    digests: dict[Node, bytes] = {}
    for node in ancestors([weight.node]):
        attrs = [(name, _lasting(node, value)) for name, value in sorted(node.attrs.items())]
        text = repr((node.op, [digests[x] for x in node.inputs], attrs))
        digests[node] = hashlib.sha256(text.encode()).digest()
    return digests[weight.node] + repr(weight.packing).encode()


class WeightStore:
    def __init__(self, links_large: bool = False, only: frozenset[str] = frozenset()) -> None:
        """With `links_large`, a large weight gets no place here, but only a link to it does.

        If `only` names any parts of the model, that holds for their weights alone.
        """
        self.placed: list[tuple[StoredWeight, int]] = []  # by rising offset
        self.linked: dict[int, StoredWeight] = {}  # by the offset of the link
        self._links_large, self._only = links_large, only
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

    def _range_to_upload(self, keys: Mapping[StoredWeight, Hashable]) -> tuple[int, int | None]:
        """Returns where a GPU program's weights start and, if all are stored already, end.

        Each program uploads its whole range, so it shares only weights that lie close together.
        """
        sizes = {key: estimate(aligned(weight.size)) for weight, key in keys.items()}
        found = {self._offsets[key]: size for key, size in sizes.items() if key in self._offsets}
        if not found:
            return self._size, None
        has_all = all(key in self._offsets for key in sizes)
        start, end = min(found), max(offset + size for offset, size in found.items())
        if (end if has_all else self._size) - start > 2 * sum(found.values()):
            return self._size, None
        return start, end if has_all else None

    def _place(self, weight: StoredWeight) -> None:
        is_named = not self._only or any(x.name in self._only for x in weight.node.origins)
        if self._links_large and is_named and weight.size >= _LEAST_SHARED:
            self.linked[self._size], size = weight, LINK.itemsize
        else:
            self.placed.append((weight, self._size))
            size = weight.size
        self._size += estimate(aligned(size))

    @property
    def size(self) -> int:
        return self._size

    def add(self, program: Program) -> tuple[Program, list[int]]:
        """Adds a program's weights.

        Returns the program with its offsets moved into the store, and the range of bytes that it
        reads.
        """
        keys = {weight: (self._identity(weight.node), weight.packing) for weight in program.weights}
        start, end = self._range_to_upload(keys) if program.target.is_gpu else (0, None)
        moved = {}
        for weight, offset in program.weights.items():
            if self._offsets.get(key := keys[weight], -1) < start:
                self._offsets[key] = self._size
                self._place(weight)
            moved[weight, offset] = self._offsets[key] - start
        # An empty weight has its neighbour's offset, and may lie anywhere.
        offsets = {old: new for (_, old), new in sorted(moved.items(), key=lambda x: x[0][0].size)}
        weights = {weight: new for (weight, _), new in moved.items()}
        extent = [start, self._size if end is None else end]
        return replace(program.with_weights_at(offsets, self.linked), weights=weights), extent
